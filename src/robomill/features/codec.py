"""What every video codec does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

PICTURES = {"video": "latents", "control_video": "control"}
"""A batch's keys for pictures, and for their latents."""
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Codec(nn.Module):
    """Causal: the latents of a clip's first frames do not depend on its later ones."""

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """uint8 (..., T, H, W, 3) to float32 (..., C, t, h, w), at about unit scale.

        A codec for which it pays follows autocast.
        """
        pixels = video.reshape(-1, *video.shape[-4:]).float().div_(127.5).sub_(1)
        latents = self._encode(pixels)
        return latents.reshape(*video.shape[:-4], *latents.shape[1:])

    def encode_batch(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """With latents in place of its pictures, if it has any."""
        return {
            PICTURES.get(k, k): self.encode(v) if k in PICTURES else v for k, v in batch.items()
        }

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        pixels = self._decode(latents.reshape(-1, *latents.shape[-4:]).float())
        video = ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
        return video.reshape(*latents.shape[:-4], *video.shape[1:])

    def speed_up(self, compiler: Compiler) -> None:
        """Compile what pays, for a training that encodes at every step."""

    def save(self, folder: Path) -> None:
        """Write what was fitted to the data. A published codec has nothing of the kind."""

    def _encode(self, pixels: Tensor) -> Tensor:
        """(N, T, H, W, 3) in [-1, 1] to (N, C, t, h, w)."""
        raise NotImplementedError

    def _decode(self, latents: Tensor) -> Tensor:
        raise NotImplementedError
