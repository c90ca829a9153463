"""Keys for the weights that a training starts from."""

from dataclasses import field
from typing import Literal

from robomill.config.base import Name, section

RANDOM, PUBLISHED = "random", "published"
StartKind = Literal["random", "published", "trained"]
Averaging = Literal["ema", "live"]


@section
class TrainedSource:
    """Names a model that robomill has trained, or is to train first."""

    source: Name | None = None
    """An experiment, a run's id, a path, `s3://` or a Hub repository."""
    revision: str = "main"
    """On the Hub."""
    overrides: list[str] = field(default_factory=list)
    """For an experiment."""


@section
class InitConfig(TrainedSource):
    """Its source may also be RANDOM or PUBLISHED. By default it is the latter, if there are any."""

    weights: Averaging | None = None
    """Of a run or a checkpoint; by default the averaged ones, if it kept any."""
    normalizer: Literal["keep", "refit"] | None = None
    """By default the statistics that the weights were trained with, if they have any."""
