"""Keys for the held-out samples on which a training is watched."""

from collections.abc import Sequence
from dataclasses import asdict, field, replace
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from robomill.config.attributes import Where, without_nulls
from robomill.config.base import section
from robomill.config.features import Pretrained
from robomill.config.sampling import SamplingConfig, Tasks

FileName = Annotated[str, Field(pattern=r"^\w[\w-]{0,63}$")]
Views = Annotated[list[NonNegativeInt], AfterValidator(lambda v: sorted(set(v)))] | Literal["all"]


@section
class ValidationSet:
    where: Where = field(default_factory=dict)
    prompt: str | None = None
    """Stands in for every episode's own."""
    episodes: PositiveInt | None = None
    """At most so many, spread evenly over those that match."""
    windows: Literal["spread", "first"] = "spread"
    """All windows of an episode are on offer, or just its first."""
    tasks: Tasks | None = None
    """In place of `sampling.tasks`."""

    def sampling(self, usual: SamplingConfig) -> SamplingConfig:
        return replace(usual, tasks=self.tasks or usual.tasks)


@section
class MetricsConfig:
    """The views that each is measured on."""

    psnr: Views = "all"
    ssim: Views = "all"
    lpips: Views = field(default_factory=list)

    def by_name(self, views: int) -> dict[str, Sequence[int]]:
        return {name: range(views) if own == "all" else own for name, own in asdict(self).items()}


def _or_all_held_out(sets: dict[str, ValidationSet]) -> dict[str, ValidationSet]:
    return sets or {"val": ValidationSet()}


@section
class ValidationConfig:
    """No run's id depends on it. Evaluation shares the sets, and LPIPS."""

    every: PositiveInt = 500
    first_step: PositiveInt | None = None
    """An early one, so that a validation that cannot work fails at once."""
    loss_samples: NonNegativeInt = 128
    clips: NonNegativeInt = 8
    """Sampled and scored, of each set."""
    steps: PositiveInt | None = None
    """In place of `sampling.steps`."""
    videos: NonNegativeInt = 2
    """Of each set's clips."""
    training_videos_every: PositiveInt | None = None
    first_samples: NonNegativeInt = 0
    """Of the first step, which are drawn as they were given to the model."""
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    lpips_trunk: Pretrained
    sets: Annotated[
        dict[FileName, ValidationSet],
        BeforeValidator(without_nulls),
        AfterValidator(_or_all_held_out),
    ] = field(default_factory=lambda: _or_all_held_out({}))

    @property
    def shows_training(self) -> bool:
        return bool(self.training_videos_every or self.first_samples)
