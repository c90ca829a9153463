"""A narrow Gemma that turns noise into actions. Each layer reads the language model's own."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.config.vla_model import VlaConfig
from robomill.models.layers.positions import rotation_1d
from robomill.models.vla.gemma import AdaptiveNorm, Block, Memory
from robomill.models.vla.sequence import action_attention

SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0


class ActionExpert(nn.Module):
    def __init__(self, config: VlaConfig, channels: int) -> None:
        super().__init__()
        self.head_size, width = config.head_size, config.expert.width
        self.action_in_proj = nn.Linear(channels, width)
        self.time_mlp_in, self.time_mlp_out = nn.Linear(width, width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(
            Block(config, width, config.expert.ffn_width, AdaptiveNorm)
            for _ in range(config.layers)
        )
        self.norm = AdaptiveNorm(width)
        self.action_out_proj = nn.Linear(width, channels)

    def forward(
        self, noisy: Tensor, levels: Tensor, memories: Sequence[Memory], kinds: Tensor
    ) -> Tensor:
        """The velocity of N chunks (B, N, steps, channels) at their levels (B, N).

        `kinds` are those of the tokens in the `memories`.
        """
        positions, sees = action_attention(kinds, *noisy.shape[1:3])
        rotation = rotation_1d(positions, self.head_size, pairs_neighbours=False)
        # bf16 would round an action to a 256th of its size.
        in_fp32 = torch.autocast(noisy.device.type, enabled=False)
        with in_fp32:
            tokens, time = self.action_in_proj(noisy), self._time(levels)[:, :, None]
        for block, memory in zip(self.blocks, memories, strict=True):
            tokens, _ = block(tokens, rotation, sees, memory, time)
        with in_fp32:
            return self.action_out_proj(self.norm(tokens, time)[0])

    def _time(self, levels: Tensor) -> Tensor:
        count = self.time_mlp_in.in_features // 2
        shares = torch.linspace(0, 1, count, dtype=torch.float64, device=levels.device)
        periods = SHORTEST_PERIOD * (LONGEST_PERIOD / SHORTEST_PERIOD) ** shares
        angles = 2 * math.pi * levels[..., None] / periods
        code = torch.cat([angles.sin(), angles.cos()], dim=-1).float()
        return F.silu(self.time_mlp_out(F.silu(self.time_mlp_in(code))))
