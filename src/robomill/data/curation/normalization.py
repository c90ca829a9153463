"""Computes the statistics that normalize the actions and states of each source."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.config.action_layout import ActionLayout, FittedRotation, RotationChannels
from robomill.config.augment import Affine
from robomill.config.data import MAIN, Anchors, NormalizerConfig, WindowConfig
from robomill.config.model import ChannelStats
from robomill.config.samples import SourceChannels, StateInput, Streams
from robomill.data.curation.selection import with_repeated_row
from robomill.data.curation.statistics import (
    REMEDY,
    Blocks,
    describe,
    reach,
    require_followed,
    require_one_unit,
)
from robomill.data.rotations import among, centered, find_rotations, fit_rotation, require_possible
from robomill.data.store.staged import Staged
from robomill.data.store.stats import write_stats
from robomill.data.store.verdicts import Verdict
from robomill.data.transforms.actions import Values, anchored, inverse, offsets, origins, reordered
from robomill.data.transforms.mirror import reflect
from robomill.data.windows import read_actions
from robomill.utils.errors import ConfigError

log = logging.getLogger(__name__)

BLOCK_VALUES = 2**18  # of one channel's relative actions, that are made at a time
ORIGIN = "origin"


class Recording(NamedTuple):
    """Holds the columns of one kept episode."""

    verdict: Verdict
    columns: dict[str, Values]
    """By role, with all of the episode's rows. ORIGIN is what relative actions are measured from.
    Channels are in the order of the source that owns the statistics."""

    @property
    def paired(self) -> tuple[Values, Values]:
        """The actions, and the origin of each one's row. The last row may have no action."""
        actions = self.columns["action"]
        return actions, self.columns[ORIGIN][: len(actions)]


class EarlierStats(NamedTuple):
    """Holds the statistics of the model that training starts from, which are kept."""

    by_source: dict[str, dict[str, ChannelStats | None]]
    """For each source that the model knows, by role."""
    state: StateInput | None
    checks: NormalizerConfig


@dataclass(eq=False)
class SourceColumns:
    """Reads one source's columns, in the form that its statistics are of."""

    name: str
    streams: Streams
    layout: ActionLayout | None
    anchors: Anchors | None
    window: WindowConfig | None
    """The window of relative actions, or None for absolute ones."""
    mirror: dict[str, Affine | None]
    skips_repeated_row: bool
    channels: SourceChannels
    stored_as: dict[str, str]
    """The name that the statistics of each role are stored under."""

    @property
    def key(self) -> str:
        """Returns the config key that names this source."""
        return "dataset" if self.name == MAIN else f"dataset.others.{self.name}"

    def read(self, staged: Staged, verdicts: list[Verdict]) -> Iterator[Recording]:
        streams, episodes = self.streams, [verdict.episode for verdict in verdicts]
        assert streams.action
        columns = {"action": read_actions(staged, streams.action, episodes, self.layout)}
        if self.skips_repeated_row:
            for episode in with_repeated_row(staged).intersection(episodes):
                columns["action"][episode] = columns["action"][episode][:-1]
        if streams.state:
            columns["state"] = staged.column(streams.state, episodes)
        for verdict in verdicts:
            yield Recording(verdict, {role: own[verdict.episode] for role, own in columns.items()})

    def recording(
        self, verdict: Verdict, columns: dict[str, Values], *, is_mirrored: bool = False
    ) -> Recording:
        orders, columns = self.channels.orders, dict(columns)
        for role, rows in self.mirror.items() if is_mirrored else ():
            if rows:
                columns[role] = reflect(columns[role], rows, role, orders.get(role))
        ordered = {role: reordered(own, orders.get(role)) for role, own in columns.items()}
        if self.window:
            base = origins(columns["state"], columns["action"].shape[1], self.anchors, self.layout)
            ordered[ORIGIN] = reordered(base, orders.get("action"))
        return Recording(verdict, ordered)

    def in_own_order(self, stats: ChannelStats, role: str) -> ChannelStats:
        """Rewrites the shared statistics for this source's order of channels."""
        if not (order := self.channels.orders.get(role)):
            return stats
        lists = {key: values for key, values in vars(stats).items() if key != "rotations"}
        return ChannelStats(
            **{
                key: reordered(np.array(own), inverse(order)).tolist() for key, own in lists.items()
            },
            rotations=[
                replace(own, channels=[order[channel] for channel in own.channels])
                for own in stats.rotations or []
            ],
        )


def write_statistics(
    out: Path,
    owner: SourceColumns,
    members: list[SourceColumns],
    staged: Staged,
    verdicts: list[Verdict],
    tolerance: float,
    init: EarlierStats | None,
) -> None:
    """Writes the statistics that `members` share, in the order of each one's own channels."""
    recordings: list[Recording] = []
    mirrored: list[Recording] = []
    for source in members:
        own = [verdict for verdict in verdicts if verdict.dataset == source.name]
        for verdict, columns in source.read(staged, own):
            recordings.append(source.recording(verdict, columns))
            if source.mirror:
                mirrored.append(source.recording(verdict, columns, is_mirrored=True))
    _require_one_width(recordings)
    if not any(own.verdict.split == "train" for own in recordings):
        raise ConfigError(
            f"The source {owner.name} has no episode to train on, and so no statistics. Take it "
            "out, or share the same robot's, as with dataset.others.NAME.normalizer=main."
        )
    stats = _statistics(owner, recordings, mirrored, tolerance, init)
    _require_paired(members, recordings, stats, tolerance)
    names = owner.stored_as
    for source in members:
        named = {names[role]: source.in_own_order(own, role) for role, own in stats.items()}
        write_stats(out, source.name, named)


def _statistics(
    owner: SourceColumns,
    recordings: list[Recording],
    mirrored: list[Recording],
    tolerance: float,
    init: EarlierStats | None,
) -> dict[str, ChannelStats]:
    """Returns the statistics by role. Training sees the mirrored recordings too."""
    training = [own for own in recordings + mirrored if own.verdict.split == "train"]
    state, earlier = (init.state, init.by_source.get(owner.name, {})) if init else (None, {})
    if init and not earlier:
        log.info(f"{owner.name}: init knows no such source, so its statistics are its own")
    stats = {}
    for role in ["state", "action"] if owner.streams.state else ["action"]:
        rows = [own.columns[role] for own in recordings]
        found, kept = _rotations(owner, role, recordings), earlier.get(role)
        read = state if role == "state" else None
        if kept and len(kept.mean) == rows[0].shape[1]:
            rotations = kept.rotations or []
            _require_known(role, among(found, read) if read else found, rotations)
        else:
            reflected = [own.columns[role] for own in mirrored]
            rotations = [fit_rotation(rotation, rows, reflected) for rotation in found]
        for rotation in rotations:
            log.info(f"{owner.name}: {role} {rotation.channels} is a rotation ({rotation.kind})")
        values: Iterator[Values | Blocks] = _absolute(training, role, rotations)
        if role == "action" and owner.window:
            mask = anchored(rows[0].shape[1], owner.anchors, owner.layout)
            values = _relative(training, owner.window, mask, rotations)
        own = describe(values, tolerance)
        if init and kept:
            column = owner.stored_as[role]
            peak = reach(column, kept, own, init.checks, read.channels if read else None)
            log.info(f"{owner.name}: with the statistics of init, {column} reaches {peak:.3g}")
        stats[role] = replace(kept or own, rotations=rotations)
    return stats


def _require_known(
    role: str, found: Sequence[RotationChannels], kept: Sequence[FittedRotation]
) -> None:
    known = {channel for rotation in kept for channel in rotation.channels}
    for rotation in found:
        if not known.issuperset(rotation.channels):
            raise ConfigError(
                f"The {role} channels {rotation.channels} hold a rotation that jumps, and the "
                f"statistics of init take them for plain numbers. {REMEDY}"
            )


def _rotations(
    owner: SourceColumns, role: str, recordings: list[Recording]
) -> list[RotationChannels]:
    """Returns the declared rotations, or else those that any kept episode shows."""
    rows = [own.columns[role] for own in recordings]
    if role == "action" and owner.layout:
        return []
    names, width = owner.channels.names.get(role, []), rows[0].shape[1]
    if names and len(names) != width:
        raise ConfigError(
            f"The {role} has {width} channels and {len(names)} names. Give one for each as "
            f"{owner.key}.{role}_names."
        )
    if (declared := owner.channels.declared.get(role)) is not None:
        for own in rows:
            require_possible(f"{owner.key}.{role}_rotations", declared, own)
        return declared
    bases = []
    if role == "action" and owner.window:
        mask = anchored(width, owner.anchors, None)
        bases = [np.where(mask, base, own) for own, base in (r.paired for r in recordings)]
    return find_rotations(rows, names, bases)


def _require_paired(
    members: list[SourceColumns],
    recordings: list[Recording],
    stats: dict[str, ChannelStats],
    tolerance: float,
) -> None:
    """Raises if the values speak against what the planner paired by name or by position."""
    by_source = {s: [own for own in recordings if own.verdict.dataset == s.name] for s in members}
    by_source = {source: own for source, own in by_source.items() if own}
    for role in stats if len(by_source) > 1 else ():
        peaks = {
            source.name: np.max([np.abs(one.columns[role]).max(0) for one in own], axis=0)
            for source, own in by_source.items()
        }
        require_one_unit(role, peaks)
    for source, own in by_source.items():
        if source.window and not source.channels.has_typed_anchors:
            mask = anchored(len(stats["action"].mean), source.anchors, source.layout)
            require_followed(
                "actions.anchors" if source.name == MAIN else f"{source.key}.anchors",
                [one.paired for one in own],
                reordered(mask, source.channels.orders.get("action")),
                stats["action"].rotations or [],
                tolerance,
            )


def _require_one_width(recordings: list[Recording]) -> None:
    for role in recordings[0].columns if recordings else []:
        widths = {own.verdict.dataset: own.columns[role].shape[1] for own in recordings}
        if len(set(widths.values())) > 1:
            found = ", ".join(f"{width} channels in {source}" for source, width in widths.items())
            raise ConfigError(
                f"The {role} has {found}, and these share a normalizer. Name columns of one width, "
                "or set each one's `normalizer` to its own name."
            )


def _absolute(
    recordings: list[Recording], role: str, rotations: list[FittedRotation]
) -> Iterator[Values]:
    kept = [centered(own[role][v.start : v.stop], rotations) for v, own in recordings]
    for channel in range(kept[0].shape[1]):
        yield np.concatenate([rows[:, channel] for rows in kept])


def _relative(
    recordings: list[Recording],
    window: WindowConfig,
    mask: NDArray[np.bool_],
    rotations: list[FittedRotation],
) -> Iterator[Blocks]:
    """A relative action depends on its window's start, so each counts once for each window."""
    steps = np.array(window.offsets.actions)
    at_once = max(BLOCK_VALUES // len(steps), 1)
    lots = []
    for verdict, columns in recordings:
        starts = np.array(window.starts_within(range(verdict.start, verdict.stop)), int)
        actions = columns["action"][: verdict.stop]
        for first in range(0, len(starts), at_once):
            lots.append((actions, columns[ORIGIN], starts[first : first + at_once, None]))

    def read(channel: int) -> Iterator[Values]:
        rotation = next((own for own in rotations if channel in own.channels), None)
        for actions, base, starts in lots:
            rows = starts + steps
            if rotation:
                own = rotation.channels
                chunks = actions[:, own].take(rows, 0, mode="clip")
                values = offsets(rotation, chunks, base[starts][..., own], mask[own])
                values = values[..., own.index(channel)]
            else:
                values = actions[:, channel].take(rows, mode="clip") - base[starts, channel]
            yield values[rows < len(actions)]  # padding does not count

    size = sum(int(steps.searchsorted(len(own) - starts).sum()) for own, _, starts in lots)
    return (Blocks(size, partial(read, channel)) for channel in range(len(mask)))
