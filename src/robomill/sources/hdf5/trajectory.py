"""One raw DROID recording: `trajectory.h5`, its metadata, and a video for each camera."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from robomill.errors import EpisodeError
from robomill.sources.episode import Frames, Picture
from robomill.sources.folders import split_suffix
from robomill.sources.hdf5.episode import ArrayEpisode, stated_attributes
from robomill.sources.hdf5.file import arrays_in, attributes_of, opened
from robomill.sources.pairing import naming, pair
from robomill.sources.reader import SHARED, Entry
from robomill.sources.records import Record, read_record
from robomill.sources.video import VideoFrames, index_video

VIDEOS = "recordings/MP4/"
STEREO = "-stereo"
STEREO_ASPECT = 3  # one eye is 16:9, and two are 32:9
ROLES = ("ext1", "ext2", "wrist")
CAMERA_TYPES = "observation/camera_type/"
WRIST_TYPE = 0
CLOCK = "observation/timestamp/control/step_start"  # milliseconds
RATE_TOLERANCE = 0.15  # the control loop runs a little under its nominal rate
ATTRIBUTES = ("uuid", "lab", "user_id", "date", "building", "scene_id", "robot_serial", "success")
"""Named one by one, since the metadata also holds the operator's name."""


class Trajectory(ArrayEpisode):
    """The rows, and which video each camera has. No video is opened."""

    joins: ClassVar[Mapping[str, Sequence[tuple[str, ...]]]] = {
        role: [(f"{group}/cartesian_position", f"{group}/gripper_position")]
        for role, group in [("action", "action"), ("state", "observation/robot_state")]
    }

    def __init__(self, root: Path, entry: Entry) -> None:
        details, paths = entry.parts[SHARED].details, [root / name for name in entry.files]
        self._path = paths[0]
        with opened(self._path) as file:
            arrays, stated = arrays_in(file), attributes_of(file)
        fault = None
        try:
            for path in paths:
                stated |= read_record(path) if path.suffix.lower() == ".json" else {}
        except EpisodeError as error:
            fault = error
        task = details.get("text") or stated.get("current_task")
        super().__init__(entry.id, str(self._path), arrays, task if isinstance(task, str) else "")
        if fault:
            self.warn("metadata", f"{fault} What {self._path.name} says is used instead.")
        if stated.get("trajectory_length", len(self)) != len(self):
            message = f"{len(self)} rows, not {stated['trajectory_length']!r:.20}"
            self.warn("length", f"{self._path} has {message}.")
        own = stated_attributes({name: stated.get(name) for name in ATTRIBUTES})
        self.attributes = own | details["attributes"] | {"annotated": "text" in details}
        if own.get("success", self.attributes.get("success")) != self.attributes.get("success"):
            self.warn(
                "metadata", f"{self._path}: its folder says otherwise of `success`, and wins."
            )
        files = {serial_of(path.name): path for path in paths if path.suffix.lower() == ".mp4"}
        self.serials = self._serials(stated, files)
        self.videos = {role: files[own] for role, own in self.serials.items() if own in files}
        self.cameras = list(self.videos)
        self.fps = self._measured_rate()

    def _serials(self, stated: Record, filmed: Iterable[str]) -> dict[str, str]:
        """By role. Without metadata they are found as DROID's own scripts find them."""
        named = {role: stated.get(f"{role}_cam_serial") for role in ROLES}
        if any(named.values()):
            return {role: str(serial) for role, serial in named.items() if serial}
        wrists: list[str] = []
        others: list[str] = []
        for name in self.columns:
            if name.startswith(CAMERA_TYPES):
                is_wrist = (self.column(name)[0] == WRIST_TYPE).all()
                (wrists if is_wrist else others).append(name.removeprefix(CAMERA_TYPES))
        serials = dict(zip(ROLES[:2], others, strict=False))
        serials |= {"wrist": wrists[0]} if len(wrists) == 1 else {}
        return serials | {f"camera_{own}": own for own in filmed if own not in serials.values()}

    def _measured_rate(self) -> float | None:
        with suppress(EpisodeError):
            steps = np.diff(self.column(CLOCK).ravel().astype(np.float64))
            # A clock in another unit gives no rate that a robot could have.
            if steps.size and 1 <= (step := float(np.median(steps))) <= 1000:
                return 1000 / step
        return None


class FilmedTrajectory(Trajectory):
    """Frame i belongs to row i, whatever rate a video's header states."""

    def __init__(self, root: Path, entry: Entry) -> None:
        super().__init__(root, entry)
        self.cameras = list(self.serials)
        usual = entry.parts[SHARED].details["fps"]
        if self.fps and abs(self.fps / usual - 1) > RATE_TOLERANCE:
            self.warn("timestamps", f"{self._path} runs at {self.fps:.3g} Hz, not at {usual:g}.")
        # All videos count, so that the length is the same whichever cameras are used.
        self._indexed: dict[str, VideoFrames] = {}
        for role, path in self.videos.items():
            with suppress(EpisodeError):  # it is raised again if the camera is used
                self._indexed[role] = index_video(path)[0]
        self._rows = len(self)
        short = [own.path for own in self._indexed.values() if len(own.stamps) == self._rows - 1]
        if short:
            self._length -= 1
            message = f"{self._rows - 1} frames for {self._rows} rows; the last row is left out"
            self.warn("trimmed_row", f"{short[0]} has {message}.")

    def _open_camera(self, name: str) -> Frames:
        path = self.videos.get(name, self._path.parent / f"{VIDEOS}{self.serials[name]}.mp4")
        if name not in self.videos:
            raise EpisodeError("missing_file", f"{path}, the video of {name}, is missing.")
        video = self._indexed.get(name) or index_video(path)[0]
        if (count := len(video.stamps)) != len(self):
            with naming(path):
                doubt = pair(count, self._rows, may_trim=True)
            if doubt:
                self.warn("video_pairing", f"{path}: {doubt}.")
        video = video.cut(0, len(self))
        ((height, width, _),) = (picture.shape for picture in video.read([0]))
        is_stereo = path.stem.endswith(STEREO) or width >= STEREO_ASPECT * height
        return LeftEye(video) if is_stereo else video


@dataclass(frozen=True)
class LeftEye(Frames):
    stereo: VideoFrames

    @property
    def is_video(self) -> bool:
        return True

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        for both in self.stereo.read(indices):
            yield np.ascontiguousarray(both[:, : both.shape[1] // 2])


def serial_of(video: str) -> str:
    return split_suffix(video)[0].removesuffix(STEREO)
