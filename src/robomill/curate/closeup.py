"""A second look, at full size and in colour, where the grey cells suggest a fault."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.curate.footage import difference
from robomill.sources.episode import DepthFrames, Frames, Picture
from robomill.sources.progress import progress

BLOCK = 16  # pixels: about as far as a codec spreads the error at an edge
ROUNDING = 4  # levels
RINGING = 0.65  # of a block's contrast, which even a coarse codec seldom passes
FAINT = 0.2  # of the contrast, which a fine codec's noise stays under
SLIGHT, STRONG = 12, 100  # levels
FEW = 4  # distinct frames
COARSE = 0.15  # of the contrast: noise in which faint motion drowns
DRIFT = 2  # levels, in the mean of a colour over the picture
COMPARED_FRAMES = 32
CHECK_EVERY = 16  # frames, so that a healthy video is not read to its end
PLAIN = 8  # levels, between squares of 4 x 4 pixels: a covered sensor's noise stays within this


class Change(Enum):
    NONE = 0
    DOUBTFUL = 1
    SOME = 2


def change_in(frames: Frames, count: int) -> Change:
    """NONE takes equal frames, or in a video that all but a few have been seen before."""
    if not frames.is_video:
        return Change.NONE if may_be_one_picture(frames, range(count)) else Change.SOME
    spread, seen, compared = _Spread(), set[int](), list[Picture]()
    step = -(-count // COMPARED_FRAMES)
    # In a shared file, the first frame may keep traces of the episode before.
    for row, picture in enumerate(_read(frames, range(1, count))):
        spread.add(picture)
        if row % CHECK_EVERY == 1 and spread.is_beyond_a_codec():
            return Change.SOME
        seen.add(zlib.crc32(picture.tobytes()))
        if row % step == 0:
            compared.append(picture[..., 1].copy())
    if spread.is_beyond_a_codec():
        return Change.SOME
    if spread.is_local():
        return Change.DOUBTFUL if len(seen) <= FEW and spread.most() <= SLIGHT else Change.SOME
    # A codec's quality settles in the first frames, and from then on it goes in cycles.
    later = range(len(compared) // 2, len(compared))
    new = [all(_gap(own, compared[i]) > ROUNDING for own in compared[:i]) for i in later]
    recurs = len(seen) <= 0.75 * count
    if np.mean(new) <= 0.25 and (recurs or spread.shares().max() <= FAINT):
        return Change.NONE
    return Change.DOUBTFUL if recurs or spread.noise() > COARSE else Change.SOME


def may_be_one_picture(frames: Frames, rows: Sequence[int]) -> bool:
    return _may_be_one(_read(frames, rows), is_lossy=frames.is_video)


def is_repeat(frames: Frames, row: int) -> bool:
    """Whether a frame differs from the one before far less than that one did."""
    if not frames.is_video:
        return may_be_one_picture(frames, [row - 1, row])
    earlier, before, own = _read(frames, [row - 2, row - 1, row])
    return 2 * _gap(before, own) <= _gap(earlier, before)


def may_be_one_camera(first: Frames, second: Frames, rows: Sequence[int]) -> bool:
    """Of two sizes nothing can be said."""
    pairs = zip(_read(first, rows), _read(second, rows), strict=True)
    is_lossy = first.is_video or second.is_video
    return all(a.shape != b.shape or _may_be_one([a, b], is_lossy=is_lossy) for a, b in pairs)


def shows_nothing(frames: Frames, rows: Sequence[int]) -> bool:
    """Of dark frames: not even a small or dim thing. Far depth is dark too."""
    if isinstance(frames, DepthFrames):
        return not any(depth.any() for depth in _read(frames, rows))
    squares = (_blocks(picture, 4).mean(axis=(1, 3)) for picture in _read(frames, rows))
    return all(np.ptp(own, axis=(0, 1)).max() <= PLAIN for own in squares)


class _Spread:
    """How far each pixel and colour strays over some frames, against the contrast around it."""

    def __init__(self) -> None:
        self._means: list[NDArray[np.float64]] = []

    def add(self, picture: Picture) -> None:
        if not self._means:
            self._low, self._high = picture.copy(), picture.copy()
            self._contrast = np.ptp(_blocks(picture, BLOCK), axis=(1, 3)).max(axis=-1)
        np.minimum(self._low, picture, out=self._low)
        np.maximum(self._high, picture, out=self._high)
        self._means.append(picture.sum(axis=0, dtype=np.int32).mean(axis=0) / len(picture))

    def is_beyond_a_codec(self) -> bool:
        is_strong = self.most() > STRONG or self.is_local()
        drifts = np.ptp(self._means, axis=0).max() > DRIFT
        return bool(drifts or (is_strong and self.shares().max() > RINGING))

    def most(self) -> int:
        return _gap(self._high, self._low)

    def is_local(self) -> bool:
        """A codec's noise is about as strong wherever the picture is as busy, and leaves a lone
        thing on a plain ground in its place."""
        shares, strays = self.shares(), self._strays()
        vanishes = (shares > FAINT) & (strays > RINGING * self._contrast)
        is_lone = vanishes.any() and np.mean(shares > 0) <= 0.25
        return bool(is_lone or shares.max() > 6 * self.noise() + FAINT)

    def noise(self) -> float:
        """The usual share in blocks about as busy as the one with the highest."""
        shares = self.shares()
        return float(np.median(shares[self._contrast >= self._contrast.flat[shares.argmax()] / 2]))

    def shares(self) -> NDArray[np.float64]:
        """Of each block's contrast."""
        return np.asarray((self._strays() - ROUNDING).clip(0) / (self._contrast + 4.0 * ROUNDING))

    def _strays(self) -> NDArray[np.float64]:
        return np.asarray(_blocks(self._high - self._low, BLOCK).max(axis=(1, 3, 4)), float)


def _may_be_one(pictures: Iterable[NDArray[Any]], *, is_lossy: bool) -> bool:
    if not is_lossy:
        first = next(pictures := iter(pictures))
        return all(np.array_equal(own, first) for own in pictures)
    spread = _Spread()
    for picture in pictures:
        spread.add(picture)
    return not spread.is_beyond_a_codec()


def _read(frames: Frames, rows: Sequence[int]) -> Iterator[NDArray[Any]]:
    """Depth comes in metres, since its grey is coarse."""
    for picture in frames.metres(rows) if isinstance(frames, DepthFrames) else frames.read(rows):
        progress.advance()
        yield picture


def _blocks(picture: Picture, side: int) -> Picture:
    """Down x side x across x side x 3. The edges repeat to fill the last ones."""
    height, width, _ = picture.shape
    filled = np.pad(picture, [(0, -height % side), (0, -width % side), (0, 0)], mode="edge")
    return filled.reshape(len(filled) // side, side, -1, side, 3)


def _gap(first: Picture, second: Picture) -> int:
    return int(difference(first, second).max())
