"""Summarizes a camera's frames for the audit, which sees each one once and at a small size."""

import hashlib
import io
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from robomill.data.episode import SMALL_SIDE, Frames, Picture, require_frames
from robomill.data.io.proxy_video import PROXY_SIDE, ProxyEncoder
from robomill.utils.worker import progress

GRID = 12
SAMPLES = 5
BLOCK = 32
GREY = np.array([0.299, 0.587, 0.114], np.float32)
CLEAR_CHANGE = 16  # gray levels. Videos that change less are alike without being copies.
NOISE_MEAN, NOISE_FLOOR, NOISE_PEAK = (
    2.5,
    2,
    5,
)  # gray levels, except the last, a multiple of the mean
ALIKE_WITHIN = math.floor(NOISE_FLOOR + NOISE_PEAK * NOISE_MEAN) + 1
"""In gray levels. In frames that `look_alike`, every cell differs by less."""
DIGEST_BYTES = 16
Cells = NDArray[np.uint8]
"""An array (frames, GRID²) of each cell's mean gray, in which most codec noise cancels."""


class CameraSummary:
    """Reduces a camera's frames to a coarse gray grid each, a digest and a few sample images."""

    def __init__(self, frames: Frames, count: int, proxy: ProxyEncoder | None = None) -> None:
        self.frames = frames
        self.frames_read = 0
        self._proxy = proxy
        self.cells: Cells = np.zeros((count, GRID**2), np.uint8)
        self.peaks = np.zeros(count, np.uint8)
        """Each frame's brightest value."""
        self.sampled_rows = np.linspace(0, count - 1, SAMPLES).round().astype(int).tolist()
        self._samples: list[Image.Image] = []
        self._digest = hashlib.sha256()

    def watch(self) -> None:
        """Reads every frame. It raises at an unreadable one, and keeps what it read until then."""
        row = 0
        for (height, width, _), alike in groupby(self._sampling(), attrgetter("shape")):
            down, across = _averaging(height), _greying(width)
            while block := list(islice(alike, BLOCK)):
                pixels = np.array(block, order="C").reshape(len(block), height, -1)
                rows = slice(row, row + len(block))
                self._digest.update(pixels.data)
                self.peaks[rows] = pixels.max(axis=(1, 2))
                grids = down @ pixels.astype(np.float32) @ across
                self.cells[rows], row = np.rint(grids).reshape(len(block), -1), rows.stop
        if not self.frames.is_video:  # its small frames skip pixels
            middle = list(self.frames.read([len(self.cells) // 2]))
            require_frames(len(middle), 1)
            self._digest.update(middle[0].tobytes())

    def _sampling(self) -> Iterator[Picture]:
        count = len(self.cells)
        for picture in self._small_frames(range(count)):
            progress.advance()
            if times := self.sampled_rows.count(self.frames_read):
                self._samples += [Image.fromarray(picture)] * times
            self.frames_read += 1
            if self.frames_read <= count:
                yield picture
        require_frames(self.frames_read, count)

    def _small_frames(self, rows: range) -> Iterator[Picture]:
        """Yields the small frames. If there is a proxy encoder, it gets each at a larger size."""
        if self._proxy is None:
            yield from self.frames.small(rows)
            return
        for small, large in self.frames.small_and_large(rows, PROXY_SIDE):
            self._proxy.add(large)
            yield small

    def signature(self) -> bytes | None:
        """Returns bytes that identify the video, or None if it barely changes.

        They hold a digest, and the cells and colors of SAMPLES frames to match re-encoded copies.
        """
        cells = self.cells[self.sampled_rows]
        if _change(cells) <= CLEAR_CHANGE:
            return None
        colours = [np.array(own.resize((3, 3), Image.Resampling.BOX)) for own in self._samples]
        both = np.hstack([cells, np.reshape(colours, (SAMPLES, -1)) // 4])  # codecs blur color
        return self._digest.digest()[:DIGEST_BYTES] + both.tobytes()

    def thumbnail(self) -> bytes | None:
        """Returns a JPEG of the first, middle and last sampled frames, or None if none was read."""
        if not self._samples:
            return None
        chosen = [self._samples[i] for i in (0, len(self._samples) // 2, -1)]
        size = ImageOps.contain(chosen[0], (2 * SMALL_SIDE, SMALL_SIDE)).size
        content = io.BytesIO()
        strip = np.hstack([np.asarray(image.resize(size)) for image in chosen])
        Image.fromarray(strip).save(content, "JPEG", quality=80)
        return content.getvalue()


@lru_cache(8)
def _greying(width: int) -> NDArray[np.float32]:
    """Returns the (3 * width, GRID) matrix from a row's colors to the gray of its cells."""
    return np.kron(_averaging(width), GREY).T


@lru_cache(8)
def _averaging(pixels: int) -> NDArray[np.float32]:
    """Returns the (GRID, pixels) matrix of each pixel's weight in each cell."""
    cell_of_part = np.arange(pixels * GRID).reshape(pixels, GRID) // pixels
    shares = (cell_of_part == np.arange(GRID)[:, None, None]).sum(axis=2) / pixels
    return np.asarray(shares, np.float32)


def difference(first: Cells, second: Cells) -> Cells:
    """Returns the absolute difference of two uint8 arrays, without wraparound."""
    return np.maximum(first, second) - np.minimum(first, second)


def look_alike(first: Cells, second: Cells) -> NDArray[np.bool_]:
    """Marks the frames that differ only by codec noise, which unlike motion is faint and even."""
    gaps = difference(first, second)
    mean = gaps.mean(axis=-1, dtype=np.float32)
    return np.asarray((mean <= NOISE_MEAN) & (gaps.max(axis=-1) <= NOISE_FLOOR + NOISE_PEAK * mean))


def same_footage(first: Cells, second: Cells) -> bool:
    """Returns whether two videos differ far less from each other than from their first frames."""
    change = min(_change(first), _change(second))
    is_close = difference(first, second).max() <= change / 6
    return bool(change > CLEAR_CHANGE and is_close and look_alike(first, second).all())


def _change(cells: Cells) -> int:
    return int(difference(cells, cells[0]).max())
