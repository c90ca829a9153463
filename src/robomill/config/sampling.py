"""Keys for generating: in validation, in evaluation and from an export."""

from collections.abc import Iterator
from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import section
from robomill.config.tasks import Task
from robomill.errors import ConfigError

Tasks = Annotated[list[Task], Field(min_length=1)]
ONLY_FOR_WORLD_MODELS = ("guidance", "given_views", "generates", "given_noise", "cutoff")


@section
class SamplingConfig:
    steps: PositiveInt = 10
    """Of the solver."""
    solver: Literal["euler", "two_step"] = "euler"
    """`two_step` is Cosmos's, of second order at the same cost."""
    shift: PositiveFloat | None = None
    """As `model.flow.shift`, for `uniform` levels only; by default that of training."""
    guidance: Annotated[float, Field(ge=1)] = 1.0
    """Classifier-free guidance, for video models. 1 is none, and Cosmos's 7 is 8 here."""
    negative_prompt: str = ""
    """What guidance pushes away from. An empty one is what `train.dropped_text` says."""

    # What training leaves to chance.
    tasks: Tasks | None = None
    """A combination that training can draw. By default `world_model` if it is trained, or else the
    likeliest; and those of probability 1."""
    given_views: list[NonNegativeInt] = field(default_factory=lambda: [0])
    """Those that `dyn_view_synth` is given."""
    generates: Literal["video", "control"] = "video"
    """The stream that `cross_modal` generates."""
    given_noise: NonNegativeFloat | None = None
    """The standard deviation of noise on given frames; by default the lowest of training."""
    cutoff: NonNegativeFloat | None = None
    """Of structured noise; by default the mean of training."""

    def __post_init__(self) -> None:
        if self.negative_prompt and self.guidance == 1:
            raise ValueError(
                "sampling.negative_prompt acts only with sampling.guidance above 1. "
                "Raise that, or pass sampling.negative_prompt= to empty it."
            )


def require_policy_sampling(ways: list[SamplingConfig], also: Task | None) -> None:
    """For a model that is a policy, and can answer one more task beside that, or none."""

    def faults(way: SamplingConfig) -> Iterator[str]:
        if way.tasks and set(way.tasks) - {also} != {"policy"}:
            other = f", or [policy, {also}]" if also else ""
            yield f"Sampling asks for {way.tasks}. This model answers [policy]{other}."
        for key in ONLY_FOR_WORLD_MODELS:
            if getattr(way, key) != getattr(SamplingConfig(), key):
                yield f"sampling.{key} does not act on this model."

    if found := dict.fromkeys(fault for way in ways for fault in faults(way)):
        raise ConfigError("\n".join(found))
