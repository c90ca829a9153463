"""What a score depends on, apart from the model. Only scores with equal terms can be ranked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from robomill.artifacts.blueprint import read_blueprint
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.run import CHECKPOINT
from robomill.artifacts.spec import Spec, digest
from robomill.config.base import parse, plain
from robomill.config.model import Blueprint
from robomill.config.sampling import SamplingConfig
from robomill.config.validation import ValidationSet
from robomill.config.video_model import VideoModelConfig
from robomill.store.selection import Split, episodes_of

Terms = dict[str, Any]
"""By what the page calls each."""

DATA = "the dataset or how it is read"
EPISODES = "the episodes that were scored"
WINDOWS = "the shape of a window"
CLIPS = "the choice of clips"
QUESTION = "the task, or what the model is given"
PICTURES = "the frames or their size"
UNITS = "the units of normalised actions"
LATENTS = "the codec"
OBJECTIVE = "keys of the model that may change what its loss measures"
LOOP = "the environment or its limits"
SEEDS = "the episodes that were played"

# Any other key of a model may scale or weigh its loss.
SIZES = {"width", "layers", "heads", "head_size", "ffn_width", "adaln_rank", "stem_width"}
SIZES |= {"backbone", "vision", "learned_positions", "fp32_stream", "surgery"}


def evaluation_terms(
    metric: str, spec: Spec, name: str, scores: Mapping[str, Any], blueprint: Blueprint, kept: Path
) -> Terms:
    """Of the set `name`, or of its part in one source. `kept` is the filter's folder."""
    chosen = parse(ValidationSet, dict(spec.config["sets"])[name.partition(".")[0]])
    sampling = chosen.sampling(parse(SamplingConfig, spec.config["sampling"]))
    terms = _windows(spec, blueprint, kept, scores["split"]) | {
        CLIPS: [scores["clips"], replace(chosen, tasks=None)],
        QUESTION: _question(blueprint, sampling, scores["from_target"]),
    }
    if metric == "actions_mse":
        return terms | _units(blueprint)
    if metric == "subtask_accuracy":
        return terms
    views = [camera for camera, own in scores["views"].items() if metric in own]
    terms[PICTURES] = [*_pictures(spec, blueprint), views]
    return terms | ({"LPIPS's trunk": spec.inputs["lpips_trunk"]} if metric == "lpips" else {})


def horizon_terms(spec: Spec, scores: Mapping[str, Any], blueprint: Blueprint, kept: Path) -> Terms:
    """The length of a window is the model's own matter here."""
    window, sampling = blueprint.samples.clip.window, parse(SamplingConfig, spec.config["sampling"])
    return _windows(spec, blueprint, kept, scores["split"]) | {
        WINDOWS: [window.given, window.frame_step],
        CLIPS: [scores["clips"], scores["frames"]],
        QUESTION: _question(blueprint, sampling, scores["from_target"]),
        PICTURES: _pictures(spec, blueprint),
    }


def rollout_terms(spec: Spec, scores: Mapping[str, Any]) -> Terms:
    options = spec.config["rollouts"]["options"]
    return {
        LOOP: [scores["environment"], options, scores["max_steps"]],
        SEEDS: [scores["first_seed"], scores["episodes"]],
    }


def dream_terms(spec: Spec, scores: Mapping[str, Any], kept: Path) -> Terms:
    return {
        DATA: spec.inputs["stage"],
        EPISODES: _episodes(kept, scores["split"]),
        LOOP: [scores[key] for key in ("world", "judge", "max_steps")],
        QUESTION: [spec.config["dream"][key] for key in ("task", "cameras")],
        SEEDS: scores["starts"],
    }


def loss_terms(train: Path, kept: Path) -> Terms:
    spec, blueprint = read_manifest(train).spec, read_blueprint(train / CHECKPOINT)
    samples, inputs = blueprint.samples, spec.inputs
    return (
        _windows(spec, blueprint, kept, "val")
        | {CLIPS: spec.config["validation"]["loss_samples"], PICTURES: _pictures(spec, blueprint)}
        | _units(blueprint)
        | {
            LATENTS: [samples.clip.codec, inputs.get("latents") or inputs.get("codec")],
            OBJECTIVE: [
                _without_sizes(plain(blueprint.model)),
                samples.language,
                blueprint.action_codes,
                inputs.get("tokenizer"),
            ],
        }
    )


def differences(terms: Sequence[Terms]) -> list[str]:
    return [name for name in terms[0] if len({fingerprint(own[name]) for own in terms}) > 1]


def fingerprint(value: Any) -> str:
    return digest(plain(value))


def _windows(spec: Spec, blueprint: Blueprint, kept: Path, split: Split) -> Terms:
    return {
        DATA: spec.inputs["stage"],
        EPISODES: _episodes(kept, split),
        WINDOWS: blueprint.samples.clip.window,
    }


@cache
def _episodes(kept: Path, split: Split) -> str:
    return digest([[e, rows.start, rows.stop] for e, rows in episodes_of(kept, split).items()])


def _question(blueprint: Blueprint, sampling: SamplingConfig, from_target: list[str]) -> list[Any]:
    tasks: Sequence[str] = sampling.tasks or ["policy"]
    shown: list[Any] = []  # how much of the target the model gets to see
    if isinstance(model := blueprint.model, VideoModelConfig):
        tasks = model.asked(sampling)
        if from_target:
            shown = [sampling.cutoff, model.structured_noise, blueprint.samples.control]
    return [sorted(tasks), sampling.given_views, sampling.generates, from_target, shown]


def _pictures(spec: Spec, blueprint: Blueprint) -> list[Any]:
    """Stored frames have their quality in their ids."""
    return [blueprint.samples.clip.frames, spec.inputs.get("frames")]


def _units(blueprint: Blueprint) -> Terms:
    stats = [blueprint.action_stats, *(own.action for own in blueprint.source_stats.values())]
    return {UNITS: [blueprint.samples.staged_actions, stats]}


def _without_sizes(keys: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_sizes(value) if isinstance(value, dict) else value
        for key, value in keys.items()
        if key not in SIZES
    }
