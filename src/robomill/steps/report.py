"""Gathers an experiment's results on one page."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from robomill.artifacts.job import Job
from robomill.artifacts.run import CHECKPOINT, METRICS, read_progress
from robomill.evaluation.dataset import dataset_facts
from robomill.evaluation.ranking import ranking
from robomill.evaluation.report import file_url, plot_curves, plot_horizon, render
from robomill.files import read_json, write_json

MOST_STEPS = 6  # whose predictions the page holds


def run(job: Job) -> None:
    train, evaluate = job.input("train"), job.input("evaluate")
    records = [json.loads(line) for line in (train / METRICS).read_text().splitlines()]
    progress = read_progress(train / CHECKPOINT)
    page = render(
        "report.html",
        experiment=job.config("experiment", str),
        run=job.spec.inputs["train"][0],
        progress=progress,
        step_seconds=statistics.median(r["step_seconds"] for r in records) if records else None,
        curves=plot_curves(records) if records else None,
        sets=read_json(evaluate / "metrics.json")["sets"],
        videos=[
            video | {"url": file_url(evaluate / video["file"])}
            for video in read_json(evaluate / "videos.json")
        ],
        **watched(train / "videos", progress.step),
        **_long_runs(job),
        **dataset_facts(job),
    )
    (job.out / "index.html").write_text(page, encoding="utf-8")


def watched(videos: Path, last_step: int) -> dict[str, Any]:
    """The first step's samples, and predictions by step. The run may have gone further since."""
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
    return {
        "samples": list(map(_with_url, samples)),
        "predictions": {step: list(map(_with_url, predictions[step])) for step in reversed(shown)},
    }


def _with_url(facts: dict[str, Any]) -> dict[str, Any]:
    return facts | {"url": file_url(facts["file"])}


def step_facts(folder: Path) -> dict[str, Any]:
    """A step's metrics, with its videos."""
    videos = [
        video | {"url": file_url(folder / video["file"])}
        for video in read_json(folder / "videos.json")
    ]
    return read_json(folder / "metrics.json") | {"videos": videos}


def _long_runs(job: Job) -> dict[str, Any]:
    rollouts, horizon, dream = (
        step_facts(job.input(step)) if job.has(step) else None
        for step in ("rollouts", "horizon", "dream")
    )
    if horizon:
        horizon["plot"] = plot_horizon(horizon)
    if dream:
        dream["ranking"] = ranking(dream, rollouts)
        write_json(job.out / "ranking.json", dream["ranking"])
    return {"rollouts": rollouts, "horizon": horizon, "dream": dream}
