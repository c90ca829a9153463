"""Keys for training, sampling and evaluation."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.adapting import Adapting
from robomill.config.augment import AugmentConfig
from robomill.config.base import Fraction, section, unhashed

WIDEST_EMA = 0.28  # about that of a plain mean over the whole run


@section
class ScheduleConfig:
    kind: Literal["constant", "linear", "cosine", "lambda_linear"] = "constant"
    warmup: NonNegativeInt = 0
    length: PositiveInt | None = None
    """Steps, warm-up included, until the rate reaches its floor. It never follows `train.steps`."""
    floor: Fraction = 0.0
    """The last rate, as a share of `train.lr`."""
    start: Fraction = 0.0
    """The share from which the warm-up rises."""
    peak: PositiveFloat = 1.0
    """The share to which it rises."""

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


@section
class TrainLength:
    """The keys that step and checkpoint counts follow from."""

    batch_size: PositiveInt
    """Samples in one optimiser step, over all ranks."""
    unit: Literal["windows", "episodes"] = "windows"
    """What an epoch shows once. An episode is shown at a random window."""
    drop_last: bool = False
    """Drop an epoch's incomplete last batch, in place of filling it."""
    # The target is not part of a run's id, so a higher one continues the run.
    steps: NonNegativeInt | None = unhashed(None)
    epochs: PositiveInt | None = unhashed(None)
    checkpoint_every: PositiveInt = unhashed(1000)
    checkpoint_unit: Literal["steps", "epochs"] = unhashed("steps")

    @property
    def target(self) -> str:
        return f"epochs-{self.epochs}" if self.epochs else f"steps-{self.steps}"

    def steps_per_epoch(self, items: int) -> int:
        return items // self.batch_size if self.drop_last else -(-items // self.batch_size)

    def last_step(self, steps_per_epoch: int) -> int:
        return self.steps or (self.epochs or 0) * steps_per_epoch

    def checkpoint_interval(self, steps_per_epoch: int) -> int:
        return self.checkpoint_every * (steps_per_epoch if self.checkpoint_unit == "epochs" else 1)


@section
class TrainConfig(TrainLength, Adapting):
    lr: PositiveFloat
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat | None = 1.0
    ema: Fraction | None = 0.999
    """The decay, or for a power average the width of its profile as a share of the run."""
    ema_kind: Literal["decay", "power"] = "decay"
    text_dropout: Fraction = 0.0
    """Share of samples that get the empty prompt, which guidance needs."""
    dropped_text: Literal["empty", "zeros"] = "empty"
    """What those get: the empty prompt's embedding, or zeros in its place."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    precision: Literal["bf16", "fp32"] = "bf16"

    # How the work is laid out.
    device: Literal["auto", "cpu", "cuda"] = unhashed("auto")
    micro_batch: PositiveInt | Literal["auto"] | None = unhashed(None)
    """Samples in one forward pass: by default a rank's whole share, or the most that fit."""
    recompute: Literal["auto", "none", "selective", "attention", "full"] = unhashed("auto")
    gpu_memory: Annotated[float, Field(gt=0, le=1)] = unhashed(0.95)
    """The share of it that `auto` fills, for the two keys above."""
    workers: NonNegativeInt = unhashed(4)
    prefetch: PositiveInt = unhashed(2)
    """Steps that each worker loads ahead."""
    compile: bool = unhashed(False)
    cuda_graph: bool = unhashed(False)
    """Launch a whole step as one graph, for a model so small that the GPU waits for the host."""
    resident_frames: bool = unhashed(False)
    """Hold all training frames in the device's memory."""

    # How it is watched.
    log_every: PositiveInt = unhashed(50)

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


@section
class EvaluateConfig:
    clips: Annotated[int, Field(ge=2)] = 256
    """At least two, since the control gives each clip another's actions."""
    videos: NonNegativeInt = 6
    batch_size: PositiveInt = unhashed(32)
