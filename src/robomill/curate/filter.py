"""Decides which episodes are kept, and on which side of the split."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from robomill.config.attributes import DATASET, SPLIT, accepted, canonical
from robomill.config.data import FilterRules, SplitConfig
from robomill.curate.required import lacking_styles
from robomill.curate.selection import mismatches, surplus
from robomill.curate.split import lost_training, split_source
from robomill.errors import RobomillError
from robomill.store.selection import Split, Verdict
from robomill.store.staged import Staged


def judge(
    staged: Staged, columns: Sequence[str], rules: FilterRules, split: SplitConfig, min_rows: int
) -> list[Verdict]:
    """`min_rows` is the length of one window."""
    reasons: dict[int, str] = {}
    for episode, reason in _objections(staged, rules, min_rows):
        reasons.setdefault(episode, reason)
    attributes = staged.attributes(staged.places)

    def left(episodes: Iterable[int]) -> dict[int, dict[str, str]]:
        return {episode: attributes[episode] for episode in episodes if episode not in reasons}

    if left(attributes):
        reasons |= mismatches("filter.where", rules.where, left(attributes))
    for name in columns:
        reasons |= _odd_widths_by_source(staged, name, left(attributes))
    sources, sides = _by_source(staged, left(attributes)), dict[int, Split]()
    is_alone = len(sources) == 1
    for source, episodes in sources.items():
        dropped = [episode for episode in reasons if staged.datasets.get(episode) == source]
        lost = lost_training(left(episodes), dropped, attributes)
        if lost and is_alone and split.val_fraction is None:
            raise _dropped(
                "Only episodes that the source holds out are left. Mend the cause, or set "
                "split.val_fraction to train on them.",
                lost,
                reasons,
            )
        sides |= split_source(source, left(episodes), split, is_alone=is_alone)
    for episode, own in left(attributes).items():
        if episode not in sides:
            label = own.get(SPLIT, "not given")
            reasons[episode] = f"the source's split is {label}, and split.val_fraction is not set"
    if not sides:
        raise _dropped(f"All {len(reasons)} episodes were dropped:", reasons, reasons)
    _require_each_source(staged, rules, reasons)
    training = left(episode for episode, side in sides.items() if side == "train")
    if not training:
        raise RobomillError("The sources' own splits leave none to train. Set split.val_fraction.")
    if rules.balance:
        reasons |= surplus(rules.balance, training, split.seed)
        _require_each_source(staged, rules, reasons)
    kept = {episode: side for episode, side in sides.items() if episode not in reasons}
    return [
        Verdict(e, frames, e in kept, kept.get(e), reasons.get(e), staged.datasets[e])
        for e, frames in staged.frames.items()
    ]


def _require_each_source(staged: Staged, rules: FilterRules, reasons: dict[int, str]) -> None:
    """Except those that filter.where leaves out by name."""
    named = rules.where.get(DATASET)
    for source, episodes in _by_source(staged, staged.frames).items():
        is_wanted = named is None or canonical(source) in accepted(named)
        if is_wanted and all(episode in reasons for episode in episodes):
            raise _dropped(
                f"All {len(episodes)} episodes of the source {source} were dropped. "
                "Mend the cause, or take the source out.",
                episodes,
                reasons,
            )


def _dropped(complaint: str, episodes: Iterable[int], reasons: dict[int, str]) -> RobomillError:
    shown = [f"  episode {episode}: {reasons[episode]}" for episode in sorted(episodes)[:8]]
    return RobomillError("\n".join([complaint, *shown]))


def _by_source(staged: Staged, episodes: Iterable[int]) -> dict[str, list[int]]:
    sources = defaultdict(list)
    for episode in episodes:
        sources[staged.datasets[episode]].append(episode)
    return sources


def _odd_widths_by_source(staged: Staged, name: str, episodes: Iterable[int]) -> dict[int, str]:
    """A stray episode is dropped, but a whole source of another width is a mistake."""
    odd, usual = dict[int, str](), {}
    for source, members in _by_source(staged, episodes).items():
        column = staged.column(name, members)
        odd |= odd_widths(name, column)
        usual[source] = next(rows.shape[1] for e, rows in column.items() if e not in odd)
    if len(set(usual.values())) > 1:
        widths = ", ".join(f"{width} channels in {source}" for source, width in usual.items())
        raise RobomillError(
            f"{name} has {widths}. All sources share one normalizer: name columns of one width "
            "as their `action` and `state`, or set dataset.state=null."
        )
    return odd


def _objections(staged: Staged, rules: FilterRules, min_rows: int) -> Iterator[tuple[int, str]]:
    for episode in rules.exclude:
        yield episode, "excluded by filter.exclude"
    if rules.include is not None:
        for episode in staged.frames.keys() - rules.include:
            yield episode, "not in filter.include"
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
    if rules.require and staged.places:
        yield from lacking_styles(staged, rules.require)


def odd_widths(name: str, column: dict[int, NDArray[np.float64]]) -> dict[int, str]:
    """The episodes in which a column has an unusual number of channels, each with that said."""
    widths = {episode: values.shape[1] for episode, values in column.items()}
    usual = mode(widths.values()) if widths else 0
    return {
        episode: f"{name} has {width} channels, where most episodes have {usual}"
        for episode, width in widths.items()
        if width != usual
    }
