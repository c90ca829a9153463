"""Codes all cameras as one picture."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from robomill.config.samples import ClipConfig
from robomill.features.codec import Codec, Compiler


class TiledCodec(Codec):
    """Takes (..., V, T, H, W, 3), and gives the latents of a single view."""

    def __init__(self, inner: Codec, clip: ClipConfig) -> None:
        super().__init__()
        self.inner = inner
        self._clip = clip

    def encode(self, video: Tensor) -> Tensor:
        return self.inner.encode(tiled(video, self._clip))

    def decode(self, latents: Tensor) -> Tensor:
        canvas = self.inner.decode(latents.squeeze(-5))
        count, height = len(self._clip.cameras), self._clip.frames.height
        if self._clip.tiling == "side_by_side":
            return torch.stack(canvas.chunk(count, dim=-2), dim=-5)
        row = canvas[..., height:, :, :]
        row = row.repeat_interleave(count - 1, -3).repeat_interleave(count - 1, -2)
        return torch.stack([canvas[..., :height, :, :], *row.chunk(count - 1, dim=-2)], dim=-5)

    def speed_up(self, compiler: Compiler) -> None:
        self.inner.speed_up(compiler)

    def save(self, folder: Path) -> None:
        self.inner.save(folder)


def tiled(video: Tensor, clip: ClipConfig) -> Tensor:
    """(..., V, T, H, W, 3) as the views that are coded."""
    if not clip.tiling:
        return video
    views = video.split(1, dim=-5)
    if clip.tiling == "side_by_side":
        return torch.cat(views, dim=-2)
    row = [_shrunk(view, len(views) - 1) for view in views[1:]]
    return torch.cat([views[0], torch.cat(row, dim=-2)], dim=-3)


def _shrunk(view: Tensor, factor: int) -> Tensor:
    means = F.avg_pool2d(view.flatten(0, -4).movedim(-1, 1).float(), factor)
    return means.round().byte().movedim(1, -1).unflatten(0, view.shape[:-3])
