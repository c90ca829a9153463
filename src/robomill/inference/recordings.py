"""Measures a model's training data, to check its inputs and limit its actions."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.config.augment import MirrorConfig
from robomill.config.base import parse
from robomill.config.data import NormalizerConfig
from robomill.config.export import (
    CAMERAS,
    Cameras,
    LimitStatistics,
    RecordedCamera,
    RecordedColumn,
    RecordedSource,
    Recordings,
)
from robomill.config.model import Blueprint
from robomill.config.samples import SampleConfig
from robomill.data.episode import Picture
from robomill.data.episode_view import viewed
from robomill.data.inputs import staged_shard
from robomill.data.rotations import Values, declaration
from robomill.data.store.staged import Staged
from robomill.data.store.verdicts import episodes_of
from robomill.data.transforms.actions import own_channels
from robomill.data.transforms.mirror import reflect
from robomill.data.windows import spread
from robomill.inference.image_checks import (
    Descriptor,
    black_shares,
    describe,
    has_flat_edges,
    typical_view,
)
from robomill.inference.input_checks import is_blank
from robomill.inference.motion import Rows, measure_motion
from robomill.utils.files import read_json

SAMPLED_EPISODES = 48
MOTION_EPISODES = 200  # that tell what the channels mean; the extremes are of all
SAMPLED_FRAMES = 3  # per episode
BLANK_SHARE = 0.4  # more than the share of first frames, which may be black as a camera starts


def measure_recordings(
    job: Job, samples: SampleConfig, *, mirrored: bool = False
) -> dict[str, Recordings]:
    """Describes each source's training episodes.

    The job needs what `plan.export.recordings_needs` gives. If it has a preflight that measured
    the cameras, it does not read the source.
    """
    staged, kept = Staged(job.inputs("stage")), episodes_of(job.input("filter"), "train")
    trained, preflight = staged.by_source(sorted(kept)), job.optional_input("preflight")
    if preflight and (preflight / CAMERAS).exists():
        cameras = parse(Cameras, read_json(preflight / CAMERAS))
    else:
        cameras = measure_cameras(job)
    tolerance, found = job.config("tolerance", float), {}
    trim_idle = read_manifest(job.input("filter")).spec.config["filter"]["trim_idle"]
    for name, source in job.config("recorded", dict[str, RecordedSource]).items():
        own, episodes = samples.of(name), trained.get(name, [])
        shards = (place.shard for e, place in staged.places.items() if staged.datasets[e] == name)
        reading = staged_shard(staged.shards[next(shards)]).reading
        recordings = Recordings(
            format=source.format,
            flip=source.flip,
            action_offset=reading.action_offset,
            row_step=reading.row_step,
            trim_idle=trim_idle,
            mirrored=mirrored,
        )
        columns = {
            role: replace(
                _ranges(staged.each_column(column, episodes), kept, channels, tolerance),
                names=source.names.get(role, []),
            )
            for role, (column, channels) in _read_columns(samples, own).items()
            if episodes
        }
        found[name] = replace(
            recordings,
            cameras=cameras[name],
            actions=columns.get("action"),
            state=columns.get("state"),
        )
    return found


def measure_limits(
    shards: Sequence[Path], filtered: Path, blueprint: Blueprint, mirror: MirrorConfig | None
) -> dict[str, LimitStatistics]:
    """Measures the motion in each source's training rows, from the stage and filter artifacts."""
    staged, kept = Staged(shards), episodes_of(filtered, "train")
    return {
        name: _limit_statistics(staged, {e: kept[e] for e in episodes}, blueprint.of(name), mirror)
        for name, episodes in staged.by_source(sorted(kept)).items()
    }


def _limit_statistics(
    staged: Staged, kept: dict[int, range], blueprint: Blueprint, mirror: MirrorConfig | None
) -> LimitStatistics:
    episodes, config, names = list(kept), blueprint.samples.actions, blueprint.samples.names
    assert config and blueprint.action_stats
    shard = staged_shard(staged.shards[staged.places[episodes[0]].shard])
    staged_as = dict(zip(shard.streams.staged_columns, shard.staged_as, strict=True))
    state = shard.streams.state

    def read(chosen: Sequence[int]) -> Iterator[Rows]:
        states = staged.each_column(staged_as[state], chosen) if state else None
        for episode, actions in staged.each_column(staged_as[config.column], chosen):
            rows = slice(kept[episode].start, kept[episode].stop)
            yield actions[rows], next(states)[1][rows] if states else None

    def mirrored(actions: Values) -> Values:
        assert mirror and mirror.action
        return reflect(actions, mirror.action, "action", config.order)

    sample = list(read([episodes[at] for at in spread(len(episodes), MOTION_EPISODES)]))
    declared, known = None, []
    if not config.layout:  # whose anchors and rotations may be of other channels
        declared = (config.anchors or list(range(sample[0][0].shape[1]))) if config.state else None
        known = list(map(declaration, blueprint.action_stats.rotations or []))
    state_names = names.get("state", [])
    motion = measure_motion(
        sample,
        read(episodes),
        names.get("action", []),
        state_names,
        declared,
        known,
        mirrored if mirror and mirror.action else None,
    )
    if not (state and (followed := sorted({a for a in motion.anchors if a is not None}))):
        return LimitStatistics(motion=motion)
    rows = staged.each_column(staged_as[state], episodes)
    ranges = _ranges(rows, kept, followed, NormalizerConfig().tolerance)
    return LimitStatistics(
        motion=motion, state=state, state_range=replace(ranges, names=state_names)
    )


def measure_cameras(job: Job) -> Cameras:
    """Describes a sample of each source's images, as they are before they are resized.

    Staged data holds neither their shape nor their pixels, so this reads the source.
    """
    staged, kept = Staged(job.inputs("stage")), episodes_of(job.input("filter"), "train")
    # A source that shares another's normalizer may have no training episode.
    trained, usable = staged.by_source(sorted(kept)), staged.by_source(staged.places)
    found = {}
    for name, source in job.config("recorded", dict[str, RecordedSource]).items():
        episodes = trained.get(name) or usable.get(name, [])
        rows = {episode: kept.get(episode, range(staged.frames[episode])) for episode in episodes}
        meters: dict[str, CameraMeter] = defaultdict(CameraMeter)
        for camera, image in _sampled_images(job, staged, source, rows):
            meters[camera].add(image)
        found[name] = {camera: meter.result() for camera, meter in meters.items()}
    return found


class CameraMeter:
    """Accumulates what a `RecordedCamera` holds, without keeping the images."""

    def __init__(self) -> None:
        self._shapes: Counter[tuple[int, int]] = Counter()
        self._descriptors: list[Descriptor] = []
        self._extremes: list[int] = []
        self._has_flat_edges = False
        self._black_bars = np.zeros(2)

    def add(self, image: Picture) -> None:
        """Measures one H x W x 3 image. A blank one counts only for shape and value range."""
        self._shapes[image.shape[0], image.shape[1]] += 1
        self._extremes += [int(image.min()), int(image.max())]
        if is_blank(image):  # it tells nothing of the scene or its edges
            return
        self._descriptors.append(describe(image))
        self._has_flat_edges |= has_flat_edges(image[None])
        self._black_bars = np.maximum(self._black_bars, black_shares(image[None]))

    def result(self) -> RecordedCamera:
        """Summarizes the images so far. There must be at least one."""
        rows, columns = self._black_bars.round(3).tolist()
        return RecordedCamera(
            shapes=[shape for shape, _ in self._shapes.most_common()],
            min=min(self._extremes),
            max=max(self._extremes),
            has_blank_frames=1 - len(self._descriptors) / self._shapes.total() > BLANK_SHARE,
            has_flat_edges=self._has_flat_edges,
            black_bars=(rows, columns),
            view=typical_view(self._descriptors),
        )


def _sampled_images(
    job: Job, staged: Staged, source: RecordedSource, rows: dict[int, range]
) -> Iterator[tuple[str, Picture]]:
    """Yields a few frames of each camera from some of these episodes, as training read them."""
    fetches: dict[int, list[str]] = {staged.places[episode].shard: [] for episode in rows}
    if not source.path:  # a local source has none, and its manifests are slow to read
        fetches = {
            n: read_manifest(staged.shards[n]).spec.inputs.get("source", []) for n in fetches
        }
    at_hand = set(job.spec.inputs.get("source", []))
    readable = [e for e in rows if at_hand.issuperset(fetches[staged.places[e].shard])]
    chosen = {readable[at] for at in spread(len(readable), SAMPLED_EPISODES)}
    # Staging made a thumbnail of each episode, so a rare aspect ratio shows in those.
    thumbnails = staged.thumbnails(set(readable)).items()
    chosen.update({Image.open(io.BytesIO(jpeg)).size: e for e, jpeg in thumbnails}.values())
    for number, group in groupby(sorted(chosen), lambda episode: staged.places[episode].shard):
        shard = replace(staged_shard(staged.shards[number]), root=source.path)
        fetching = replace(job, spec=replace(job.spec, inputs={"source": fetches[number]}))
        with shard.opened(fetching) as (reader, entries):
            by_id = {shard.first_id + entry.id: entry for entry in entries}
            for episode in group:
                view, own = viewed(reader.episode(by_id[episode]), shard.reading), rows[episode]
                sampled = np.linspace(own[0], own[-1], SAMPLED_FRAMES).astype(int)
                for camera in shard.streams.all_cameras:
                    yield from ((camera, image) for image in view.frames(camera, sampled))


def _read_columns(
    first: SampleConfig, own: SampleConfig
) -> dict[str, tuple[str, list[int] | None]]:
    """Returns each column's staged name, with the channels that are read if not all of them."""
    if not (first.actions and own.actions):
        return {}
    columns: dict[str, tuple[str, list[int] | None]] = {"action": (first.actions.column, None)}
    read = [own_channels(own.state)] if own.state else []
    if own.actions.state:
        anchors = own.actions.anchors
        read.append(None if anchors is None else [a for a in anchors if a is not None])
    if read and (state := first.state.column if first.state else first.actions.state):
        channels = None if None in read else sorted({c for some in read for c in some or []})
        columns["state"] = (state, channels)
    return columns


def _ranges(
    episodes: Iterable[tuple[int, NDArray[np.float64]]],
    kept: dict[int, range],
    channels: list[int] | None,
    tolerance: float,
) -> RecordedColumn:
    extremes, smallest = [], []
    for episode, values in episodes:
        rows = values[kept[episode].start : kept[episode].stop]
        extremes += [rows.min(axis=0), rows.max(axis=0)]
        read = rows if channels is None else rows[:, channels]
        smallest.append(rows[np.linalg.norm(read, axis=1).argmin()])
    low, high = np.min(extremes, axis=0), np.max(extremes, axis=0)
    candidates = range(len(low)) if channels is None else channels
    checked = [channel for channel in candidates if high[channel] - low[channel] >= tolerance]
    return RecordedColumn(
        min=low.tolist(),
        max=high.tolist(),
        example=smallest[0].tolist(),
        checked=checked,
        min_norm=float(np.linalg.norm(np.array(smallest)[:, checked], axis=1).min()),
    )
