"""Locates the artifacts that samples are read from, and builds a new model's blueprint."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.config.base import parse
from robomill.config.data import MAIN
from robomill.config.model import CODEC, Blueprint, SourceStats, parse_model
from robomill.config.samples import ClipConfig, CodecShape, SampleConfig
from robomill.config.train_settings import ModelSettings
from robomill.data.curation.held_out import find_overlap
from robomill.data.io.fingerprint import VIDEO_SUFFIXES, PlannedFiles
from robomill.data.language.fast import read_action_codes
from robomill.data.shard import Shard
from robomill.data.store.frames import FrameStore, SourceFrames, StoredFrames
from robomill.data.store.prompts import Embeddings
from robomill.data.store.staged import Staged
from robomill.data.store.stats import ABSOLUTE, column_stats
from robomill.data.store.verdicts import Split, episodes_of
from robomill.data.transforms.video_frames import sized_pictures
from robomill.utils.errors import ConfigError

_BY_SHARD = (
    "stage",
    "captions",
    "frames",
    "control_frames",
    "videos",
    "latents",
    "control_latents",
)
_SINGLE = (
    *("filter", "normalizer", "action_tokenizer", "text_embeddings", "validation_prompts"),
    *("negative", "tokenizer", "codec", "weights", "lpips_trunk"),
)


@dataclass(frozen=True, kw_only=True)
class PreparedInputs:
    """The folders that the dataset, the trainer and the evaluation read.

    A list has one folder for each shard. What an experiment does not use is empty or None.
    """

    results: Results
    stage: list[Path] = field(default_factory=list)
    filter: Path | None = None
    captions: list[Path] = field(default_factory=list)
    frames: list[Path] = field(default_factory=list)
    control_frames: list[Path] = field(default_factory=list)
    videos: list[Path] = field(default_factory=list)
    """The downloaded videos of a remote dataset, if no frames are stored."""
    source: str | None = None
    """The folder of a local dataset, whose videos are read if no frames are stored."""
    latents: list[Path] = field(default_factory=list)
    control_latents: list[Path] = field(default_factory=list)
    normalizer: Path | None = None
    action_tokenizer: Path | None = None
    text_embeddings: Path | None = None
    validation_prompts: Path | None = None
    negative: Path | None = None
    """The embedding of the negative prompt."""
    tokenizer: Path | None = None
    codec: Path | None = None
    weights: Path | None = None
    """The initial weights."""
    lpips_trunk: Path | None = None
    orders: dict[str, list[int]] = field(default_factory=dict)
    """Maps each column whose order differs to the stored channel for each of the model's."""
    find_leaks: Callable[[], Collection[int]] = frozenset
    """Returns the validation episodes that the model or an ancestor was trained on."""

    @classmethod
    def of(cls, job: Job) -> "PreparedInputs":
        """Collects a job's inputs, whose roles have the names of the fields."""
        folders: dict[str, Any] = {role: job.inputs(role) for role in _BY_SHARD}
        folders |= {role: job.optional_input(role) for role in _SINGLE}
        return cls(
            results=job.results,
            source=(job.spec.config.get("source") or {}).get("path"),
            orders=job.spec.config.get("scored", {}).get("orders", {}),
            find_leaks=lambda: find_overlap(job).episodes,
            **folders,
        )

    def episodes(self, split: Split) -> dict[int, range]:
        """Returns a split's episodes with their kept rows. `val` omits any that were trained on."""
        assert self.filter
        episodes = episodes_of(self.filter, split)
        leaks = set(self.find_leaks()) if split == "val" and episodes else set()
        return {episode: rows for episode, rows in episodes.items() if episode not in leaks}

    @property
    def scored_split(self) -> Split:
        """The split to score on: the training episodes, if none is held out."""
        return "val" if self.episodes("val") else "train"

    def codec_folder(self, shape: CodecShape, checkpoint: Path | None) -> Path | None:
        """Returns the folder of the codec's weights. A checkpoint holds its own fitted codec."""
        return checkpoint / CODEC if checkpoint and shape.kind == "linear" else self.codec

    def open_frames(self, staged: Staged, clip: ClipConfig) -> FrameStore:
        """Opens the stored frames, or the source's videos if there are none."""
        if self.frames:
            return StoredFrames(staged, self.frames, len(clip.cameras), clip.partial_views)
        shards = list(map(staged_shard, staged.shards))
        if self.videos:
            roots = [home / own.fetched_as for home, own in zip(self.videos, shards, strict=True)]
            return SourceFrames(staged, roots, clip.cameras, clip.frames, sized_pictures)
        root = Path(str(self.source))
        videos = {
            name: planned
            for shard in shards
            for name, planned in shard.fingerprints.items()
            if name.lower().endswith(VIDEO_SUFFIXES)
        }
        guard, roots = PlannedFiles(self.results, root, videos), [root] * len(shards)
        return SourceFrames(staged, roots, clip.cameras, clip.frames, sized_pictures, guard)


def staged_shard(folder: Path) -> Shard:
    """Returns the shard that a stage artifact was made from. Its `root` may have moved since."""
    return parse(Shard, read_manifest(folder).spec.config["shard"])


def new_blueprint(settings: ModelSettings, inputs: PreparedInputs) -> Blueprint:
    """Builds a new model's blueprint, with the sizes and statistics that come from the data."""
    samples, texts, codes = settings.samples, inputs.text_embeddings, inputs.action_tokenizer
    stats = {
        source: _source_stats(inputs.normalizer, samples, source)
        for source in (MAIN, *samples.others)
    }
    return Blueprint(
        model=parse_model(settings.model),
        model_version=settings.model_version,
        samples=samples,
        action_stats=stats[MAIN].action,
        state_stats=stats[MAIN].state,
        text_channels=Embeddings(texts).channels if texts else None,
        pretrained=settings.pretrained,
        action_codes=read_action_codes(codes) if codes else None,
        source_stats=stats if samples.others else {},
    )


def _source_stats(folder: Path | None, samples: SampleConfig, source: str) -> SourceStats:
    if not (folder and samples.actions):
        return SourceStats(action=None, state=None)
    state, stats = samples.state, None
    if state:
        stats = column_stats(folder, source, state.column + ABSOLUTE, state.column)
        if max(state.channels or [0]) >= len(stats.mean):
            raise ConfigError(
                f"state.channels={state.channels}: {state.column} has {len(stats.mean)} channels "
                f"in the source {source}."
            )
    return SourceStats(action=column_stats(folder, source, samples.actions.column), state=stats)
