"""Applies a `Reading` to an episode: it flips, aligns and resamples it, and joins columns."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from robomill.config.data import Flip, Reading
from robomill.data.episode import Annotation, DepthFrames, Episode, Frames, Picture
from robomill.data.io import limits
from robomill.data.io.frame_rates import resampled, resampled_length
from robomill.data.io.video import VideoFrames
from robomill.utils.errors import EpisodeError

FLIPPED_AXES = {"none": (), "vertical": (0,), "horizontal": (1,), "both": (0, 1)}
Item = TypeVar("Item")


def combined_flip(first: str, second: str) -> str:
    """Returns the one flip that has the effect of both."""
    axes = set(FLIPPED_AXES[first]) ^ set(FLIPPED_AXES[second])
    return next(flip for flip, own in FLIPPED_AXES.items() if set(own) == axes)


def viewed(episode: Episode, reading: Reading) -> Episode:
    """Returns the episode with `reading` applied. The view exposes only the `Episode` interface."""
    return _View(episode, reading)


def _rows(stored: Episode, reading: Reading) -> Sequence[int]:
    """Returns the stored row that each row is read from."""
    rows = reading.rows(len(stored))
    if not (reading.fps and rows):
        return rows
    if reading.stated_fps:
        seconds = np.arange(rows.stop) / reading.stated_fps.get(str(stored.id), reading.fps)
    else:
        video = stored.camera(stored.cameras[0])
        assert isinstance(video, VideoFrames)  # only video folders are timed by their videos
        seconds = video.seconds[: rows.stop]
    count, what = resampled_length(seconds, reading.fps), f"frames at {reading.fps:g} fps"
    limits.require_at_most(f"Episode {stored.id}", count, limits.MOST_ROWS, what)
    return [int(row) for row in resampled(seconds, reading.fps)[:: rows.step]]


class _View(Episode):
    def __init__(self, stored: Episode, reading: Reading) -> None:
        super().__init__(stored.id, stored.cameras, stored.depths)
        self.findings, self.attributes = stored.findings, stored.attributes
        self._stored = stored
        self._reading = reading
        self._rows = _rows(stored, reading)
        if not self._rows:
            cause = f", and action_offset={reading.action_offset} leaves none" if stored else ""
            raise EpisodeError("no_rows", f"Episode {self.id} has {len(stored)} rows{cause}.")

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self._stored.columns, *self._reading.joined]))

    @property
    def row_tasks(self) -> list[str]:
        tasks = self._stored.row_tasks
        return [tasks[row] for row in self._rows]

    @property
    def annotations(self) -> list[Annotation]:
        """Annotations between two rows move to the later. An event is dropped with its row."""
        return [
            replace(own, start=self._row(own.start), near=(self._row(low), self._row(high)))
            for own in self._stored.annotations
            for low, high in [own.near]
            if own.persistent or own.start in self._rows
        ]

    def _row(self, stored: int) -> int:
        return bisect_left(self._rows, stored)

    def _read_column(self, name: str) -> NDArray[Any]:
        offset = self._reading.action_offset if name in self._reading.shifted else 0
        rows, stored = np.array(self._rows) + offset, self._stored.column
        if parts := self._reading.joined.get(name):
            return np.hstack([stored(part)[rows].reshape(len(self), -1) for part in parts])
        return stored(name)[rows]

    def _open_camera(self, name: str) -> Frames:
        frames, flip, rows = self._stored.camera(name), self._reading.flip, self._rows
        if isinstance(frames, DepthFrames):
            return _ViewedDepth(frames, rows, flip)
        if isinstance(frames, VideoFrames):
            frames = replace(frames.pick(rows), decoder=self._reading.decoder)
            return frames if flip == "none" else _ViewedFrames(frames, range(len(rows)), flip)
        return _ViewedFrames(frames, rows, flip)


@dataclass(frozen=True)
class _ViewedFrames(Frames):
    stored: Frames
    rows: Sequence[int]
    flip: Flip

    @property
    def is_video(self) -> bool:
        return self.stored.is_video

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        return _picked(self.stored.read, [self.rows[index] for index in indices], self.flip)

    def small(self, indices: Sequence[int]) -> Iterator[Picture]:
        return _picked(self.stored.small, [self.rows[index] for index in indices], self.flip)

    def small_and_large(self, indices: Sequence[int], side: int) -> Iterator[tuple[Picture, ...]]:
        rows = [self.rows[index] for index in indices]
        for sizes in _repeated(lambda once: self.stored.small_and_large(once, side), rows):
            yield tuple(_flipped(picture, self.flip) for picture in sizes)


@dataclass(frozen=True)
class _ViewedDepth(DepthFrames):
    stored: DepthFrames
    rows: Sequence[int]
    flip: Flip

    def meters(self, indices: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        return _picked(self.stored.meters, [self.rows[index] for index in indices], self.flip)


def _picked(
    read: Callable[[Sequence[int]], Iterator[NDArray[Any]]], rows: list[int], flip: Flip
) -> Iterator[NDArray[Any]]:
    """Reads and flips the frames of `rows`."""
    return (_flipped(pixels, flip) for pixels in _repeated(read, rows))


def _flipped(pixels: NDArray[Any], flip: Flip) -> NDArray[Any]:
    return np.ascontiguousarray(np.flip(pixels, FLIPPED_AXES[flip]))


def _repeated(read: Callable[[Sequence[int]], Iterator[Item]], rows: list[int]) -> Iterator[Item]:
    """Yields what `read` gives for each of `rows`, and asks it once for a row that repeats."""
    counts = Counter(rows)
    repeats = iter(counts.values())
    for item in read(list(counts)):  # not zipped, so that the audit sees a reader's miscount
        yield from [item] * next(repeats, 1)
