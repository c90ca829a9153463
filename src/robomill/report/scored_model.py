"""Writes the page of `robomill eval`, which has a model's scores and no training."""

from dataclasses import replace

from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.step_settings import ScoredPage
from robomill.report.experiment import evaluation_facts
from robomill.report.pages import write_page

MOST_DROPPED = 50


def write_scores_page(job: Job) -> None:
    """Writes `index.html` from the inputs `evaluate` and `model` of a report job."""
    page, scores = job.settings(ScoredPage), job.input("evaluate")
    blueprint = replace(read_blueprint(job.input("model")).of(page.like), source_stats={})
    write_page(
        job.out,
        "eval.html",
        page=page,
        blueprint=blueprint,
        finished=read_manifest(scores).finished,
        most_dropped=MOST_DROPPED,
        **evaluation_facts(scores, blueprint),
    )
