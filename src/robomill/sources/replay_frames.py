"""A replay buffer's pictures: in its arrays, or in videos that ran beside its rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.errors import EpisodeError
from robomill.sources.episode import Episode, Frames, Picture
from robomill.sources.pairing import keeps_pace, own_video
from robomill.sources.replay_buffer import ReplayBuffer
from robomill.sources.video import VideoFrames, index_video

ROUNDING = 1e-3  # how far, as a share of white, a float pixel may stray outside its range
LEAST_SIDE = 5  # smaller ones are matrices
BLOCK_VALUES = 2**28
CLOCK_ROUNDING = 1e-3  # seconds
MOST_OVERRUN = 1.0  # seconds by which a camera may stop after the rows


def picture_size(shape: Sequence[int]) -> tuple[int, int] | None:
    """Height and width, if an array of this shape holds pictures."""
    match shape:
        case [_, height, width, 3] | [_, 3, height, width] if min(height, width) >= LEAST_SIDE:
            return height, width
    return None


@dataclass(frozen=True)
class ArrayFrames(Frames):
    buffer: ReplayBuffer
    path: str
    rows: range

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        return map(self._as_bytes, self._stored(indices))

    def _stored(self, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        array = self.buffer.array(self.path)
        # A call costs milliseconds, so read a chunk, or 32 small ones, at a time.
        block = min(max(array.chunks[0], 32), BLOCK_VALUES // math.prod(array.shape[1:]))
        for _, group in groupby((self.rows[i] for i in indices), key=lambda row: row // block):
            rows = list(group)
            pictures = self.buffer.read(self.path, range(rows[0], rows[-1] + 1))
            if pictures.shape[-1] != 3:
                pictures = np.ascontiguousarray(np.moveaxis(pictures, 1, -1))
            for row in rows:
                yield pictures[row - rows[0]]

    @cached_property
    def _white(self) -> int:
        """Floats run to 1 or to 255. The episode's first picture that is not black tells which."""
        peaks = (float(picture.max()) for picture in self._stored(range(len(self.rows))))
        peak = next((peak for peak in peaks if peak > 0), 0.0)
        is_float = self.buffer.array(self.path).dtype.kind == "f"
        return 1 if is_float and peak <= 1 + ROUNDING else 255

    def _as_bytes(self, picture: NDArray[Any]) -> Picture:
        if picture.dtype == np.uint8:
            return picture
        low, high, white = picture.min(), picture.max(), self._white
        if not (low >= -ROUNDING * white and high <= (1 + ROUNDING) * white):
            where = self.buffer.where(self.path)
            raise EpisodeError(
                "pixel_range", f"{where} has pixels of {low} to {high}, not of 0 to {white}."
            )
        return np.rint(picture if white == 255 else picture * 255).astype(np.uint8)


def steady_rate(times: NDArray[Any]) -> float | None:
    """Rows a second, if they lie on a grid, as Diffusion Policy's recorder puts them."""
    elapsed = times.astype(np.float64).ravel()
    if len(elapsed) != len(times) or len(times) < 2 or not np.isfinite(elapsed).all():
        return None
    elapsed = elapsed - elapsed[0]
    grid = np.linspace(0, elapsed[-1], len(elapsed))
    is_steady = grid[1] > CLOCK_ROUNDING and np.abs(elapsed - grid).max() <= CLOCK_ROUNDING
    return float(1 / grid[1]) if is_steady else None


def recorded_video(episode: Episode, path: Path, times: NDArray[Any] | None) -> VideoFrames:
    """The recorder starts rows and video at one instant, and fills both up to a steady rate.

    A row has the first frame at or after its time.
    """
    video, seconds = index_video(path)
    rate = None if times is None else steady_rate(times)
    if times is None or len(seconds) == len(episode):
        return own_video(episode, path, rate)
    counts = f"{path} has {len(seconds)} frames for {len(episode)} rows"
    if rate is None:
        raise EpisodeError("video_clock", f"{counts}, whose timestamps are not evenly spaced.")
    seconds = seconds - seconds[0]
    if len(seconds) > 1 and not keeps_pace(seconds, (len(seconds) - 1) / seconds[-1]):
        raise EpisodeError("video_clock", f"{counts}, and its frames are not evenly spaced.")
    elapsed = np.arange(len(episode)) / rate
    wanted = np.searchsorted(seconds, elapsed - CLOCK_ROUNDING)
    numbers = wanted.clip(max=len(seconds) - 1)
    if not np.diff(numbers).all() or seconds[-1] > elapsed[-1] + MOST_OVERRUN:
        raise EpisodeError(
            "frame_count",
            f"{counts}. The frames span {seconds[-1]:.2f} s and the rows {elapsed[-1]:.2f} s, "
            "so they cannot be paired by time. Check that the video is this episode's, and whole.",
        )
    if wanted[-1] > numbers[-1]:
        early = elapsed[-1] - seconds[-1]
        episode.warn("video_pairing", f"{path}: the last row's frame is {early:.3f} s early.")
    return replace(video, stamps=video.stamps[numbers], keyframes=video.keyframes[numbers])
