"""Finds the evaluations of each training, and reads their headline scores."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from robomill.artifacts.integrity import UNREADABLE
from robomill.artifacts.invocations import SCORING_STEPS
from robomill.artifacts.run import CHECKPOINT, CHECKPOINTS, read_progress
from robomill.artifacts.spec import FOLDER, TARGET, Spec, own_folder
from robomill.cli.catalog import Catalog
from robomill.config.base import parse
from robomill.config.step_settings import Location
from robomill.evaluation.labels import METRICS, custom_metrics, metric
from robomill.utils.files import read_json

Scores = dict[str, float | None]
"""Values by metric. None is an infinite PSNR."""
FIRST_SCORES = ("group_mean", "success", "dream_success", "actions_mse", "psnr", "lpips", "ssim")
_WEIGHTS = re.compile(
    rf"/(?:(?P<export>export/{FOLDER})|(?P<run>train/{FOLDER})/"
    rf"(?:(?P<target>{TARGET})/{CHECKPOINT}|{CHECKPOINTS}/step-(?P<step>\d+)))$"
)


@dataclass
class Evaluation:
    """Holds the headline scores of a finished step that scored a training."""

    id: str
    dataset: str | None
    scores: Scores
    step: int | None
    """The step of the checkpoint that it scored, if it says."""
    is_own: bool
    """Whether it is a step of the training's experiment, and not of `robomill eval`."""
    episodes: int | None
    """How many episodes it scored, if it says."""
    differences: list[str] = field(default_factory=list)


def evaluations_by_training(catalog: Catalog) -> dict[str, list[Evaluation]]:
    """Returns each training's evaluations, oldest first, without those that are damaged."""
    manifests = filter(None, map(catalog.manifest, catalog.results.artifacts(*SCORING_STEPS)))
    found = defaultdict(list)
    for spec in (own.spec for own in sorted(manifests, key=lambda own: own.finished)):
        with suppress(*UNREADABLE, LookupError):
            metrics = read_json(catalog.results.folder(spec.id) / "metrics.json")
            scores, is_own = _HEADLINES[spec.step](metrics), "train" in spec.inputs
            if target := spec.inputs["train"][0] if is_own else _copied_training(catalog, spec):
                dataset, step = dataset_of(catalog, spec), metrics.get("step")
                episodes = metrics.get("episodes")
                found[target].append(Evaluation(spec.id, dataset, scores, step, is_own, episodes))
    return found


def _copied_training(catalog: Catalog, scoring: Spec) -> str | None:
    """Returns the training whose export or checkpoint `robomill eval` took its weights from.

    A checkpoint counts with the shortest target that reaches it.
    """
    copy = catalog.spec(scoring.inputs["model"][0])
    match = _WEIGHTS.search(copy.config["files"]["root"]) if copy else None
    if not match:
        return None
    if match["export"]:
        export = catalog.spec(match["export"])
        return export.inputs["train"][0] if export else None
    if match["target"]:
        return f"{match['run']}/{match['target']}"
    run, step = catalog.run(match["run"]), int(match["step"])
    ends = {
        f"{match['run']}/{link.parent.name}": read_progress(link).step
        for link in run.folder.glob(f"*/{CHECKPOINT}/")
    }
    reaching = [target for target, end in ends.items() if end >= step]
    if reaching:
        return min(reaching, key=ends.__getitem__)
    targets = [target for target in catalog.begun if own_folder(target) == match["run"]]
    return max(targets, key=lambda target: target not in ends, default=None)


def dataset_of(catalog: Catalog, spec: Spec | None) -> str | None:
    """Returns the path or the address of the first dataset that a step read, if it is known."""
    if not spec:
        return None
    if path := spec.config.get("source", {}).get("path"):
        return path
    stage = catalog.spec(spec.inputs["stage"][0]) if "stage" in spec.inputs else None
    for source in filter(None, map(catalog.spec, stage.upstream if stage else [])):
        if location := source.config.get("location"):
            return parse(Location, location).url()
        if source.step == "record":
            return "demo://metaworld"
        if source.step == "rollouts":
            return source.id
        if source.config.get("files", {}).get("kind") == "demo":
            return f"demo://pusht/{source.config['files']['episodes']}"
    return None


def most_telling(scored: list[Scores]) -> list[str]:
    """Returns the names of the scores, the most telling first."""
    names = dict.fromkeys(name for scores in scored for name in scores)
    ranks = {name: rank for rank, name in enumerate(FIRST_SCORES)}
    return sorted(names, key=lambda name: ranks.get(name, len(ranks)))


def told_score(name: str, value: float | None) -> str:
    """Formats a score as the reports do."""
    return metric(re.sub("^(dream|horizon)_", "", name)).shown(value)


def _offline(found: dict[str, Any]) -> Scores:
    names = [*METRICS, *custom_metrics(found)]
    return {name: found[name]["model"] for name in names if "model" in found.get(name, {})}


def _played(found: dict[str, Any]) -> Scores:
    return {name: found[name] for name in ("group_mean", "success") if name in found}


def _dreamt(found: dict[str, Any]) -> Scores:
    return {"dream_success": max(found["checkpoints"], key=lambda row: row["step"])["success"]}


def _horizon(found: dict[str, Any]) -> Scores:
    return {"horizon_psnr": found["psnr"]["model"][-1]}


_HEADLINES = {"rollouts": _played, "evaluate": _offline, "horizon": _horizon, "dream": _dreamt}
