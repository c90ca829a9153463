"""Derives the shape of a sample from the keys, the source and the codec.

It also probes sources for padding: a last action that a reader repeats, and the bars of
`frames.fit=pad`. Only a run with such padding gets the settings for it, so others keep their ids.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from robomill.artifacts.memos import remembered
from robomill.artifacts.results import Results
from robomill.artifacts.spec import digest
from robomill.config.base import plain
from robomill.config.data import MAIN, FrameSize, Offsets
from robomill.config.encoders import CodecConfig
from robomill.config.experiment import Experiment
from robomill.config.samples import (
    ActionInput,
    ClipConfig,
    CodecShape,
    ControlInput,
    LanguageInput,
    OtherSource,
    SampleConfig,
    SampleWindow,
    StateInput,
    Streams,
)
from robomill.data.episode import Episode
from robomill.data.formats.annotation_json import AnnotationReader
from robomill.data.io.folders import probes
from robomill.data.shard import Shard
from robomill.pipeline.channels import paired_by_name
from robomill.pipeline.source import Source
from robomill.pipeline.survey import read_episodes
from robomill.utils.errors import ConfigError

VERSION = 1
PROBED_EPISODES = 16


def derive_samples(
    config: Experiment,
    streams: Streams,
    vae: dict[str, Any] | None,
    language: LanguageInput | None = None,
) -> SampleConfig:
    """Derives and checks the first source's samples. `vae` is the Wan VAE's config, if any."""
    clip = ClipConfig(
        cameras=streams.cameras,
        frames=config.frames.size,
        window=_sample_window(config),
        codec=_codec_shape(config.codec, vae),
        tiling=config.model.needs.tiling if len(streams.cameras) > 1 else None,
    )
    clip.check()
    samples = SampleConfig(
        clip=clip,
        actions=_action_input(config, streams, MAIN),
        state=_state_input(config, streams),
        control=_control_input(config, streams),
        rays=config.model.needs.rays,
        language=language,
    )
    if clip.window.pad and not config.model.needs.takes_padding:
        raise ConfigError("window.pad=true: this model would learn from the padding.")
    if config.window.chunk and not config.model.needs.takes_chunk:
        raise ConfigError("window.chunk: this model takes the actions between frames.")
    if not clip.cameras and (config.codec.kind != "pixels" or config.codec.cache_latents):
        raise ConfigError(
            "This model has no camera, and so no frames to encode. Set codec.kind=pixels and "
            "codec.cache_latents=false."
        )
    config.model.check(samples)
    _check_training(config, samples)
    _check_ensemble(config, clip.window.action_steps)
    _check_prefix_guidance(config)
    return samples


def _sample_window(config: Experiment) -> SampleWindow:
    """Asks the model for its offsets, and returns the window that has them."""
    window = SampleWindow(**plain(config.window))
    named = config.model.offsets(config.window)
    if named == window.offsets:
        return window
    if faults := list(_offset_faults(config, named)):
        raise ConfigError(f"model.type={config.model.type} names {named}. {' '.join(faults)}")
    return replace(
        window,
        named=named,
        frames=len(named.frames),
        given=len(named.seen_frames),
        frame_step=1,
        chunk=len(named.by_key["actions"]),
    )


def _offset_faults(config: Experiment, named: Offsets) -> Iterator[str]:
    needs, window, chunk = config.model.needs, config.window, named.by_key["actions"]
    for key in ("frames", "state", "actions"):
        own = getattr(named, key)
        if 0 not in own or own != sorted(set(own)) or not all(type(n) is int for n in own):
            yield f"Its {key} must be whole numbers that rise and include 0."
    if chunk != list(range(len(chunk))):
        yield "Its actions from 0 on must have no gaps, since a robot takes one at every step."
    if window.chunk not in (None, len(chunk)):
        yield f"That is a chunk of {len(chunk)} actions, not of window.chunk={window.chunk}."
    if window.given != 1:
        yield f"It is given the frames up to 0, so window.given={window.given} must be 1."
    if named.state != [0] and not needs.state:
        yield "It reads no state, so leave those offsets out."
    if not needs.actions or needs.control or needs.rays or needs.vocabulary:
        yield "Only a policy without control frames, rays and tokens can name its own offsets."


def for_all_sources(
    samples: SampleConfig, config: Experiment, sources: Mapping[str, Source]
) -> SampleConfig:
    """Extends the first source's sample config to a mixture, and pairs channels by name."""
    cameras = samples.clip.cameras
    lacking = {name: own.views for name, own in sources.items() if len(own.views) < len(cameras)}

    def with_all_views(source: Source) -> list[str]:
        """A view that the source lacks keeps the first source's name."""
        own = dict(zip(source.views, source.streams.cameras, strict=True))
        return [own.get(view, name) for view, name in enumerate(cameras)]

    positional = replace(
        samples,
        clip=replace(samples.clip, partial_views=lacking),
        joined=sources[MAIN].reading.joined,
        others={
            name: OtherSource(
                cameras=with_all_views(own),
                actions=_action_input(config, own.streams, name),
                state=_state_input(config, own.streams),
                control=_control_input(config, own.streams),
                joined=own.reading.joined,
            )
            for name, own in sources.items()
            if name != MAIN
        },
    )
    return paired_by_name(positional, config, sources)


def latent_bytes(clip: ClipConfig) -> int:
    """Returns the size of a window's cached latents, in float16 and before compression."""
    return 2 * math.prod(clip.latent_shape) * clip.latent_views


def latent_disk_need(samples: SampleConfig, shards: Iterable[Shard]) -> str:
    """Returns a note on the disk space that cached latents take."""
    clip = samples.clip
    window_bytes = latent_bytes(clip) * (2 if samples.control else 1)
    need = f"Cached latents take up to {window_bytes / 1e6:.3g} MB a window"
    rows = (s.reading.rows(entry.declared_length or 0) for s in shards for entry in s.entries)
    windows = sum(len(clip.window.starts(len(own))) for own in rows)
    total = f", {windows * window_bytes / 1e9:.3g} GB for {windows}" if windows else ""
    return f"{need}{total}. A larger window.stride lists fewer."


def _check_training(config: Experiment, samples: SampleConfig) -> None:
    train, size = config.train, samples.clip.frames
    must_reside = train.resident_frames is True
    for key, is_set in [("augment", bool(train.augment)), ("resident_frames", must_reside)]:
        if is_set and not samples.clip.cameras:
            raise ConfigError(
                f"train.{key} acts on images, and this model has no camera. Unset it."
            )
        if is_set and config.codec.cache_latents:
            raise ConfigError(f"train.{key} needs images: set codec.cache_latents=false.")
    if train.augment and samples.rays:
        raise ConfigError("train.augment would move the images away from their rays.")
    if train.augment.shift >= min(size.height, size.width):
        raise ConfigError(
            f"train.augment.shift={train.augment.shift} is in pixels, and frames have only "
            f"{size.height} x {size.width}."
        )
    mirror = train.augment.mirror
    if not mirror:
        return
    if len(set(config.dataset.normalizers.values())) > 1 and samples.actions:
        raise ConfigError(
            "train.augment.mirror is in one robot's units, so all of dataset.others need "
            "normalizer=main. Otherwise set it to null."
        )
    if "diagonal" in mirror.axis and size.height != size.width:
        raise ConfigError(f"train.augment.mirror.axis={mirror.axis} needs square frames.")
    reads_state = samples.state or (samples.actions and samples.actions.state)
    for role, rows, is_read in [
        ("action", mirror.action, samples.actions),
        ("state", mirror.state, reads_state),
    ]:
        if bool(rows) != bool(is_read):
            raise ConfigError(
                f"train.augment.mirror.{role} must say what the mirror does to the {role}."
                if is_read
                else f"train.augment.mirror.{role} must be null: the model reads no {role}."
            )


def _check_prefix_guidance(config: Experiment) -> None:
    weight = config.sampling.prefix_guidance
    if weight and not config.model.capabilities(config.sampling).guides_prefix:
        raise ConfigError(
            f"sampling.prefix_guidance={weight:g} is for pi0.5, and for model.head=flow without "
            "model.max_delay. Set it to 0."
        )


def _check_ensemble(config: Experiment, chunk: int) -> None:
    if not config.sampling.ensemble:
        return
    every = config.sampling.ensemble.every
    typed = f"sampling.ensemble.every={every}"
    if not config.model.capabilities(config.sampling).acts:
        raise ConfigError(f"{typed} needs a policy. Set sampling.ensemble=null.")
    if every >= chunk:
        raise ConfigError(f"{typed}: chunks of {chunk} actions would not overlap. Use fewer steps.")
    if delay := config.rollouts.delay:
        raise ConfigError(
            f"{typed} needs each answer at once, and rollouts.delay={delay}. Set "
            "sampling.ensemble=null. A control loop does not ensemble either."
        )
    for loop in (config.rollouts, config.dream):
        if loop.execute not in (None, every):
            raise ConfigError(
                f"{typed} gives {every} actions at a time, and all of them must be executed. "
                f"Set {loop.key}.execute={every} in place of {loop.execute}."
            )


def _state_input(config: Experiment, streams: Streams) -> StateInput | None:
    channels = config.state.channels
    if config.model.needs.state and streams.state:
        return StateInput(
            column=streams.state,
            channels=channels,
            normalizer=config.normalizer.mode,
            least_range=config.normalizer.least_range,
        )
    if channels:
        raise ConfigError(f"state.channels={channels} acts only with a model that reads the state.")
    return None


def _control_input(config: Experiment, streams: Streams) -> ControlInput | None:
    match config.model.needs.control:
        case "canny":
            return ControlInput(canny=config.canny)
        case "cameras":
            return ControlInput(cameras=streams.control_cameras)
    return None


def _action_input(config: Experiment, streams: Streams, source: str) -> ActionInput | None:
    dataset, is_relative = config.dataset, config.actions.mode == "relative"
    layout, owner = dataset.sources[source].layout, dataset.others.get(dataset.normalizers[source])
    if not config.model.needs.actions or streams.action is None:
        if layout or (source != MAIN and dataset.others[source].normalizer):
            raise ConfigError("A source's `layout` and `normalizer` need a model with actions.")
        return None
    if owner and owner.anchors and not is_relative:
        raise ConfigError("A source's `anchors` act only with actions.mode=relative.")
    if is_relative and streams.state is None:
        raise ConfigError("actions.mode=relative needs a state. Name it as dataset.state.")
    if is_relative and not config.model.offsets(config.window).actions:
        raise ConfigError("actions.mode=relative needs actions, and window.frames=1 spans none.")
    return ActionInput(
        column=streams.action,
        state=streams.state if is_relative else None,
        anchors=(owner and owner.anchors) or config.actions.anchors,
        normalizer=config.normalizer.mode,
        least_range=config.normalizer.least_range,
        layout=layout,
    )


def _codec_shape(codec: CodecConfig, vae: dict[str, Any] | None) -> CodecShape:
    if codec.kind == "pixels":
        return CodecShape(kind="pixels", channels=3, time_stride=1, space_stride=1)
    if codec.kind == "linear":
        return CodecShape(
            kind="linear",
            channels=codec.linear.channels,
            time_stride=codec.linear.time_stride,
            space_stride=codec.linear.space_stride,
        )
    if vae is None:  # Wan2.1's original file; its fetch refuses any other
        return CodecShape(kind="wan_vae", channels=16, time_stride=4, space_stride=8)
    if vae.get("_class_name") != "AutoencoderKLWan":
        raise ConfigError(
            f"codec.wan_vae.source={codec.wan_vae.source} holds a {vae.get('_class_name')}, "
            "not an AutoencoderKLWan. Choose the VAE with codec.wan_vae.folders or .files."
        )
    return CodecShape(
        kind="wan_vae",
        channels=vae["z_dim"],
        time_stride=2 ** sum(vae["temperal_downsample"]),
        space_stride=2 ** (len(vae["dim_mult"]) - 1) * (vae.get("patch_size") or 1),
    )


def repeats_last_action(results: Results, source: Source) -> bool:
    """Returns whether the reader pads a source's episodes by repeating the last action."""
    column = source.streams.action
    if not (column and issubclass(source.origin.reader, AnnotationReader)):
        return False
    return _holds_for_any(results, source, partial(_repeats_last_row, column))


def has_bars(results: Results, source: Source, size: FrameSize) -> bool:
    """Returns whether a source's frames get black bars at this size."""
    test = partial(_has_other_shape, source.streams.cameras, size.height, size.width)
    return size.fit == "pad" and _holds_for_any(results, source, test)


def _repeats_last_row(column: str, episode: Episode) -> bool:
    episode.column(column)
    return any(finding.code == "repeated_row" for finding in episode.findings)


def _has_other_shape(cameras: list[str], height: int, width: int, episode: Episode) -> bool:
    for camera in cameras:
        rows, columns = episode.frames(camera, [0]).shape[1:3]
        scale = min(height / rows, width / columns)
        if (round(rows * scale), round(columns * scale)) != (height, width):
            return True
    return False


def _holds_for_any(results: Results, source: Source, test: partial[bool]) -> bool:
    """Runs `test` on a few episodes, and caches the answer. A remote source gives True."""
    if not source.origin.root:
        return True
    listed = [(entry, shard) for shard in source.shards.values() for entry in shard.entries]
    chosen, kind = probes(listed, PROBED_EPISODES), source.origin.reader
    contents = [[entry, [own.fingerprints[n] for n in entry.files]] for entry, own in chosen]
    asked = [test.func.__name__, list(test.args), source.reading]
    name = digest(plain([VERSION, kind.name, kind.version, contents, asked]))

    def try_out() -> bool:
        return any(read_episodes(source, [entry for entry, _ in chosen], test))

    return remembered(results.planner_file(f"padding/{name}.json"), bool, try_out)
