"""A codec that needs no download: the principal components of space-time patches."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from robomill.config.model import FITTED_CODEC
from robomill.config.samples import CodecShape
from robomill.errors import RobomillError
from robomill.features.codec import Codec

FAINTEST = 1e-6  # of the first channel's variance: whitening must not blow up rounding errors


class LinearCodec(Codec):
    """Frame 0 is coded as a still group of frames, so all latent frames share one space."""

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
        """The codec for batches of uint8 (N, T, H, W, 3), and the share of variance it keeps."""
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
        patches = (latents.movedim(1, -1) * self.scale) @ self.basis.T + self.mean
        n, t, h, w, _ = patches.shape
        pixels = patches.view(n, t, h, w, steps, side, side, 3).permute(0, 1, 4, 2, 5, 3, 6, 7)
        pixels = pixels.reshape(n, t * steps, h * side, w * side, 3)
        return torch.cat([pixels[:, :steps].mean(1, keepdim=True), pixels[:, steps:]], dim=1)


def _patches(video: Tensor, shape: CodecShape) -> Tensor:
    """(N, T, H, W, 3) to (N, t, h, w, patch values)."""
    steps, side = shape.time_stride, shape.space_stride
    n, _, height, width, _ = video.shape
    video = torch.cat([video[:, :1].expand(-1, steps - 1, -1, -1, -1), video], dim=1)
    blocks = video.view(n, -1, steps, height // side, side, width // side, side * 3)
    return blocks.permute(0, 1, 3, 5, 2, 4, 6).flatten(4)
