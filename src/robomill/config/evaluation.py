"""Keys for validation, for rollouts in a simulator, and for rollouts in a world model."""

from collections.abc import Sequence
from dataclasses import asdict, field, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from robomill.config.base import (
    REPEATED,
    Name,
    added,
    code_version,
    derived,
    section,
    shown,
    unhashed,
    user_key,
)
from robomill.config.data import Flip, Where, without_nulls
from robomill.config.diffusion import SamplingConfig, Tasks
from robomill.config.encoders import Pretrained
from robomill.config.finetuning import TrainedSource
from robomill.config.limits import DEFAULT_LIMITS, LimitsConfig
from robomill.utils.errors import ConfigError

RECORDING_SEED = 1_000_000
"""The first seed of `rollouts://`. A default seed that was trained on moves up by as much."""
FileName = Annotated[str, Field(pattern=r"^\w[\w-]{0,63}$")]
NameSet = Annotated[list[Name], AfterValidator(lambda names: sorted(set(names)))]
Views = Annotated[list[NonNegativeInt], AfterValidator(lambda v: sorted(set(v)))] | Literal["all"]


@section
class ValidationSet:
    """Defines a subset of the held-out episodes, and how it is sampled."""

    where: Where = field(default_factory=dict)
    """Conditions on episode attributes, as in `filter.where`."""
    prompt: str | None = None
    """The whole prompt of every sample; `captions.template` does not apply."""
    episodes: PositiveInt | None = None
    """The maximum number of episodes, spread evenly over those that match."""
    windows: Literal["spread", "first"] = "spread"
    """Samples are spread over all windows, or over each episode's first."""
    tasks: Tasks | None = None
    """Replaces `sampling.tasks` for this set."""

    def sampling(self, usual: SamplingConfig) -> SamplingConfig:
        """Returns `usual` with this set's tasks, if it has any."""
        return replace(usual, tasks=self.tasks or usual.tasks)


@section
class MetricsConfig:
    """Selects the views on which each video metric is measured."""

    psnr: Views = "all"
    """The views on which PSNR is measured during training."""
    ssim: Views = "all"
    """The views on which SSIM is measured during training."""
    lpips: Views = field(default_factory=list)
    """The views on which LPIPS is measured, in evaluation too. It needs the `lpips` extra."""

    def by_name(self, views: int) -> dict[str, Sequence[int]]:
        """Returns the view indices for each metric, with `all` expanded."""
        return {name: range(views) if own == "all" else own for name, own in asdict(self).items()}


def _or_all_held_out(sets: dict[str, ValidationSet]) -> dict[str, ValidationSet]:
    return sets or {"val": ValidationSet()}


@section
class ValidationConfig:
    """Configures validation during training."""

    every: PositiveInt = 500
    """Steps between validations. The last step is validated too."""
    first_step: PositiveInt | None = None
    """The step of an extra, early validation, so that a broken setup fails at once."""
    loss_samples: NonNegativeInt = 128
    """Windows for `val_loss`, with tasks drawn as in training. 0 turns it off."""
    clips: NonNegativeInt = 8
    """The number of clips that are sampled and scored from each set. 0 turns it off."""
    steps: PositiveInt | None = None
    """Replaces `sampling.steps` during validation."""
    videos: NonNegativeInt = 2
    """How many of each set's clips are saved as videos."""
    training_videos_every: PositiveInt | None = None
    """Steps between videos of `validation.videos` training samples, as the model received them."""
    first_samples: NonNegativeInt = 0
    """How many samples of the first step the report shows, as the model received them and with
    their text."""
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    lpips_trunk: Pretrained
    """The VGG-16 weights that LPIPS uses."""
    sets: Annotated[
        dict[FileName, ValidationSet],
        BeforeValidator(without_nulls),
        AfterValidator(_or_all_held_out),
    ] = field(default_factory=lambda: _or_all_held_out({}))
    """Named subsets of the held-out episodes, which evaluation uses too. By default there is one,
    `val`, with all of them."""

    @property
    def shows_training(self) -> bool:
        """Whether any training samples are rendered."""
        return bool(self.training_videos_every or self.first_samples)


@section
class SelectConfig:
    """Configures how rollouts choose the best checkpoint."""

    episodes: PositiveInt | None = None
    """The number of episodes on which checkpoints are compared; of a suite, for each task. The best
    is then evaluated and exported. By default the final checkpoint is used."""
    first_seed: NonNegativeInt = 200_000
    """The seed of the first selection episode. Seeds count up, and must not overlap the reported
    episodes' seeds."""

    @property
    def seeds(self) -> range:
        """The seeds of the selection episodes."""
        return range(self.first_seed, self.first_seed + (self.episodes or 0))


@section
class LoopConfig:
    """Configures the closed loop between a policy and an environment."""

    key: ClassVar[str] = "rollouts"

    environment: Name | None = None
    """`pusht`, `metaworld`, `libero`, `gymnasium` or the dotted name of an adapter. Without one
    there are no rollouts."""
    options: dict[str, Any] = field(default_factory=dict)
    """The adapter's keyword arguments."""
    tasks: Annotated[NameSet, Field(min_length=1)] | None = added(None)
    """The tasks of a suite that are played, by their names or their groups'; by default all."""
    python: Name | None = shown(None)
    """The interpreter that runs the simulator, such as `ENV/bin/python`; by default robomill's.
    It needs Python 3.10 or later and NumPy, but not robomill."""
    packages: NameSet = added([])
    """Distributions whose installed versions are in the id, besides those that the adapter
    names."""
    cameras: list[Name] | None = None
    """The environment's camera for each of the model's; by default by name, or else in order."""
    flip: Flip | None = added(None)
    """The flip applied to the environment's images. It must be set if training flips the
    recordings."""
    task: str | None = None
    """The instruction for a model that reads text: one of the dataset's, by default its only
    one. A suite gives each task its own, so there it is refused unless one task is played."""
    execute: PositiveInt | None = None
    """How many actions of each chunk are executed before replanning; by default all."""
    delay: NonNegativeInt = added(0)
    """The policy's latency, in steps. The robot executes that many more actions of the old chunk
    after an observation, and the new chunk's first ones come too late. It needs `execute`."""
    continue_chunks: bool = added(True)
    """Have each delayed chunk continue the actions under way, by real-time chunking or by
    blending. False switches to a chunk that was predicted without them."""
    max_steps: PositiveInt | None = None
    """The step limit of an episode; by default the environment's, or the task's."""
    batch_size: PositiveInt = unhashed(128)
    """Episodes that run in parallel: the policy's batch size, and the number of simulators.
    For LIBERO the default is 4."""

    @property
    def name(self) -> str:
        """The key and value that identify this loop in messages."""
        return f"rollouts.environment={self.environment}"

    def check_chunk(self, chunk: int) -> None:
        """Raises unless chunks of this many actions last until the next one arrives."""
        execute, delay = self.execute or chunk, self.delay
        if execute > chunk:
            raise ConfigError(
                f"rollouts.execute={execute}: a chunk has only {chunk} actions, by "
                f"the `window` keys. Use {chunk} or fewer."
            )
        if 2 * delay > chunk:
            raise ConfigError(
                f"rollouts.delay={delay}: a chunk of {chunk} actions would end before the next "
                f"one arrives. Use {chunk // 2} or fewer, or lengthen it with the `window` keys."
            )
        if not delay <= execute <= chunk - delay:
            raise ConfigError(
                f"rollouts.delay={delay} needs rollouts.execute from {delay} to {chunk - delay}, "
                f"and it is {self.execute or 'null'}. The policy is asked again only once it has "
                f"answered, and its chunk of {chunk} must last until the next one arrives."
            )


@section
class RolloutsConfig(LoopConfig):
    """Configures the evaluation of a policy in a simulator."""

    episodes: PositiveInt = 500
    """The number of episodes that are played and reported; of a suite, for each task."""
    first_seed: NonNegativeInt = 100_000
    """The seed of the first episode. Seeds count up from it, alike in each task of a suite.
    The default moves past any recorded rollouts that the policy is trained on."""
    videos: NonNegativeInt = 3
    """How many of the first successes, and of the first failures, are saved as videos. Those of a
    suite are spread over its tasks."""
    record: bool = added(False)
    """Also save the reported episodes as a LeRobot dataset, in the step's `dataset/`."""
    limits: bool = added(False)
    """Limit the policy's actions as the server and the control loop do, to score what it costs."""
    margins: LimitsConfig = added(DEFAULT_LIMITS)
    select: SelectConfig = field(default_factory=SelectConfig)
    cpus: PositiveInt = unhashed(16)
    """Cores that the job asks for, with a worker process on each. `--cores` caps it."""

    def __post_init__(self) -> None:
        if self.margins != DEFAULT_LIMITS and not self.limits:
            raise ValueError("rollouts.margins has no effect without rollouts.limits=true.")
        own, other = self.seeds, self.select.seeds
        if max(own.start, other.start) < min(own.stop, other.stop):
            raise ValueError(
                f"rollouts.select.first_seed={other.start}: the seeds {other.start} to {other[-1]} "
                f"overlap those that are reported, {own.start} to {own[-1]}, which would flatter "
                f"the chosen checkpoint. Use rollouts.select.first_seed={own.stop}."
            )

    @property
    def seeds(self) -> range:
        """The seeds of the reported episodes."""
        return range(self.first_seed, self.first_seed + self.episodes)


@section
class Candidates:
    """Holds the keys that decide which checkpoints a run leaves to choose from."""

    checkpoint_every: Annotated[PositiveInt, user_key("train.checkpoint_every")]
    checkpoint_unit: Annotated[Literal["steps", "epochs"], user_key("train.checkpoint_unit")]
    keep_last: PositiveInt | None
    keep_every: PositiveInt | None

    def steps(self, target: int, steps_per_epoch: int) -> list[int]:
        """Returns the steps of the checkpoints that remain once training reaches `target`."""
        every = self.checkpoint_every * (steps_per_epoch if self.checkpoint_unit == "epochs" else 1)
        scheduled = [*range(every, target, every), target]
        last = scheduled[-self.keep_last :] if self.keep_last else scheduled
        lasting = [step for step in scheduled if self.keep_every and step % self.keep_every == 0]
        return sorted({*lasting, *last})


@section
class ScoredModel:
    """Describes the trained model that `robomill eval` scores, beyond its files."""

    like: Annotated[str, user_key("evaluate.like")]
    step: Annotated[int | None, REPEATED]
    precision: Annotated[str, REPEATED]
    orders: Annotated[dict[str, list[int]], derived("the order of the dataset's channels")]
    """Maps each column whose order differs to the dataset's channel for each of the model's."""


PlayedCheckpoints = Annotated[
    Candidates | None,
    user_key("checkpoints"),
    derived(
        "the checkpoints to score (evaluate.select, rollouts.select, dream.checkpoints)", "itself"
    ),
]
AdapterVersion = Annotated[int | None, code_version("the version of rollouts.environment")]
PackageVersions = Annotated[dict[str, str], code_version("the simulator's installed version")]


@section
class HorizonConfig:
    """Configures the long-horizon, autoregressive evaluation of a world model."""

    frames: PositiveInt | None = None
    """How many frames are generated after the conditioning frames. If unset, the step is
    skipped."""
    clips: Annotated[int, Field(ge=2)] = 256
    """The number of clips, spread evenly over all spans of that length in the held-out episodes."""
    videos: NonNegativeInt = 3
    """How many of the clips are saved as videos."""
    batch_size: PositiveInt | None = unhashed(None)
    """Clips per batch; by default `evaluate.batch_size`."""


@section
class DreamConfig:
    """Configures the evaluation of a policy inside a world model."""

    key: ClassVar[str] = "dream"

    world: TrainedSource = field(default_factory=TrainedSource)
    """The world model: an experiment or an export. `dream.world=X` sets its source. If unset, the
    step is skipped."""
    judge: Name | None = None
    """The judge that scores generated episodes: `pusht`, or the dotted name of a class."""
    checkpoints: Literal["target", "all"] = "target"
    """The checkpoints to play: the final one (`target`), or `all` scheduled ones that are kept."""
    episodes: PositiveInt = 200
    """Episodes per checkpoint. All checkpoints get the same starts and the same noise."""
    videos: NonNegativeInt = 1
    """How many of each checkpoint's first episodes are saved as videos."""
    batch_size: PositiveInt = unhashed(256)
    """Episodes that run in parallel."""

    # These default to the `rollouts` keys, so that both loops behave alike.
    task: str | None = None
    """The instruction for the policy and the world model, if they read text; by default
    `rollouts.task`."""
    execute: PositiveInt | None = None
    """How many actions of each chunk are executed; by default `rollouts.execute`."""
    max_steps: PositiveInt | None = None
    """The step limit of an episode; by default `rollouts.max_steps`, or else the judge's."""
    cameras: list[Name] | None = None
    """The world's camera for each of the policy's; by default by name, or else in order."""

    @property
    def name(self) -> str:
        """The keys that identify this loop in messages."""
        return f"dream.world with dream.judge={self.judge}"
