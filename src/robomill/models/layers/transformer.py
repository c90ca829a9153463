"""One diffusion transformer for any number of views, with Wan's blocks or Cosmos's.

The tokens of all views are joined in one sequence. Shapes: B samples, V views, T frames,
P tokens of a frame, D width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from robomill.models.layers.attention import TokenSplit
from robomill.models.layers.blocks import (
    BlockInputs,
    CosmosBlock,
    CosmosHead,
    CosmosTime,
    NoImage,
    TimestepEmbedding,
    WanBlock,
    WanHead,
    WanTime,
    mlp,
)
from robomill.models.layers.embeddings import Text, rotation_3d
from robomill.models.layers.precision import as_autocast
from robomill.models.video.config import VideoModelConfig

WAN, COSMOS = (WanTime, WanBlock, WanHead), (CosmosTime, CosmosBlock, CosmosHead)
PARTS = {"wan": WAN, "wan_control": WAN, "cosmos": COSMOS}


class ExtraTokens(NamedTuple):
    """Tokens that belong to no view, such as actions."""

    tokens: Tensor
    """(B, S, D)"""
    positions: Tensor
    """(S, 3), as frame, row and column."""
    level: Tensor
    """Their noise level, (B,)."""


class Transformer(nn.Module):
    """A diffusion transformer. With one view and no extra tokens, it is the published model."""

    def __init__(
        self,
        config: VideoModelConfig,
        *,
        in_channels: int,
        out_channels: int,
        text_channels: int | None,
        views: int = 1,
        extra_channels: int | None = None,
        block: type[WanBlock] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.context_ranks: ProcessGroup | None = None
        self.is_wan = config.backbone != "cosmos"
        width, (time, usual_block, head) = config.width, PARTS[config.backbone]
        own = range(views if config.view_projections else 1)
        self.inputs = nn.ModuleList(nn.Linear(in_channels, width, self.is_wan) for _ in own)
        self.times = nn.ModuleList(
            time(config) for _ in range(views if config.view_timesteps else 1)
        )
        self.view_embeddings = nn.ParameterList(  # view 0 has none
            config.view_embedding_std * torch.randn(width) for _ in range(views - 1)
        )
        self.text_embedding: nn.Module = nn.Identity()
        if text_channels and self.is_wan:
            self.text_embedding = mlp(text_channels, width, width, nn.GELU("tanh"))
        self.no_image = NoImage(width) if config.backbone == "wan_control" else None
        self.blocks = nn.ModuleList(
            (block or usual_block)(config, text_channels) for _ in range(config.layers)
        )
        self.heads = nn.ModuleList(head(config, out_channels) for _ in own)
        self.extra_head = head(config, extra_channels) if extra_channels else None

    @property
    def condition_width(self) -> int:
        """Returns the number of channels that `frame_condition` must have."""
        return int(self.times[0].condition_width)  # type: ignore[arg-type]

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        levels: Tensor,
        text: Text | None,
        *,
        frame_condition: Tensor | None = None,
        token_condition: Tensor | float = 0,
        extra: ExtraTokens | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the outputs for the views, and for the `extra` tokens if there are any.

        `tokens` is (B, V, T * P, in channels), with noise `levels` (B, V, T) in 0..1. All views
        share `positions` (T * P, 3) and both conditions. `frame_condition` (B, T, condition width)
        is added to the timestep embedding, and `token_condition` (B, T * P, D) to the embedded
        tokens.
        """
        views = range(tokens.shape[1])
        parts = [
            _of(self.inputs, view)(tokens[:, view]).float() + token_condition for view in views
        ]
        for view, embedding in enumerate(self.view_embeddings, start=1):
            parts[view] = parts[view] + embedding
        times = [_of(self.times, view)(levels[:, view], frame_condition) for view in views]
        places = [positions] * len(views)
        if extra:  # padded to whole groups of a frame's size
            size, count = len(positions) // levels.shape[2], len(extra.positions)
            padding = (0, 0, 0, -count % size)
            parts.append(F.pad(extra.tokens, padding))
            places.append(F.pad(extra.positions, padding))
            times.append(self.times[0](extra.level[:, None].expand(-1, -(-count // size)), None))
        joined = TimestepEmbedding(*(torch.cat(each, dim=1) for each in zip(*times, strict=True)))
        x = self._attend(torch.cat(parts, dim=1), torch.cat(places), joined, text)
        hidden = x.split([len(each) for each in places], dim=1)
        output = torch.stack([_of(self.heads, v)(hidden[v], times[v]) for v in views], dim=1)
        if extra and self.extra_head:
            return output, self.extra_head(hidden[-1], times[-1])[:, :count]
        return output, None

    def _attend(
        self, x: Tensor, positions: Tensor, time: TimestepEmbedding, text: Text | None
    ) -> Tensor:
        config, split = self.config, None
        if self.context_ranks:
            split = TokenSplit.of(self.context_ranks, len(positions), time.embedding.shape[1])
            x, positions = split.own(x), split.own(positions[None])[0]
        head_size = config.width // config.heads
        around = BlockInputs(
            time,
            rotation_3d(positions, head_size, config.rope_scale, pairs_neighbours=self.is_wan),
            text=None if text is None else self.text_embedding(text.tokens.float()),
            image=self.no_image(x) if self.no_image else None,
            split=split,
            text_bias=None if text is None else text.bias,
        )
        x = x if config.fp32_stream else as_autocast(x)
        for block in self.blocks:
            x = block(x, around)
        x = x.float()
        return split.all(x) if split else x


def _of(modules: nn.ModuleList, view: int) -> nn.Module:
    """Returns a view's own module, or the one that all views share."""
    return modules[view % len(modules)]
