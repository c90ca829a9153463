"""The Wan transformer, with a first frame that sees only itself.

So that frame's keys and values, which are all that the actions read, are the same with or without
the frames after it. Shapes: B samples, C channels, T x H x W latents, P tokens of a frame.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from robomill.config.samples import ClipConfig
from robomill.config.wam_model import WamConfig
from robomill.models.layers.attention import attend
from robomill.models.layers.modulation import Surroundings
from robomill.models.layers.patches import from_tokens, to_tokens
from robomill.models.layers.positions import grid_positions, rotation_3d
from robomill.models.layers.transformer import Transformer
from robomill.models.layers.wan import WanBlock


class Memory(NamedTuple):
    """Of the first frame: (B, P, heads, head size)."""

    keys: Tensor
    values: Tensor


class VideoBlock(WanBlock):
    def forward(  # type: ignore[override]
        self, x: Tensor, around: Surroundings, first: int, undo_rope: bool
    ) -> tuple[Tensor, Memory]:
        """The `first` tokens are the first frame's."""
        normed, vectors = self.before_attention(x, around)
        q, unturned, v = self.self_attn.project(normed, normed)
        q, k = around.rotation.turn(q).to(v.dtype), around.rotation.turn(unturned).to(v.dtype)
        is_future = torch.arange(x.shape[1], device=x.device) >= first
        found = attend(q, k, v, is_future[:, None] | ~is_future if x.shape[1] > first else None)
        memory = Memory((unturned if undo_rope else k)[:, :first].to(v.dtype), v[:, :first])
        return self.after_attention(x, self.self_attn.o(found.flatten(2)), vectors, around), memory


class VideoExpert(Transformer):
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
    ) -> tuple[Tensor, list[Memory]]:
        """`latents` (B, 1, C, T, H, W) at noise `levels` (B, T), with any number of frames.

        Gives what `flow.predict` names, in the same shape, and each layer's memory.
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
        around = Surroundings(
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
    """A patch alone cannot tell where an edge lies as finely as overlapping ones can."""
    assert config.stem_width
    hidden = config.stem_width
    return nn.Sequential(
        nn.Conv2d(channels, hidden, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(hidden, hidden, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(hidden, config.width, config.patch + 2, config.patch, padding=1),
    )
