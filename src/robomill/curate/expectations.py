"""Checks a dataset against what its recipe expects of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from robomill.config.data import MAIN, ExpectConfig
from robomill.config.samples import Streams
from robomill.curate.filter import odd_widths
from robomill.curate.motion import Rows
from robomill.store.staged import Staged


@dataclass(frozen=True)
class Check:
    passed: bool
    message: str
    """What was found, beside what was asked for."""


def check_expectations(
    expect: ExpectConfig, staged: Staged, streams: Streams, fps: float | None, tolerance: float
) -> Iterator[Check]:
    """These are about the first source: every readable episode, before the filter and split."""
    own = [episode for episode, source in staged.datasets.items() if source == MAIN]
    readable = [episode for episode in own if episode in staged.places]
    if expect.episodes is not None:
        count, unreadable = len(readable), len(own) - len(readable)
        yield Check(
            count == expect.episodes and not unreadable,
            f"expect.episodes={expect.episodes}: the dataset has {count} readable episodes"
            + (f" and {unreadable} unreadable ones" if unreadable else ""),
        )
    if expect.fps is not None:
        found = f"has {fps:g} fps" if fps else "stores no rate; state it as dataset.fps"
        yield Check(fps == expect.fps, f"expect.fps={expect.fps:g}: the dataset {found}")
    for role, column, expected in [
        ("action", streams.action, expect.constant_actions),
        ("state", streams.state, expect.constant_states),
    ]:
        key = f"expect.constant_{role}s={expected}"
        if column is None:
            if expected is not None:
                yield Check(False, f"{key}: there is no such column; name it as dataset.{role}")
            continue
        if expected is None and expect.constant_margin is None:
            continue
        ranges = _ranges(column, staged.each_column(column, readable))
        if expected is not None:
            constant = np.flatnonzero(ranges < tolerance).tolist()
            yield Check(
                constant == expected,
                f"{key}: the channels of {column} with a range under {tolerance:g} are {constant}",
            )
        if expect.constant_margin is not None:
            yield _check_margin(column, ranges, tolerance, expect.constant_margin)


def _ranges(column: str, episodes: Iterable[tuple[int, Rows]]) -> NDArray[np.float64]:
    ends = {e: np.array([rows.min(axis=0), rows.max(axis=0)]) for e, rows in episodes}
    odd = odd_widths(column, ends.items())
    return np.ptp(np.concatenate([rows for e, rows in ends.items() if e not in odd]), axis=0)


def _check_margin(
    column: str, ranges: NDArray[np.float64], tolerance: float, margin: float
) -> Check:
    """A channel near the tolerance could change sides with the next episode recorded."""
    close = np.flatnonzero((ranges * margin > tolerance) & (ranges < tolerance * margin))
    named = ", ".join(f"channel {channel} (range {ranges[channel]:.3g})" for channel in close)
    return Check(
        not close.size,
        f"expect.constant_margin={margin:g}: of {column}, {named or 'no channel'} "
        f"is within {margin:g}x of normalizer.tolerance={tolerance:g}",
    )
