"""Finds jumps, idle ends and saturation in actions and states, whatever their units."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from robomill.data.episode import Finding, Place, PlacedFinding
from robomill.data.rotations import multichannel_rotations, without_jumps
from robomill.data.store.staged import Staged
from robomill.utils.errors import format_list

SAMPLED_EPISODES = 200
SAMPLED_ROWS = 200_000
FEWEST_ROWS = 10
"""In fewer rows than this, neither an idle stretch nor a lone jump stands out."""
IDLE_SHARE = 0.15
REST = 0.01  # share of a channel's usual range
JUMP = 5  # times an episode's usual largest step
JITTER = 0.01  # in any usual unit, less is no jump
SATURATED_SHARE = 0.25
FEW_LEVELS = 8
Rows = NDArray[np.float64]
"""An array of shape (rows, channels)."""
Channels = NDArray[np.float64]
"""One value for each channel."""
NOISE_WIDTH = 6
"""Noise stays within this many times its median second difference."""


@dataclass(frozen=True)
class Scale:
    """The typical magnitudes of a column's channels in one source, which episodes are judged by."""

    span: Channels
    """The typical range within an episode, over the episodes in which the channel varies."""
    step: Channels
    """The typical largest step within those episodes."""
    rest: Channels
    """How far a channel may stray while the robot rests. Infinite if it is all noise."""
    is_delta: NDArray[np.bool_]
    """Whether it rests at 0 and moves to both sides, as a velocity does."""
    bounds: Rows
    """The lowest and the highest value, or NaN where that is not a limit that clips commands."""

    @classmethod
    def of(cls, episodes: Sequence[Rows]) -> "Scale":
        """Estimates the scale from medians and quantiles, which resist a few faulty episodes."""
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
        """Returns the (row, channel) after each isolated step that is far larger than usual."""
        steps = np.diff(unwrapped(values), axis=0)
        sizes = np.abs(steps)
        is_jump = (sizes > JUMP * self.step) & (sizes > np.maximum(self.span / 4, JITTER))
        is_jump &= self.step > 0
        if not is_jump.any():
            return []
        # Skip fast moves, whose adjacent step goes the same way, and channels that jump often.
        for neighbours in np.pad(steps, ((1, 0), (0, 0)))[:-1], np.pad(steps, ((0, 1), (0, 0)))[1:]:
            is_jump &= neighbours * np.sign(steps) < sizes / 4
        is_jump &= (sizes > sizes.max(axis=0) / 4).sum(axis=0) <= max(4, len(steps) // 20)
        # A quaternion or an axis and angle may change its sign and mean the same.
        before, after = values[:-1], values[1:]
        is_jump &= (np.abs(before + after) > sizes / 8) | (sizes > 2.01 * math.pi)
        return [(row + 1, channel) for row, channel in np.argwhere(is_jump).tolist()]

    def saturation(self, values: Rows) -> Channels:
        """Returns each channel's share of rows at a limit."""
        return _at(self.bounds, values)

    def active(self, values: Rows, *, may_be_deltas: bool) -> range:
        """Returns the rows from the last idle one at the start to the first idle one at the end."""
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
    """Returns each channel's quantile over the episodes, ignoring zeros."""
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
    return np.asarray(_is_at(bounds, values).mean(axis=0))


def _is_at(bounds: Rows, values: Rows) -> NDArray[np.bool_]:
    return np.asarray((values == bounds[0]) | (values == bounds[1]))


@dataclass(frozen=True)
class Signals:
    """What an episode's actions and states show: when the robot moves, and any faults."""

    active: range
    """The rows that remain without the idle start and end."""
    findings: list[Finding]


def read_signals(
    staged: Staged, episodes: Sequence[int], action: str | None, state: str | None
) -> Iterator[tuple[int, Signals]]:
    """Checks one source's usable episodes. It loads a sample of them, then one shard at a time."""
    columns = {role: name for role, name in [("action", action), ("state", state)] if name}
    scales, rotations = {}, {}
    for role, name in columns.items():
        sample = _sample(staged, name, episodes)
        rotations[role] = multichannel_rotations(sample)
        scales[role] = Scale.of([without_jumps(values, rotations[role]) for values in sample])
    for members in _by_shard(staged, episodes):
        loaded = {role: staged.column(name, members) for role, name in columns.items()}
        for episode in members:
            usual = {
                role: without_jumps(values[episode], rotations[role])
                for role, values in loaded.items()
                if values[episode].shape[1] == len(scales[role].span)
            }
            yield episode, _signals(usual, scales, staged.frames[episode])


def _by_shard(staged: Staged, episodes: Sequence[int]) -> Iterator[list[int]]:
    return (list(own) for _, own in groupby(episodes, lambda e: staged.places[e].shard))


def _sample(staged: Staged, name: str, episodes: Sequence[int]) -> list[Rows]:
    rows = sum(staged.frames[episode] for episode in episodes)
    step = max(-(-len(episodes) // SAMPLED_EPISODES), min(rows // SAMPLED_ROWS, len(episodes) // 8))
    sample = [
        values.copy()  # a view would keep its whole shard
        for members in _by_shard(staged, episodes[::step])
        for values in staged.column(name, members).values()
    ]
    ((width, _),) = Counter(values.shape[1] for values in sample).most_common(1)
    return [values for values in sample if values.shape[1] == width]


def _signals(columns: Mapping[str, Rows], scales: Mapping[str, Scale], rows: int) -> Signals:
    findings: list[Finding] = []
    for role, values in columns.items():
        jumps = scales[role].jumps(values) if rows >= FEWEST_ROWS else []
        if jumps:  # a rotation may switch in this episode, and in none of the sample
            jumps = scales[role].jumps(without_jumps(values, multichannel_rotations([values])))
        if jumps:
            row, channel = jumps[0]
            before, after = values[row - 1 : row + 1, channel]
            others = sorted({later for later, _ in jumps} - {row})
            message = (
                f"The {role} jumps from {before:.4g} to {after:.4g} at row {row}, channel {channel}"
                + (f", and again at row {format_list(others, 4)}." if others else ".")
            )
            at_rows, channels = (sorted(set(own)) for own in zip(*jumps, strict=True))
            place = Place([range(own, own + 1) for own in at_rows], role=role, channels=channels)
            findings.append(PlacedFinding("jump", "warning", message, place))
    active = _active(columns, scales, rows)
    findings += _idle(active, rows)
    if "action" in columns and len(active) >= FEWEST_ROWS:
        shares = scales["action"].saturation(columns["action"][active.start : active.stop])
        if channels := np.flatnonzero(shares >= SATURATED_SHARE).tolist():
            message = (
                f"The action is at its limit in channel {format_list(channels)}, "
                f"for up to {shares.max():.0%} of the rows."
            )
            is_at_limit = _is_at(scales["action"].bounds, columns["action"])[:, channels]
            place = Place(runs(np.any(is_at_limit, axis=1)), role="action", channels=channels)
            findings.append(PlacedFinding("saturated_action", "warning", message, place))
    return Signals(active, findings)


def _active(columns: Mapping[str, Rows], scales: Mapping[str, Scale], rows: int) -> range:
    """Returns the rows in which any column moves. One that is constant in the source is ignored."""
    varying = [role for role in columns if scales[role].span.any()]
    # A steady velocity looks like rest, unless a state shows what comes of it.
    may_be_deltas = "state" not in varying
    spans = [scales[role].active(columns[role], may_be_deltas=may_be_deltas) for role in varying]
    if moving := [span for span in spans if span]:
        return range(min(span.start for span in moving), max(span.stop for span in moving))
    return range(0 if varying and rows >= FEWEST_ROWS else rows)


def _idle(active: range, rows: int) -> Iterator[Finding]:
    if not active:
        message = f"The robot rests in all {rows} rows."
        yield PlacedFinding("idle_episode", "warning", message, Place([range(rows)]))
        return
    for code, end, idle in [
        ("idle_start", "first", range(active.start + 1)),
        ("idle_end", "last", range(active.stop - 1, rows)),
    ]:
        if len(idle) >= max(FEWEST_ROWS, IDLE_SHARE * rows):
            message = f"The robot rests in the {end} {len(idle)} of {rows} rows."
            yield PlacedFinding(code, "warning", message, Place([idle]))


def unwrapped(values: Rows) -> Rows:
    """Unwraps angles, in radians or degrees, that wrap at a half or a whole turn."""
    if np.abs(values[1:] - values[:-1]).max(initial=0) <= math.pi:  # as in most episodes
        return values
    steps = np.diff(values, axis=0, prepend=values[:1])
    low, high = values.min(axis=0), values.max(axis=0)
    for turn in (2 * math.pi, 360):
        is_centred = np.maximum(-low, high) <= 0.501 * turn
        may_be_angle = is_centred | ((low >= 0) & (high <= 1.001 * turn))
        wraps = np.sign(steps) * (may_be_angle & (np.abs(steps) > 0.75 * turn))
        values = values - turn * wraps.cumsum(axis=0)
    return values


def noise(values: Rows) -> Channels:
    """Estimates how far each channel may stray at rest."""
    if len(values) < 3:
        return np.zeros(values.shape[1])
    return np.asarray(NOISE_WIDTH * np.median(np.abs(np.diff(values, 2, axis=0)), axis=0))


def telling(ranges: Channels, noises: Channels) -> NDArray[np.bool_]:
    """Marks the channels whose motion exceeds their noise, or if none does, all that vary."""
    is_smooth = ranges > 2 * noises
    return is_smooth if is_smooth.any() else ranges > 0


def runs(is_set: NDArray[np.bool_]) -> list[range]:
    """Returns the ranges of consecutive true values."""
    edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


def spans(stretches: list[range]) -> str:
    """Formats the first four ranges for a message, such as "3 to 7, 12"."""
    words = [f"{own[0]} to {own[-1]}" if len(own) > 1 else str(own[0]) for own in stretches[:4]]
    return ", ".join(words) + (", ..." if len(stretches) > 4 else "")
