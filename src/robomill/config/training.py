"""Keys for training, checkpoints and monitoring."""

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.augment import AugmentConfig
from robomill.config.base import Fraction, Name, added, section, unhashed
from robomill.config.cluster import Text
from robomill.config.finetuning import FinetuningConfig
from robomill.utils.errors import ConfigError

MOST_MEMORY = 0.5  # of the free memory, for train.resident_frames; training needs the rest
MOST_AUTO_BYTES = 3 * 2**30  # for train.resident_frames=auto
WIDEST_EMA = 0.28  # about that of a plain mean over the whole run
OFFLOADED_AT_ONCE = 2**25  # values of the EMA, for train.offload_ema
FEWEST_IN_8_BITS = 4096  # values of a matrix, as in torchao and bitsandbytes
MOMENT_BLOCKS = (256, 128, *range(64, 2049))  # in the order of preference


def moment_block(shape: Sequence[int]) -> int | None:
    """Returns how many values of a row share a scale in 8-bit moments, or None to keep fp32."""
    if len(shape) < 2 or math.prod(shape) < FEWEST_IN_8_BITS:
        return None
    row = math.prod(shape[1:])
    return next((block for block in MOMENT_BLOCKS if row % block == 0), None)


@section
class ScheduleConfig:
    """Configures the learning rate schedule."""

    kind: Literal["constant", "linear", "cosine", "lambda_linear"] = "constant"
    """How the learning rate decays after the warm-up. `lambda_linear` is Cosmos's, and counts steps
    from 0."""
    warmup: NonNegativeInt = 0
    """Steps over which the learning rate rises from its start to its peak."""
    length: PositiveInt | None = None
    """Steps, warm-up included, until the learning rate reaches its floor. It does not follow
    `train.steps`: set both for a longer run from scratch."""
    floor: Fraction = 0.0
    """The final learning rate, as a fraction of `train.lr`. Training past the schedule's length
    continues at it, and is refused if it is 0."""
    start: Fraction = 0.0
    """The learning rate at the start of the warm-up, as a fraction of `train.lr`."""
    peak: PositiveFloat = 1.0
    """The learning rate at the end of the warm-up, as a fraction of `train.lr`."""

    def __post_init__(self) -> None:
        if max(self.start, self.floor) > self.peak:
            raise ValueError(
                f"train.schedule.peak={self.peak} is below train.schedule.start={self.start} "
                f"or train.schedule.floor={self.floor}."
            )
        if self.kind != "constant" and (self.length is None or self.length <= self.warmup):
            raise ValueError(
                f"train.schedule.length={self.length}: a {self.kind} schedule needs a length "
                f"above train.schedule.warmup={self.warmup}."
            )

    @property
    def ends_at_zero(self) -> bool:
        """Whether the learning rate decays to 0."""
        return self.kind != "constant" and not self.floor

    def require_learning(self, train: "TrainLength", last_step: int, run: str = "RUN") -> None:
        """Refuses a target whose last steps would have a learning rate of 0. `run` is its id."""
        if self.ends_at_zero and self.length and last_step > self.length:
            raise ConfigError(
                f"train.{train.target.replace('-', '=')} goes on to step {last_step}, but the "
                f"learning rate is 0 from train.schedule.length={self.length} on, since "
                "train.schedule.floor=0. To train longer from the start, set "
                f"train.schedule.length={last_step}, or a floor above 0. To go on from trained "
                f"weights with a fresh schedule, set init={run}, and a target within the length."
            )


@section
class TrainLength:
    """Holds the keys that determine the number of steps and checkpoints."""

    batch_size: PositiveInt
    """The global batch size: samples per optimizer step, over all ranks."""
    unit: Literal["windows", "episodes"] = "windows"
    """What an epoch visits once: every window, or every episode at a random window."""
    drop_last: bool = False
    """Drop an epoch's incomplete last batch, instead of filling it."""
    # The target is not part of a run's id, so a higher one continues the run.
    steps: NonNegativeInt | None = unhashed(None)
    """The step to train to, called the target. Raising it continues the run, and 0 only evaluates
    the initial weights."""
    epochs: PositiveInt | None = unhashed(None)
    """The target in epochs, instead of `train.steps`. Overriding one unsets the other."""
    checkpoint_every: PositiveInt = unhashed(1000)
    """Steps or epochs between checkpoints."""
    checkpoint_unit: Literal["steps", "epochs"] = unhashed("steps")
    """The unit of `train.checkpoint_every`."""

    @property
    def target(self) -> str:
        """The target's name, such as `steps-1000` or `epochs-3`."""
        return f"epochs-{self.epochs}" if self.epochs else f"steps-{self.steps}"

    def steps_per_epoch(self, items: int) -> int:
        """Returns the number of optimizer steps in an epoch of `items` samples."""
        return items // self.batch_size if self.drop_last else -(-items // self.batch_size)

    def last_step(self, steps_per_epoch: int) -> int:
        """Returns the target as a step."""
        return self.steps or (self.epochs or 0) * steps_per_epoch

    def checkpoint_interval(self, steps_per_epoch: int) -> int:
        """Returns the number of steps between checkpoints."""
        return self.checkpoint_every * (steps_per_epoch if self.checkpoint_unit == "epochs" else 1)


@section
class TrainConfig(TrainLength, FinetuningConfig):
    """Configures the optimizer, the EMA and how the training step runs."""

    lr: PositiveFloat
    """AdamW's learning rate."""
    optimizer: Literal["adamw", "adamw_8bit"] = added("adamw")
    """`adamw_8bit` keeps the two moments of each large matrix in 8 bits, which saves 6 bytes a
    weight. It needs the `torchao` extra."""
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """The decay of AdamW's two moments."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay, which applies to matrices only."""
    clip: PositiveFloat | None = 1.0
    """The gradient norm to clip to. Null disables clipping."""
    ema: Fraction | None = 0.999
    """The EMA decay, or with `train.ema_kind=power` the EMA's width as a fraction of the run. Null
    disables the EMA."""
    ema_kind: Literal["decay", "power"] = "decay"
    """With `decay`, the EMA's decay is min(`train.ema`, step / (step + 9)). With `power`, it keeps
    growing with the step."""
    text_dropout: Fraction = 0.0
    """The fraction of samples whose prompt is dropped, for classifier-free guidance."""
    dropped_text: Literal["empty", "zeros"] = "empty"
    """What replaces a dropped prompt: the empty prompt's embedding, or zeros. Without text dropout
    only guidance reads it, and changing it causes no retraining."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    precision: Literal["bf16", "fp32", "fp8"] = "bf16"
    """`bf16` is autocast over fp32 weights. `fp8` also runs the matrix products of the blocks in
    FP8 while training. It needs the `torchao` extra, `train.compile`, and an Ada, Hopper or later
    GPU."""
    fp8_skip: list[Name] = added([])
    """Patterns for further layers that stay in bf16 with `train.precision=fp8`."""
    frozen_precision: Literal["fp32", "bf16"] = added("fp32")
    """`bf16` halves the memory of the blocks' frozen linear layers, such as those under LoRA's
    adapters. Checkpoints and exports then have the rounded values."""

    # Execution keys, which are not part of the run's id.
    device: Literal["auto", "cpu", "cuda"] = unhashed("auto")
    """The training device. `auto` needs the GPUs of `resources.gpus`, and with 0 takes any that it
    sees. With `cpu`, no job fails for lack of a GPU; the other steps still take one if they see
    it."""
    micro_batch: PositiveInt | Literal["auto"] | None = unhashed(None)
    """The micro-batch size, for gradient accumulation. By default a rank's whole share of the
    batch. `auto` takes the largest divisor of that share that fits in memory."""
    recompute: Literal["auto", "none", "selective", "attention", "full"] = unhashed("auto")
    """Activation checkpointing: how much of a block the backward pass recomputes. `auto` keeps as
    many activations as fit."""
    gpu_memory: Annotated[float, Field(gt=0, le=1)] = unhashed(0.95)
    """The fraction of GPU memory that `train.micro_batch=auto` and `train.recompute=auto` fill."""
    offload_ema: bool = unhashed(False)
    """Keep the EMA in host memory, which saves 4 bytes a weight on the GPU. It is updated beside
    the next step, to the same values. It does nothing on a CPU."""
    workers: NonNegativeInt = unhashed(4)
    """Dataloader workers per rank."""
    prefetch: PositiveInt = unhashed(2)
    """Steps that each worker loads ahead."""
    compile: bool = unhashed(False)
    """Compile each block, and on a GPU the Wan VAE's norms."""
    cuda_graph: bool = unhashed(False)
    """Capture the whole step as one CUDA graph, for a model so small that the GPU waits for the
    host. It needs one rank, and does nothing on a CPU."""
    resident_frames: bool | Literal["auto"] = unhashed(False)
    """Each rank holds all training frames on its device, as bytes. `true` is refused if they need
    over half of the free memory. `auto` holds them if they need at most that and 3 GiB, and
    otherwise reads them from disk."""

    # Logging.
    log_every: PositiveInt = unhashed(50)
    """Steps between lines of `metrics.jsonl`."""

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(
                f"train.steps={self.steps}, train.epochs={self.epochs}: set exactly one of them."
            )
        if self.ema_kind == "power" and self.ema is not None and not 0 < self.ema <= WIDEST_EMA:
            raise ValueError(
                f"train.ema={self.ema}: with train.ema_kind=power it is a width above 0 and up "
                f"to {WIDEST_EMA}, such as 0.1."
            )
        if self.frozen_precision == "bf16" and self.precision == "fp32":
            raise ValueError(
                "train.frozen_precision=bf16 needs autocast, which train.precision=fp32 turns "
                "off. Set train.precision=bf16."
            )
        if self.precision == "fp8" and self.lora:
            raise ValueError(
                "train.precision=fp8 does not work with train.lora. Set train.precision=bf16."
            )
        if self.fp8_skip and self.precision != "fp8":
            raise ValueError("train.fp8_skip acts only with train.precision=fp8.")

    @property
    def autocast(self) -> Literal["bf16", "fp32"]:
        """The precision of autocast, in which validation and inference run too."""
        return "fp32" if self.precision == "fp32" else "bf16"

    @property
    def torchao_keys(self) -> list[str]:
        """The overrides that need torchao."""
        keys = ["train.precision=fp8"] * (self.precision == "fp8")
        return keys + ["train.optimizer=adamw_8bit"] * (self.optimizer == "adamw_8bit")

    def moment_bytes(self, shape: Sequence[int]) -> float:
        """Returns the size of AdamW's two moments for each value of a weight of this shape."""
        block = moment_block(shape) if self.optimizer == "adamw_8bit" else None
        return 2 * (1 + 4 / block if block else 4)


@section
class EvaluateConfig:
    """Configures the offline evaluation of the trained model."""

    clips: Annotated[int, Field(ge=2)] = 256
    """The number of clips scored from each validation set. Two are needed, since one baseline uses
    another clip's actions."""
    videos: NonNegativeInt = 6
    """How many of the clips are saved as videos."""
    metrics: list[Name] = added([])
    """Your own `Metric` classes, as MODULE.CLASS. Each scores the model and the baselines."""
    select: bool = added(False)
    """Score each kept checkpoint of a policy on the first validation set, and evaluate and export
    the one with the lowest action error. It has no effect with `rollouts.environment`."""
    batch_size: PositiveInt = unhashed(32)
    """Clips per batch."""

    # `robomill eval` sets the first of these, and the others act only with it.
    model: Name | None = added(None)
    """An export, a run or a checkpoint to score on all of `dataset.source`. Nothing is trained."""
    revision: Name | None = added(None)
    """A branch, tag or commit, for an `evaluate.model` on the Hub."""
    like: Name | None = added(None)
    """If `evaluate.model` was trained on a mixture, the source whose cameras, channels and units
    the dataset has. By default `main`."""
    strict: bool = added(True)
    """Refuse a dataset whose values, aspect ratios or lack of text are unlike those that
    `evaluate.model` was trained on."""

    def __post_init__(self) -> None:
        if not self.model and (self.revision or self.like or not self.strict):
            raise ValueError("evaluate.revision, .like and .strict act only in `robomill eval`.")


@section
class CheckpointsConfig:
    """Configures which checkpoints are kept, and where they are mirrored."""

    keep_last: PositiveInt | None = None
    """How many of the latest scheduled checkpoints are kept; by default all."""
    keep_every: PositiveInt | None = None
    """Checkpoints at multiples of this step are kept as well."""
    trial_step: PositiveInt | None = 5
    """The step of an early save, so that a full disk shows at once."""
    mirror: Annotated[str, Field(pattern=r"^s3://[^/]+")] | None = None
    """An `s3://bucket/folder` that gets a copy of each kept checkpoint. It needs the `s3` extra."""

    def __post_init__(self) -> None:
        if self.keep_every and not self.keep_last:
            raise ValueError("checkpoints.keep_every acts only with checkpoints.keep_last.")


@section
class MonitorConfig:
    """Configures memory snapshots, profiling and garbage collection."""

    ranks: Annotated[list[NonNegativeInt], Field(min_length=1)] = field(default_factory=lambda: [0])
    """The ranks that write memory snapshots and profiler traces."""
    snapshot_every: PositiveInt | None = None
    """Steps between snapshots of the GPU's allocator. They have stack traces, which cost time."""
    profile_every: PositiveInt | None = None
    """Steps between profiler traces of one step."""
    gc_every: PositiveInt | None = 1000
    """Steps between full garbage collections."""


@section
class WandbConfig:
    """Configures logging to Weights & Biases."""

    project: Text | None = None
    """The W&B project. If set, metrics, videos and the config are logged to one W&B run, across
    resumes and targets."""
    entity: Text | None = None
    """The team or user that owns the project."""
    mode: Literal["online", "offline"] = "online"
    """`offline` writes to the run's `wandb/`, for `wandb sync`. Only that mode is tested."""
