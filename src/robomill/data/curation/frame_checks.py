"""Finds black, frozen and repeated frames, and duplicate cameras, in one episode.

Small gray thumbnails raise a suspicion, which is then checked at full size and in color.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import combinations
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.data.curation.signal_checks import Rows, noise, runs, spans, telling, unwrapped
from robomill.data.curation.thumbnails import (
    CLEAR_CHANGE,
    CameraSummary,
    Cells,
    difference,
    look_alike,
    same_footage,
)
from robomill.data.episode import DepthFrames, Finding, Frames, Picture, Place, PlacedFinding
from robomill.utils.worker import progress

BLACK = 24  # of 255. Video's own black is 16, and some recorders leave it so.
FLAT = 3  # levels, between the cells of a black frame and from frame to frame
FROZEN_FRAMES = 8
FROZEN_VIDEO_FRAMES = 10
LEAST_JOLT = 6  # levels, in one cell from a frame to the next
CLEAR_MOTION = 0.05  # 5 cm or 3 degrees in the usual units
REPEATED_SHARE = 0.1
ARM_CHANNELS = 6
ON_AN_ARM = re.compile("wrist|hand|gripper|arm", re.IGNORECASE)
BLOCK = 16  # pixels: about as far as a codec spreads the error at an edge
ROUNDING = 4  # levels
RINGING = 0.65  # share of a block's contrast, which even a coarse codec seldom passes
FAINT = 0.2  # share of the contrast, which a fine codec's noise stays under
SLIGHT, STRONG = 12, 100  # levels
FEW = 4  # distinct frames
COARSE = 0.15  # share of the contrast: noise in which faint motion drowns
DRIFT = 2  # levels, in the mean of a color over the image
COMPARED_FRAMES = 32
CHECK_EVERY = 16  # frames, so that a healthy video is not read to its end
PLAIN = 8  # levels, between squares of 4 x 4 pixels: a covered sensor's noise stays within this


@dataclass(frozen=True)
class _Robot:
    """The robot's motion, judged from one episode alone, since a shard sees no others."""

    pace: NDArray[np.float64] | None = None
    """The motion from each row to the next, in channel ranges. None unless it clearly moves."""
    has_resting_arm: bool = False


def picture_findings(
    cameras: Mapping[str, CameraSummary], columns: Sequence[Rows]
) -> Iterator[tuple[str, Finding]]:
    """Yields (camera, finding) pairs. `columns` holds the state and the action, if present."""
    robot = _robot(columns)
    for name, footage in cameras.items():
        is_black = _black(footage)
        if is_black.all():
            message = f"{name} is black all through."
            yield (
                name,
                PlacedFinding("black_video", "warning", message, Place(runs(is_black), name)),
            )
            continue
        if is_black.any():
            message = f"{name} is black in frames {spans(runs(is_black))}."
            yield (
                name,
                PlacedFinding("black_frames", "warning", message, Place(runs(is_black), name)),
            )
        may_rest = robot.has_resting_arm and len(cameras) > 1 and bool(ON_AN_ARM.search(name))
        if columns and robot.pace is None:
            continue
        if not may_rest and (frozen := _one_picture(name, footage, robot)):
            yield name, PlacedFinding(**vars(frozen), place=Place([range(len(is_black))], name))
        elif not _is_still(footage.cells):
            yield from ((name, own) for own in _stalls(name, footage, is_black, robot))
    for (first, one), (second, other) in combinations(cameras.items(), 2):
        rows = sorted(set(one.sampled_rows))
        if same_footage(one.cells, other.cells) and may_be_one_camera(
            one.frames, other.frames, rows
        ):
            message = f"{second} shows the same video as {first}."
            yield second, Finding("duplicate_camera", "warning", message)


def _black(footage: CameraSummary) -> NDArray[np.bool_]:
    """Marks the frames that are dark and show nothing. A fade through black does not count."""
    cells, peaks = footage.cells, footage.peaks
    is_black = (peaks <= BLACK) & (np.ptp(cells, axis=1) <= FLAT)
    for run in runs(is_black):
        rows = slice(run.start, run.stop)
        is_sudden = peaks[max(run.start - 1, 0) : run.stop + 1].max() > 3 * BLACK
        is_steady = np.ptp(cells[rows], axis=0).max() <= FLAT
        is_long = len(run) >= min(FROZEN_FRAMES, len(cells))
        looked_at = sorted({run[0], run[len(run) // 2], run[-1]})
        if not (is_sudden or (is_steady and is_long)):
            is_black[rows] = False
        elif is_long:
            is_black[rows] = shows_nothing(footage.frames, looked_at)
    return is_black


def _robot(columns: Sequence[Rows]) -> _Robot:
    """Measures the robot's motion from the first column that is not constant."""
    values = next((unwrapped(own) for own in columns if np.ptp(own, axis=0).any()), None)
    if values is None:
        return _Robot()
    ranges, steps = np.ptp(values, axis=0), np.abs(np.diff(values, axis=0))
    is_still = ranges <= CLEAR_MOTION
    moves = telling(np.where(is_still, 0, ranges), noise(values))
    if not (np.count_nonzero(steps[:, moves], axis=0) >= 4).any():  # a switch is no motion
        return _Robot()
    pace = (steps[:, moves] / ranges[moves]).sum(axis=1)
    pace = np.minimum(pace, np.sort(pace)[-4])  # so that a jump does not dwarf the rest
    return _Robot(pace, any(len(run) >= ARM_CHANNELS for run in runs(is_still)))


def _one_picture(name: str, footage: CameraSummary, robot: _Robot) -> Finding | None:
    """Detects a frozen video. Full frames decide, as small or faint motion leaves cells still."""
    cells = footage.cells
    stands = np.ptp(cells, axis=0).max() <= CLEAR_CHANGE or _is_still(cells)
    if len(cells) < FROZEN_VIDEO_FRAMES or not stands:
        return None
    change, message = change_in(footage.frames, len(cells)), f"{name} shows one picture all through"
    if robot.pace is None:
        return (
            Finding("frozen_frames", "warning", f"{message}.")
            if change is FrameChange.NONE
            else None
        )
    if change is FrameChange.NONE:
        return Finding("frozen_video", "error", f"{message}, while the robot moves.")
    message = f"{name} changes no more than its codec's noise, while the robot moves."
    return Finding("frozen_frames", "warning", message) if change is FrameChange.DOUBTFUL else None


def _stalls(
    name: str, footage: CameraSummary, is_black: NDArray[np.bool_], robot: _Robot
) -> Iterator[Finding]:
    """Yields findings for stretches in which the image is frozen though it should change."""
    cells, frames = footage.cells, footage.frames
    changes = difference(cells[1:], cells[:-1]).max(axis=1).astype(float)
    pace = np.ones(len(changes)) if robot.pace is None else robot.pace
    stands = look_alike(cells[1:], cells[:-1])
    usual = np.median(changes[~stands]) if not stands.all() else np.inf
    frozen, repeats, brisk = [], [], pace.mean() / 2
    for steps in runs(stands & ~is_black[1:]):
        first, last = steps.start, steps.stop
        before = changes[first - 1] if first else np.inf
        after = changes[last] if last < len(changes) else np.inf
        # What leaves the view or slows down fades out and in. A stalled camera stops dead.
        if after < max(LEAST_JOLT, usual / 2):
            continue
        # NumPy's median takes ten times as long for the few values that most stretches have.
        abrupt = max(4 * median(changes[first:last].tolist()), LEAST_JOLT)
        speed = median(pace[first:last].tolist())
        if speed < brisk or speed < 1e-3 or after < abrupt:
            continue
        rows = range(first, last + 1)
        if len(rows) < FROZEN_FRAMES:
            repeats += [rows] if before >= max(abrupt, usual / 2) else []
        elif robot.pace is not None and before >= abrupt and _is_still(cells[first : last + 1]):
            frozen += [rows] if may_be_one_picture(frames, rows) else []
    if frozen:
        message = f"{name} shows one picture in frames {spans(frozen)}, while the robot moves."
        yield PlacedFinding("frozen_frames", "warning", message, Place(frozen, name))
    is_often = len(repeats) >= max(4, REPEATED_SHARE * np.count_nonzero(~stands))
    if is_often and sum(is_repeat(frames, rows[1]) for rows in repeats[1:4]) >= 2:
        count = sum(len(rows) - 1 for rows in repeats)
        message = f"{name} repeats the frame before in mid-motion, {count} times or more."
        place = Place([rows[1:] for rows in repeats], name)
        yield PlacedFinding("repeated_frames", "warning", message, place)


def _is_still(cells: Cells) -> bool:
    """Tests for a still image. It is looser than `look_alike`, as codec quality drifts."""
    gaps = difference(cells, np.median(cells, axis=0).astype(np.uint8))
    mean = gaps.mean(axis=1, dtype=np.float32).max()
    return bool(mean <= 3.5 and gaps.max() <= 3 + 4 * mean)


class FrameChange(Enum):
    """How much a camera's frames change. DOUBTFUL means that it may be only codec noise."""

    NONE = 0
    DOUBTFUL = 1
    SOME = 2


def change_in(frames: Frames, count: int) -> FrameChange:
    """Classifies the change over `count` frames. NONE needs equal frames, or mere codec cycles."""
    if not frames.is_video:
        return FrameChange.NONE if may_be_one_picture(frames, range(count)) else FrameChange.SOME
    spread, seen, compared = _Spread(), set[int](), list[Picture]()
    step = -(-count // COMPARED_FRAMES)
    # In a shared file, the first frame may keep traces of the episode before.
    for row, picture in enumerate(_read(frames, range(1, count))):
        spread.add(picture)
        if row % CHECK_EVERY == 1 and spread.is_beyond_a_codec():
            return FrameChange.SOME
        seen.add(zlib.crc32(picture.tobytes()))
        if row % step == 0:
            compared.append(picture[..., 1].copy())
    if spread.is_beyond_a_codec():
        return FrameChange.SOME
    if spread.is_local():
        return (
            FrameChange.DOUBTFUL
            if len(seen) <= FEW and spread.most() <= SLIGHT
            else FrameChange.SOME
        )
    # A codec's quality settles in the first frames, and from then on it goes in cycles.
    later = range(len(compared) // 2, len(compared))
    new = [all(_gap(own, compared[i]) > ROUNDING for own in compared[:i]) for i in later]
    recurs = len(seen) <= 0.75 * count
    if np.mean(new) <= 0.25 and (recurs or spread.shares().max() <= FAINT):
        return FrameChange.NONE
    return FrameChange.DOUBTFUL if recurs or spread.noise() > COARSE else FrameChange.SOME


def may_be_one_picture(frames: Frames, rows: Sequence[int]) -> bool:
    """Returns whether the frames are equal, or in a video differ only by codec noise."""
    return _may_be_one(_read(frames, rows), is_lossy=frames.is_video)


def is_repeat(frames: Frames, row: int) -> bool:
    """Returns whether a frame repeats the last. In a video, it must just change far less."""
    if not frames.is_video:
        return may_be_one_picture(frames, [row - 1, row])
    earlier, before, own = _read(frames, [row - 2, row - 1, row])
    return 2 * _gap(before, own) <= _gap(earlier, before)


def may_be_one_camera(first: Frames, second: Frames, rows: Sequence[int]) -> bool:
    """Returns whether two cameras may show the same frames. Different sizes count as a match."""
    pairs = zip(_read(first, rows), _read(second, rows), strict=True)
    is_lossy = first.is_video or second.is_video
    return all(a.shape != b.shape or _may_be_one([a, b], is_lossy=is_lossy) for a, b in pairs)


def shows_nothing(frames: Frames, rows: Sequence[int]) -> bool:
    """Returns whether dark frames lack even a small or dim object, or for depth any measurement."""
    if isinstance(frames, DepthFrames):
        return not any(depth.any() for depth in _read(frames, rows))
    squares = (_blocks(picture, 4).mean(axis=(1, 3)) for picture in _read(frames, rows))
    return all(np.ptp(own, axis=(0, 1)).max() <= PLAIN for own in squares)


class _Spread:
    """Tracks how far each pixel's color varies over frames, relative to the local contrast."""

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
        """Returns whether the change is confined to one place, and so is real motion.

        Codec noise is about equally strong in equally busy blocks, and never removes a lone object
        from a plain background.
        """
        shares, strays = self.shares(), self._strays()
        vanishes = (shares > FAINT) & (strays > RINGING * self._contrast)
        is_lone = vanishes.any() and np.mean(shares > 0) <= 0.25
        return bool(is_lone or shares.max() > 6 * self.noise() + FAINT)

    def noise(self) -> float:
        """Returns the median share among blocks about as busy as the one that varies most."""
        shares = self.shares()
        return float(np.median(shares[self._contrast >= self._contrast.flat[shares.argmax()] / 2]))

    def shares(self) -> NDArray[np.float64]:
        """Returns each block's variation as a share of its contrast."""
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
    """Yields frames. Depth comes in meters, since its gray scale is coarse."""
    for picture in frames.meters(rows) if isinstance(frames, DepthFrames) else frames.read(rows):
        progress.advance()
        yield picture


def _blocks(picture: Picture, side: int) -> Picture:
    """Splits an image into (down, side, across, side, 3), padding it with its edge pixels."""
    height, width, _ = picture.shape
    filled = np.pad(picture, [(0, -height % side), (0, -width % side), (0, 0)], mode="edge")
    return filled.reshape(len(filled) // side, side, -1, side, 3)


def _gap(first: Picture, second: Picture) -> int:
    return int(difference(first, second).max())
