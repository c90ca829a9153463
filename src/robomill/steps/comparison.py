"""The comparison step."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from robomill.artifacts.job import Job
from robomill.artifacts.spec import Spec, identify
from robomill.config.base import DATASET_PLACE, REPEATED, derived, parse, section, shown
from robomill.config.step_settings import Request
from robomill.report.request import sweep_request
from robomill.steps import Step, Summary
from robomill.utils.credentials import shown_value

if TYPE_CHECKING:
    from robomill.pipeline.plan import Plan
    from robomill.pipeline.sweeps import Member
    from robomill.report.curves import LineStyle
    from robomill.report.leaderboard import Leaderboard, Setting
    from robomill.report.preview import Preview
    from robomill.report.sweep_results import MemberResults


COMPARED = ("filter", "train", "evaluate", "rollouts", "horizon", "dream")
MEANS = "means.parquet"


@section
class Settings:
    """Names the sweep, and each member with its swept keys."""

    experiment: str
    members: Annotated[list[dict[str, Any]], derived("the sweep's members")]
    sources: Annotated[list[str], DATASET_PLACE] = shown([])
    request: Annotated[Request | None, REPEATED] = shown(None)


class ComparisonStep(Step):
    """Compares the members of a sweep on one page. `plan_comparison` plans it."""

    version = 3
    settings = Settings
    holds_scores = True
    report_category = "Pages"
    report_files = ("index.html", "scores.parquet", MEANS)

    def run(self, job: Job) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from robomill.report.curves import sweep_charts
        from robomill.report.experiment import TrainedModel
        from robomill.report.leaderboard import settings_of, tables_of
        from robomill.report.pages import write_page
        from robomill.report.sweep_results import STEPS, read_member

        sweep, members = job.settings(Settings), []
        for number, named in enumerate(sweep.members):
            roles = {step: f"{number}/{step}" for step in (*STEPS, "filter")}
            folders = {step: job.input(role) for step, role in roles.items() if job.has(role)}
            members.append(read_member(named["name"], named["keys"], folders))
        on_page = _without_credentials(members)
        settings = settings_of(on_page)
        pens = _pens(settings)
        write_page(
            job.out,
            "comparison.html",
            experiment=sweep.experiment,
            request=sweep.request,
            sources=sweep.sources,
            models=[TrainedModel.read(job.input(f"{n}/train")) for n in range(len(members))],
            members=on_page,
            settings=settings,
            tables=tables_of(on_page),
            pens=pens,
            curves=list(sweep_charts([member.records for member in members], pens)),
        )
        tables = tables_of(members)
        rows = [_row(member, number, tables) for number, member in enumerate(members)]
        pq.write_table(pa.Table.from_pylist(rows), job.out / "scores.parquet")
        if means := [record for table in tables for record in table.mean_records()]:
            pq.write_table(pa.Table.from_pylist(means), job.out / MEANS)

    def preview(self, job: Job, preview: "Preview") -> None:
        means = read_means(job.out)
        preview.tables = {"over the seeds": means.scores, "tasks over the seeds": means.tasks}
        preview.notes += means.cautions


class Means(NamedTuple):
    """The rows of means.parquet, as the terminal shows them."""

    scores: list[Summary]
    tasks: list[Summary]
    """The rows of a suite's single tasks, which are many."""
    cautions: list[str]


def read_means(folder: Path) -> Means:
    """Reads each score's mean and spread by setting. There are none if the seed was not swept."""
    if not (folder / MEANS).exists():  # as after most runs, which should not wait for the imports
        return Means([], [], [])
    from robomill.data.store.staged import read_records
    from robomill.report.sweep_results import BY_TASK

    rows = read_records(folder / MEANS)
    cautions = (
        f"{row['score'].rpartition('/')[0]}: {text}" for row in rows for text in row.pop("cautions")
    )
    means = Means([], [], list(dict.fromkeys(cautions)))
    for row in rows:
        (means.tasks if row["score"].startswith(f"{BY_TASK}/") else means.scores).append(row)
    return means


def _without_credentials(members: "list[MemberResults]") -> "list[MemberResults]":
    """Hides the credentials in swept values. A number keeps such values apart."""
    hidden: dict[tuple[str, str], str] = {}
    for key, value in dict.fromkeys(item for member in members for item in member.keys.items()):
        if (text := shown_value(key, value)) != value:
            hidden[key, value] = f"{text} ({len(hidden) + 1})"

    def cleaned(member: "MemberResults") -> "MemberResults":
        keys = {key: hidden.get((key, value), value) for key, value in member.keys.items()}
        return replace(member, name=",".join(map("=".join, keys.items())), keys=keys)

    return list(map(cleaned, members))


def _pens(settings: "list[Setting]") -> "list[LineStyle]":
    """Returns each member's line style. Seeds share one, unless only the seed is swept."""
    from robomill.report.curves import nth_pen

    if len(settings) == 1:
        return list(map(nth_pen, settings[0].rows))
    pens = {row: nth_pen(number) for number, own in enumerate(settings) for row in own.rows}
    return [pens[row] for row in sorted(pens)]


def _row(member: "MemberResults", number: int, tables: "list[Leaderboard]") -> dict[str, Any]:
    size = {"step": member.progress.step, "parameters": member.progress.parameters}
    scores = dict(pair for table in tables for pair in table.figures(number))
    return {"member": member.name} | member.keys | size | scores


def plan_comparison(
    name: str, overrides: Sequence[str], members: "list[Member]", plans: "dict[str, Plan]"
) -> Spec:
    """Returns the spec that compares these members, given the plan of each."""
    reports = [plan.specs[plan.links["report"]].config for plan in plans.values()]
    settings = Settings(
        experiment=name,
        members=[{"name": m.name, "keys": m.keys} for m in members],
        sources=list(dict.fromkeys(own["path"] for report in reports for own in report["sources"])),
        request=sweep_request(name, overrides, [parse(Request, r["request"]) for r in reports]),
    )
    inputs = {
        f"{number}/{step}": [plan.links[step]]
        for number, plan in enumerate(plans.values())
        for step in COMPARED
        if step in plan.links
    }
    return identify("comparison", f"{len(members)}-members", settings, inputs)
