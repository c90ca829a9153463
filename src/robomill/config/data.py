"""Keys for reading, selecting and preparing episodes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from robomill.config.action_layout import ActionLayout, RotationChannels
from robomill.config.base import REPEATED, Name, added, derived, section

IdSet = Annotated[list[NonNegativeInt], AfterValidator(lambda ids: sorted(set(ids)))]
NormalizerMode = Literal["min_max", "quantile", "z_score"]
Columns = Name | Annotated[list[Name], Field(min_length=1)] | None
"""One column, or several that are concatenated."""
Anchors = list[NonNegativeInt | None]
AUTO = "auto"
MAIN = "main"
"""The name of the first source."""
IDS_PER_SOURCE = 10**9
Flip = Literal["none", "vertical", "horizontal", "both"]
Decoder = Literal["av", "decord"]
Value = bool | int | float | str
DATASET = "dataset"
"""In a mixture, the episode attribute that names the episode's source."""
SPLIT = "split"
ROLLOUTS = "rollouts://"
"""The prefix of a source that is another experiment's rollouts."""
OWN_ROLLOUTS = f"{ROLLOUTS}self"
"""The source that is the rollouts of this very experiment, as trained without that source."""
BOOLEANS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}


JOINED_COLUMNS = derived("the joined columns (dataset.action, dataset.state)")


@section
class Reading:
    """Holds the resolved settings with which a source's episodes are read."""

    flip: Flip = "none"
    action_offset: int = 0
    """Row i gets the action that is stored in row i + `action_offset`."""
    shifted: Annotated[list[str], REPEATED] = field(default_factory=list)
    """The columns that `action_offset` shifts. A joined column is shifted, but not its parts."""
    row_step: int = 1
    decoder: Decoder = "av"
    joined: Annotated[dict[str, list[str]], JOINED_COLUMNS] = field(default_factory=dict)
    """Extra columns, each the concatenation of some of the source's columns."""
    fps: float | None = added(None)
    """The frame rate to which episodes are resampled by time, before `row_step` applies. It is set
    only if an episode has, or may have, another frame rate."""
    stated_fps: Annotated[
        dict[str, float], derived("the rates that episodes are resampled from (dataset.fps)")
    ] = added({})
    """The frame rate to resample from, by episode id. Without one, video timestamps are used."""
    corrections: Annotated[
        list[str], derived("what the videos need to look as a player shows them")
    ] = added([])
    """The corrections that the videos need, such as `color` for HDR. They are always applied; this
    list only makes the ids differ from those of artifacts built without them."""

    def rows(self, stored: int) -> range:
        """Returns the rows that are read of an episode with `stored` rows."""
        return range(0, stored - self.action_offset, self.row_step)


def source_key(name: str) -> str:
    """Returns the config key of the source with this name."""
    return "dataset" if name == MAIN else f"dataset.others.{name}"


def canonical(value: Value) -> str:
    """Returns a value's canonical text, so that true, yes, on, 1, 1.0 and "1" compare equal."""
    text = str(value).strip()
    if re.fullmatch(r"[+-]?\d+(\.\d*)?([eE][+-]\d\d?)?", text):
        whole, _, decimals = f"{Decimal(text):zf}".partition(".")
        return f"{whole}.{decimals}".rstrip("0").removesuffix(".")
    return BOOLEANS.get(text.lower(), text)


def accepted(wanted: Value | list[Value]) -> list[str]:
    """Returns the sorted canonical texts of a value or a list of values."""
    return sorted(set(map(canonical, wanted if isinstance(wanted, list) else [wanted])))


def without_nulls(entries: Any) -> Any:
    """Drops a mapping's null entries, which is how an override removes one of a recipe's."""
    if not isinstance(entries, Mapping):
        return entries
    return {name: entry for name, entry in entries.items() if entry is not None}


Where = Annotated[
    dict[Name, Value | Annotated[list[Value], Field(min_length=1)]],
    BeforeValidator(without_nulls),
    AfterValidator(lambda where: {name: accepted(wanted) for name, wanted in where.items()}),
]
"""For each attribute, the value or values of which an episode must have one."""


@section
class SourceConfig:
    """Configures where one dataset is and how it is read."""

    source: Name
    """A folder or file, `hf://`, `s3://`, `demo://pusht/N` for N scripted Push-T episodes,
    `demo://metaworld/N` for N of each Meta-World task, or `rollouts://EXPERIMENT` for the episodes
    that its policy plays. In a mixture, `rollouts://self` is this experiment without that source.
    Ids depend on its content, not on its path."""
    overrides: list[str] = added([])
    """`KEY=VALUE` overrides for the experiment of `rollouts://`: one quoted string, or a list in a
    recipe."""
    where: Where = added({})
    """Conditions on this source's episodes alone, as in `filter.where`. `{success: true}` keeps
    its successes."""
    format: str = AUTO
    """A format's name, or your own reader as `MODULE.CLASS`. `auto` finds it from the files."""
    videos: Annotated[list[Name], Field(min_length=1)] | None = added(None)
    """In a video folder, the videos that are footage: folders, files or patterns such as
    `*_rgb.mp4`. By default, all that are not named as depth, masks, previews and the like."""
    caption_files: list[Name] | None = added(None)
    """In a video folder, the files that hold the captions: folders, files or patterns. `[]` reads
    none. By default they are found from their names."""
    caption_column: Name | None = added(None)
    """In a video folder, the column of a table, or the key of a JSON file, that holds the
    caption. By default it is found from its title."""
    cameras: list[str] | None = None
    """The cameras to read, which may include depth streams. By default the first cameras, as many
    as the model takes, except those named as depth, masks, edges or previews. For a policy, their
    number is the default of `model.views`."""
    control_cameras: list[str] | None = None
    """The control camera of each view, for `model.control=cameras`."""
    action: Columns = AUTO
    """The action column, or several to concatenate as `action`. `auto` finds `action` or
    `actions`."""
    state: Columns = AUTO
    """The state column, or several to concatenate as `state`. `auto` finds `observation.state` or
    `state`."""
    action_names: list[Name] | None = added(None)
    """A name for each channel of the action, in place of the dataset's own."""
    state_names: list[Name] | None = added(None)
    """A name for each channel of the state, in place of the dataset's own."""
    action_rotations: list[RotationChannels] | None = added(None)
    """The action's channels that hold rotations, or `[]` for none. By default they are found from
    the names and the values."""
    state_rotations: list[RotationChannels] | None = added(None)
    """The state's channels that hold rotations, in the form of `action_rotations`."""
    fps: PositiveFloat | None = None
    """The frame rate, for formats that store none. The videos of a video folder are resampled to it
    by time, as are episodes with different frame rates if the model takes no actions."""
    episodes: IdSet | str | None = None
    """The episodes to read: ids, or a half-open range such as `0:50`. Others are never read or
    fetched."""
    flip: Flip | None = None
    """Flips the images of all cameras; `both` rotates by 180°. By default what the format needs."""
    action_offset: NonNegativeInt | None = None
    """Row i gets the action stored in row i + n, and the last n rows are left out. By default what
    the format needs."""
    row_step: PositiveInt = 1
    """Only every nth row is read. The actions and events between are lost."""
    decoder: Decoder = "av"
    """The video decoder. `decord` needs the extra of that name."""
    video_order: Literal["times", "ids"] | None = None
    """Whether timestamps or ids locate LeRobot episodes in a shared video, if the two disagree."""
    layout: ActionLayout | None = None
    """What the action's channels mean. If set, actions are converted to one format for all
    robots."""
    weight: PositiveFloat | None = None
    """The source's sampling weight in a mixture. If no source has one, all windows are equally
    likely; otherwise the default is 1."""


@section
class OtherSourceConfig(SourceConfig):
    """Configures an additional source of a mixture."""

    normalizer: Name | None = None
    """A source of the same robot, such as `main`, to pool its statistics with. By default it has
    its own, unless it is `rollouts://`, which takes those of `main`. Its own name keeps them
    apart."""
    anchors: Anchors | None = None
    """Replaces `actions.anchors` for this source. A list of nulls keeps its actions absolute."""


@section
class DatasetConfig(SourceConfig):
    """Configures the main source, and any others that are mixed with it."""

    shard_size: PositiveInt = 64
    """Episode ids per shard. All later artifact ids depend on it, so choose it before training."""
    mixed_rates: bool = False
    """Allow episodes and sources with different frame rates. They are not resampled, so the model
    sees them at different speeds."""
    others: Annotated[
        dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], OtherSourceConfig],
        BeforeValidator(without_nulls),
    ] = field(default_factory=dict)
    """Further sources, by name. The nth adds n billion to its episodes' ids. Their cameras and
    columns default to the first source's names."""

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
        """All sources by name, starting with the main one."""
        return {MAIN: self, **self.others}

    @property
    def normalizers(self) -> dict[str, str]:
        """Maps each source to the source whose normalization statistics it uses."""
        return {MAIN: MAIN} | {
            name: own.normalizer or (MAIN if own.source.startswith(ROLLOUTS) else name)
            for name, own in self.others.items()
        }

    @property
    def weights(self) -> dict[str, float]:
        """The sampling weights of the sources that set one."""
        return {name: own.weight for name, own in self.sources.items() if own.weight}


@section
class FrameSize:
    """Gives the size of one camera's frames, and how images are resized to it."""

    height: PositiveInt
    """Height of one camera's frames, in pixels. It must be a multiple of the codec's stride times
    the model's patch size."""
    width: PositiveInt
    """Width of one camera's frames, in pixels, with the same constraint as the height."""
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    """How an image with another aspect ratio is resized. `crop` is centered; `pad` adds black
    bars."""


@section
class FramesConfig(FrameSize):
    """Configures the size of the frames and how they are stored."""

    store: Literal["auto", "jpeg", "lossless", "source"] = "auto"
    """How frames are stored. `auto` is JPEG for videos, and lossless for the rest. With `source`
    nothing is copied, and training decodes the videos."""
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 95
    """The quality of frames that are stored as JPEG."""

    @property
    def size(self) -> FrameSize:
        """The size keys, without the storage keys."""
        return FrameSize(height=self.height, width=self.width, fit=self.fit)


@section
class CannyConfig:
    """Holds the thresholds of the Canny edge detector."""

    low: PositiveFloat = 100.0
    """The lower threshold. A gradient above it is an edge if it connects to another edge."""
    high: PositiveFloat = 200.0
    """The upper threshold. A gradient above it is always an edge."""

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ValueError(f"canny.low={self.low:g} must not exceed canny.high={self.high:g}.")


@section
class Offsets:
    """Lists the rows of one sample, as offsets from the current row.

    Each list is ascending. Before an episode's start, its first row repeats.
    """

    frames: Sequence[int] = (0,)
    """The rows of every camera. They include 0."""
    state: Sequence[int] = (0,)
    """The rows of the state. They include 0."""
    actions: Sequence[int] = ()
    """The rows of the actions. Those from 0 on are the chunk, and have no gaps."""

    def __post_init__(self) -> None:
        for key in ("frames", "state", "actions"):
            object.__setattr__(self, key, list(getattr(self, key)))

    @property
    def seen_frames(self) -> list[int]:
        """The offsets of the frames that a robot has already recorded."""
        return [offset for offset in self.frames if offset <= 0]

    @property
    def seen_states(self) -> list[int]:
        """The offsets of the states that a robot has already recorded."""
        return [offset for offset in self.state if offset <= 0]

    @property
    def seen(self) -> list[int]:
        """The offsets at which a policy needs an observation."""
        return sorted({*self.seen_frames, *self.seen_states})

    @cached_property
    def by_key(self) -> dict[str, list[int]]:
        """The offsets of each action and state entry of a batch. Empty extras are left out."""
        extras = {
            "past_actions": [offset for offset in self.actions if offset < 0],
            "past_states": [offset for offset in self.state if offset < 0],
            "future_states": [offset for offset in self.state if offset > 0],
        }
        usual = {"actions": [offset for offset in self.actions if offset >= 0], "state": [0]}
        return usual | {key: offsets for key, offsets in extras.items() if offsets}


@section
class WindowConfig:
    """Says which rows of an episode make one sample."""

    frames: PositiveInt
    """Frames per sample: 1 plus a multiple of the codec's time stride."""
    given: NonNegativeInt = 1
    """The number of conditioning frames: 0, or 1 plus a multiple of the codec's time stride. It
    must be below `window.frames`."""
    frame_step: PositiveInt = 1
    """Rows from one frame to the next. The actions of all rows are kept."""
    stride: PositiveInt = 1
    """Rows from one window's start to the next."""
    pad: bool = False
    """Let windows extend past the episode's end. The built-in policies ignore the padding in
    their loss. Not for video models."""
    chunk: PositiveInt | None = None
    """The number of actions that a policy predicts at once. For FlashWAM and Fast-WAM, whose chunk
    spans their clip, it sets `window.frame_step`, or `window.frames` if you set the step too."""

    def __post_init__(self) -> None:
        if self.chunk and (self.frames, self.frame_step) != (1, 1):
            raise ValueError(
                f"window.chunk={self.chunk} needs window.frames=1 and window.frame_step=1."
            )
        if self.given >= self.frames and not self.chunk:
            raise ValueError(
                f"window.given={self.given} leaves none of window.frames={self.frames} to predict."
            )

    @cached_property
    def offsets(self) -> Offsets:
        """The rows of a sample: a clip that starts at the present row, or one frame and a chunk."""
        last = (self.frames - 1) * self.frame_step
        return Offsets(
            frames=range(0, last + 1, self.frame_step), actions=range(self.chunk or last)
        )

    @property
    def action_steps(self) -> int:
        """The length of the chunk, or the actions that lead from the first frame to the last."""
        return len(self.offsets.by_key["actions"])

    @cached_property
    def rows(self) -> int:
        """The rows that a window covers, from the present one on."""
        return 1 + max(*self.offsets.frames, *self.offsets.state, *self.offsets.actions)

    @property
    def fewest_rows(self) -> int:
        """The number of rows that an episode needs for one window."""
        return 1 if self.pad else self.rows

    def starts(self, episode_rows: int) -> range:
        """Returns the first row of every window in an episode of this length."""
        return self.starts_within(range(episode_rows))

    def starts_within(self, rows: range) -> range:
        """Returns the window starts within `rows`.

        They are a subset of the whole episode's starts, so trimming leaves cached latents valid.
        """
        first = rows.start + -rows.start % self.stride
        return range(first, rows.stop - self.fewest_rows + 1, self.stride)

    def frame_rows(self, start: int, episode_rows: int) -> list[int]:
        """Returns the row of each frame. Outside the episode, its first or last row repeats."""
        return [min(max(start + offset, 0), episode_rows - 1) for offset in self.offsets.frames]


@section
class ActionsConfig:
    """Configures whether actions are absolute or relative to the state."""

    mode: Literal["absolute", "relative"] = "absolute"
    """`relative` subtracts the state at the window's first row."""
    anchors: Anchors | None = None
    """For each action channel, the state channel to subtract, or null to keep it absolute. By
    default channels are paired by name, and by position if they have no names."""

    def __post_init__(self) -> None:
        if self.anchors is not None and self.mode == "absolute":
            raise ValueError("actions.anchors acts only with actions.mode=relative.")


@section
class StateConfig:
    """Selects the state channels that a model reads."""

    channels: Annotated[IdSet, Field(min_length=1)] | None = None
    """The state channels that the model reads, if it reads the state; by default all."""


@section
class NormalizerConfig:
    """Configures how actions and states are normalized."""

    mode: NormalizerMode = "min_max"
    """`min_max` maps the extremes to -1 and 1, and `quantile` maps q01 and q99 there. `z_score`
    gives a mean of 0 and a standard deviation of 1."""
    tolerance: PositiveFloat = 1e-4
    """A channel whose range is below this is treated as constant."""
    least_range: NonNegativeFloat = added(0.0)
    """A channel with a smaller range is scaled as if it had this one, so that the jitter of a
    resting joint does not count as much as the others' motion."""
    limit: PositiveFloat = 100.0
    """Preflight fails if a normalized training action exceeds this."""


@section
class ExpectConfig:
    """States facts about a recipe's dataset, which preflight checks."""

    episodes: PositiveInt | None = None
    """The expected number of readable episodes in the first source."""
    fps: PositiveFloat | None = None
    """The expected frame rate of the first source."""
    constant_actions: IdSet | None = None
    """Exactly these channels of the action are constant."""
    constant_states: IdSet | None = None
    """Exactly these channels of the state are constant."""
    constant_margin: Annotated[float, Field(gt=1)] | None = None
    """No channel's range may lie within this factor of `normalizer.tolerance`."""
