"""Computes the statistics of the kept training episodes, for each source."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from robomill.artifacts.blueprint import read_blueprint
from robomill.artifacts.job import Job
from robomill.config.augment import Affine
from robomill.config.data import MAIN, Anchors, NormalizerConfig, WindowConfig
from robomill.config.layout import ActionLayout
from robomill.config.model import ChannelStats
from robomill.config.samples import StateInput, Streams
from robomill.curate.statistics import describe
from robomill.errors import ConfigError
from robomill.loading.columns import read_actions
from robomill.store.selection import Verdict, read_verdicts
from robomill.store.staged import Staged
from robomill.store.stats import ABSOLUTE, write_stats
from robomill.transforms.actions import Values, origins
from robomill.transforms.kept import reach
from robomill.transforms.mirror import reflect


class Recording(NamedTuple):
    verdict: Verdict
    columns: dict[str, Values]
    """By role, with all of the episode's rows."""


def run(job: Job) -> None:
    staged, streams = Staged(job.inputs("stage")), job.config("streams", Streams)
    owners, tolerance = job.config("normalizers", dict[str, str]), job.config("tolerance", float)
    verdicts = [verdict for verdict in read_verdicts(job.input("filter")) if verdict.kept]
    for owner in dict.fromkeys(owners.values()):
        members = [source for source in owners if owners[source] == owner]
        recordings = [
            recording
            for source in members
            for recording in _read(
                job, staged, source, [v for v in verdicts if v.dataset == source]
            )
        ]
        _require_one_width(recordings)
        training = [own for own in recordings if own.verdict.split == "train"]
        if not training:
            raise ConfigError(
                f"The source {owner} has no episode to train on, and so no statistics. Take it "
                "out, or share the same robot's, as with dataset.others.NAME.normalizer=main."
            )
        channels = _channels(job, streams, training + _mirrored(job, training), owner)
        stats = {name: describe(values, tolerance) for name, values in channels.items()}
        if job.has("init"):
            stats |= _kept(job, streams, stats, owner)
        for source in members:
            write_stats(job.out, source, stats)


def _kept(
    job: Job, streams: Streams, own: dict[str, ChannelStats], source: str
) -> dict[str, ChannelStats]:
    """Those that the earlier model has for a source of this name."""
    blueprint = read_blueprint(job.input("init"))
    if source not in (MAIN, *blueprint.samples.others):
        print(f"{source}: init knows no such source, so its statistics are its own")
        return {}
    earlier, state, kept = blueprint.of(source), job.optional("state", StateInput), {}
    for column, stats in own.items():
        is_action = column == streams.action
        if theirs := earlier.action_stats if is_action else state and earlier.state_stats:
            channels = state.channels if state and not is_action else None
            peak = reach(column, theirs, stats, job.config("checks", NormalizerConfig), channels)
            print(f"{source}: with the statistics of init, {column} reaches {peak:.3g}")
            kept[column] = theirs
    return kept


def _read(job: Job, staged: Staged, source: str, verdicts: list[Verdict]) -> Iterator[Recording]:
    streams, episodes = job.config("streams", Streams), [verdict.episode for verdict in verdicts]
    layout = job.config("layouts", dict[str, ActionLayout | None])[source]
    assert streams.action
    columns = {"action": read_actions(staged, streams.action, episodes, layout)}
    if streams.state:
        columns["state"] = staged.column(streams.state, episodes)
    for verdict in verdicts:
        yield Recording(verdict, {role: own[verdict.episode] for role, own in columns.items()})


def _require_one_width(recordings: list[Recording]) -> None:
    for role in recordings[0].columns if recordings else []:
        widths = {own.verdict.dataset: own.columns[role].shape[1] for own in recordings}
        if len(set(widths.values())) > 1:
            found = ", ".join(f"{width} channels in {source}" for source, width in widths.items())
            raise ConfigError(
                f"The {role} has {found}, and these share a normalizer. Name columns of one width, "
                "or unset their `normalizer`."
            )


def _mirrored(job: Job, recordings: list[Recording]) -> list[Recording]:
    """Training sees both sides."""
    mirror = job.config("reflections", dict[str, Affine | None])

    def reflected(role: str, values: Values) -> Values:
        return reflect(values, rows, role) if (rows := mirror[role]) else values

    return [
        Recording(verdict, {role: reflected(role, values) for role, values in columns.items()})
        for verdict, columns in (recordings if mirror else [])
    ]


def _channels(
    job: Job, streams: Streams, recordings: list[Recording], owner: str
) -> dict[str, Iterator[Values]]:
    """By the name that their statistics get."""

    def absolute(role: str) -> Iterator[Values]:
        kept = [columns[role][verdict.start : verdict.stop] for verdict, columns in recordings]
        for channel in range(kept[0].shape[1]):
            yield np.concatenate([rows[:, channel] for rows in kept])

    assert streams.action
    window, anchors = job.optional("relative_window", WindowConfig), job.spec.config["anchors"]
    actions = _relative(recordings, window, anchors[owner]) if window else absolute("action")
    if not streams.state:
        return {streams.action: actions}
    # An earlier model may have had two columns, and so two sets of statistics to keep.
    may_differ = window or any(job.spec.config["layouts"].values()) or job.has("init")
    apart = ABSOLUTE if may_differ and streams.state == streams.action else ""
    return {streams.state + apart: absolute("state")} | {streams.action: actions}


def _relative(
    recordings: list[Recording], window: WindowConfig, anchors: Anchors | None
) -> Iterator[Values]:
    """A relative action depends on its window's start, so each counts once for each window."""
    actions = [own.columns["action"] for own in recordings]
    width = actions[0].shape[1]
    bases = [origins(own.columns["state"], width, anchors) for own in recordings]
    kept = (range(own.verdict.start, own.verdict.stop) for own in recordings)
    starts = [np.array(window.starts_within(own))[:, None] for own in kept]
    rows = [start + np.arange(window.action_steps) for start in starts]
    for channel in range(width):
        yield np.concatenate(
            [
                (action[:, channel].take(own, mode="clip") - base[start, channel])[
                    own < len(action)  # padding does not count
                ]
                for action, base, start, own in zip(actions, bases, starts, rows, strict=True)
            ]
        )
