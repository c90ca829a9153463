"""Reads an episode's frames at training size, or a window's cached latents.

Frames come from the store or from the source's own videos. The codec is causal, so latents belong
to a window and not to a frame.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from robomill.config.data import FrameSize, WindowConfig
from robomill.data.episode import Picture
from robomill.data.io.fingerprint import PlannedFiles
from robomill.data.io.video import VideoFrames
from robomill.data.store.packed import PackedArray, write_packed
from robomill.data.store.staged import EPISODE, Staged
from robomill.utils.errors import ConfigError, format_list

Clip = tuple[int, Sequence[int]]
"""An episode, and some of its rows in non-decreasing order."""
DTYPE = "float16"
WINDOWS = pa.schema([EPISODE, ("start", pa.int64())])


def camera_array(folder: Path, view: int) -> Path:
    """Returns the path of a camera's array. It is named by index, since a name can be any text."""
    return folder / f"camera-{view}.zarr"


class FrameStore(ABC):
    """The base class for reading frames at training size."""

    def read(self, episode: int, rows: Sequence[int]) -> NDArray[np.uint8]:
        """Returns one clip as (views, rows, H, W, 3)."""
        return self.batch([(episode, rows)])[0]

    @abstractmethod
    def batch(self, clips: Sequence[Clip]) -> NDArray[np.uint8]:
        """Returns equal-length clips as (B, views, rows, H, W, 3), writing each frame in place."""


class StoredFrames(FrameStore):
    """Reads frames from the packed arrays that the `frames` step wrote."""

    def __init__(
        self,
        staged: Staged,
        shards: Sequence[Path],
        views: int,
        partial_views: Mapping[str, list[int]] | None = None,
    ) -> None:
        """`partial_views` lists the views of each source that lacks some. Its others are black."""
        self._places, self._views = staged.places, views
        sources = {place.shard: staged.datasets[e] for e, place in staged.places.items()}
        self._arrays: dict[int, dict[int, PackedArray]] = {}  # by shard and view
        for shard, source in sources.items():
            self._arrays[shard] = {
                view: PackedArray(camera_array(shards[shard], number))
                for number, view in enumerate((partial_views or {}).get(source, range(views)))
            }
            for array in self._arrays[shard].values():
                array.require_length(staged.shard_rows[shard])

    def batch(self, clips: Sequence[Clip]) -> NDArray[np.uint8]:
        first, *_ = self._arrays[self._places[clips[0][0]].shard].values()
        batch = _blank(len(clips), self._views, len(clips[0][1]), *first.item_shape)
        located = []
        wanted: dict[int, list[int]] = defaultdict(list)
        for episode, rows in clips:
            place = self._places[episode]
            items = [place.first_row + row for row in rows]
            located.append((items, self._arrays[place.shard]))
            wanted[place.shard] += items
        for shard, items in wanted.items():  # so that a cold disk works while the first are decoded
            for array in self._arrays[shard].values():
                array.prefetch(items)
        for views, (items, arrays) in zip(batch, located, strict=True):
            for number, view in enumerate(views):
                if number in arrays:
                    arrays[number].read_into(view, items)
                else:
                    view.fill(0)
        return batch


class SourceFrames(FrameStore):
    """Decodes and resizes frames straight from the source's video files."""

    def __init__(
        self,
        staged: Staged,
        roots: Sequence[Path],
        cameras: list[str],
        size: FrameSize,
        decode: Callable[[VideoFrames, list[int], FrameSize], Iterable[Picture]],
        planned: PlannedFiles | None = None,
    ) -> None:
        """`roots` has each shard's video folder. `planned` detects changes to local files."""
        shards = (staged.videos(shard, root) for shard, root in enumerate(roots))
        self._videos = {key: video for videos in shards for key, video in videos.items()}
        if lacking := [
            c for c in cameras if any((e, c) not in self._videos for e in staged.places)
        ]:
            raise ConfigError(
                f"frames.store=source needs plain video files, and {format_list(lacking)} has "
                "others, such as stereo ones. Use frames.store=auto."
            )
        self._cameras = cameras
        self._size = size
        self._decode = decode
        self._planned = planned

    def batch(self, clips: Sequence[Clip]) -> NDArray[np.uint8]:
        shape = (len(self._cameras), len(clips[0][1]), self._size.height, self._size.width, 3)
        batch = _blank(len(clips), *shape)
        for views, (episode, rows) in zip(batch, clips, strict=True):
            assert list(rows) == sorted(rows)  # or some of the batch would stay unwritten
            for view, camera in zip(views, self._cameras, strict=True):
                video = self._videos[episode, camera]
                if self._planned:
                    self._planned.read(video.path, partial(self._fill, view, video, rows))
                else:
                    self._fill(view, video, rows)
        return batch

    def _fill(self, view: NDArray[np.uint8], video: VideoFrames, rows: Sequence[int]) -> None:
        distinct = sorted(set(rows))
        for row, picture in zip(distinct, self._decode(video, distinct, self._size), strict=True):
            view[bisect_left(rows, row) : bisect_right(rows, row)] = picture


def _blank(*shape: int) -> NDArray[np.uint8]:
    """Allocates from Arrow's pool, which reuses pages. Fresh pages slow a read by up to a fifth."""
    return np.frombuffer(pa.allocate_buffer(math.prod(shape)), np.uint8).reshape(shape)


def write_latents(
    folder: Path,
    windows: Sequence[tuple[int, int]],
    latents: Iterable[NDArray[np.float32]],
    shape: tuple[int, ...],
) -> None:
    """Stores the latents (views, C, T, H, W) of each (episode, start), in order."""
    records = [{"episode": episode, "start": start} for episode, start in windows]
    pq.write_table(pa.Table.from_pylist(records, WINDOWS), folder / "windows.parquet")
    write_packed(folder / "latents.zarr", (own.astype(DTYPE) for own in latents), shape, DTYPE)


class StoredLatents:
    """Reads the cached latents of windows, which are stored as float16."""

    def __init__(self, staged: Staged, shards: Sequence[Path], window: WindowConfig) -> None:
        self._stride = window.stride
        self._arrays = [PackedArray(folder / "latents.zarr") for folder in shards]
        self._first_item: dict[int, tuple[int, int]] = {}
        counts = [0] * len(shards)
        for episode, place in staged.places.items():
            self._first_item[episode] = place.shard, counts[place.shard]
            counts[place.shard] += len(window.starts(place.frames))
        for array, count in zip(self._arrays, counts, strict=True):
            array.require_length(count)

    def read(self, episode: int, start: int) -> NDArray[np.float32]:
        """Returns a window's latents as float32 (views, C, T, H, W)."""
        shard, first = self._first_item[episode]
        return self._arrays[shard].read([first + start // self._stride])[0].astype(np.float32)
