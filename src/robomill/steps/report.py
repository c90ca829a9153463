"""Gathers an experiment's results on one page."""

import json
import statistics
from pathlib import Path
from typing import Any

from robomill.artifacts.job import Job
from robomill.artifacts.run import CHECKPOINT, METRICS, read_progress
from robomill.config.base import Place
from robomill.evaluation.report import file_url, plot_curves, render_report
from robomill.files import read_json
from robomill.store.selection import read_verdicts
from robomill.store.staged import Staged


def run(job: Job) -> None:
    train, evaluate = job.input("train"), job.input("evaluate")
    records = [json.loads(line) for line in (train / METRICS).read_text().splitlines()]
    verdicts = read_verdicts(job.input("filter"))
    findings = Staged(job.inputs("stage")).findings()
    render_report(
        job.out / "index.html",
        experiment=job.config("experiment", str),
        source=job.config("source", Place).path,
        run=job.spec.inputs["train"][0],
        progress=read_progress(train / CHECKPOINT),
        step_seconds=statistics.median(record["step_seconds"] for record in records),
        curves=plot_curves(records),
        sets=read_json(evaluate / "metrics.json")["sets"],
        videos=[
            video | {"url": file_url(evaluate / video["file"])}
            for video in read_json(evaluate / "videos.json")
        ],
        rollouts=rollout_facts(job.input("rollouts")) if job.has("rollouts") else None,
        verdicts=verdicts,
        dropped=[(verdict.episode, verdict.reason) for verdict in verdicts if not verdict.kept],
        warnings=[(e, found.message) for e, found in findings if found.severity == "warning"],
    )


def rollout_facts(folder: Path) -> dict[str, Any]:
    videos = [
        video | {"url": file_url(folder / video["file"])}
        for video in read_json(folder / "videos.json")
    ]
    return read_json(folder / "metrics.json") | {"videos": videos}
