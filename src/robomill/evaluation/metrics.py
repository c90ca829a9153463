"""Computes and accumulates the metrics of generated frames.

Conditioning frames and the padding of a window never count.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from robomill.config.evaluation import MetricsConfig
from robomill.config.samples import ClipConfig
from robomill.models.base import Batch, Role
from robomill.models.encoders.codec import PICTURES

Distance = Callable[[Tensor, Tensor], Tensor]
PIXELS_AT_ONCE = 2**22
PIXELS_IN_CACHE = 2**15  # a CPU takes several times as long a pixel for SSIM's larger arrays
SSIM_WINDOW = 11
SSIM_SIGMA = 1.5
Within = dict[str, Tensor]
"""By stream, a mask over samples x frames, or steps. It is true of a sample's first ones."""


class MetricAccumulator:
    """Accumulates PSNR, SSIM, LPIPS and MSE for one model or baseline."""

    def __init__(
        self, roles: Mapping[str, Role], metrics: MetricsConfig, lpips: Distance | None
    ) -> None:
        self._masks = {key: role.generated for key, role in roles.items() if role.generated.any()}
        self._distances = {"psnr": squared_error, "ssim": ssim, "lpips": lpips}
        self._cells: dict[tuple[str, str, int | None], int] = {}  # (stream, metric, view): row
        for key, mask in self._masks.items():
            cells: list[tuple[str, int | None]] = [(f"{key}_mse", None)]
            if key in PICTURES:
                chosen = metrics.by_name(len(mask)).items()
                cells = [(name, v) for name, views in chosen for v in views if mask[v].any()]
            for metric, view in cells:
                self._cells[key, metric, view] = len(self._cells)
        self.sums = torch.zeros(len(self._cells), 2, dtype=torch.float64)
        """A total and a count in each row. Those of several ranks add up."""

    def add(self, guesses: Batch, truth: Batch, within: Within) -> list[tuple[str, list[Tensor]]]:
        """Adds a batch of predictions. Streams that `guesses` lacks are skipped.

        Returns the values that it added: for each metric and view, a tensor for each sample.
        """
        added = []
        for (key, metric, view), row in self._cells.items():
            if key in guesses:
                guess, real = guesses[key], truth[key].to(guesses[key].device)
                values, counts = self._measure(key, metric, view, guess, real, within[key])
                self.sums[row] += self.sums.new_tensor([values.double().sum().item(), len(values)])
                added.append((metric, list(values.split(counts.sum(1).tolist()))))
        return added

    def figures(self, view: int | None = None) -> dict[str, Any]:
        """Returns each metric's mean for one view, or pooled over all scored views if None."""
        pooled: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for (_, metric, own), row in self._cells.items():
            if view in (None, own) and self.sums[row, 1]:
                pooled[metric] += self.sums[row]
        means = {metric: float(total / count) for metric, (total, count) in pooled.items()}
        return means | ({"psnr": psnr(means["psnr"])} if "psnr" in means else {})

    def _measure(
        self, key: str, metric: str, view: int | None, guess: Tensor, real: Tensor, within: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns a value for each frame or step that counts, and the (B, T) mask of those."""
        if view is None:
            errors = (guess - real).square().movedim(3 if key == "rays" else 1, 1)
            return errors.flatten(2).mean(2)[within], within
        distance, generated = self._distances[metric], self._masks[key][view]
        assert distance
        frames = slice(len(generated))  # roles may end before the window does
        counts = generated & within[:, frames]
        if not counts.any():
            return torch.zeros(0), counts
        lot = max(PIXELS_AT_ONCE // real.shape[3:5].numel(), 1)
        lots = (clips[:, view, frames][counts].split(lot) for clips in (guess, real))
        return torch.cat([distance(a / 255, b / 255) for a, b in zip(*lots, strict=True)]), counts


def squared_error(a: Tensor, b: Tensor) -> Tensor:
    """Returns the mean squared error of each image in two N x H x W x 3 batches."""
    return (a - b).square().mean((1, 2, 3))


def psnr(error: float) -> float | None:
    """Converts an MSE of values in [0, 1] to decibels. None stands for infinity.

    Pool errors before converting, since a mean of decibels favors stillness.
    """
    return -10 * math.log10(error) if error else None


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Returns Wang et al.'s SSIM, with a Gaussian window, for N x H x W x 3 images in [0, 1]."""
    lot = max(PIXELS_IN_CACHE // a.shape[1:3].numel(), 1) if a.is_cpu else len(a)
    return torch.cat(list(map(_ssim_by_pixel, a.split(lot), b.split(lot)))).mean((1, 2, 3))


def _ssim_by_pixel(a: Tensor, b: Tensor) -> Tensor:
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
    return (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))


def within_episodes(batch: Batch, clip: ClipConfig) -> Within:
    """Returns each stream's mask of the frames or steps that are not padding."""
    window = clip.window
    frames = torch.tensor(window.offsets.frames)
    rows = dict.fromkeys(PICTURES, frames) | {
        "actions": torch.arange(window.action_steps),
        "rays": frames[:: clip.codec.time_stride],
    }
    lengths = batch.get("length", torch.full_like(batch["seed"], window.rows))
    return {key: own < lengths[:, None] for key, own in rows.items()}
