"""Opens what a job's inputs hold."""

from functools import partial
from pathlib import Path

from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.config.base import Place, parse
from robomill.config.model import Blueprint, ChannelStats, parse_model
from robomill.config.samples import ClipConfig, SampleConfig, StateInput
from robomill.errors import ConfigError
from robomill.sources.fingerprint import require_unchanged
from robomill.sources.shard import Shard
from robomill.store.action_codes import read_action_codes
from robomill.store.frames import FrameStore, SourceFrames, StoredFrames
from robomill.store.prompts import Embeddings
from robomill.store.selection import ABSOLUTE, read_stats
from robomill.store.staged import Staged
from robomill.transforms.images import resize


def open_frames(job: Job, staged: Staged, clip: ClipConfig) -> FrameStore:
    if job.has("frames"):
        return StoredFrames(staged, job.inputs("frames"), len(clip.cameras))
    root = Path(str(job.config("source", Place).path))
    videos = {
        name: shard.fingerprints[name]
        for shard in map(staged_shard, staged.shards)
        for entry in shard.entries
        for camera in clip.cameras
        for name in entry.parts[camera].files
    }
    require_unchanged(job.results, root, videos)
    return SourceFrames(staged, root, clip.cameras, partial(resize, config=clip.frames))


def staged_shard(folder: Path) -> Shard:
    """What a stage artifact was made from. Its `root` is where that lay at the time."""
    return parse(Shard, read_manifest(folder).spec.config["shard"])


def draw_blueprint(job: Job) -> Blueprint:
    """The blueprint of a new model, with the sizes that only the data can tell."""
    samples = job.config("samples", SampleConfig)
    has_text = job.has("text_embeddings")
    codes = job.optional_input("action_tokenizer")
    stats = read_stats(job.input("normalizer")) if job.has("normalizer") else {}
    return Blueprint(
        model=parse_model(job.spec.config["model"]),
        model_version=job.config("model_version", int),
        samples=samples,
        action_stats=stats[samples.actions.column] if samples.actions else None,
        state_stats=_state_stats(samples.state, stats) if samples.state else None,
        text_channels=Embeddings(job.input("text_embeddings")).channels if has_text else None,
        fitted_codec=job.spec.inputs["codec"][0] if samples.clip.codec.kind == "linear" else None,
        action_codes=read_action_codes(codes) if codes else None,
    )


def _state_stats(state: StateInput, by_column: dict[str, ChannelStats]) -> ChannelStats:
    stats = by_column.get(state.column + ABSOLUTE, by_column[state.column])
    if max(state.channels or [0]) >= len(stats.mean):
        raise ConfigError(
            f"state.channels={state.channels}: {state.column} has {len(stats.mean)} channels."
        )
    return stats
