"""Keys for feeding a world model its own frames."""

from dataclasses import field
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from robomill.config.base import Name, section, unhashed
from robomill.config.init import TrainedSource


@section
class HorizonConfig:
    frames: PositiveInt | None = None
    """How many are generated in a row, after the given ones. Without it there is no such step."""
    clips: Annotated[int, Field(ge=2)] = 256
    """Spread evenly over all stretches of that length in the held-out episodes."""
    videos: NonNegativeInt = 3
    """How many of those are filmed."""
    batch_size: PositiveInt | None = unhashed(None)
    """Clips in one pass; by default `evaluate.batch_size`."""


@section
class DreamConfig:
    key: ClassVar[str] = "dream"

    world: TrainedSource = field(default_factory=TrainedSource)
    """An experiment or an export; `dream.world=X` sets its source. Without one there is no
    dream."""
    judge: Name | None = None
    """`pusht`, or the dotted name of a judge."""
    checkpoints: Literal["target", "all"] = "target"
    """`all` is the scheduled ones that are kept."""
    episodes: PositiveInt = 200
    """For each checkpoint, from the same starts and with the same noise."""
    videos: NonNegativeInt = 1
    """How many of each checkpoint's first episodes are filmed."""
    batch_size: PositiveInt = unhashed(256)
    """Episodes that are under way at once."""

    # These follow `rollouts`, so that both loops play alike.
    task: str | None = None
    """For each of the two models that reads text; by default `rollouts.task`."""
    execute: PositiveInt | None = None
    """Actions of each chunk that are carried out; by default `rollouts.execute`."""
    max_steps: PositiveInt | None = None
    """An episode's limit; by default `rollouts.max_steps`, or else the judge's."""
    cameras: list[Name] | None = None
    """The world's camera for each of the policy's; by default by name, or else in order."""

    @property
    def name(self) -> str:
        return f"dream.world with dream.judge={self.judge}"
