"""Defines the episode that every reader returns, with its frames, findings and annotations."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from robomill.utils.errors import EpisodeError, format_list

Picture = NDArray[np.uint8]
"""An RGB image of shape (H, W, 3)."""
Attribute = bool | int | float | str
SMALL_SIDE = 48
NEAREST, FARTHEST = 0.05, 20.0  # meters: the ends of the gray scale for depth
CALIBRATION_VALUES = 27
CALIBRATION = "{camera}.calibration"
"""A column that holds the image's height and width, the 3 x 3 intrinsics in its pixels, and
the 4 x 4 pose from camera (x right, y down, z ahead) to world, both row-major."""
NEAR_SECONDS = 0.1
UNREAD_ANNOTATIONS = "annotations"
"""The code of the warning for an episode whose annotations cannot be read correctly."""


@dataclass(frozen=True, slots=True)
class Annotation:
    """A language annotation that applies to some rows of an episode.

    An episode's annotations are sorted by `start`. Among ties, persistent ones come first, sorted
    by their time, and any remaining ties keep the source's order.
    """

    start: int
    """The first row at which it applies, or the episode's length if it starts after the end."""
    persistent: bool
    """If true, it applies until the next one of its kind, which may be empty and just end it.
    If false, it is an event that applies to one row."""
    near: tuple[int, int]
    """The half-open range of rows at which it counts as just said: an event's row, or the rows
    within NEAR_SECONDS of a persistent one's time."""
    role: str
    content: str | None
    style: str | None
    camera: str | None = None
    tool_calls: tuple[str, ...] = ()
    """The tool calls, each a JSON string."""


@dataclass(frozen=True)
class Place:
    """Says where in an episode a finding lies, so that the episode viewer can mark it."""

    rows: Sequence[range]
    camera: str | None = None
    role: str | None = None
    """`action` or `state`, if the finding is about some channels of that column."""
    channels: Sequence[int] = ()


@dataclass(frozen=True)
class Finding:
    """An error or warning about an episode or a source. `finding_codes` lists the codes."""

    code: str
    severity: Literal["error", "warning"]
    """An error makes an episode unusable. With a warning, it was still read correctly."""
    message: str

    def as_plain(self) -> dict[str, str]:
        """Returns the fields that tables and JSON hold."""
        return {"code": self.code, "severity": self.severity, "message": self.message}


@dataclass(frozen=True)
class PlacedFinding(Finding):
    """A finding that knows where in its episode it lies. The place is never stored."""

    place: Place


def measured(meters: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the depth with 0 in place of NaN, infinite and negative values."""
    return np.where(np.isfinite(meters) & (meters > 0), meters, np.float32(0))


def require_frames(given: int, asked: int) -> None:
    """Raises if a reader gave the wrong number of frames, which would misalign them with rows."""
    if given != asked:
        raise EpisodeError(
            "frame_count", f"The reader gave {given} frames where {asked} were asked for."
        )


class Frames(ABC):
    """One camera's frames in one episode. Frame i belongs to row i."""

    @property
    def is_video(self) -> bool:
        """Whether the frames are video, where a codec may decode a still image unevenly."""
        return False

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        """Yields the frames at `indices`, which must be increasing and within the episode."""

    def small(self, indices: Sequence[int]) -> Iterator[Picture]:
        """Yields the frames at about SMALL_SIDE pixels on the short side, as cheaply as it can."""
        return map(_subsampled, self.read(indices))

    def small_and_large(self, indices: Sequence[int], side: int) -> Iterator[tuple[Picture, ...]]:
        """Yields each frame as `small` does and at a larger size, from a single decoding.

        The larger one may be scaled down, to no less than `side` pixels on the short side.
        """
        return ((_subsampled(picture), picture) for picture in self.read(indices))


def _subsampled(picture: Picture) -> Picture:
    step = max(1, min(picture.shape[:2]) // SMALL_SIDE)
    return picture[step // 2 :: step].take(np.arange(step // 2, picture.shape[1], step), 1)


class DepthFrames(Frames):
    """A depth stream. `read` gives gray on a fixed scale: bright is near, black is unknown."""

    @abstractmethod
    def meters(self, indices: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        """Yields depth maps (H, W) in meters, with 0 where nothing was measured."""

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        for depth in self.meters(indices):
            nearness = np.log(FARTHEST / depth.clip(NEAREST, FARTHEST)) / np.log(FARTHEST / NEAREST)
            gray = np.where(depth > 0, 1 + np.rint(254 * nearness), 0).astype(np.uint8)
            yield np.repeat(gray[..., None], 3, axis=-1)


class Episode(ABC):
    """One recording: rows of numbers, with a frame from each camera and a text for each row.

    A column or camera that cannot be read correctly raises when it is accessed.
    """

    def __init__(self, episode_id: int, cameras: Iterable[str], depths: Iterable[str] = ()) -> None:
        self.id = episode_id
        self.cameras = list(cameras)
        self.depths = list(depths)
        """The names of the depth streams. `camera` opens them as DepthFrames."""
        self.findings: list[Finding] = []
        self.attributes: dict[str, Attribute] = {}
        """Episode-level metadata from the source, such as its `split` or the weather."""
        self._opened: dict[str, Frames] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The names that `column` takes."""

    @property
    @abstractmethod
    def row_tasks(self) -> list[str]:
        """Each row's text; empty where there is none."""

    @abstractmethod
    def _read_column(self, name: str) -> NDArray[Any]: ...

    @abstractmethod
    def _open_camera(self, name: str) -> Frames: ...

    @property
    def task(self) -> str:
        """The text with which the episode starts."""
        return self.row_tasks[0]

    @property
    def annotations(self) -> list[Annotation]:
        """The annotations. If any is unreadable, it is empty and `findings` has a warning."""
        return []

    def column(self, name: str) -> NDArray[Any]:
        """Returns a column's values as stored, with rows on the first axis."""
        if name not in self.columns:
            raise EpisodeError(
                "missing_column",
                f"Episode {self.id} has no column {name!r}. It has: "
                f"{format_list(self.columns, 24)}.",
            )
        values = self._read_column(name)
        if len(values) != len(self):
            raise EpisodeError(
                "row_count", f"{name} has {len(values)} rows, and episode {self.id} {len(self)}."
            )
        return values

    def camera(self, name: str) -> Frames:
        """Returns the frames of a camera or depth stream, which is opened on first use."""
        if name not in self.cameras + self.depths:
            raise EpisodeError(
                "missing_camera",
                f"Episode {self.id} has no camera {name!r}. It has: {format_list(self.cameras)}.",
            )
        if name not in self._opened:
            self._opened[name] = self._open_camera(name)
        return self._opened[name]

    def frames(self, camera: str, indices: Iterable[int]) -> NDArray[np.uint8]:
        """Returns the frames at `indices`, which may be in any order, as (T, H, W, 3)."""
        rising, order = self._sorted(indices)
        pictures = list(self.camera(camera).read(rising))
        require_frames(len(pictures), len(rising))
        return np.stack(pictures)[order]

    def depth(self, name: str, indices: Iterable[int]) -> NDArray[np.float32]:
        """Returns depth maps (T, H, W) in meters, with 0 where nothing was measured."""
        rising, order = self._sorted(indices)
        if name not in self.depths or not isinstance(frames := self.camera(name), DepthFrames):
            raise EpisodeError(
                "missing_camera",
                f"Episode {self.id} has no depth stream {name!r}. It has: "
                f"{format_list(self.depths)}.",
            )
        maps = list(frames.meters(rising))
        require_frames(len(maps), len(rising))
        return np.stack(maps)[order]

    def _sorted(self, indices: Iterable[int]) -> tuple[list[int], NDArray[np.intp]]:
        """Returns the sorted unique indices, and the position of each given one among them."""
        wanted = np.array(list(indices))
        if not wanted.size or wanted.dtype.kind not in "iu":
            raise ValueError(f"Frames are addressed by one or more integers, not by {wanted}.")
        outside = wanted[(wanted < 0) | (wanted >= len(self))]
        if outside.size:
            raise IndexError(
                f"Episode {self.id} has frames 0 to {len(self) - 1}, not {format_list(outside)}."
            )
        rising, order = np.unique(wanted, return_inverse=True)
        return rising.tolist(), order

    def warn(self, code: str, message: str) -> None:
        """Adds a warning to `findings`, unless it is already there."""
        if (finding := Finding(code, "warning", message)) not in self.findings:
            self.findings.append(finding)

    def __repr__(self) -> str:
        return f"<Episode {self.id}: {len(self)} frames of {format_list(self.cameras)}>"
