"""Keys for reading and preparing episodes."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from robomill.config.attributes import without_nulls
from robomill.config.base import Name, section
from robomill.config.layout import ActionLayout
from robomill.config.reading import Decoder, Flip

IdSet = Annotated[list[NonNegativeInt], AfterValidator(lambda ids: sorted(set(ids)))]
NormalizerMode = Literal["min_max", "quantile", "z_score"]
Columns = Name | Annotated[list[Name], Field(min_length=1)] | None
"""One column, or several side by side."""
Anchors = list[NonNegativeInt | None]
AUTO = "auto"
MAIN = "main"
"""The name of the first source."""
IDS_PER_SOURCE = 10**9


@section
class SourceConfig:
    source: Name
    """A folder or file, `hf://`, `s3://`, or `demo://pusht/N` for N scripted Push-T episodes."""
    format: str = AUTO
    cameras: list[str] | None = None
    """By default the source's first cameras, as many as the model takes."""
    control_cameras: list[str] | None = None
    """One for each view, for a model that takes its control from cameras."""
    action: Columns = AUTO
    state: Columns = AUTO
    fps: PositiveFloat | None = None
    """For formats that store no rate."""
    episodes: IdSet | str | None = None
    """Ids, or a half-open range `START:STOP`. Other episodes are never read."""
    flip: Flip | None = None
    action_offset: NonNegativeInt | None = None
    """This and `flip` are by default what the format is known to need."""
    row_step: PositiveInt = 1
    decoder: Decoder = "av"
    layout: ActionLayout | None = None
    """With one, the model's actions have the 20-channel form for two arms."""
    weight: PositiveFloat | None = None
    """Of its share of the samples. If no source has one, every window is as likely; else 1."""


@section
class OtherSourceConfig(SourceConfig):
    normalizer: Name | None = None
    """The source whose statistics it shares, being of the same robot. By default it has its own."""
    anchors: Anchors | None = None
    """In place of `actions.anchors`."""


@section
class DatasetConfig(SourceConfig):
    shard_size: PositiveInt = 64
    others: Annotated[
        dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], OtherSourceConfig],
        BeforeValidator(without_nulls),
    ] = field(default_factory=dict)
    """Further sources. The nth adds n * IDS_PER_SOURCE to its episodes' ids."""

    def __post_init__(self) -> None:
        if MAIN in self.others:
            raise ValueError(f"dataset.others.{MAIN} has the first source's name. Rename it.")
        if self.weight and not self.others:
            raise ValueError("dataset.weight acts only beside dataset.others.")
        owners = [name for name, owner in self.normalizers.items() if name == owner]
        for name, other in self.others.items():
            if self.normalizers[name] not in owners:
                raise ValueError(
                    f"dataset.others.{name}.normalizer={other.normalizer} must name a source that "
                    f"has its own: {', '.join(owners)}."
                )
            if other.anchors and name not in owners:
                raise ValueError(
                    f"dataset.others.{name}.anchors: with the normalizer of {other.normalizer}, "
                    "it has that one's anchors."
                )

    @property
    def sources(self) -> dict[str, SourceConfig]:
        return {MAIN: self, **self.others}

    @property
    def normalizers(self) -> dict[str, str]:
        """For each source, the one whose statistics it takes."""
        return {MAIN: MAIN} | {name: own.normalizer or name for name, own in self.others.items()}

    @property
    def weights(self) -> dict[str, float]:
        """Those that are set."""
        return {name: own.weight for name, own in self.sources.items() if own.weight}


@section
class FrameSize:
    height: PositiveInt
    width: PositiveInt
    fit: Literal["stretch", "crop", "pad"] = "stretch"


@section
class FramesConfig(FrameSize):
    store: Literal["auto", "jpeg", "lossless", "source"] = "auto"
    """`auto` keeps exact pictures exact, and stores those from videos as JPEG."""
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 95

    @property
    def size(self) -> FrameSize:
        return FrameSize(height=self.height, width=self.width, fit=self.fit)


@section
class CannyConfig:
    """Thresholds on the gradient of the grey picture, at training size."""

    low: PositiveFloat = 100.0
    high: PositiveFloat = 200.0

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ValueError(f"canny.low={self.low:g} must not exceed canny.high={self.high:g}.")


@section
class WindowConfig:
    """The stretch of an episode that makes one sample."""

    frames: PositiveInt
    given: NonNegativeInt = 1
    """Leading frames that the model sees; it predicts the rest."""
    frame_step: PositiveInt = 1
    """Rows from one frame to the next. The actions of all rows are kept."""
    stride: PositiveInt = 1
    """Rows from one window's start to the next."""
    pad: bool = False
    """Let windows reach past the episode's end. Its last row repeats there, and does not count."""
    chunk: PositiveInt | None = None
    """The actions that follow a window of one frame."""

    def __post_init__(self) -> None:
        if self.chunk and (self.frames, self.frame_step) != (1, 1):
            raise ValueError(
                f"window.chunk={self.chunk} needs window.frames=1 and window.frame_step=1."
            )
        if self.given >= self.frames and not self.chunk:
            raise ValueError(
                f"window.given={self.given} leaves none of window.frames={self.frames} to predict."
            )

    @property
    def action_steps(self) -> int:
        """The chunk, or the actions that lead from the first frame to the last."""
        return self.chunk or (self.frames - 1) * self.frame_step

    @property
    def rows(self) -> int:
        return self.chunk or self.action_steps + 1

    @property
    def fewest_rows(self) -> int:
        """That an episode needs for one window."""
        return 1 if self.pad else self.rows

    def starts(self, episode_rows: int) -> range:
        return self.starts_within(range(episode_rows))

    def starts_within(self, rows: range) -> range:
        """They are among those of the whole episode, so trimming leaves cached latents valid."""
        first = rows.start + -rows.start % self.stride
        return range(first, rows.stop - self.fewest_rows + 1, self.stride)

    def frame_rows(self, start: int, episode_rows: int) -> list[int]:
        rows = range(start, start + self.frames * self.frame_step, self.frame_step)
        return [min(row, episode_rows - 1) for row in rows]


@section
class ActionsConfig:
    mode: Literal["absolute", "relative"] = "absolute"
    """`relative` subtracts the state at the window's first frame."""
    anchors: Anchors | None = None
    """For each action channel, the state channel to subtract; null keeps it absolute."""

    def __post_init__(self) -> None:
        if self.anchors is not None and self.mode == "absolute":
            raise ValueError("actions.anchors acts only with actions.mode=relative.")


@section
class StateConfig:
    channels: Annotated[IdSet, Field(min_length=1)] | None = None
    """Those that a model with proprio reads; by default all."""


@section
class NormalizerConfig:
    mode: NormalizerMode = "min_max"
    tolerance: PositiveFloat = 1e-4
    """A channel whose range is under this is constant."""
    limit: PositiveFloat = 100.0
    """Preflight refuses training actions that normalise to more than this."""


@section
class ExpectConfig:
    """What a recipe knows of its own dataset. Preflight checks each key that is set."""

    episodes: PositiveInt | None = None
    fps: PositiveFloat | None = None
    constant_actions: IdSet | None = None
    constant_states: IdSet | None = None
    constant_margin: Annotated[float, Field(gt=1)] | None = None
    """No channel's range may lie within this factor of `normalizer.tolerance`."""
