"""Lays out the scores of one validation set as a table, with intervals and the best marked."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from robomill.evaluation.labels import (
    MAKERS,
    METRICS,
    WITHOUT_A_MODEL,
    MetricLabel,
    custom_metrics,
    metric,
)
from robomill.report.intervals import FEWEST_EPISODES, Interval, SetResamples

Key = TypeVar("Key", bound=Hashable)
CEILING = "codec"
"""Names the method that is not ranked, since it is given the frames that the others predict."""
TOO_FEW = (
    f"Fewer than {FEWEST_EPISODES} episodes were scored, which is too few for an interval, since "
    "the clips of one episode are not independent. Other episodes may give quite different scores."
)


def best_of(values: Mapping[Key, float], label: MetricLabel) -> list[Key]:
    """Returns the keys whose values show as the best one, or none if all show alike."""
    top = label.shown(max(values.values(), key=lambda value: label.sign * value, default=None))
    best = [key for key, value in values.items() if label.shown(value) == top]
    return best if len(best) < len(values) else []


def with_infinity(values: Mapping[Key, float | None]) -> dict[Key, float]:
    """Returns a metric's values as read from JSON, where null stands for infinity."""
    return {key: math.inf if value is None else value for key, value in values.items()}


class Cell(NamedTuple):
    """One value of a table."""

    value: float
    interval: Interval | None = None
    is_best: bool = False


@dataclass(frozen=True)
class ScoreTable:
    """Holds a column for each metric of a set, and the model's lead in the first one."""

    scores: Mapping[str, Any]
    """The set's entry in metrics.json."""
    resampled: SetResamples

    @property
    def ranked(self) -> list[str]:
        """The metrics that have a best value. A user's own do not say which way is better."""
        return [key for key in METRICS if key in self.scores]

    @property
    def metrics(self) -> list[str]:
        """The keys of the columns."""
        return self.ranked + custom_metrics(self.scores)

    @property
    def makers(self) -> list[str]:
        """The methods that have a row."""
        return [m for m in MAKERS if any(m in self.scores[key] for key in self.metrics)]

    @property
    def columns(self) -> dict[str, dict[str, Cell]]:
        """The cells, by metric and then by method."""
        return {key: self._column(key) for key in self.metrics}

    def _column(self, key: str) -> dict[str, Cell]:
        values, resampled = with_infinity(self.scores[key]), self.resampled.get(key, {})
        rivals = {maker: value for maker, value in values.items() if maker != CEILING}
        best = best_of(rivals, metric(key)) if key in self.ranked else []
        return {
            maker: Cell(value, resampled[maker].interval if resampled else None, maker in best)
            for maker, value in values.items()
        }

    def leads(self, key: str) -> dict[str, Cell]:
        """Returns by how much the model is better than each other method."""
        values, resampled = with_infinity(self.scores[key]), self.resampled.get(key, {})
        model, sign = values.pop("model"), metric(key).sign
        return {
            maker: Cell(
                sign * (model - value),
                resampled["model"].lead(resampled[maker], sign).interval if resampled else None,
            )
            for maker, value in values.items()
            if math.isfinite(model - value)
        }

    @property
    def doubts(self) -> list[str]:
        """Warnings of too few episodes, and of each lead that may be chance."""
        found = [] if self.resampled else [TOO_FEW]
        for key in self.ranked:
            unsure = [
                f"“{MAKERS[maker]}”"
                for maker, lead in self.leads(key).items()
                if maker in (*WITHOUT_A_MODEL, "shuffled_actions")
                if lead.interval and lead.interval[0] <= 0 < lead.value
            ]
            if unsure:
                found.append(
                    f"{metric(key).title}: the model's lead over {' and '.join(unsure)} may be "
                    "chance. Its 95% interval includes zero."
                )
        return found
