"""Keys for keeping and watching a run. None of them can change its result."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from robomill.config.base import section
from robomill.config.cluster import Text


@section
class CheckpointsConfig:
    keep_last: PositiveInt | None = None
    """By default all scheduled checkpoints are kept."""
    keep_every: PositiveInt | None = None
    """Those at multiples of this step are kept as well."""
    trial_step: PositiveInt | None = 5
    """An early save, so that one that cannot work fails before there is much to lose."""
    mirror: Annotated[str, Field(pattern=r"^s3://[^/]+")] | None = None

    def __post_init__(self) -> None:
        if self.keep_every and not self.keep_last:
            raise ValueError("checkpoints.keep_every acts only with checkpoints.keep_last.")


@section
class MonitorConfig:
    ranks: Annotated[list[NonNegativeInt], Field(min_length=1)] = field(default_factory=lambda: [0])
    """Those that write snapshots and traces."""
    snapshot_every: PositiveInt | None = None
    profile_every: PositiveInt | None = None
    gc_every: PositiveInt | None = 1000


@section
class WandbConfig:
    project: Text | None = None
    """Nothing goes to W&B without one."""
    entity: Text | None = None
    mode: Literal["online", "offline"] = "online"
