"""PSNR and SSIM of uint8 video, on the video's own device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SSIM_WINDOW = 11
SSIM_SIGMA = 1.5


@dataclass
class Score:
    """Sums over frames. PSNR is that of the pooled error: a mean of decibels favours stillness."""

    squared_error: float = 0.0
    similarity: float = 0.0
    frames: int = 0

    def add(self, prediction: Tensor, truth: Tensor) -> None:
        """Both are (..., H, W, 3)."""
        for guess, real in zip(prediction, truth, strict=True):
            a, b = (clip.reshape(-1, *clip.shape[-3:]).float() / 255 for clip in (guess, real))
            self.squared_error += (a - b).square().mean((1, 2, 3)).sum().item()
            self.similarity += ssim(a, b).sum().item()
            self.frames += len(a)

    @property
    def psnr(self) -> float | None:
        """None stands for infinity, which JSON lacks."""
        return -10 * math.log10(self.squared_error / self.frames) if self.squared_error else None

    @property
    def ssim(self) -> float:
        return self.similarity / self.frames


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Wang et al.'s index, with a Gaussian window, of (N, H, W, 3) in [0, 1]: (N,)."""
    size = min(SSIM_WINDOW, *a.shape[1:3])
    weights = torch.signal.windows.gaussian(size, std=SSIM_SIGMA, device=a.device).double()
    weights /= weights.sum()

    def local_mean(values: Tensor) -> Tensor:
        return (values.unfold(1, size, 1) @ weights).unfold(2, size, 1) @ weights

    # In float64: the variances of flat regions are small differences of large numbers.
    a, b = a.double(), b.double()
    mean_a, mean_b = local_mean(a), local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance = local_mean(a * b) - product
    variances = local_mean(a**2 + b**2) - squares
    c1, c2 = 0.01**2, 0.03**2
    index = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return index.mean((1, 2, 3))
