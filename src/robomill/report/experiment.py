"""Gathers the videos and scores that an experiment's page shows."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scipy.stats import spearmanr

from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.run import CHECKPOINT
from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.model import Blueprint
from robomill.config.samples import SampleConfig
from robomill.data.transforms.two_arm_layout import action_names
from robomill.evaluation.labels import channel_colours
from robomill.report.curves import LineStyle
from robomill.report.intervals import read_resampled
from robomill.report.scores import ScoreTable
from robomill.utils.files import read_json

MOST_STEPS = 6  # whose predictions the page holds
FEWEST = 3  # two checkpoints would agree perfectly every other time


class TrainedModel(NamedTuple):
    """What the top of a page says of a model."""

    label: str
    samples: SampleConfig
    finished: str
    """When its training ended, in ISO format and UTC."""
    release: str | None
    """The version of robomill that trained it."""

    @classmethod
    def read(cls, train: Path) -> "TrainedModel":
        """Reads it from a training's target."""
        blueprint, manifest = read_blueprint(train / CHECKPOINT), read_manifest(train)
        release = manifest.packages.get("robomill")
        return cls(blueprint.model.label, blueprint.samples, manifest.finished, release)


def evaluation_facts(folder: Path, blueprint: Blueprint) -> dict[str, Any]:
    """Returns the variables of the template scores.html, from an evaluate step's folder."""
    evaluate, resampled = step_facts(folder), read_resampled(folder)
    sets = evaluate["sets"]
    return {
        "evaluate": evaluate,
        "score_tables": {name: ScoreTable(own, resampled[name]) for name, own in sets.items()},
        "channel_pens": {name: _channel_pens(blueprint, name) for name in sets},
    }


def _channel_pens(blueprint: Blueprint, set_name: str) -> list[tuple[str, LineStyle]]:
    """Names the lines in a video's plot of given actions. Sources may differ in their channels."""
    if source := set_name.partition(".")[2]:
        blueprint = blueprint.of(source)
    elif len(blueprint.source_stats) > 1:
        return []
    count = len(blueprint.action_stats.mean) if blueprint.action_stats else 0
    names = dict(enumerate(action_names(blueprint.samples)))
    return [
        (names.get(channel) or f"channel {channel}", LineStyle(colour))
        for channel, colour in enumerate(channel_colours(count))
    ]


def step_facts(folder: Path) -> dict[str, Any]:
    """Reads a step's metrics, with its videos."""
    videos = [own | {"file": folder / own["file"]} for own in read_json(folder / "videos.json")]
    return read_json(folder / "metrics.json") | {"videos": videos}


def watched(videos: Path, last_step: int) -> dict[str, Any]:
    """Lists the first step's samples, and the predictions of some steps up to `last_step`."""
    samples, predictions = [], defaultdict(list)
    for path in sorted(videos.glob("step-*/*.json")):
        facts = read_json(path)
        facts["file"] = path.with_name(facts["file"])
        if "spans" in facts:
            samples.append(facts)
        elif facts["step"] <= last_step:
            predictions[facts["step"]].append(facts)
    steps = sorted(predictions, reverse=True)
    shown = steps[:: -(-len(steps) // MOST_STEPS) or 1]
    return {"samples": samples, "predictions": {step: predictions[step] for step in shown[::-1]}}


def ranking(dream: dict[str, Any], rollouts: dict[str, Any] | None) -> dict[str, Any]:
    """Compares how the dream and the simulator rank the checkpoints, from their metrics.json."""
    score = dream["score"]
    played = (rollouts["selection"] or [rollouts]) if rollouts else []
    simulated = {row["step"]: row for row in played}

    def figures(row: dict[str, Any]) -> dict[str, float]:
        """The simulator need not have a measure of the same name."""
        means = {score: row["means"][score]} if score in row["means"] else {}
        return means | {"success": row["success"]}

    rows = [
        {
            "step": row["step"],
            "dream": figures(row),
            "simulator": figures(simulated[row["step"]]) if row["step"] in simulated else {},
        }
        for row in dream["checkpoints"]
    ]
    both = [row for row in rows if row["simulator"]]
    dreamt = [row["dream"][score] for row in both]
    names = both[0]["simulator"] if len(both) >= FEWEST else []
    return {
        "format": 1,
        "score": score,
        "checkpoints": rows,
        "spearman": {n: _spearman(dreamt, [row["simulator"][n] for row in both]) for n in names},
    }


def _spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None where one side ranks all alike."""
    if len(set(first)) == 1 or len(set(second)) == 1:
        return None
    return float(spearmanr(first, second).statistic)
