"""Describes the form of one sample, which the planner derives from the keys and the source."""

from dataclasses import field, replace
from functools import cached_property
from typing import Annotated, Literal

from robomill.config.action_layout import ActionLayout, RotationChannels
from robomill.config.base import added, code_version, derived, section, shown, user_key
from robomill.config.data import (
    JOINED_COLUMNS,
    MAIN,
    CannyConfig,
    FrameSize,
    NormalizerMode,
    Offsets,
    WindowConfig,
)
from robomill.config.language import Recipe
from robomill.utils.errors import ConfigError

ControlKind = Literal["canny", "cameras"]
Tiling = Literal["side_by_side", "first_above"]
"""How cameras are tiled into one image. `first_above` shrinks the others to one row below."""
SOURCES = derived("the sources (dataset.others, dataset.weight)")
CHANNELS = derived("the channels' names, order and rotations")
_HELD = derived("what a sample holds (model)", "itself")


@section
class Streams:
    """Holds the dataset's names for the cameras and columns that the experiment reads."""

    cameras: list[str]
    action: str | None
    state: str | None
    control_cameras: list[str] = field(default_factory=list)
    calibrations: Annotated[list[str], derived("the columns of calibration (model.rays)")] = field(
        default_factory=list
    )
    """The calibration column of each view, or none."""

    @property
    def all_cameras(self) -> list[str]:
        """The cameras and the control cameras, without duplicates."""
        return list(dict.fromkeys(self.cameras + self.control_cameras))

    @property
    def columns(self) -> list[str]:
        """The action and state columns, which get normalization statistics."""
        return list(dict.fromkeys(name for name in (self.action, self.state) if name))

    @property
    def staged_columns(self) -> list[str]:
        """All columns that the stage step stores."""
        return self.columns + self.calibrations


DecoderVersion = Annotated[int, code_version("the version of the codec's decoder")]


@section
class CodecShape:
    """Describes a causal codec, which encodes frame 0 alone and then `time_stride` at a time."""

    kind: Annotated[Literal["linear", "wan_vae", "pixels"], user_key("codec.kind")]
    channels: int
    time_stride: int
    space_stride: int

    @property
    def decoder_version(self) -> int:
        """Raised by hand whenever the same latents would decode to other frames."""
        return 2 if self.kind == "wan_vae" else 1  # 2 follows autocast

    def latent_frames(self, frames: int) -> int:
        """Returns the number of latent frames that encode `frames` frames."""
        return (frames - 1) // self.time_stride + 1


@section
class SampleWindow(WindowConfig):
    """Extends the `window` keys with the offsets that the model asks for."""

    named: Annotated[Offsets | None, derived("the rows that the model reads (model)")] = added(None)
    """None if the model takes the offsets that the `window` keys give."""

    def __post_init__(self) -> None:
        if not self.named:
            super().__post_init__()

    @cached_property
    def offsets(self) -> Offsets:
        return self.named or super().offsets


@section
class ClipConfig:
    """Describes the video of one sample."""

    cameras: Annotated[list[str], user_key("dataset.cameras")]
    frames: Annotated[FrameSize, user_key("frames")]
    window: Annotated[SampleWindow, user_key("window")]
    codec: Annotated[CodecShape, user_key("codec.linear")]
    tiling: Annotated[Tiling | None, derived("how cameras share an image (model)")] = None
    partial_views: Annotated[dict[str, list[int]], SOURCES] = added({})
    """For each source that lacks a camera, the views that it has. Its other views are black."""

    def views_of(self, source: str) -> list[int]:
        """Returns the views for which a source has a camera."""
        return self.partial_views.get(source, list(range(len(self.cameras))))

    @property
    def latent_views(self) -> int:
        """The number of views that are encoded separately."""
        return 1 if self.tiling else len(self.cameras)

    @property
    def canvas(self) -> tuple[int, int]:
        """The height and width of the image that the codec encodes, after tiling."""
        height, width, views = self.frames.height, self.frames.width, len(self.cameras)
        match self.tiling:
            case "side_by_side":
                return height, views * width
            case "first_above":
                return height + height // (views - 1), width
        return height, width

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        """Channels, frames, height and width of one latent view."""
        height, width = self.canvas
        return (
            self.codec.channels,
            self.codec.latent_frames(self.window.frames),
            height // self.codec.space_stride,
            width // self.codec.space_stride,
        )

    def check(self) -> None:
        """Raises a ConfigError unless the window fits the codec and the frames fit the tiling."""
        stride = self.codec.time_stride
        for key, frames in [("frames", self.window.frames), ("given", self.window.given)]:
            if frames and (frames - 1) % stride:
                lower = frames - (frames - 1) % stride
                raise ConfigError(
                    f"window.{key}={frames}: the codec takes one frame and then {stride} at a "
                    f"time. Use {lower} or {lower + stride}."
                )
        factor = len(self.cameras) - 1 if self.tiling == "first_above" else 1
        if self.frames.height % factor or self.frames.width % factor:
            raise ConfigError(
                f"frames.height={self.frames.height} and frames.width={self.frames.width} must be "
                f"multiples of {factor}, since so many cameras share the row under the first."
            )


@section
class ActionInput:
    """Describes the actions of one sample."""

    column: Annotated[str, user_key("dataset.action")]
    state: Annotated[str | None, derived("what actions are relative to (actions.mode)")]
    """The state column that actions are relative to, or None if they are absolute."""
    anchors: Annotated[list[int | None] | None, user_key("actions.anchors")]
    normalizer: Annotated[NormalizerMode, user_key("normalizer.mode")]
    least_range: Annotated[float, user_key("normalizer.least_range")] = added(0.0)
    layout: Annotated[ActionLayout | None, user_key("dataset.layout")] = None
    order: list[int] | None = added(None)
    """The source's index for each of the model's channels, if the two orders differ."""
    state_order: list[int] | None = added(None)
    """The same for the state, where `train.augment.mirror` reflects it."""


@section
class StateInput:
    """Describes the state of one sample."""

    column: Annotated[str, user_key("dataset.state")]
    channels: list[int] | None
    normalizer: Annotated[NormalizerMode, user_key("normalizer.mode")]
    least_range: Annotated[float, user_key("normalizer.least_range")] = added(0.0)
    order: list[int] | None = added(None)
    """The source's index for each channel of the first source, to which `channels` refers."""


@section
class SourceChannels:
    """Describes a source's channels to the normalizer, by role (`action` or `state`)."""

    orders: dict[str, list[int]] = added({})
    """Its index for each channel of the source whose statistics it shares, if the orders differ."""
    declared: dict[str, list[RotationChannels]] = added({})
    """The rotations that the user declares."""
    probed: dict[str, list[RotationChannels]] = added({})
    """The rotations that the planner saw in a few episodes. The step scans all episodes itself;
    these only change the id of a run whose rotations older versions left untreated."""
    names: dict[str, list[str]] = shown({})
    has_typed_anchors: bool = shown(False)
    """Whether the user paired the action with the state, so that the pairing is not checked."""


@section
class ControlInput:
    """Describes each view's control image: its edges, or another camera's image."""

    canny: Annotated[CannyConfig | None, user_key("canny")] = None
    cameras: Annotated[list[str] | None, user_key("dataset.control_cameras")] = None


@section
class CodesInput:
    """Describes the FAST tokens of an action chunk."""

    length: int
    first: Annotated[int, derived("FAST's first id (language.fast.skip)")]
    """The model's id for code 0. The others count down from it."""


@section
class LanguageInput:
    """Describes the tokenized text of one sample."""

    vocabulary: int
    length: int
    bos: str
    eos: str
    recipe: Recipe | None
    codes: Annotated[CodesInput | None, user_key("language.fast")]

    @property
    def tokens(self) -> int:
        """The length of a training sequence: text, then FAST tokens, then padding."""
        return self.length + (self.codes.length if self.codes else 0)


@section
class OtherSource:
    """Holds what an additional source uses in place of the first source's inputs."""

    cameras: list[str]
    actions: ActionInput | None
    state: StateInput | None
    control: ControlInput | None
    joined: dict[str, list[str]]
    names: dict[str, list[str]] = shown({})


@section
class SampleConfig:
    """Describes how a raw observation becomes a model's input. Checkpoints store it."""

    clip: ClipConfig
    actions: Annotated[ActionInput | None, _HELD]
    state: Annotated[StateInput | None, user_key("state"), _HELD] = None
    control: Annotated[ControlInput | None, _HELD] = None
    rays: Annotated[bool, user_key("model.rays")] = False
    language: Annotated[LanguageInput | None, user_key("language")] = None
    joined: Annotated[dict[str, list[str]], JOINED_COLUMNS] = field(default_factory=dict)
    """The source columns that make up each joined column."""
    names: Annotated[
        dict[str, list[str]],
        derived("the channels' names (dataset.action_names, dataset.state_names)"),
    ] = shown({})
    """The names of the channels of the `action` and of the `state`, where they have any."""
    others: Annotated[dict[str, OtherSource], SOURCES] = field(default_factory=dict)
    """The other sources, by name. Their columns are staged under the first source's names."""
    keeps_bars: Annotated[
        bool, derived("whether augmentation spares the bars of frames.fit=pad")
    ] = added(False)
    """Whether the frames have the bars of `frames.fit=pad`, which augmentation must keep."""

    def of(self, source: str) -> "SampleConfig":
        """Returns this config with the cameras and columns of one source."""
        if source == MAIN:
            return self
        own = self.others[source]
        return replace(
            self,
            clip=replace(self.clip, cameras=own.cameras),
            actions=own.actions,
            state=own.state,
            control=own.control,
            joined=own.joined,
            names=own.names,
        )

    @property
    def staged_actions(self) -> dict[str, ActionInput]:
        """Each source's action input, with the names that its columns are staged under."""
        if not (first := self.actions):
            return {}
        return {MAIN: first} | {
            name: replace(own.actions, column=first.column, state=first.state)
            for name, own in self.others.items()
            if own.actions
        }
