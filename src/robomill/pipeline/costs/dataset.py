"""Finds what the estimates need to know of a dataset. It downloads nothing."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from robomill.artifacts.spec import Spec, digest
from robomill.config.base import parse
from robomill.config.samples import Streams
from robomill.data.episode import Episode
from robomill.data.io.folders import probes
from robomill.data.shard import Shard
from robomill.data.store.frame_writer import encoded_frames
from robomill.data.store.staged import Staged
from robomill.pipeline.channels import source_names
from robomill.pipeline.plan import Plan
from robomill.pipeline.source import Source
from robomill.pipeline.survey import read_episodes
from robomill.steps import frames as frames_step

T = TypeVar("T")
SAMPLED_EPISODES = 16
SAMPLED_VIDEOS = 8  # over all cameras
LATEST_FRAME = 12  # a later one may take many frames of decoding
# Means over one demonstration of each Meta-World task, at 128 x 128 pixels.
METAWORLD_ROWS = 75
METAWORLD_BYTES_PER_PIXEL = {"record": 1.37, "frames": 1.5}


class _Table(NamedTuple):
    """The size of an episode's rows."""

    rows: int
    action: int
    state: int


class DatasetFacts:
    """Answers from the listing, from finished steps, or else from a few local episodes.

    Meta-World's demonstrations count as typical ones until they are recorded.
    """

    def __init__(self, plan: Plan, *, may_read: bool = True) -> None:
        self._plan, self._may_read = plan, may_read
        self._shards: dict[str, tuple[Source, Shard]] = {
            own.links[f"stage/{label}"]: (source, shard)
            for own in [*plan.earlier, *plan.experiments]
            for source in own.sources.values()
            for label, shard in source.shards.items()
            if f"stage/{label}" in own.links
        }
        self._lengths: dict[str, list[int] | None] = {}
        self._answers: dict[str, list[Any]] = {}

    def lengths(self, stage: str) -> list[int] | None:
        """Returns the rows of each episode in a shard, given the id of its stage job."""
        if stage not in self._lengths:
            self._lengths[stage] = self._find_lengths(stage) if stage in self._shards else None
        return self._lengths[stage]

    def rows(self, stages: list[str]) -> int | None:
        """Returns the rows of several shards together."""
        lengths = list(map(self.lengths, stages))
        return None if None in lengths else sum(map(sum, filter(None, lengths)))

    def channels(self, experiment: Plan, role: str) -> int | None:
        """Returns the width of the widest source's `action` or `state`."""
        widths = [0]
        for name, source in experiment.sources.items():
            names = source_names(experiment.config.dataset.sources[name], source).get(role)
            tables = [] if names else self._tables(source)
            widths += [len(names or []), *(getattr(table, role) for table in tables)]
        return max(widths) or None

    def frame_bytes(self, frames: Spec) -> float | None:
        """Returns the mean size of one row's frames, as a frames job would store them."""
        source, _ = self._shards[frames.inputs["stage"][0]]
        settings = parse(frames_step.Settings, frames.config)
        if self._is_metaworld(frames.inputs["stage"][0]) and not any(settings.jpeg_qualities):
            return METAWORLD_BYTES_PER_PIXEL["frames"] * settings.size.height * settings.size.width
        count = max(SAMPLED_VIDEOS // len(settings.cameras), 1)
        sizes = self._sampled(source, count, partial(_stored_size, settings), frames.config)
        return fmean(sizes) if sizes else None

    def _find_lengths(self, stage: str) -> list[int] | None:
        (source, shard), results = self._shards[stage], self._plan.results
        declared = [entry.declared_length for entry in shard.entries]
        if declared and None not in declared:
            return [len(shard.reading.rows(length or 0)) for length in declared]
        if self._may_read and results.is_finished(stage):
            return list(Staged([results.folder(stage)]).frames.values())
        if self._may_read and self._is_metaworld(stage):
            return [len(shard.reading.rows(METAWORLD_ROWS))] * len(shard.episodes)
        if tables := self._tables(source):
            return [round(fmean(table.rows for table in tables))] * len(shard.episodes)
        return None

    def _is_metaworld(self, stage: str) -> bool:
        return any(own.startswith("record/") for own in self._plan.specs[stage].upstream)

    def _tables(self, source: Source) -> list[_Table]:
        return self._sampled(source, SAMPLED_EPISODES, partial(_table, source.streams), "tables")

    def _sampled(
        self, source: Source, count: int, look: Callable[[Episode], T], question: object
    ) -> list[T]:
        """Reads evenly spaced episodes of a local source, once for all members of a sweep."""
        if not (self._may_read and source.origin.root):
            return []
        key = digest(
            [source.origin.root, repr((source.streams, source.reading)), [*source.shards], question]
        )
        if key not in self._answers:
            entries = [entry for shard in source.shards.values() for entry in shard.entries]
            self._answers[key] = read_episodes(source, probes(entries, count), look)
        return self._answers[key]


def recording_bytes(record: Spec) -> float:
    """Returns the typical size of a shard of Meta-World's demonstrations."""
    pixels = METAWORLD_ROWS * record.config["framing"]["image_size"] ** 2
    return len(record.config["demonstrations"]) * pixels * METAWORLD_BYTES_PER_PIXEL["record"]


def _table(streams: Streams, episode: Episode) -> _Table:
    columns = (streams.action, streams.state)
    return _Table(len(episode), *(episode.column(name)[0].size if name else 0 for name in columns))


def _stored_size(settings: frames_step.Settings, episode: Episode) -> float:
    rows = sorted({0, min(len(episode) // 2, LATEST_FRAME)})
    return sum(
        len(item) / len(rows)
        for camera, quality in zip(settings.cameras, settings.jpeg_qualities, strict=True)
        for item in encoded_frames(
            episode.camera(camera), rows, settings.size, quality, settings.canny
        )
    )
