"""The interface of a user's own metric, and the averaging of its values."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any, ClassVar, Literal

from numpy.typing import NDArray

from robomill.config.class_lookup import find_class
from robomill.utils.errors import ConfigError, RobomillError, format_list


class Metric(ABC):
    """Scores one prediction against the recording. `evaluate.metrics` names it."""

    version: ClassVar[int]
    """Increment it whenever the same prediction would get another score."""
    stream: ClassVar[Literal["actions", "video"]]
    """What it scores."""

    @abstractmethod
    def measure(self, predicted: NDArray[Any], recorded: NDArray[Any]) -> float:
        """Returns one clip's score. Padding and conditioning frames are left out of both arrays.

        Actions are (steps, channels) in the robot's units. Video is uint8 (T, H, W, 3), and each
        camera is measured by itself.
        """


def find_metric(name: str) -> type[Metric]:
    """Returns the class that an entry of `evaluate.metrics` names."""
    metric: type[Metric] = find_class("evaluate.metrics", name, Metric)
    if getattr(metric, "stream", None) not in ("actions", "video"):
        raise ConfigError(f'evaluate.metrics={name} needs `stream = "actions"` or `"video"`.')
    return metric


def require_generated(names: Iterable[str], generated: Collection[str]) -> None:
    """Raises if a metric scores a stream that no validation set generates."""
    for name in names:
        if (stream := find_metric(name).stream) not in generated:
            raise ConfigError(
                f"evaluate.metrics={name} scores {stream}, and the model generates only "
                f"{format_list(sorted(generated))}."
            )


class CustomScores:
    """Collects the values of the user's metrics, for the model and for each baseline."""

    def __init__(self, names: Iterable[str]) -> None:
        self._metrics = {name: find_metric(name)() for name in names}
        self._values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def scores(self, stream: str) -> bool:
        """Returns whether any metric scores this stream."""
        return any(metric.stream == stream for metric in self._metrics.values())

    def add(
        self, stream: str, method: str, predicted: NDArray[Any], recorded: NDArray[Any]
    ) -> dict[str, float]:
        """Measures one clip with each metric of its stream, and returns the values by metric."""
        values = {}
        for name, metric in self._metrics.items():
            if metric.stream == stream and len(recorded):
                value = float(metric.measure(predicted.copy(), recorded.copy()))
                if not math.isfinite(value):
                    raise RobomillError(f"evaluate.metrics={name} gave {value} for {method}.")
                self._values[name][method].append(value)
                values[name] = value
        return values

    def means(self) -> dict[str, dict[str, float]]:
        """Returns the mean over clips, by metric and then by method."""
        return {
            name: {method: fmean(values) for method, values in by_method.items()}
            for name, by_method in self._values.items()
        }
