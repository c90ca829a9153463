"""An episode as a `Reading` shows it: flipped, aligned, thinned out, with joined columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.reading import Flip, Reading
from robomill.errors import EpisodeError
from robomill.sources.annotations import Annotation
from robomill.sources.episode import DepthFrames, Episode, Frames, Picture
from robomill.sources.video import VideoFrames

FLIPPED_AXES = {"none": (), "vertical": (0,), "horizontal": (1,), "both": (0, 1)}


def viewed(episode: Episode, reading: Reading) -> Episode:
    """It has the names of `Episode` alone, whatever the format's own class adds."""
    return _View(episode, reading)


class _View(Episode):
    def __init__(self, stored: Episode, reading: Reading) -> None:
        super().__init__(stored.id, stored.cameras, stored.depths)
        self.findings, self.attributes = stored.findings, stored.attributes
        self._stored = stored
        self._reading = reading
        self._rows = reading.rows(len(stored))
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
        return self._stored.row_tasks[: self._rows.stop : self._rows.step]

    @property
    def annotations(self) -> list[Annotation]:
        """One that lies between two rows goes to the later, but an event is lost with its row."""
        return [
            replace(own, start=self._row(own.start), near=(self._row(low), self._row(high)))
            for own in self._stored.annotations
            for low, high in [own.near]
            if own.persistent or own.start in self._rows
        ]

    def _row(self, stored: int) -> int:
        return min(-(-stored // self._rows.step), len(self))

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
    rows: range
    flip: Flip

    @property
    def is_video(self) -> bool:
        return self.stored.is_video

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        pictures = self.stored.read([self.rows[index] for index in indices])
        return (_flipped(picture, self.flip) for picture in pictures)

    def small(self, indices: Sequence[int]) -> Iterator[Picture]:
        pictures = self.stored.small([self.rows[index] for index in indices])
        return (_flipped(picture, self.flip) for picture in pictures)


@dataclass(frozen=True)
class _ViewedDepth(DepthFrames):
    stored: DepthFrames
    rows: range
    flip: Flip

    def metres(self, indices: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        maps = self.stored.metres([self.rows[index] for index in indices])
        return (_flipped(depth, self.flip) for depth in maps)


def _flipped(pixels: NDArray[Any], flip: Flip) -> NDArray[Any]:
    return np.ascontiguousarray(np.flip(pixels, FLIPPED_AXES[flip]))
