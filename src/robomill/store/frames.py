"""An episode's frames at training size: from the store, or from the source's own videos."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from robomill.errors import ConfigError, some
from robomill.sources.episode import Picture
from robomill.store.packed import PackedArray
from robomill.store.staged import Staged


def camera_array(folder: Path, view: int) -> Path:
    """Cameras go by their place in the experiment's list: their names can be any text."""
    return folder / f"camera-{view}.zarr"


class FrameStore(Protocol):
    def read(self, episode: int, rows: Sequence[int]) -> NDArray[np.uint8]:
        """Views x rows x height x width x 3, for `rows` that never fall."""


class StoredFrames:
    def __init__(self, staged: Staged, shards: Sequence[Path], views: int) -> None:
        self._places = staged.places
        self._arrays = [
            [PackedArray(camera_array(folder, view)) for view in range(views)] for folder in shards
        ]
        for arrays, rows in zip(self._arrays, staged.shard_rows, strict=True):
            arrays[0].require_length(rows)

    def read(self, episode: int, rows: Sequence[int]) -> NDArray[np.uint8]:
        place = self._places[episode]
        items = [place.first_row + row for row in rows]
        return np.stack([array.read(items) for array in self._arrays[place.shard]])


class SourceFrames:
    def __init__(
        self,
        staged: Staged,
        roots: Sequence[Path],
        cameras: list[str],
        resize: Callable[[Picture], Picture],
    ) -> None:
        """`roots` has the folder of each shard's videos."""
        shards = (staged.videos(shard, root) for shard, root in enumerate(roots))
        self._videos = {key: video for videos in shards for key, video in videos.items()}
        if lacking := [
            c for c in cameras if any((e, c) not in self._videos for e in staged.places)
        ]:
            raise ConfigError(
                f"frames.store=source needs plain video files, and {some(lacking)} has others, "
                "such as stereo ones. Use frames.store=auto."
            )
        self._cameras = cameras
        self._resize = resize

    def read(self, episode: int, rows: Sequence[int]) -> NDArray[np.uint8]:
        videos = (self._videos[episode, camera] for camera in self._cameras)
        distinct, places = np.unique(rows, return_inverse=True)
        views = [list(map(self._resize, video.read(distinct.tolist()))) for video in videos]
        return np.array(views)[:, places]
