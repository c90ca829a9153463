"""Keys for flow matching, for sampling, and for the streams that a video model generates."""

from collections.abc import Iterator
from dataclasses import asdict, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import Fraction, added, section
from robomill.utils.errors import ConfigError

Task = Literal[
    "forecast", "world_model", "policy", "inv_dyn", "dyn_view_synth", "cross_modal", "pose_est"
]
Probability = Annotated[float, Field(ge=0, le=1)]
Tasks = Annotated[list[Task], Field(min_length=1)]
ONLY_FOR_WORLD_MODELS = ("guidance", "given_views", "generates", "given_noise", "cutoff")


@section
class FlowConfig:
    """Configures the flow-matching objective and its noise levels."""

    predict: Literal["velocity", "clean"] = "velocity"
    """What the network predicts. A model whose width is close to its tokens' dimension cannot pass
    the noise through, and needs `clean`."""
    levels: Literal["uniform", "log_normal"] = "uniform"
    """The distribution of noise levels: `uniform` as in Wan, or `log_normal` as in Cosmos."""
    shift: PositiveFloat = 5.0
    """Multiplies the noise-to-signal ratio. Above 1, high noise levels are drawn more often."""
    shift_by_frames: bool = False
    """Also multiply the shift by the square root of the number of latent frames, since longer clips
    are easier to denoise."""
    weighting: Literal["plain", "edm", "bell"] = "plain"
    """The loss weighting. `plain` is the squared error of the prediction, and `edm` that of the
    clean sample times 1 + 1 / sigma². `bell` favors the middle noise levels."""
    loss_scale: PositiveFloat = 1.0
    """Multiplies the loss."""
    level_per_view: bool = False
    """Draw a noise level for each view, instead of one for the sample."""
    level_per_frame: bool = False
    """Draw a noise level for each latent frame."""
    given_level: Fraction | None = 0.0
    """The noise level that the model is told for conditioning frames. Null uses that of the noisy
    frames."""
    given_noise: tuple[Fraction, Fraction] = (0.0, 0.0)
    """The range of the standard deviation of the noise that is added to conditioning frames."""

    def __post_init__(self) -> None:
        if self.given_noise[0] > self.given_noise[1]:
            raise ValueError(f"model.flow.given_noise={list(self.given_noise)} must rise.")
        if self.weighting == "bell" and self.levels != "uniform":
            raise ValueError("model.flow.weighting=bell needs model.flow.levels=uniform.")


@section
class StructuredNoiseConfig:
    """Configures noise that keeps the clean video's phase at low frequencies."""

    mean_cutoff: Annotated[float, Field(gt=0)] = 10.0
    """The mean cutoff, in frequency bins. Each sample's cutoff is drawn from an exponential
    distribution."""
    channels: PositiveInt = 4
    """How many of the first latent channels get structured noise."""
    seed: NonNegativeInt = 0
    """The seed of the training samples' cutoffs."""


@section
class EnsembleConfig:
    """Configures temporal ensembling, which smooths a policy's actions."""

    every: PositiveInt
    """Steps between predictions. Each answer has this many actions, and each is the mean of all
    chunks that cover its step. Setting it turns ensembling on."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The nth oldest chunk has the weight exp(-decay * n). 0 weights all alike."""


@section
class SamplingConfig:
    """Configures how the model is sampled at inference."""

    steps: PositiveInt = 10
    """The number of solver steps."""
    solver: Literal["euler", "two_step"] = "euler"
    """The ODE solver. `two_step` is Cosmos's, which is second order at the same cost."""
    shift: PositiveFloat | None = None
    """As `model.flow.shift`, for `uniform` levels only; by default that of training."""
    guidance: Annotated[float, Field(ge=1)] = 1.0
    """The classifier-free guidance scale, for video models. 1 disables it; Cosmos's 7 is 8 here."""
    negative_prompt: str = ""
    """The negative prompt for guidance. If it is empty, `train.dropped_text` decides what is
    used."""
    ensemble: EnsembleConfig | None = added(None)
    """Temporal ensembling, for a policy in rollouts, in dreams and in an export."""
    prefix_guidance: NonNegativeFloat = added(0.0)
    """The largest weight with which pi0.5 or `model.head=flow` is guided to continue the actions
    under way, such as 5. That adds a backward pass to each solver step. With 0 they are
    inpainted."""

    # Training draws these at random, so sampling must choose them.
    tasks: Tasks | None = None
    """The tasks to sample, in a combination that training can draw. By default `world_model` if it
    is trained, or else the likeliest task, plus all tasks of probability 1."""
    given_views: list[NonNegativeInt] = field(default_factory=lambda: [0])
    """The views that `dyn_view_synth` is conditioned on."""
    generates: Literal["video", "control"] = "video"
    """The stream that `cross_modal` generates."""
    given_noise: NonNegativeFloat | None = None
    """The standard deviation of noise on conditioning frames; by default the lowest in training."""
    cutoff: NonNegativeFloat | None = None
    """The cutoff of structured noise; by default the mean in training."""

    def __post_init__(self) -> None:
        if self.negative_prompt and self.guidance == 1:
            raise ValueError(
                "sampling.negative_prompt acts only with sampling.guidance above 1. "
                "Raise that, or pass sampling.negative_prompt= to empty it."
            )

    def answered_steps(self, chunk: int) -> int:
        """Returns how many actions a prediction gives, if the model's chunk has `chunk`."""
        return self.ensemble.every if self.ensemble else chunk


def require_policy_sampling(ways: list[SamplingConfig], also: Task | None) -> None:
    """Raises unless the settings suit a policy, which may also support the task `also`."""

    def faults(way: SamplingConfig) -> Iterator[str]:
        if way.tasks and set(way.tasks) - {also} != {"policy"}:
            other = f", or [policy, {also}]" if also else ""
            yield f"Sampling asks for {way.tasks}. This model answers [policy]{other}."
        for key in ONLY_FOR_WORLD_MODELS:
            if getattr(way, key) != getattr(SamplingConfig(), key):
                yield f"sampling.{key} does not act on this model."

    if found := dict.fromkeys(fault for way in ways for fault in faults(way)):
        raise ConfigError("\n".join(found))


def require_room_for_delay(max_delay: int, chunk: int) -> None:
    """Raises unless a chunk can cover the longest delay, and then the wait for the next chunk."""
    if 2 * max_delay > chunk:
        raise ConfigError(
            f"model.max_delay={max_delay}: a chunk must last for two such delays, and has {chunk} "
            f"actions. Use {chunk // 2} or fewer, or lengthen it with the `window` keys."
        )


@section
class TasksConfig:
    """Holds the probability with which a training sample draws each task."""

    forecast: Probability = 1.0
    """Predicts the remaining frames from each view's first frames."""
    world_model: Probability = 0.0
    """Predicts the remaining frames from the first frames and the actions."""
    policy: Probability = 0.0
    """Predicts the actions from the first frames."""
    inv_dyn: Probability = 0.0
    """Predicts the actions from the whole video (inverse dynamics)."""
    dyn_view_synth: Probability = 0.0
    """Predicts some views from the others. It needs two views or more."""
    cross_modal: Probability = 0.0
    """Predicts the video from the control stream, or half the time the reverse. It needs
    `model.control`."""
    pose_est: Probability = 0.0
    """Predicts the camera rays from the whole video. It needs calibrated cameras."""

    def __post_init__(self) -> None:
        if not self.trained:
            raise ValueError("model.tasks are all 0. Give one a probability.")

    @property
    def trained(self) -> dict[str, float]:
        """The probabilities that are above 0, by task."""
        return {task: chance for task, chance in asdict(self).items() if chance}

    @property
    def always(self) -> list[str]:
        """The tasks with probability 1."""
        return [task for task, chance in self.trained.items() if chance == 1]

    @property
    def likeliest(self) -> str:
        """The task with the highest probability."""
        return max(self.trained, key=self.trained.__getitem__)

    @property
    def predicts_actions(self) -> bool:
        """Whether any trained task generates actions."""
        return bool(self.policy or self.inv_dyn)
