"""Adds up the scores of what was generated, view by view."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from robomill.config.validation import MetricsConfig
from robomill.features.codec import PICTURES
from robomill.models.model import Batch, Role
from robomill.scoring.metrics import psnr, squared_error, ssim
from robomill.scoring.padding import Within

Distance = Callable[[Tensor, Tensor], Tensor]
PIXELS_AT_ONCE = 2**22


class Board:
    """Of one source of guesses. Only what is generated counts, and no padding."""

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

    def add(self, guesses: Batch, truth: Batch, within: Within) -> None:
        for (key, metric, view), row in self._cells.items():
            if key in guesses:
                guess, real = guesses[key], truth[key].to(guesses[key].device)
                values = self._measure(key, metric, view, guess, real, within[key])
                self.sums[row] += self.sums.new_tensor([values.double().sum().item(), len(values)])

    def figures(self, view: int | None = None) -> dict[str, Any]:
        """By metric: of one view, or pooled over all that are scored."""
        pooled: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for (_, metric, own), row in self._cells.items():
            if view in (None, own) and self.sums[row, 1]:
                pooled[metric] += self.sums[row]
        means = {metric: float(total / count) for metric, (total, count) in pooled.items()}
        return means | ({"psnr": psnr(means["psnr"])} if "psnr" in means else {})

    def _measure(
        self, key: str, metric: str, view: int | None, guess: Tensor, real: Tensor, within: Tensor
    ) -> Tensor:
        """A value for each frame or step that counts."""
        if view is None:
            errors = (guess - real).square().movedim(3 if key == "rays" else 1, 1)
            return errors.flatten(2).mean(2)[within]
        distance, generated = self._distances[metric], self._masks[key][view]
        assert distance
        frames = slice(len(generated))  # roles may end before the window does
        counts = generated & within[:, frames]
        if not counts.any():
            return torch.zeros(0)
        lot = max(PIXELS_AT_ONCE // real.shape[3:5].numel(), 1)
        lots = (clips[:, view, frames][counts].split(lot) for clips in (guess, real))
        return torch.cat([distance(a / 255, b / 255) for a, b in zip(*lots, strict=True)])
