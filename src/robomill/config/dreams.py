"""Keys for feeding a world model its own frames."""

from dataclasses import field
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from robomill.config.base import Name, section, unhashed
from robomill.config.init import TrainedSource


@section
class HorizonConfig:
    frames: PositiveInt | None = None
    """How many are generated in a row. Without it there is no such step."""
    clips: Annotated[int, Field(ge=2)] = 256
    """At least two, since the control gives each clip another's actions."""
    videos: NonNegativeInt = 3
    batch_size: PositiveInt | None = unhashed(None)
    """By default that of evaluation."""


@section
class DreamConfig:
    key: ClassVar[str] = "dream"

    world: TrainedSource = field(default_factory=TrainedSource)
    """An experiment or an export. Without a source there is no dream."""
    judge: Name | None = None
    """`pusht`, or the dotted name of a judge."""
    checkpoints: Literal["target", "all"] = "target"
    episodes: PositiveInt = 200
    videos: NonNegativeInt = 1
    """Of each checkpoint."""
    batch_size: PositiveInt = unhashed(256)

    # Those that are not set are as in `rollouts`, so that both loops play alike.
    task: str | None = None
    execute: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    cameras: list[Name] | None = None
    """The world's camera for each of the policy's; by default by name, or else in order."""

    @property
    def name(self) -> str:
        return f"dream.world with dream.judge={self.judge}"
