"""Denoises a chunk of actions, which attend to each other and to the video expert's memory.

Shapes: B samples, N noisy chunks of each, S steps, L video layers, P tokens of a frame.
"""

import torch
from torch import Tensor, nn

from robomill.config.wam_model import WamConfig
from robomill.models.layers.attention import attend
from robomill.models.layers.modulation import Surroundings, mlp, zeroed
from robomill.models.layers.positions import rotation_1d
from robomill.models.layers.wan import WanBlock, WanTime
from robomill.models.wam.video_expert import Memory


class ActionBlock(WanBlock):
    def forward(self, x: Tensor, around: Surroundings, memory: Memory) -> Tensor:  # type: ignore[override]
        normed, vectors = self.before_attention(x, around)
        q, k, v = self.self_attn.project(normed, normed)
        keys, values = (_for_each_chunk(part, len(x)) for part in memory)
        found = attend(
            around.rotation.turn(q),
            torch.cat([keys, around.rotation.turn(k).to(v.dtype)], dim=1),
            torch.cat([values, v], dim=1),
        )
        return self.after_attention(x, self.self_attn.o(found.flatten(2)), vectors, around)


class ActionExpert(nn.Module):
    def __init__(self, config: WamConfig, channels: int, context_channels: int | None) -> None:
        super().__init__()
        expert = config.expert
        self.head_size = config.width // config.heads
        own = config.action_expert
        context_channels = context_channels if expert.cross_attention else None
        self.input = nn.Linear(channels, expert.width)
        self.time = WanTime(own)
        self.text_embedding = None
        if context_channels:
            self.text_embedding = mlp(context_channels, expert.width, expert.width, nn.GELU("tanh"))
        blocks = [ActionBlock(own, context_channels, config.width) for _ in range(expert.layers)]
        for block in blocks if context_channels and not config.text else []:
            block.expect_one_token()
        self.blocks = nn.ModuleList(blocks)
        self.head = zeroed(nn.Linear(expert.width, channels))
        self.fusion = None
        if expert.reads == "fused":
            self.fusion = nn.Parameter(torch.zeros(expert.layers, config.heads, config.layers))

    def read(self, video_layers: list[Memory]) -> list[Memory]:
        """What each of its own layers attends to."""
        if self.fusion is None:  # evenly over the depth, and the last reads the last
            count, own = len(video_layers), len(self.blocks)
            return [video_layers[((layer + 1) * count - 1) // own] for layer in range(own)]
        shares = self.fusion.softmax(-1).transpose(0, 1)
        keys, values = (_mixed(parts, shares) for parts in zip(*video_layers, strict=True))
        return list(map(Memory, keys, values))

    def forward(
        self, actions: Tensor, levels: Tensor, memories: list[Memory], context: Tensor | None
    ) -> Tensor:
        """`actions` (B, N, S, channels) at noise `levels` (B, N)."""
        x = self.input(actions.flatten(0, 1)).float()
        text = None
        if self.text_embedding:
            text = _for_each_chunk(self.text_embedding(context), len(x))
        steps = torch.arange(x.shape[1], device=x.device)
        rotation = rotation_1d(steps, self.head_size, pairs_neighbours=True)
        around = Surroundings(self.time(levels.reshape(-1, 1), None), rotation, text, None, None)
        for block, memory in zip(self.blocks, memories, strict=True):
            x = block(x, around, memory)
        with torch.autocast(x.device.type, enabled=False):  # bf16 would round to 1 part in 256
            return self.head(x).view_as(actions)


def _mixed(layers: tuple[Tensor, ...], shares: Tensor) -> Tensor:
    """L of (B, P, heads, size), by `shares` (heads, A, L), to (A, B, P, heads, size).

    One product for each sample: the gradient of one for all would keep few GPU cores busy.
    """
    stacked = torch.stack([layer.transpose(1, 2) for layer in layers], dim=2)
    mixed = (shares @ stacked.flatten(3)).unflatten(3, stacked.shape[3:])
    return mixed.permute(2, 0, 3, 1, 4).contiguous()


def _for_each_chunk(values: Tensor, chunks: int) -> Tensor:
    """(B, ...) to (B * N, ...)."""
    return values[:, None].expand(-1, chunks // len(values), *values.shape[1:]).flatten(0, 1)
