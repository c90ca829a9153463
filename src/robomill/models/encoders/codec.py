"""Defines the interface of a video codec, and the codecs that need no download."""

from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from robomill.config.model import FITTED_CODEC
from robomill.config.samples import ClipConfig, CodecShape
from robomill.models.base import Compiler
from robomill.utils.errors import RobomillError

PICTURES = {"video": "latents", "control_video": "control"}
"""Maps a batch's keys for frames to the keys of their latents."""
FAINTEST = 1e-6  # relative to the first channel's variance, so whitening cannot amplify rounding


class Codec(nn.Module):
    """Converts between video frames and latents.

    A codec is causal: the latents of a clip's first frames do not depend on its later ones.
    """

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """Encodes uint8 (..., T, H, W, 3) to float32 (..., C, t, h, w), at about unit scale.

        A codec that gains speed from autocast follows it.
        """
        pixels = video.reshape(-1, *video.shape[-4:]).float().div_(127.5).sub_(1)
        latents = self._encode(pixels)
        return latents.reshape(*video.shape[:-4], *latents.shape[1:])

    def encode_batch(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the batch with any frames replaced by latents, under the keys in `PICTURES`."""
        return {
            PICTURES.get(k, k): self.encode(v) if k in PICTURES else v for k, v in batch.items()
        }

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Decodes latents (..., C, t, h, w) to uint8 frames (..., T, H, W, 3).

        A codec that gains speed from autocast follows it.
        """
        pixels = self._decode(latents.reshape(-1, *latents.shape[-4:]).float())
        video = ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
        return video.reshape(*latents.shape[:-4], *video.shape[1:])

    def speed_up(self, compiler: Compiler) -> None:
        """Compiles the parts that gain from it, for a job that converts many clips."""

    def save(self, folder: Path) -> None:
        """Writes what was fitted to the data. A published codec writes nothing."""

    def _encode(self, pixels: Tensor) -> Tensor:
        """Maps (N, T, H, W, 3) in [-1, 1] to (N, C, t, h, w)."""
        raise NotImplementedError

    def _decode(self, latents: Tensor) -> Tensor:
        raise NotImplementedError


class Pixels(Codec):
    """The identity codec, whose latents are the RGB values in [-1, 1]."""

    def _encode(self, pixels: Tensor) -> Tensor:
        return pixels.movedim(-1, 1)

    def _decode(self, latents: Tensor) -> Tensor:
        return latents.movedim(1, -1)


class TiledCodec(Codec):
    """Tiles the cameras of (..., V, T, H, W, 3) into one image, and encodes it as a single view."""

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
    """Tiles (..., V, T, H, W, 3) into one view, or returns it unchanged without `clip.tiling`."""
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


class LinearCodec(Codec):
    """Keeps the principal components of space-time patches.

    Frame 0 is encoded as a group of identical frames, so all latent frames share one space.
    """

    def __init__(self, shape: CodecShape, mean: Tensor, basis: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.shape = shape
        self.mean = nn.Buffer(mean)  # (patch values,)
        self.basis = nn.Buffer(basis)  # (patch values, channels), orthonormal
        # With one scale for all channels, a squared error in latents is one in pixels.
        self.scale = nn.Buffer(scale)

    @classmethod
    def fit(
        cls, shape: CodecShape, clips: Iterable[Tensor], *, whiten: bool = False
    ) -> tuple["LinearCodec", float]:
        """Fits to batches of uint8 (N, T, H, W, 3). Also returns the share of variance kept."""
        size = 3 * shape.time_stride * shape.space_stride**2
        count, total = 0, torch.zeros(size, dtype=torch.float64)
        products = torch.zeros(size, size, dtype=torch.float64)
        for video in clips:
            # Sums of whole numbers are exact, so they do not depend on threads or their order.
            patches = _patches(video, shape).reshape(-1, size).double()
            count += len(patches)
            total += patches.sum(0)
            products += patches.T @ patches
        mean = total / count
        covariance = (products / count - mean.outer(mean)) / 127.5**2
        variances, directions = torch.linalg.eigh(covariance)
        kept = variances.flip(0)[: shape.channels]
        if kept[0] < 1e-9:
            raise RobomillError("The training frames are all one flat colour. Check the camera.")
        basis = directions.flip(1)[:, : shape.channels]
        basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
        scale = (kept.clamp(min=FAINTEST * kept[0]) if whiten else kept.mean()).sqrt()
        tensors = (mean / 127.5 - 1, basis.contiguous(), scale)
        return cls(shape, *(t.float() for t in tensors)), float(kept.sum() / variances.sum())

    @classmethod
    def load(cls, shape: CodecShape, folder: Path) -> "LinearCodec":
        """Reads a codec that `save` wrote to `folder`."""
        return cls(shape, **load_file(folder / FITTED_CODEC))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_file(self.state_dict(), folder / FITTED_CODEC)

    def _encode(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            latents = _patches(pixels, self.shape) @ self.basis - self.mean @ self.basis
        return (latents / self.scale).movedim(-1, 1)

    def _decode(self, latents: Tensor) -> Tensor:
        steps, side = self.shape.time_stride, self.shape.space_stride
        with torch.autocast(latents.device.type, enabled=False):
            patches = (latents.movedim(1, -1) * self.scale) @ self.basis.T + self.mean
        n, t, h, w, _ = patches.shape
        pixels = patches.view(n, t, h, w, steps, side, side, 3).permute(0, 1, 4, 2, 5, 3, 6, 7)
        pixels = pixels.reshape(n, t * steps, h * side, w * side, 3)
        return torch.cat([pixels[:, :steps].mean(1, keepdim=True), pixels[:, steps:]], dim=1)


def _patches(video: Tensor, shape: CodecShape) -> Tensor:
    """Cuts (N, T, H, W, 3) into (N, t, h, w, patch values)."""
    steps, side = shape.time_stride, shape.space_stride
    n, _, height, width, _ = video.shape
    video = torch.cat([video[:, :1].expand(-1, steps - 1, -1, -1, -1), video], dim=1)
    blocks = video.view(n, -1, steps, height // side, side, width // side, side * 3)
    return blocks.permute(0, 1, 3, 5, 2, 4, 6).flatten(4)
