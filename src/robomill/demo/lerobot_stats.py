"""The per-feature statistics of a LeRobot dataset, pooled one episode at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Stats:
    """Statistics of each dimension of a feature over `num_frames` frames."""

    num_frames: int
    minimum: NDArray[np.float64]
    maximum: NDArray[np.float64]
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]

    @classmethod
    def of_values(cls, values: NDArray[Any]) -> "Stats":
        """Summarize [frames] or [frames, width] numbers."""
        rows = values.reshape(len(values), -1).astype(np.float64)
        return cls(len(rows), rows.min(0), rows.max(0), rows.mean(0), rows.var(0))

    @classmethod
    def of_images(cls, images: NDArray[np.uint8]) -> "Stats":
        """Summarize [frames, height, width, 3] pictures as [3, 1, 1] values between 0 and 1."""
        # Histograms give exact figures without a floating-point copy of the episode.
        counts = np.stack([np.bincount(images[..., c].ravel(), minlength=256) for c in range(3)])
        shares = (counts / counts.sum(-1, keepdims=True)).reshape(3, 1, 1, 256)
        levels = np.arange(256) / 255
        mean = (shares * levels).sum(-1)
        return cls(
            num_frames=len(images),
            minimum=np.where(shares > 0, levels, 1).min(-1),
            maximum=np.where(shares > 0, levels, 0).max(-1),
            mean=mean,
            variance=(shares * (levels - mean[..., None]) ** 2).sum(-1),
        )

    def pooled_with(self, other: "Stats") -> "Stats":
        num_frames = self.num_frames + other.num_frames
        share = other.num_frames / num_frames
        shift = other.mean - self.mean
        return Stats(
            num_frames=num_frames,
            minimum=np.minimum(self.minimum, other.minimum),
            maximum=np.maximum(self.maximum, other.maximum),
            mean=self.mean + share * shift,
            variance=(1 - share) * (self.variance + share * shift**2) + share * other.variance,
        )

    def as_lists(self) -> dict[str, list[Any]]:
        return {
            "min": self.minimum.tolist(),
            "max": self.maximum.tolist(),
            "mean": self.mean.tolist(),
            "std": np.sqrt(self.variance).tolist(),
            "count": [self.num_frames],
        }
