"""Decides which episodes are kept, and on which side of the split."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import mode
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from robomill.config.data import DATASET, SPLIT, Where, accepted, canonical, source_key
from robomill.config.export import SUCCESS, TRIAL_MARK
from robomill.config.filter import FilterRules, SplitConfig
from robomill.config.samples import Streams
from robomill.data.curation.drop_limit import Drop, SourceLosses, count_losses
from robomill.data.curation.duplicates import DUPLICATE_CODES, with_replays
from robomill.data.curation.episode_filter import EpisodeData, find_filter
from robomill.data.curation.outliers import Comparison
from robomill.data.curation.selection import (
    Attributes,
    WindowRule,
    failing,
    lacking_styles,
    mismatches,
    surplus,
    too_long,
    too_short,
    trimmed,
    with_repeated_row,
)
from robomill.data.curation.split import (
    first_of_kind,
    lost_training,
    split_source,
    ties,
    with_duplicates_together,
)
from robomill.data.episode import Finding
from robomill.data.reader import Entry
from robomill.data.store.staged import Staged
from robomill.data.store.verdicts import Split, Verdict
from robomill.utils.errors import ConfigError, RobomillError

log = logging.getLogger(__name__)

T = TypeVar("T")
CUSTOM = "filter.custom"
FOR_LENGTH = ("too_short", "filter.min_frames")


def judge(
    staged: Staged,
    comparison: Comparison,
    streams: Streams,
    rules: FilterRules,
    split: SplitConfig,
    windows: WindowRule,
) -> list[Verdict]:
    """Applies the filter's rules and the split, and returns a verdict for every staged episode.

    Raises if nothing is left to train on, or if a wanted source loses all its episodes.
    """
    rows = {episode: range(frames) for episode, frames in staged.frames.items()}
    if rules.trim_idle:
        rows |= {e: trimmed(active, staged.frames[e]) for e, active in comparison.active.items()}
    for episode in with_repeated_row(staged) if windows.trims_repeated_row else ():
        own = rows[episode]
        rows[episode] = range(own.start, min(own.stop, staged.frames[episode] - 1))
    attributes = staged.attributes(staged.frames)
    losses = _first(
        _faults(comparison.findings, rules), too_short(rows, staged.frames, rules, windows)
    )
    drops = _unwanted(staged, rules, rows) | losses | _unlisted(staged, rules)

    def left(episodes: Iterable[int] = staged.places) -> dict[int, dict[str, str]]:
        return {episode: attributes[episode] for episode in episodes if episode not in drops}

    for source, episodes in staged.by_source(left()).items():
        key, where = f"{source_key(source)}.where", rules.source_where.get(source, {})
        _require_a_success(source, where, left(episodes))
        drops |= _for(key, mismatches(key, where, left(episodes)))
    if left():
        drops |= _for("filter.where", mismatches("filter.where", rules.where, left()))
    for name in streams.columns:
        drops |= _first(_odd_widths_by_source(staged, name, left()))
    for name in rules.custom:
        drops |= _for(CUSTOM, dict(_rejected(name, staged, streams, left())))
    drops |= _first(_copies(comparison, rules, left()))
    readable = {episode: attributes[episode] for episode in staged.places}
    sides = _sides(staged, readable, drops, comparison, split)
    for episode in left().keys() - sides:
        label = attributes[episode].get(SPLIT, "not given")
        reason = f"the source's split is {label}, and split.val_fraction is not set"
        drops[episode] = Drop("split.val_fraction", reason)
    if not sides:
        raise _dropped(f"All {len(drops)} episodes were dropped:", drops, drops)
    _require_each_source(staged, rules, drops)
    training = left(episode for episode, side in sides.items() if side == "train")
    if not training:
        raise RobomillError("The sources' own splits leave none to train. Set split.val_fraction.")
    if rules.balance:
        drops |= _for("filter.balance", surplus(rules.balance, training, split.seed))
        _require_each_source(staged, rules, drops)
    return [_verdict(staged, e, rows[e], drops.get(e) or sides[e]) for e in staged.frames]


def losses_of(
    staged: Staged,
    verdicts: Sequence[Verdict],
    rules: FilterRules,
    entries: Iterable[tuple[int, Entry]],
) -> list[SourceLosses]:
    """Counts the dropped episodes that the rules would have selected."""
    rows = {verdict.episode: range(verdict.start, verdict.stop) for verdict in verdicts}
    attributes = staged.attributes(staged.frames) if rules.where or rules.source_where else {}
    # An episode that could not be opened has no attributes, and may well have been wanted.
    described = {
        e: own for e, own in attributes.items() if e in staged.places or own.keys() - {DATASET}
    }
    deselected = {*_unlisted(staged, rules), *_unwanted(staged, rules, rows)}
    deselected.update(failing("filter.where", rules.where, described))
    for source, episodes in staged.by_source(described).items():
        own = {episode: described[episode] for episode in episodes}
        deselected.update(failing("where", rules.source_where.get(source, {}), own))
    deselected.update(verdict.episode for verdict in verdicts if verdict.cause == CUSTOM)
    losses = {
        verdict.episode: Drop(verdict.cause, verdict.reason)
        for verdict in verdicts
        if verdict.cause and verdict.reason and verdict.episode not in deselected
        if verdict.cause not in ("filter.balance", "split.val_fraction")
    }
    asked_for = {*rules.drop, *FOR_LENGTH}.difference(FilterRules().drop)
    errors = {
        e for e, loss in losses.items() if e not in staged.places or loss.cause not in asked_for
    }
    selected = (episode for episode in staged.frames if episode not in deselected)
    return count_losses(staged, selected, losses, errors, entries)


def default_losses(
    staged: Staged,
    findings: Sequence[tuple[int, Finding]],
    columns: Sequence[str],
    entries: Iterable[tuple[int, Entry]],
) -> list[SourceLosses]:
    """Counts what errors would cost any experiment that leaves the filter's keys alone."""
    losses = _first(_faults(findings, FilterRules()))
    for name in columns:
        left = [episode for episode in staged.places if episode not in losses]
        losses |= _first(_odd_widths_by_source(staged, name, left))
    return count_losses(staged, staged.frames, losses, losses, entries)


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
        log.info("Note: no episode is held out, since all are duplicates of ones to train on.")
    return sides


def _first(*objections: Iterable[tuple[int, T]]) -> dict[int, T]:
    """Returns the first objection to each episode."""
    return dict(reversed([objection for found in objections for objection in found]))


def _for(cause: str, reasons: Mapping[int, str]) -> dict[int, Drop]:
    return {episode: Drop(cause, reason) for episode, reason in reasons.items()}


def _rejected(
    name: str, staged: Staged, streams: Streams, attributes: Attributes
) -> Iterator[tuple[int, str]]:
    """Yields the episodes that a user's own filter drops, each with its reason."""
    episode_filter, texts = find_filter(name)(), staged.texts()
    by_shard: dict[int, list[int]] = defaultdict(list)
    for episode in attributes:
        by_shard[staged.places[episode].shard].append(episode)
    for episodes in by_shard.values():
        actions, states = (
            staged.column(column, episodes) if column else {}
            for column in (streams.action, streams.state)
        )
        for episode in episodes:
            reason = episode_filter.reason_to_drop(
                EpisodeData(
                    id=episode,
                    source=staged.datasets[episode],
                    tasks=texts.get(episode, []),
                    attributes=dict(attributes[episode]),
                    action=actions.get(episode),
                    state=states.get(episode),
                )
            )
            if not (reason is None or (isinstance(reason, str) and reason)):
                raise RobomillError(
                    f"filter.custom={name} gave {reason!r} for episode {episode}. It must give "
                    "a reason as text to drop an episode, and None to keep it."
                )
            if reason:
                yield episode, f"{name}: {reason}"


def _unlisted(staged: Staged, rules: FilterRules) -> dict[int, Drop]:
    outside = staged.frames.keys() - rules.include if rules.include is not None else set()
    excluded = dict.fromkeys(rules.exclude, Drop("filter.exclude", "excluded by filter.exclude"))
    return dict.fromkeys(outside, Drop("filter.include", "not in filter.include")) | excluded


def _unwanted(staged: Staged, rules: FilterRules, rows: Mapping[int, range]) -> dict[int, Drop]:
    lacking = lacking_styles(staged, rules.require) if rules.require and staged.places else ()
    return _first(
        too_long(rows, staged.frames, rules), _for("filter.require", _first(lacking)).items()
    )


def _faults(findings: Sequence[tuple[int, Finding]], rules: FilterRules) -> list[tuple[int, Drop]]:
    codes = set(rules.drop).difference(DUPLICATE_CODES)
    errors = [(e, own) for e, own in findings if own.severity == "error"]
    warnings = [(e, own) for e, own in findings if own.code in codes]
    return [(episode, _loss(episode, finding)) for episode, finding in errors + warnings]


def _copies(
    comparison: Comparison, rules: FilterRules, left: Iterable[int]
) -> Iterator[tuple[int, Drop]]:
    """Yields the duplicates to drop. The first remaining episode of each group is kept."""
    codes = set(rules.drop).intersection(DUPLICATE_CODES)
    found = comparison.duplicates
    replays = found.replays if "duplicate_actions" in codes else []
    copies = first_of_kind(left, with_replays(found.originals, replays))
    for episode, finding in comparison.findings:
        if episode in copies and finding.code in codes:
            yield episode, _loss(episode, finding)


def _loss(episode: int, finding: Finding) -> Drop:
    message = finding.message.removeprefix(f"Episode {episode}: ")
    return Drop(finding.code, f"{finding.code}: {message}")


def _require_a_success(source: str, where: Where, episodes: Attributes) -> None:
    """Raises, with the ways out, if a policy's successes are wanted and all its trials failed."""
    flags = {canonical(own.get(SUCCESS, "")) for own in episodes.values() if TRIAL_MARK in own}
    if flags == {"0"} and accepted(where.get(SUCCESS, [])) == ["1"]:
        raise ConfigError(
            f"{source_key(source)}.where keeps a policy's successes, and it failed in all "
            f"{len(episodes)} usable trials. Train it longer or on more demonstrations, or record "
            f"more trials: for rollouts://, with {source_key(source)}.overrides="
            "rollouts.episodes=N."
        )


def _require_each_source(staged: Staged, rules: FilterRules, drops: Mapping[int, Drop]) -> None:
    """Raises if a source lost all its episodes, unless `filter.where` excludes it by name."""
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
    """Returns a message for each episode in which a column has an unusual number of channels."""
    widths = {episode: values.shape[1] for episode, values in column}
    usual = mode(widths.values()) if widths else 0
    return {
        episode: f"{name} has {width} channels, where most episodes have {usual}"
        for episode, width in widths.items()
        if width != usual
    }
