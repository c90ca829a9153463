"""Finds what to read from a source, and cuts its episodes into shards."""

import re
from dataclasses import dataclass
from itertools import groupby

from robomill.artifacts.results import Results
from robomill.config.data import AUTO, DatasetConfig
from robomill.config.fetch import DemoRecording
from robomill.config.model import Needs
from robomill.config.samples import Streams
from robomill.demo import contents as demo
from robomill.errors import ConfigError, some, suggest
from robomill.plan.steps import Steps
from robomill.sources.dataset import open_reader
from robomill.sources.fingerprint import fingerprints
from robomill.sources.lerobot.reader import LeRobotReader
from robomill.sources.reader import Entry, Listing, Reader
from robomill.sources.shard import Shard

USUAL_COLUMNS = {"action": ("action", "actions"), "state": ("observation.state", "state")}


@dataclass(frozen=True)
class Source:
    listing: Listing
    fps: float | None
    streams: Streams
    shards: dict[str, Shard]
    """By a label that names their range of ids."""
    root: str | None
    fetch: list[str]
    """The step that makes the source, where it has no `root`."""
    notes: list[str]


def plan_source(steps: Steps, results: Results, dataset: DatasetConfig, needs: Needs) -> Source:
    reader: Reader | None = None
    if dataset.source.startswith("demo://"):
        listing, fetch = _plan_demo(steps, dataset.source)
    else:
        reader = open_reader(dataset.source, dataset.format)
        listing, fetch = reader.listing(), []
    notes = [finding.message for finding in listing.findings]
    try:
        streams = Streams(
            cameras=_cameras(listing, dataset.cameras, needs.cameras),
            action=_column(listing, "action", dataset.action, required=needs.actions),
            state=_column(listing, "state", dataset.state, required=False),
        )
    except ConfigError as error:  # the notes may say why something is not there
        raise ConfigError("\n".join([str(error), *notes])) from None
    if None not in (dataset.fps, listing.fps) and dataset.fps != listing.fps:
        raise ConfigError(
            f"dataset.fps={dataset.fps:g}, but the source stores {listing.fps:g} fps. "
            "Leave it unset; window.frame_step lowers the rate."
        )
    if dataset.cameras is None and len(listing.cameras) > len(streams.cameras):
        notes.append(
            f"Using {some(streams.cameras)} of {len(listing.cameras)} cameras; "
            "dataset.cameras=[NAME] picks another."
        )
    used = [*streams.cameras, *streams.columns]
    entries = [listing.entries[number].limited_to(used) for number in _select(listing, dataset)]
    shards = _shards(results, reader, entries, streams, dataset.shard_size)
    root = str(reader.root) if reader else None
    return Source(listing, listing.fps or dataset.fps, streams, shards, root, fetch, notes)


def require_episodes(listing: Listing, key: str, episodes: list[int]) -> None:
    unknown = [episode for episode in episodes if episode not in listing.entries]
    if unknown:
        raise ConfigError(
            f"{key} names episodes that the source does not have: {some(unknown)}. "
            f"Its {len(listing.entries)} ids run from {min(listing.entries)} "
            f"to {max(listing.entries)}."
        )


def _plan_demo(steps: Steps, source: str) -> tuple[Listing, list[str]]:
    match = re.fullmatch(r"demo://pusht/([1-9]\d{0,5})", source)
    if not match:
        raise ConfigError(f"dataset.source={source}: for N demo episodes, write demo://pusht/N.")
    recording = DemoRecording(version=demo.VERSION, episodes=int(match[1]))
    listing = Listing(
        format="lerobot_v3.0",
        fps=demo.FPS,
        cameras=[demo.CAMERA],
        video_cameras=[],
        columns=[demo.STATE, demo.ACTION],
        entries={n: Entry(id=n, declared_length=None, parts={}) for n in range(recording.episodes)},
        findings=[],
    )
    return listing, steps.add("fetch/dataset", f"pusht-{match[1]}", {"files": recording}, {})


def _cameras(listing: Listing, named: list[str] | None, count: int) -> list[str]:
    if named is None:
        if len(listing.cameras) < count:
            raise ConfigError(
                f"The model takes {count} camera(s), but dataset.source has {len(listing.cameras)}."
            )
        return listing.cameras[:count]
    for name in named:
        if name not in listing.cameras:
            raise ConfigError(
                f"dataset.cameras: the source has no {name}. {suggest(name, listing.cameras)}"
            )
    if len(named) != count:
        raise ConfigError(f"dataset.cameras names {len(named)}, but the model takes {count}.")
    return named


def _column(listing: Listing, role: str, named: str | None, *, required: bool) -> str | None:
    if named == AUTO:
        named = next((name for name in USUAL_COLUMNS[role] if name in listing.columns), None)
    if named is None and required:
        raise ConfigError(
            f"The model takes {role}s, but no column is known to hold them. "
            f"Set dataset.{role} to one of: {some(listing.columns, 24)}."
        )
    if named is not None and named not in listing.columns:
        raise ConfigError(
            f"dataset.{role}={named}: the source has no such column. "
            f"{suggest(named, listing.columns)}"
        )
    return named


def _select(listing: Listing, dataset: DatasetConfig) -> list[int]:
    chosen = list(listing.entries) if dataset.episodes is None else dataset.episodes
    if isinstance(chosen, str):
        start, stop = map(int, chosen.split(":"))
        if stop > max(listing.entries) + 1:
            require_episodes(listing, "dataset.episodes", [stop - 1])
        chosen = [episode for episode in listing.entries if start <= episode < stop]
    require_episodes(listing, "dataset.episodes", chosen)
    if not chosen:
        raise ConfigError(f"dataset.episodes={dataset.episodes} selects no episode.")
    return chosen


def _shards(
    results: Results, reader: Reader | None, entries: list[Entry], streams: Streams, size: int
) -> dict[str, Shard]:
    """With no reader, the source is yet to be made, and the step that makes it identifies it."""
    known: dict[str, str | None] = {}
    if reader:
        files = (name for entry in entries for name in entry.files)
        known = fingerprints(results, reader.root, files)
    shards = {}
    for _, group in groupby(entries, key=lambda entry: entry.id // size):
        members = list(group)
        shards[f"{members[0].id:06d}-{members[-1].id:06d}"] = Shard(
            root=str(reader.root) if reader else None,
            reader=(reader or LeRobotReader).name,
            reader_version=(reader or LeRobotReader).version,
            streams=streams,
            episodes=[entry.id for entry in members],
            entries=members if reader else [],
            fingerprints={name: known[name] for entry in members for name in entry.files},
        )
    return shards
