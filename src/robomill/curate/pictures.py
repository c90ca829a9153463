"""Findings in one episode's videos: black, frozen and repeated frames, and a doubled camera."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from robomill.curate.closeup import (
    Change,
    change_in,
    is_repeat,
    may_be_one_camera,
    may_be_one_picture,
    shows_nothing,
)
from robomill.curate.footage import (
    CLEAR_CHANGE,
    Cells,
    Footage,
    difference,
    look_alike,
    same_footage,
)
from robomill.curate.motion import Rows, noise, runs, spans, telling, unwrapped
from robomill.sources.episode import Finding

BLACK = 24  # of 255. Video's own black is 16, and some recorders leave it so.
FLAT = 3  # levels, between the cells of a black frame and from frame to frame
FROZEN_FRAMES = 8
FROZEN_VIDEO_FRAMES = 10
LEAST_JOLT = 6  # levels, in one cell from a frame to the next
CLEAR_MOTION = 0.05  # 5 cm or 3 degrees in the usual units
REPEATED_SHARE = 0.1
ARM_CHANNELS = 6
ON_AN_ARM = re.compile("wrist|hand|gripper|arm", re.IGNORECASE)


@dataclass(frozen=True)
class _Robot:
    """What one episode's own numbers tell, since a shard knows no others."""

    pace: NDArray[np.float64] | None = None
    """From each row to the next, in ranges of its channels. None unless it clearly moves."""
    has_resting_arm: bool = False


def picture_findings(
    cameras: Mapping[str, Footage], columns: Sequence[Rows]
) -> Iterator[tuple[str, Finding]]:
    """Each with its camera. `columns` are the state and the action, as far as there are any."""
    robot = _robot(columns)
    for name, footage in cameras.items():
        is_black = _black(footage)
        if is_black.all():
            yield name, Finding("black_video", "warning", f"{name} is black all through.")
            continue
        if is_black.any():
            message = f"{name} is black in frames {spans(runs(is_black))}."
            yield name, Finding("black_frames", "warning", message)
        may_rest = robot.has_resting_arm and len(cameras) > 1 and bool(ON_AN_ARM.search(name))
        if columns and robot.pace is None:
            continue
        if not may_rest and (frozen := _one_picture(name, footage, robot)):
            yield name, frozen
        elif not _is_still(footage.cells):
            yield from ((name, own) for own in _stalls(name, footage, is_black, robot))
    for (first, one), (second, other) in combinations(cameras.items(), 2):
        rows = sorted(set(one.sampled_rows))
        if same_footage(one.cells, other.cells) and may_be_one_camera(
            one.frames, other.frames, rows
        ):
            message = f"{second} shows the same video as {first}."
            yield second, Finding("duplicate_camera", "warning", message)


def _black(footage: Footage) -> NDArray[np.bool_]:
    """Frames that are dark and show nothing. A fade through black is left out."""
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
    """Goes by the first column that is not constant."""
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


def _one_picture(name: str, footage: Footage, robot: _Robot) -> Finding | None:
    """The cells also stand still if what moves is small or faint, so the frames decide."""
    cells = footage.cells
    stands = np.ptp(cells, axis=0).max() <= CLEAR_CHANGE or _is_still(cells)
    if len(cells) < FROZEN_VIDEO_FRAMES or not stands:
        return None
    change, message = change_in(footage.frames, len(cells)), f"{name} shows one picture all through"
    if robot.pace is None:
        return Finding("frozen_frames", "warning", f"{message}.") if change is Change.NONE else None
    if change is Change.NONE:
        return Finding("frozen_video", "error", f"{message}, while the robot moves.")
    message = f"{name} changes no more than its codec's noise, while the robot moves."
    return Finding("frozen_frames", "warning", message) if change is Change.DOUBTFUL else None


def _stalls(
    name: str, footage: Footage, is_black: NDArray[np.bool_], robot: _Robot
) -> Iterator[Finding]:
    """Stretches in which the picture stands though it should not."""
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
        abrupt = max(4 * np.median(changes[first:last]), LEAST_JOLT)
        speed = np.median(pace[first:last])
        if speed < brisk or speed < 1e-3 or after < abrupt:
            continue
        rows = range(first, last + 1)
        if len(rows) < FROZEN_FRAMES:
            repeats += [rows] if before >= max(abrupt, usual / 2) else []
        elif robot.pace is not None and before >= abrupt and _is_still(cells[first : last + 1]):
            frozen += [rows] if may_be_one_picture(frames, rows) else []
    if frozen:
        message = f"{name} shows one picture in frames {spans(frozen)}, while the robot moves."
        yield Finding("frozen_frames", "warning", message)
    is_often = len(repeats) >= max(4, REPEATED_SHARE * np.count_nonzero(~stands))
    if is_often and sum(is_repeat(frames, rows[1]) for rows in repeats[1:4]) >= 2:
        count = sum(len(rows) - 1 for rows in repeats)
        message = f"{name} repeats the frame before in mid-motion, {count} times or more."
        yield Finding("repeated_frames", "warning", message)


def _is_still(cells: Cells) -> bool:
    """Laxer than `look_alike`, as a codec's quality varies over many frames."""
    gaps = difference(cells, np.median(cells, axis=0).astype(np.uint8))
    mean = gaps.mean(axis=1, dtype=np.float32).max()
    return bool(mean <= 3.5 and gaps.max() <= 3 + 4 * mean)
