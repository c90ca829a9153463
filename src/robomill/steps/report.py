"""The report step."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.run import CHECKPOINT, read_progress
from robomill.artifacts.spec import Spec
from robomill.config.base import REPEATED, Tolerance, section, shown
from robomill.config.data import ROLLOUTS
from robomill.config.step_settings import (
    SOURCE_FACTS,
    Note,
    Request,
    ScoredPage,
    ShownColumn,
    ShownSource,
)
from robomill.report.request import experiment_request
from robomill.steps import Step
from robomill.utils.files import read_json, write_json

if TYPE_CHECKING:
    from robomill.pipeline.graph import Graph

MOST_DROPPED = 50  # episodes that the page of `robomill eval` lists


@section
class Settings:
    """Names the experiment, and describes its sources."""

    experiment: str
    sources: Annotated[list[ShownSource], SOURCE_FACTS]
    tolerance: Tolerance
    request: Annotated[Request | None, REPEATED] = shown(None)
    """Describes the command. It is not in the id, so commands with the same results share a
    report."""


class ReportStep(Step):
    """Gathers an experiment's results on one page."""

    version = 9
    settings = Settings
    is_target = True
    holds_scores = True
    report_category = "Pages"
    report_files = ("index.html",)

    def plan(self, graph: "Graph") -> list[str]:
        sources = [_shown(graph, name) for name in graph.sources]
        settings = Settings(
            experiment=graph.name,
            sources=sources,
            tolerance=graph.config.normalizer.tolerance,
            request=experiment_request(graph.composed),
        )
        inputs = graph.inputs(
            "stage", "filter", "captions", "train", "evaluate", "rollouts", "horizon", "dream"
        )
        inputs["trials"] = graph.trials.player_scores()
        return graph.add("report", graph.run_label, settings, inputs)

    def run(self, job: Job) -> None:
        from statistics import median

        from robomill.checkpoint.blueprint import read_blueprint
        from robomill.data.curation.held_out import Overlap
        from robomill.evaluation.labels import overfitting
        from robomill.report.checkpoints import checkpoint_table, kept_steps
        from robomill.report.curves import (
            horizon_charts,
            horizon_legend,
            read_log,
            run_charts,
            write_plots,
        )
        from robomill.report.dataset import dataset_facts
        from robomill.report.experiment import (
            TrainedModel,
            evaluation_facts,
            ranking,
            step_facts,
            watched,
        )
        from robomill.report.pages import write_page

        if job.has("model"):  # planned by `robomill eval`, with the settings `ScoredPage`
            _write_scores_page(job)
            return
        settings = job.settings(Settings)
        train = job.input("train")
        records, progress = read_log(train), read_progress(train / CHECKPOINT)
        overlap = Overlap.read(job.input("evaluate"))
        records = overlap.trusted(records, train / CHECKPOINT)
        scored = evaluation_facts(job.input("evaluate"), read_blueprint(train / CHECKPOINT))
        rollouts, horizon, dream = (
            step_facts(job.input(step)) if job.has(step) else {}
            for step in ("rollouts", "horizon", "dream")
        )
        if horizon:
            horizon |= {"charts": list(horizon_charts(horizon)), "legend": horizon_legend(horizon)}
        if dream:
            dream["ranking"] = ranking(dream, rollouts)
            write_json(job.out / "ranking.json", dream["ranking"])
        curves = list(run_charts(records))
        kept = kept_steps(train, progress, records)
        write_page(
            job.out,
            "report.html",
            experiment=settings.experiment,
            request=settings.request,
            model=TrainedModel.read(train),
            run=job.spec.inputs["train"][0],
            progress=progress,
            step_seconds=median(r["step_seconds"] for r in records) if records else None,
            curves=curves,
            overfitting=overfitting(records),
            checkpoints=checkpoint_table(kept, records, scored["evaluate"], rollouts),
            held_out_caveat=overlap.caveat,
            rollouts=rollouts,
            trials=_trial_scores(job, settings),
            horizon=horizon,
            dream=dream,
            **scored,
            **watched(train / "videos", progress.step),
            **dataset_facts(job),
        )
        write_plots(job.out / "plots", curves)

    def purpose(self, spec: Spec) -> object:
        return "model" in spec.inputs


def _trial_scores(job: Job, settings: Settings) -> list[dict[str, Any]]:
    """Returns the scores of the policies whose rollouts are sources, each with its source."""
    played = (source for source in settings.sources if source.path.startswith(ROLLOUTS))
    return [
        read_json(folder / "metrics.json") | {"source": source}
        for source, folder in zip(played, job.inputs("trials"), strict=True)
    ]


def _shown(graph: "Graph", name: str) -> ShownSource:
    from robomill.data.finding_codes import advised

    source, names = graph.sources[name], graph.channel_names(name)
    streams, shard = source.streams, next(iter(source.shards.values()))
    staged = dict(zip(shard.streams.staged_columns, shard.staged_as, strict=True))
    return ShownSource(
        name=name,
        path=graph.config.dataset.sources[name].source,
        format=source.listing.format,
        fps=source.fps,
        cameras=streams.all_cameras,
        columns={
            role: ShownColumn(name=column, staged_as=staged[column], names=names.get(role, []))
            for role, column in {"action": streams.action, "state": streams.state}.items()
            if column
        },
        notes=[
            Note(code=own.code, message=advised(own).message) for own in source.listing.findings
        ],
    )


def _write_scores_page(job: Job) -> None:
    """Writes the page of `robomill eval`, which has a model's scores and no training."""
    from robomill.checkpoint.blueprint import read_blueprint
    from robomill.report.experiment import evaluation_facts
    from robomill.report.pages import write_page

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
