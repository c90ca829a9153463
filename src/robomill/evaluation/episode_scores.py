"""Collects each episode's share of the scores, from which the reports compute their intervals."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any


class EpisodeScores:
    """Adds up each metric's values by episode, for the model and for each baseline."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str, str], tuple[float, int]] = defaultdict(lambda: (0.0, 0))

    def add(self, episode: int, metric: str, maker: str, total: float, count: int = 1) -> None:
        """Adds the sum of `count` values. Those of `psnr` are squared errors, not decibels."""
        earlier_total, earlier_count = self._sums[episode, metric, maker]
        self._sums[episode, metric, maker] = earlier_total + total, earlier_count + count

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields a table row for each episode, metric and method that has a value."""
        for (episode, metric, maker), (total, count) in sorted(self._sums.items()):
            if count:
                yield {
                    "episode": episode,
                    "metric": "pixel_mse" if metric == "psnr" else metric,
                    "maker": maker,
                    "mean": total / count,
                    "count": count,
                }
