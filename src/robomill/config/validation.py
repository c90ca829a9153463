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
    """Conditions, as in `filter.where`."""
    prompt: str | None = None
    """The whole prompt of every sample; `captions.template` does not apply."""
    episodes: PositiveInt | None = None
    """At most so many, spread evenly over those that match."""
    windows: Literal["spread", "first"] = "spread"
    """Samples are spread over all windows, or over each episode's first."""
    tasks: Tasks | None = None
    """In place of `sampling.tasks`."""

    def sampling(self, usual: SamplingConfig) -> SamplingConfig:
        return replace(usual, tasks=self.tasks or usual.tasks)


@section
class MetricsConfig:
    psnr: Views = "all"
    """The views that it is measured on in training."""
    ssim: Views = "all"
    """The views that it is measured on in training."""
    lpips: Views = field(default_factory=list)
    """The views that it is measured on, in evaluation too. It needs the `lpips` extra."""

    def by_name(self, views: int) -> dict[str, Sequence[int]]:
        return {name: range(views) if own == "all" else own for name, own in asdict(self).items()}


def _or_all_held_out(sets: dict[str, ValidationSet]) -> dict[str, ValidationSet]:
    return sets or {"val": ValidationSet()}


@section
class ValidationConfig:
    every: PositiveInt = 500
    """Steps between validations. The last step is validated too."""
    first_step: PositiveInt | None = None
    """The step of an early one, so that a validation that cannot work fails at once."""
    loss_samples: NonNegativeInt = 128
    """Windows for `val_loss`, with tasks drawn as in training. 0 turns it off."""
    clips: NonNegativeInt = 8
    """Sampled and scored, of each set. 0 turns it off."""
    steps: PositiveInt | None = None
    """In place of `sampling.steps`."""
    videos: NonNegativeInt = 2
    """How many of each set's clips are filmed."""
    training_videos_every: PositiveInt | None = None
    """Steps between videos of as many training samples, as the model got them."""
    first_samples: NonNegativeInt = 0
    """How many samples of the first step are shown so, with their text, in the report."""
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    lpips_trunk: Pretrained
    """The VGG-16 under LPIPS."""
    sets: Annotated[
        dict[FileName, ValidationSet],
        BeforeValidator(without_nulls),
        AfterValidator(_or_all_held_out),
    ] = field(default_factory=lambda: _or_all_held_out({}))
    """Subsets of the held-out episodes, by name. They serve evaluation too. By default `val` has
    all."""

    @property
    def shows_training(self) -> bool:
        return bool(self.training_videos_every or self.first_samples)
