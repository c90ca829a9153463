"""Decides which episodes are kept, and on which side of the split."""

import math
from collections.abc import Iterator, Sequence
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from robomill.config.data import FilterConfig, SplitConfig
from robomill.errors import RobomillError
from robomill.store.selection import Split, Verdict
from robomill.store.staged import Staged

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def judge(
    staged: Staged, columns: Sequence[str], rules: FilterConfig, split: SplitConfig, min_rows: int
) -> list[Verdict]:
    """`min_rows` is the length of one window."""
    reasons: dict[int, str] = {}
    for episode, reason in _objections(staged, rules, min_rows):
        reasons.setdefault(episode, reason)
    for name in columns:
        left = [episode for episode in staged.places if episode not in reasons]
        reasons |= odd_widths(name, staged.column(name, left))
    kept = [episode for episode in staged.frames if episode not in reasons]
    if not kept:
        shown = [f"  episode {episode}: {reasons[episode]}" for episode in sorted(reasons)[:8]]
        raise RobomillError("\n".join([f"All {len(reasons)} episodes were dropped:", *shown]))
    sides = assign_split(kept, split)
    return [
        Verdict(episode, frames, episode in sides, sides.get(episode), reasons.get(episode))
        for episode, frames in staged.frames.items()
    ]


def assign_split(episodes: Sequence[int], config: SplitConfig) -> dict[int, Split]:
    """An episode's side follows from its id, so others can come and go.

    Multiples of the golden ratio spread evenly, which meets the fraction closely even in a small
    set. Only where one side would be empty is the nearest episode moved over.
    """
    draws = {e: ((e + 1) * GOLDEN_RATIO + config.seed * math.sqrt(2)) % 1 for e in episodes}
    ranked = sorted(episodes, key=draws.__getitem__)
    held_out = sum(draw < config.val_fraction for draw in draws.values())
    if config.val_fraction > 0:
        held_out = min(max(held_out, 1), len(episodes) - 1)
    return {e: "val" if rank < held_out else "train" for rank, e in enumerate(ranked)}


def _objections(staged: Staged, rules: FilterConfig, min_rows: int) -> Iterator[tuple[int, str]]:
    for episode in rules.exclude:
        yield episode, "excluded by filter.exclude"
    for episode, finding in staged.findings():
        if finding.severity == "error":
            yield episode, f"{finding.code}: {finding.message}"
    for episode, frames in staged.frames.items():
        if rules.min_frames and frames < rules.min_frames:
            yield episode, f"{frames} frames, under filter.min_frames={rules.min_frames}"
        if rules.max_frames and frames > rules.max_frames:
            yield episode, f"{frames} frames, over filter.max_frames={rules.max_frames}"
        if frames < min_rows:
            yield episode, f"{frames} frames, but one window spans {min_rows}"


def odd_widths(name: str, column: dict[int, NDArray[np.float64]]) -> dict[int, str]:
    """The episodes in which a column has an unusual number of channels, each with that said."""
    widths = {episode: values.shape[1] for episode, values in column.items()}
    usual = mode(widths.values()) if widths else 0
    return {
        episode: f"{name} has {width} channels, where most episodes have {usual}"
        for episode, width in widths.items()
        if width != usual
    }
