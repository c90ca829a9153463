"""Computes the 95% intervals of scores, by resampling whole episodes.

The clips of one episode share its scene, so they are not independent, and resampling clips would
give intervals that are too narrow.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from robomill.data.store.staged import Record, read_records

FEWEST_EPISODES = 5
RESAMPLES = 4000
Interval = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Resampled:
    """Holds a score's value in each resample of the episodes.

    Scores of the same episodes get the same resamples, so their differences are paired.
    """

    values: NDArray[np.float64]
    episodes: int

    @classmethod
    def mean(cls, scores: Sequence["Resampled"]) -> "Resampled":
        """Returns the mean of several runs' scores."""
        return cls(np.mean([own.values for own in scores], 0), min(own.episodes for own in scores))

    def lead(self, other: "Resampled", sign: int) -> "Resampled":
        """Returns by how much this score is better. `sign` is -1 where less is better."""
        with np.errstate(invalid="ignore"):  # both may be infinite, which is a tie
            lead = np.where(self.values == other.values, 0, sign * (self.values - other.values))
        return Resampled(lead, min(self.episodes, other.episodes))

    @property
    def interval(self) -> Interval:
        """The 95% interval. Plain percentiles are too narrow for few episodes, so the tails are
        moved out by as much as Student's t is wider than the normal distribution."""
        count = self.episodes
        tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.025))
        low, high = np.quantile(self.values, [tail, 1 - tail], method="nearest")
        return float(low), float(high)


SetResamples = dict[str, dict[str, Resampled]]
"""The scores of one validation set, by metric and then by method."""


def read_resampled(evaluation: Path) -> dict[str, SetResamples]:
    """Resamples an evaluation's scores, by set. Those from too few episodes are left out."""
    rows: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
    for row in read_records(evaluation / "episode_scores.parquet"):
        rows[row["set"], row["metric"], row["maker"]].append(row)
    found: dict[str, SetResamples] = defaultdict(dict)
    for (name, metric, maker), own in rows.items():
        if len(own) >= FEWEST_EPISODES:
            means, counts = (np.array([row[key] for row in own]) for key in ("mean", "count"))
            values = resampled_means(means, counts)
            if metric == "pixel_mse":
                with np.errstate(divide="ignore"):
                    metric, values = "psnr", -10 * np.log10(values)
            found[name].setdefault(metric, {})[maker] = Resampled(values, len(own))
    return found


def resampled_means(means: NDArray[np.float64], counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Returns the pooled mean of each resample, given each episode's mean of `counts` values."""
    random = np.random.RandomState(0)  # NumPy keeps this stream the same in every release
    totals, size = means * counts, len(means)
    parts = (random.randint(size, size=(RESAMPLES // 20, size)) for _ in range(20))  # for memory
    return np.concatenate([totals[drawn].sum(1) / counts[drawn].sum(1) for drawn in parts])
