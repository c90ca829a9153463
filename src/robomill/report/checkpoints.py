"""Gathers what is known of each checkpoint of a training into one table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.run import Progress
from robomill.config.evaluation import Candidates
from robomill.evaluation.labels import MetricLabel, metric
from robomill.report.curves import Record, validation_scores
from robomill.report.scores import Cell, best_of, with_infinity

RATES = {"group_mean": "group_mean_interval", "success": "interval"}
"""The success rates in the rollouts' metrics, each with the key of its interval."""


class CheckpointColumn(NamedTuple):
    """One metric of the checkpoints that have it."""

    group: str
    """Says when it was measured."""
    metric: MetricLabel
    cells: dict[int, Cell]
    """Maps a checkpoint's step to its value."""


class CheckpointTable(NamedTuple):
    """The steps of a training's checkpoints, and their metrics."""

    steps: list[int]
    columns: list[CheckpointColumn]


def checkpoint_table(
    kept: Sequence[int],
    records: Sequence[Record],
    evaluate: Mapping[str, Any],
    rollouts: Mapping[str, Any],
) -> CheckpointTable:
    """Lists the `kept` steps and those that were candidates, with the metrics that each has."""
    chosen = [*_by_action_error(evaluate.get("selection")), *_by_play(rollouts.get("selection"))]
    steps = sorted({*kept, *(step for column in chosen for step in column.cells)})
    logged = [record for record in records if record["step"] in steps]
    labels = {"loss": MetricLabel("Training loss", ".4g", -1), "val_loss": metric("val_loss")}
    columns = [
        _column("Logged in training", label, values, is_ranked=key != "loss")
        for key, label in (labels | validation_scores([records])).items()
        if (values := {record["step"]: record[key] for record in logged if key in record})
    ]
    return CheckpointTable(steps, columns + chosen)


def kept_steps(train: Path, progress: Progress, records: Sequence[Record]) -> list[int]:
    """Returns the steps of the checkpoints that the target's training saved and kept.

    They follow from its spec and its log, which has a line for each save. The folders on disk would
    make the page depend on what has been trained or cleaned up since.
    """
    config = read_manifest(train).spec.config
    keys = config["train"] | config["checkpoints"]
    schedule = Candidates(**{key.name: keys[key.name] for key in fields(Candidates)})
    planned = schedule.steps(progress.step, progress.steps_per_epoch)
    return sorted({progress.step} | ({record["step"] for record in records} & set(planned)))


def _by_action_error(selection: Sequence[Record] | None) -> Iterator[CheckpointColumn]:
    if selection:
        values = {row["step"]: row["actions_mse"] for row in selection}
        yield _column("Scored to choose one", metric("actions_mse"), values)


def _by_play(selection: Sequence[Record] | None) -> Iterator[CheckpointColumn]:
    if not selection:
        return
    group, rows = "Played to choose one", {row["step"]: row for row in selection}
    for key in (key for key in RATES if key in selection[0]):
        column = _column(group, metric(key), {step: row[key] for step, row in rows.items()})
        for step, cell in column.cells.items():
            column.cells[step] = cell._replace(interval=tuple(rows[step][RATES[key]]))
        yield column
    for key in (key for key in selection[0]["means"] if key.startswith("best_")):
        yield _column(group, metric(key), {step: row["means"][key] for step, row in rows.items()})


def _column(
    group: str, label: MetricLabel, logged: Mapping[int, float | None], *, is_ranked: bool = True
) -> CheckpointColumn:
    values = with_infinity(logged)
    best = best_of(values, label) if is_ranked else []
    cells = {step: Cell(value, is_best=step in best) for step, value in values.items()}
    return CheckpointColumn(group, label, cells)
