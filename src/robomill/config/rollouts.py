"""Keys for running a policy in closed loop, in a simulator."""

from dataclasses import field
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from robomill.config.base import Name, section, unhashed


@section
class SelectConfig:
    """The episodes on which a checkpoint is chosen."""

    episodes: PositiveInt | None = None
    """Without any, the target's checkpoint is taken."""
    first_seed: NonNegativeInt = 200_000

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + (self.episodes or 0))


@section
class LoopConfig:
    """How a policy meets an environment."""

    key: ClassVar[str] = "rollouts"

    environment: Name | None = None
    """`pusht`, `gymnasium` or the dotted name of an adapter. Without one there are no rollouts."""
    options: dict[str, Any] = field(default_factory=dict)
    """The adapter's keyword arguments."""
    cameras: list[Name] | None = None
    """The environment's camera for each of the model's; by default by name, or else in order."""
    task: str | None = None
    """One of the dataset's texts; by default its only one."""
    execute: PositiveInt | None = None
    """Actions of each chunk that are carried out before the next is planned; by default all."""
    max_steps: PositiveInt | None = None
    """By default the environment's."""
    batch_size: PositiveInt = unhashed(128)
    """Episodes that are under way at once."""

    @property
    def name(self) -> str:
        return f"rollouts.environment={self.environment}"


@section
class RolloutsConfig(LoopConfig):
    episodes: PositiveInt = 500
    first_seed: NonNegativeInt = 100_000
    videos: NonNegativeInt = 3
    """Of successes, and as many of failures."""
    select: SelectConfig = field(default_factory=SelectConfig)
    cpus: PositiveInt = unhashed(16)

    def __post_init__(self) -> None:
        own, other = self.seeds, self.select.seeds
        if max(own.start, other.start) < min(own.stop, other.stop):
            raise ValueError(
                f"rollouts.select.first_seed={other.start}: the seeds {other.start} to {other[-1]} "
                f"overlap those that are reported, {own.start} to {own[-1]}, which would flatter "
                f"the chosen checkpoint. Use rollouts.select.first_seed={own.stop}."
            )

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.episodes)


@section
class Candidates:
    """The keys that decide which checkpoints a training leaves to choose from."""

    checkpoint_every: PositiveInt
    checkpoint_unit: Literal["steps", "epochs"]
    keep_last: PositiveInt | None
    keep_every: PositiveInt | None

    def steps(self, target: int, steps_per_epoch: int) -> list[int]:
        every = self.checkpoint_every * (steps_per_epoch if self.checkpoint_unit == "epochs" else 1)
        scheduled = [*range(every, target, every), target]
        last = scheduled[-self.keep_last :] if self.keep_last else scheduled
        lasting = [step for step in scheduled if self.keep_every and step % self.keep_every == 0]
        return sorted({*lasting, *last})
