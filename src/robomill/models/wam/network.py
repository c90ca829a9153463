"""The two experts of a world-action model.

The action expert denoises a chunk of actions, which attend to each other and to the video expert's
keys and values for the first frame. That frame attends only to itself, so its keys and values are
the same with or without the frames after it.

Shapes: B samples, C channels, T x H x W latents, P tokens of a frame, N noisy chunks of each
sample, S steps, and L video layers.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from robomill.config.samples import ClipConfig
from robomill.models.layers.attention import attend
from robomill.models.layers.blocks import BlockInputs, WanBlock, WanTime, mlp, zeroed
from robomill.models.layers.embeddings import (
    from_tokens,
    grid_positions,
    rotation_1d,
    rotation_3d,
    to_tokens,
)
from robomill.models.layers.transformer import Transformer
from robomill.models.wam.config import WamConfig


class FirstFrameKVCache(NamedTuple):
    """One layer's keys and values for the first frame, each (B, P, heads, head size)."""

    keys: Tensor
    values: Tensor


class VideoBlock(WanBlock):
    """A Wan block in which the first frame attends only to itself."""

    def forward(  # type: ignore[override]
        self, x: Tensor, around: BlockInputs, first: int, undo_rope: bool
    ) -> tuple[Tensor, FirstFrameKVCache]:
        """Returns the new tokens, and the KV cache of the `first` tokens: the first frame's.

        With `undo_rope`, the cached keys are taken before RoPE.
        """
        normed, vectors = self.before_attention(x, around)
        q, unturned, v = self.self_attn.project(normed, normed)
        q, k = around.rotation.turn(q).to(v.dtype), around.rotation.turn(unturned).to(v.dtype)
        is_future = torch.arange(x.shape[1], device=x.device) >= first
        found = attend(q, k, v, is_future[:, None] | ~is_future if x.shape[1] > first else None)
        memory = FirstFrameKVCache(
            (unturned if undo_rope else k)[:, :first].to(v.dtype), v[:, :first]
        )
        return self.after_attention(x, self.self_attn.o(found.flatten(2)), vectors, around), memory


class VideoExpert(Transformer):
    """Wan's transformer, made of `VideoBlock`s."""

    def __init__(self, config: WamConfig, clip: ClipConfig, context_channels: int | None) -> None:
        channels, frames, height, width = clip.latent_shape
        values = channels * config.patch**2
        super().__init__(
            config.video_expert,
            in_channels=values,
            out_channels=values,
            text_channels=context_channels,
            block=VideoBlock,
        )
        for block in self.blocks if context_channels and not config.text else []:
            cast(VideoBlock, block).expect_one_token()
        self.undo_rope = config.expert.undo_rope
        self.grid = (height // config.patch, width // config.patch)
        self.stem = _stem(channels, config) if config.stem_width else None
        self.places = None
        if config.learned_positions:
            shape = (frames * self.grid[0] * self.grid[1], config.width)
            self.places = nn.Parameter(0.1 * torch.randn(shape))

    def forward(  # type: ignore[override]
        self, latents: Tensor, levels: Tensor, context: Tensor | None
    ) -> tuple[Tensor, list[FirstFrameKVCache]]:
        """Returns what `flow.predict` names, shaped like `latents`, and each layer's KV cache.

        `latents` is (B, 1, C, T, H, W) with any number of frames, at noise `levels` (B, T).
        """
        config, (frames, height, width) = self.config, latents.shape[-3:]
        x = self.inputs[0](to_tokens(latents, config.patch)[:, 0]).float()
        first = x.shape[1] // frames
        if self.stem:
            seen = self.stem(latents[:, 0, :, 0]).flatten(2).transpose(1, 2)
            x = torch.cat([x[:, :first] + seen, x[:, first:]], dim=1)
        if self.places is not None:
            x = x + self.places[: x.shape[1]]
        positions = grid_positions(range(frames), *self.grid, x.device)
        head_size = config.width // config.heads
        around = BlockInputs(
            self.times[0](levels, None),
            rotation_3d(positions, head_size, config.rope_scale, pairs_neighbours=True),
            text=None if context is None else self.text_embedding(context),
            image=None,
            split=None,
        )
        memories = []
        for block in self.blocks:
            x, memory = block(x, around, first, self.undo_rope)
            memories.append(memory)
        output = self.heads[0](x, around.time)
        return from_tokens(output[:, None], config.patch, height, width), memories


def _stem(channels: int, config: WamConfig) -> nn.Sequential:
    """Builds overlapping convolutions, which locate an edge more finely than a single patch can."""
    assert config.stem_width
    hidden = config.stem_width
    return nn.Sequential(
        nn.Conv2d(channels, hidden, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(hidden, hidden, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(hidden, config.width, config.patch + 2, config.patch, padding=1),
    )


class ActionBlock(WanBlock):
    """A Wan block whose self-attention also attends to the first frame's keys and values."""

    def forward(self, x: Tensor, around: BlockInputs, memory: FirstFrameKVCache) -> Tensor:  # type: ignore[override]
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
    """A transformer that denoises action chunks, attending to the video expert's KV caches."""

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

    def read(self, video_layers: list[FirstFrameKVCache]) -> list[FirstFrameKVCache]:
        """Returns a KV cache for each of its layers: one video layer's, or a learned mix of all."""
        if self.fusion is None:  # evenly over the depth, and the last reads the last
            count, own = len(video_layers), len(self.blocks)
            return [video_layers[((layer + 1) * count - 1) // own] for layer in range(own)]
        shares = self.fusion.softmax(-1).transpose(0, 1)
        keys, values = (_mixed(parts, shares) for parts in zip(*video_layers, strict=True))
        return list(map(FirstFrameKVCache, keys, values))

    def forward(
        self,
        actions: Tensor,
        levels: Tensor,
        memories: list[FirstFrameKVCache],
        context: Tensor | None,
    ) -> Tensor:
        """Returns the flow output for noisy `actions` (B, N, S, channels).

        `levels` are (B, N), or (B, N, S) with one for each step.
        """
        x = self.input(actions.flatten(0, 1)).float()
        text = None
        if self.text_embedding:
            text = _for_each_chunk(self.text_embedding(context), len(x))
        steps = torch.arange(x.shape[1], device=x.device)
        rotation = rotation_1d(steps, self.head_size, pairs_neighbours=True)
        around = BlockInputs(
            self.time(levels.reshape(len(x), -1), None), rotation, text, None, None
        )
        for block, memory in zip(self.blocks, memories, strict=True):
            x = block(x, around, memory)
        with torch.autocast(x.device.type, enabled=False):  # bf16 would round to 1 part in 256
            return self.head(x).view_as(actions)


def _mixed(layers: tuple[Tensor, ...], shares: Tensor) -> Tensor:
    """Mixes L tensors (B, P, heads, size) by `shares` (heads, A, L) into (A, B, P, heads, size).

    It uses one product per sample: the gradient of a single one would keep few GPU cores busy.
    """
    stacked = torch.stack([layer.transpose(1, 2) for layer in layers], dim=2)
    mixed = (shares @ stacked.flatten(3)).unflatten(3, stacked.shape[3:])
    return mixed.permute(2, 0, 3, 1, 4).contiguous()


def _for_each_chunk(values: Tensor, chunks: int) -> Tensor:
    """Repeats (B, ...) to (B * N, ...)."""
    return values[:, None].expand(-1, chunks // len(values), *values.shape[1:]).flatten(0, 1)
