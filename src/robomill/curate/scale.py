"""What is usual for a column in one source, and what stands out against it in an episode."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from robomill.curate.motion import Channels, Rows, noise, telling, unwrapped

REST = 0.01  # of a channel's usual range
JUMP = 5  # times an episode's usual largest step
JITTER = 0.01  # in any usual unit, less is no jump
SATURATED_SHARE = 0.25
FEW_LEVELS = 8


@dataclass(frozen=True)
class Scale:
    span: Channels
    """The usual range within an episode, of those in which the channel varies."""
    step: Channels
    """The usual largest step of these."""
    rest: Channels
    """How far a channel may stray while the robot rests. Infinite if it is all noise."""
    is_delta: NDArray[np.bool_]
    """Whether it rests at 0 and moves to both sides, as a velocity does."""
    bounds: Rows
    """The lowest and the highest value, or NaN where that is no limit that a command runs into."""

    @classmethod
    def of(cls, episodes: Sequence[Rows]) -> "Scale":
        """Goes by medians and the like, which a few faulty episodes do not move."""
        smooth = [unwrapped(values) for values in episodes]
        ranges = np.array([np.ptp(values, axis=0) for values in smooth])
        # Not the first step: some recorders begin every episode with a stale row.
        steps = np.array([np.abs(own[2:] - own[1:-1]).max(axis=0, initial=0) for own in smooth])
        span, noises = _usual(ranges, 0.5), np.median([noise(own) for own in smooth], axis=0)
        tells, is_rough = telling(span, noises), span <= 2 * noises
        rows = np.concatenate(episodes)
        is_signed = (rows.min(axis=0) < 0) & (rows.max(axis=0) > 0)
        return cls(
            span=span,
            step=_usual(steps, 0.75),
            rest=np.where(tells, REST * span + np.where(is_rough, 0, noises / 2), np.inf),
            is_delta=is_signed & ((np.abs(rows) <= REST * span).mean(axis=0) > 0.15),
            bounds=np.where(np.median(ranges, axis=0) > 0, _bounds(episodes, rows), np.nan),
        )

    def jumps(self, values: Rows) -> list[tuple[int, int]]:
        """The rows and channels that a lone step, far beyond the usual, leads to."""
        steps = np.diff(unwrapped(values), axis=0)
        sizes = np.abs(steps)
        is_jump = (sizes > JUMP * self.step) & (sizes > np.maximum(self.span / 4, JITTER))
        is_jump &= self.step > 0
        if not is_jump.any():
            return []
        # Not in a fast move, whose next step goes the same way, nor in a channel of many such.
        for neighbours in np.pad(steps, ((1, 0), (0, 0)))[:-1], np.pad(steps, ((0, 1), (0, 0)))[1:]:
            is_jump &= neighbours * np.sign(steps) < sizes / 4
        is_jump &= (sizes > sizes.max(axis=0) / 4).sum(axis=0) <= max(4, len(steps) // 20)
        # A quaternion or an axis and angle may change its sign and mean the same.
        before, after = values[:-1], values[1:]
        is_jump &= (np.abs(before + after) > sizes / 8) | (sizes > 2.01 * math.pi)
        return [(row + 1, channel) for row, channel in np.argwhere(is_jump).tolist()]

    def saturation(self, values: Rows) -> Channels:
        """For each channel, the share of rows at a limit."""
        return _at(self.bounds, values)

    def active(self, values: Rows, *, may_be_deltas: bool) -> range:
        """From the last row of the rest at the start to the first of that at the end."""
        values = unwrapped(values)
        drives = (may_be_deltas & self.is_delta & (np.abs(values) > self.rest)).any(axis=1)
        left, back = (
            np.flatnonzero(drives | (np.abs(values - values[end]) > self.rest).any(axis=1))
            for end in (0, -1)
        )
        if not (left.size and back.size):
            return range(0)
        first, last = sorted((max(int(left[0]) - 1, 0), min(int(back[-1]) + 1, len(values) - 1)))
        return range(first, last + 1)


def _usual(figures: Rows, quantile: float) -> Channels:
    """Over the episodes, leaving zeros out."""
    return np.array(
        [
            np.quantile(own[own > 0], quantile, method="lower") if own.any() else 0
            for own in figures.T
        ]
    )


def _bounds(episodes: Iterable[Rows], rows: Rows) -> Rows:
    ends = np.array([rows.min(axis=0), rows.max(axis=0)])
    # A limit is a round number, or the same on both sides. The farthest pose reached is neither.
    rounded = np.vectorize(lambda value: float(f"{value:.2g}"))(ends)
    is_limit = np.isclose(ends, rounded, 1e-6, 0) | np.isclose(ends[0], -ends[1], 1e-6, 0)
    # A gripper has few levels, or lies at an end for a good part of most episodes.
    has_levels = np.array([len(np.unique(channel)) <= FEW_LEVELS for channel in rows.T])
    dwells = np.quantile([_at(ends, own) for own in episodes], 0.5, 0, method="lower") > 0.1
    return np.where(is_limit & (ends != 0) & ~has_levels & ~dwells, ends, np.nan)


def _at(bounds: Rows, values: Rows) -> Channels:
    return np.asarray(((values == bounds[0]) | (values == bounds[1])).mean(axis=0))
