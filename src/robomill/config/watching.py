"""Keys for keeping and watching a run. None of them can change its result."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from robomill.config.base import section
from robomill.config.cluster import Text


@section
class CheckpointsConfig:
    keep_last: PositiveInt | None = None
    """How many of those at `train.checkpoint_every`; by default all."""
    keep_every: PositiveInt | None = None
    """Those at multiples of this step are kept as well."""
    trial_step: PositiveInt | None = 5
    """The step of an early save, so that a full disk shows at once."""
    mirror: Annotated[str, Field(pattern=r"^s3://[^/]+")] | None = None
    """`s3://bucket/folder`, which gets a copy of each that is kept. It needs the `s3` extra."""

    def __post_init__(self) -> None:
        if self.keep_every and not self.keep_last:
            raise ValueError("checkpoints.keep_every acts only with checkpoints.keep_last.")


@section
class MonitorConfig:
    ranks: Annotated[list[NonNegativeInt], Field(min_length=1)] = field(default_factory=lambda: [0])
    """Those that write snapshots and traces."""
    snapshot_every: PositiveInt | None = None
    """Steps between snapshots of the GPU's allocator. They have stack traces, which cost time."""
    profile_every: PositiveInt | None = None
    """Steps between profiler traces of one step."""
    gc_every: PositiveInt | None = 1000
    """Steps between full garbage collections."""


@section
class WandbConfig:
    project: Text | None = None
    """With one, the figures, videos and config go there, as one run across resumes and targets."""
    entity: Text | None = None
    """The team or user that owns it."""
    mode: Literal["online", "offline"] = "online"
    """`offline` writes to the run's `wandb/`, for `wandb sync`. Only that mode is tested."""
