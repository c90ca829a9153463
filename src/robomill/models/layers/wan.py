"""The Wan transformer, over one flat sequence of tokens with explicit positions.

Shapes: B samples, N tokens, D width. The tokens form G equal groups, such as frames, each with
its own timestep. Modulation is computed for a group and broadcast, never stored for each token.
Parameters have the names of the original checkpoints.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from robomill.models.layers.attention import EPS, Attention
from robomill.models.layers.context import TokenSplit
from robomill.models.layers.positions import Rotation, rotation_3d, sinusoid

TIME_CHANNELS = 256


class WanBlock(nn.Module):
    def __init__(self, width: int, heads: int, ffn_width: int, *, text: bool) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(1, 6, width) / width**0.5)
        self.self_attn = Attention(width, heads)
        if text:
            self.norm3 = nn.LayerNorm(width, EPS)
            self.cross_attn = Attention(width, heads)
        self.ffn = mlp(width, ffn_width, width, nn.GELU("tanh"))

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        rotation: Rotation,
        text: Tensor | None,
        split: TokenSplit | None,
    ) -> Tensor:
        """`x` is (B, N, D), `time` (B, G, 6, D) and `text` (B, length, D)."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + time).unbind(2)
        normed = _modulate(x, shift, scale)
        x = _add_gated(x, self.self_attn(normed, normed, rotation, split), gate)
        if text is not None:
            x = x + self.cross_attn(self.norm3(x), text)
        return _add_gated(x, self.ffn(_modulate(x, ffn_shift, ffn_scale)), ffn_gate)


class WanHead(nn.Module):
    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(1, 2, width) / width**0.5)
        self.head = zeroed(nn.Linear(width, out_channels))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        """`time` is (B, G, D)."""
        shift, scale = (self.modulation + time[:, :, None]).unbind(2)
        return self.head(_modulate(x, shift, scale))


class WanTransformer(nn.Module):
    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        text_channels: int | None,
        width: int,
        layers: int,
        heads: int,
        ffn_width: int,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.context_ranks: ProcessGroup | None = None
        self.patch_embedding = nn.Linear(in_channels, width)
        self.time_embedding = mlp(TIME_CHANNELS, width, width, nn.SiLU())
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        if text_channels:
            self.text_embedding = mlp(text_channels, width, width, nn.GELU("tanh"))
        self.blocks = nn.ModuleList(
            WanBlock(width, heads, ffn_width, text=bool(text_channels)) for _ in range(layers)
        )
        self.head = WanHead(width, out_channels)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        timesteps: Tensor,
        text: Tensor | None,
        *,
        group_condition: Tensor | float = 0,
        token_condition: Tensor | float = 0,
    ) -> Tensor:
        """`tokens` (B, N, in channels) at `positions` (N, 3), with `timesteps` (B, G) in 0..1000.

        The conditions add to the embedded timesteps (B, G, D) and tokens (B, N, D).
        """
        split = None
        if self.context_ranks:
            split = TokenSplit.of(self.context_ranks, len(positions), timesteps.shape[1])
            tokens, positions = split.own(tokens), split.own(positions[None])[0]
            if isinstance(token_condition, Tensor):
                token_condition = split.own(token_condition)
        # The residual stream and its modulation stay in fp32 under autocast.
        x = self.patch_embedding(tokens).float() + token_condition
        time = self.time_embedding(sinusoid(timesteps, TIME_CHANNELS)).float() + group_condition
        block_time = self.time_projection(time).float().unflatten(-1, (6, -1))
        context = None if text is None else self.text_embedding(text.float())
        rotation = rotation_3d(positions, x.shape[-1] // self.heads)
        for block in self.blocks:
            x = block(x, block_time, rotation, context, split)
        output = self.head(x, time).float()
        return split.all(output) if split else output


def mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))


def zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    groups = F.layer_norm(x, x.shape[-1:], eps=EPS).unflatten(1, (shift.shape[1], -1))
    return torch.addcmul(shift[:, :, None], groups, 1 + scale[:, :, None]).flatten(1, 2)


def _add_gated(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    return x + (branch.unflatten(1, (gate.shape[1], -1)) * gate[:, :, None]).flatten(1, 2)
