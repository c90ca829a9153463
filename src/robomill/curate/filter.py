"""Decides which episodes are kept, and on which side of the split."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import mode
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from robomill.config.attributes import DATASET, SPLIT, accepted, canonical
from robomill.config.filter import FilterRules, SplitConfig
from robomill.curate.comparison import Comparison
from robomill.curate.duplicates import DUPLICATE_CODES
from robomill.curate.lengths import Windows, too_long, too_short, trimmed
from robomill.curate.losses import Drop, require_few_losses
from robomill.curate.required import lacking_styles
from robomill.curate.selection import Attributes, failing, mismatches, surplus
from robomill.curate.split import (
    first_of_kind,
    lost_training,
    split_source,
    ties,
    with_duplicates_together,
)
from robomill.errors import RobomillError
from robomill.sources.episode import Finding
from robomill.store.selection import Split, Verdict
from robomill.store.staged import Staged

T = TypeVar("T")


def judge(
    staged: Staged,
    comparison: Comparison,
    columns: Sequence[str],
    rules: FilterRules,
    split: SplitConfig,
    windows: Windows,
) -> list[Verdict]:
    rows = {episode: range(frames) for episode, frames in staged.frames.items()}
    if rules.trim_idle:
        rows |= {e: trimmed(active, staged.frames[e]) for e, active in comparison.active.items()}
    attributes, unlisted = staged.attributes(staged.frames), _unlisted(staged, rules)
    losses = _first(_faults(comparison, rules), too_short(rows, staged.frames, rules, windows))
    lacking = lacking_styles(staged, rules.require) if rules.require and staged.places else ()
    unwanted = _first(
        too_long(rows, staged.frames, rules), _for("filter.require", _first(lacking)).items()
    )
    drops = unwanted | losses | unlisted

    def left(episodes: Iterable[int] = staged.places) -> dict[int, dict[str, str]]:
        return {episode: attributes[episode] for episode in episodes if episode not in drops}

    def lose(found: Iterable[tuple[int, Drop]]) -> None:
        for episode, loss in _first(found).items():
            losses[episode] = drops[episode] = loss

    if left():
        drops |= _for("filter.where", mismatches("filter.where", rules.where, left()))
    for name in columns:
        lose(_odd_widths_by_source(staged, name, left()))
    lose(_copies(comparison, rules, left()))
    readable = {episode: attributes[episode] for episode in staged.places}
    sides = _sides(staged, readable, drops, comparison, split)
    for episode in left().keys() - sides:
        label = attributes[episode].get(SPLIT, "not given")
        reason = f"the source's split is {label}, and split.val_fraction is not set"
        drops[episode] = Drop("split.val_fraction", reason)
    if not sides:
        raise _dropped(f"All {len(drops)} episodes were dropped:", drops, drops)
    _require_each_source(staged, rules, drops)
    # An episode that could not be opened has no attributes, and may well have been wanted.
    described = {
        e: own for e, own in attributes.items() if e in staged.places or own.keys() - {DATASET}
    }
    deselected = {*unlisted, *unwanted, *failing("filter.where", rules.where, described)}
    wanted = staged.by_source(episode for episode in staged.frames if episode not in deselected)
    require_few_losses(wanted, losses, rules.max_dropped)
    training = left(episode for episode, side in sides.items() if side == "train")
    if not training:
        raise RobomillError("The sources' own splits leave none to train. Set split.val_fraction.")
    if rules.balance:
        drops |= _for("filter.balance", surplus(rules.balance, training, split.seed))
        _require_each_source(staged, rules, drops)
    return [_verdict(staged, e, rows[e], drops.get(e) or sides[e]) for e in staged.frames]


def _verdict(staged: Staged, episode: int, rows: range, fate: Drop | Split) -> Verdict:
    split, reason, cause = (
        (None, fate.reason, fate.cause) if isinstance(fate, Drop) else (fate, None, None)
    )
    frames, source = staged.frames[episode], staged.datasets[episode]
    return Verdict(episode, frames, not cause, split, reason, source, rows.start, rows.stop, cause)


def _sides(
    staged: Staged,
    readable: Attributes,
    drops: Mapping[int, Drop],
    comparison: Comparison,
    split: SplitConfig,
) -> dict[int, Split]:
    left = {episode: own for episode, own in readable.items() if episode not in drops}
    sources, sides = staged.by_source(left), dict[int, Split]()
    originals = ties(comparison.duplicates, sources)
    is_alone, copies = len(sources) == 1, first_of_kind(left, originals)
    for source, episodes in sources.items():
        own = {episode: left[episode] for episode in episodes}
        if is_alone and split.val_fraction is None:
            dropped = [episode for episode in drops if staged.datasets.get(episode) == source]
            if lost := lost_training(own, dropped, readable):
                raise _dropped(
                    "Only episodes that the source holds out are left. Mend the cause, or set "
                    "split.val_fraction to train on them.",
                    lost,
                    drops,
                )
        sides |= split_source(source, own, split, is_alone=is_alone, copies=copies)
    sides = with_duplicates_together(sides, originals)
    if copies and split.val_fraction != 0 and "val" not in sides.values():
        print("Note: no episode is held out, since all are duplicates of ones to train on.")
    return sides


def _first(*objections: Iterable[tuple[int, T]]) -> dict[int, T]:
    """The first objection to each episode."""
    return dict(reversed([objection for found in objections for objection in found]))


def _for(cause: str, reasons: Mapping[int, str]) -> dict[int, Drop]:
    return {episode: Drop(cause, reason) for episode, reason in reasons.items()}


def _unlisted(staged: Staged, rules: FilterRules) -> dict[int, Drop]:
    outside = staged.frames.keys() - rules.include if rules.include is not None else set()
    excluded = dict.fromkeys(rules.exclude, Drop("filter.exclude", "excluded by filter.exclude"))
    return dict.fromkeys(outside, Drop("filter.include", "not in filter.include")) | excluded


def _faults(comparison: Comparison, rules: FilterRules) -> list[tuple[int, Drop]]:
    codes = set(rules.drop).difference(DUPLICATE_CODES)
    errors = [(e, own) for e, own in comparison.findings if own.severity == "error"]
    warnings = [(e, own) for e, own in comparison.findings if own.code in codes]
    return [(episode, _loss(episode, finding)) for episode, finding in errors + warnings]


def _copies(
    comparison: Comparison, rules: FilterRules, left: Iterable[int]
) -> Iterator[tuple[int, Drop]]:
    """The first of a kind stays, also where an earlier one went for another reason."""
    codes = set(rules.drop).intersection(DUPLICATE_CODES)
    copies = first_of_kind(left, comparison.duplicates.originals)
    for episode, finding in comparison.findings:
        if episode in copies and finding.code in codes:
            yield episode, _loss(episode, finding)


def _loss(episode: int, finding: Finding) -> Drop:
    message = finding.message.removeprefix(f"Episode {episode}: ")
    return Drop(finding.code, f"{finding.code}: {message}")


def _require_each_source(staged: Staged, rules: FilterRules, drops: Mapping[int, Drop]) -> None:
    """Except those that filter.where leaves out by name."""
    named = rules.where.get(DATASET)
    for source, episodes in staged.by_source(staged.frames).items():
        is_wanted = named is None or canonical(source) in accepted(named)
        if is_wanted and all(episode in drops for episode in episodes):
            raise _dropped(
                f"All {len(episodes)} episodes of the source {source} were dropped. "
                "Mend the cause, or take the source out.",
                episodes,
                drops,
            )


def _dropped(complaint: str, episodes: Iterable[int], drops: Mapping[int, Drop]) -> RobomillError:
    shown = [f"  episode {episode}: {drops[episode].reason}" for episode in sorted(episodes)[:8]]
    return RobomillError("\n".join([complaint, *shown]))


def _odd_widths_by_source(
    staged: Staged, name: str, episodes: Iterable[int]
) -> Iterator[tuple[int, Drop]]:
    for members in staged.by_source(episodes).values():
        for episode, reason in odd_widths(name, staged.each_column(name, members)).items():
            yield episode, Drop("unusual_width", reason)


def odd_widths(name: str, column: Iterable[tuple[int, NDArray[np.float64]]]) -> dict[int, str]:
    """The episodes in which a column has an unusual number of channels, each with that said."""
    widths = {episode: values.shape[1] for episode, values in column}
    usual = mode(widths.values()) if widths else 0
    return {
        episode: f"{name} has {width} channels, where most episodes have {usual}"
        for episode, width in widths.items()
        if width != usual
    }
