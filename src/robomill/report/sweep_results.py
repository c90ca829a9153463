"""Reads the results of a sweep's members, with the conditions under which each was scored.

Only scores from equal conditions can be ranked.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.run import CHECKPOINT, Progress, read_progress
from robomill.artifacts.spec import Spec, digest
from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.base import parse, plain
from robomill.config.diffusion import SamplingConfig
from robomill.config.evaluation import ValidationSet
from robomill.config.model import Blueprint
from robomill.data.curation.held_out import Overlap
from robomill.data.store.verdicts import Split, episodes_of
from robomill.evaluation.labels import METRICS, cautions
from robomill.models.video.config import VideoModelConfig
from robomill.report.checkpoints import RATES
from robomill.report.curves import Record, read_log
from robomill.report.intervals import Resampled, read_resampled
from robomill.report.scores import with_infinity
from robomill.utils.files import read_json

STEPS = ("rollouts", "evaluate", "horizon", "dream", "train")  # in the order of the page
BY_GROUP, BY_TASK = "rollouts/groups", "rollouts/tasks"
"""The sheets of a suite, whose scores are success rates by the name of a group or a task."""
Terms = dict[str, Any]
"""The conditions of a score, by the names that the page gives them."""

DATA = "the dataset or how it is read"
EPISODES = "the episodes that were scored"
WINDOWS = "the shape of a window"
CLIPS = "the choice of clips"
QUESTION = "the task, or what the model is given"
PICTURES = "the frames or their size"
UNITS = "the units of normalized actions"
LATENTS = "the codec"
OBJECTIVE = "keys of the model that may change what its loss measures"
LOOP = "the environment or its limits"
SEEDS = "the episodes that were played"

# Any other key of a model may scale or weigh its loss.
SIZES = {"width", "layers", "heads", "head_size", "ffn_width", "adaln_rank", "stem_width"}
SIZES |= {"backbone", "vision", "learned_positions", "fp32_stream", "surgery"}


@dataclass(frozen=True)
class Spread:
    """How a score varies over training seeds."""

    std: float | None
    """The sample standard deviation, or None if a score is infinite."""
    min: float
    max: float


@dataclass(frozen=True)
class Score:
    """One metric's value, with its conditions, baselines and any interval."""

    value: float
    terms: Terms
    baselines: dict[str, float] = field(default_factory=dict)
    interval: tuple[float, float] | None = None
    """The 95% interval. For a mean over seeds, it is the mean of the runs' intervals."""
    spread: Spread | None = None
    """Set if the value is a mean over seeds."""
    resampled: Resampled | None = None
    """Set if the interval comes from resampling episodes."""


@dataclass(frozen=True)
class ScoreSheet:
    """The scores, videos and warnings of one member, from one step on one set."""

    scores: dict[str, Score]
    films: dict[str, Path] = field(default_factory=dict)
    """By the scene that each begins with."""
    cautions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MemberResults:
    """One member of a sweep: its swept keys, training log and score sheets."""

    name: str
    keys: dict[str, str]
    progress: Progress
    records: list[Record]
    sheets: dict[str, ScoreSheet]
    """Holds the score sheets under a step's name, `evaluate/SET`, `BY_GROUP` or `BY_TASK`."""
    run: str
    """The hash that names its training in other commands."""


def read_member(name: str, keys: dict[str, str], folders: Mapping[str, Path]) -> MemberResults:
    """Reads a member's results. `folders` are its artifacts, by step."""
    train, kept = folders["train"], folders["filter"]
    blueprint = read_blueprint(train / CHECKPOINT)
    progress, overlap = read_progress(train / CHECKPOINT), Overlap.read(folders["evaluate"])
    records = overlap.trusted(read_log(train), train / CHECKPOINT)
    sheets = dict(_evaluations(folders["evaluate"], blueprint, kept))
    if "rollouts" in folders:
        sheets.update(_rollouts(folders["rollouts"]))
    if "horizon" in folders:
        sheets["horizon"] = _horizon(folders["horizon"], blueprint, kept)
    if "dream" in folders:
        sheets["dream"] = _dream(folders["dream"], kept)
    terms = loss_terms(train, kept)
    last = records[-1] if records and records[-1]["step"] == progress.step else {}
    sheets["train"] = ScoreSheet(
        {key: Score(last[key], terms) for key in last.keys() & {"val_loss"}}
    )
    for sheet in (sheet for name, sheet in sheets.items() if not name.startswith("rollouts")):
        for score in sheet.scores.values():
            score.terms[EPISODES] = [score.terms[EPISODES], overlap.episodes]
    return MemberResults(name, keys, progress, records, sheets, train.parent.name.split("-")[-1])


def _evaluations(
    folder: Path, blueprint: Blueprint, kept: Path
) -> Iterator[tuple[str, ScoreSheet]]:
    spec, videos = read_manifest(folder).spec, read_json(folder / "videos.json")
    resampled = read_resampled(folder)
    for name, found in read_json(folder / "metrics.json")["sets"].items():
        scores = {
            key: _score(found[key], evaluation_terms(key, spec, name, found, blueprint, kept))
            for key in METRICS
            if "model" in found.get(key, {})
        }
        for key in scores.keys() & resampled[name].keys():
            model = resampled[name][key]["model"]
            scores[key] = replace(scores[key], interval=model.interval, resampled=model)
        own = [video for video in videos if (video["set"], video["shows"]) == (name, "clip")]
        yield f"evaluate/{name}", ScoreSheet(scores, _clips(folder, own), cautions(found))


def _horizon(folder: Path, blueprint: Blueprint, kept: Path) -> ScoreSheet:
    found = read_json(folder / "metrics.json")
    terms = horizon_terms(read_manifest(folder).spec, found, blueprint, kept)
    scores = {
        key: _score({maker: values[-1] for maker, values in found[key].items()}, terms)
        for key in ("psnr", "ssim")
    }
    return ScoreSheet(scores, _clips(folder, read_json(folder / "videos.json")), cautions(found))


def _rollouts(folder: Path) -> Iterator[tuple[str, ScoreSheet]]:
    found = read_json(folder / "metrics.json")
    terms = rollout_terms(read_manifest(folder).spec, found)
    # Successes come first in the list. The first seed is filmed whichever way it ends.
    videos = sorted(read_json(folder / "videos.json"), key=lambda video: video["seed"])
    chosen = "The scores are of the checkpoint that did best, which is not the last."
    films = {_episode_name(video): folder / video["file"] for video in videos[:1]}
    is_last = found["step"] == found["target_step"]
    yield "rollouts", ScoreSheet(_played(found, terms), films, [] if is_last else [chosen])
    for sheet, kind in {BY_GROUP: "group", BY_TASK: "task"}.items():
        if rates := found.get(f"{kind}s"):
            intervals = found[f"{kind}_intervals"]
            yield sheet, ScoreSheet({n: _rate(rates[n], intervals[n], terms) for n in rates})


def _episode_name(video: Mapping[str, Any]) -> str:
    return f"Seed {video['seed']}" + (f" of {video['task']}" if "task" in video else "")


def _dream(folder: Path, kept: Path) -> ScoreSheet:
    found = read_json(folder / "metrics.json")
    last = max(found["checkpoints"], key=lambda row: row["step"])
    films = {
        f"Dream {video['seed']}, from episode {video['start']}": folder / video["file"]
        for video in read_json(folder / "videos.json")
        if video["step"] == last["step"]
    }
    return ScoreSheet(_played(last, dream_terms(read_manifest(folder).spec, found, kept)), films)


def _score(by_maker: Mapping[str, float | None], terms: Terms) -> Score:
    values = with_infinity(by_maker)
    return Score(values.pop("model"), terms, values)


def _played(summary: Mapping[str, Any], terms: Terms) -> dict[str, Score]:
    rates = {k: _rate(summary[k], summary[i], terms) for k, i in RATES.items() if k in summary}
    bests = {key: Score(v, terms) for key, v in summary["means"].items() if key.startswith("best_")}
    return rates | bests


def _rate(value: float, interval: Sequence[float], terms: Terms) -> Score:
    low, high = interval
    return Score(value, terms, interval=(low, high))


def _clips(folder: Path, videos: list[dict[str, Any]]) -> dict[str, Path]:
    return {f"Episode {v['episode']}, from frame {v['start']}": folder / v["file"] for v in videos}


def evaluation_terms(
    metric: str, spec: Spec, name: str, scores: Mapping[str, Any], blueprint: Blueprint, kept: Path
) -> Terms:
    """Returns a metric's conditions on the set `name`, or on its part in one source.

    `kept` is the filter's folder.
    """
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
    """Returns the conditions of horizon scores. The length of a window is not one of them."""
    window, sampling = blueprint.samples.clip.window, parse(SamplingConfig, spec.config["sampling"])
    return _windows(spec, blueprint, kept, scores["split"]) | {
        WINDOWS: [window.given, window.frame_step],
        CLIPS: [scores["clips"], scores["frames"]],
        QUESTION: _question(blueprint, sampling, scores["from_target"]),
        PICTURES: _pictures(spec, blueprint),
    }


def rollout_terms(spec: Spec, scores: Mapping[str, Any]) -> Terms:
    """Returns the conditions of scores from a simulator."""
    options = spec.config["rollouts"]["options"]
    tasks = {name: [t["group"], t["max_steps"]] for name, t in scores.get("suite", {}).items()}
    loop = [scores.get(key) for key in ("environment", "max_steps", "packages", "delay")]
    return {
        LOOP: [*loop, options],
        SEEDS: [scores["first_seed"], scores["episodes"], tasks],
    }


def dream_terms(spec: Spec, scores: Mapping[str, Any], kept: Path) -> Terms:
    """Returns the conditions of scores from a world model."""
    return {
        DATA: spec.inputs["stage"],
        EPISODES: _episodes(kept, scores["split"]),
        LOOP: [scores[key] for key in ("world", "judge", "max_steps")],
        QUESTION: [spec.config["dream"][key] for key in ("task", "cameras")],
        SEEDS: scores["starts"],
    }


def loss_terms(train: Path, kept: Path) -> Terms:
    """Returns the conditions under which validation losses are comparable."""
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
    """Returns the names of the conditions that are not the same in all of `terms`."""
    return [name for name in terms[0] if len({fingerprint(own[name]) for own in terms}) > 1]


def fingerprint(value: Any) -> str:
    """Returns a hash of a value's JSON form, for comparing conditions."""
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
    """Returns the conditions on frames. The id of stored frames covers their quality."""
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
