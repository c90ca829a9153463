"""Gathers what `robomill runs` says of each training, from a few small files of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from statistics import median
from typing import Any

from robomill.artifacts.gc_roots import planned_by_running
from robomill.artifacts.integrity import UNREADABLE
from robomill.artifacts.invocations import Invocation, recorded_invocation
from robomill.artifacts.run import (
    CHECKPOINT,
    METRICS,
    SPEC,
    ExitStatus,
    Run,
    attempts,
    read_backwards,
)
from robomill.artifacts.spec import Spec, own_folder, target_length
from robomill.cli.catalog import Catalog, step_of
from robomill.cli.differences import Compared, compare_keys, compare_trainings
from robomill.cli.scores import Evaluation, Scores, dataset_of, evaluations_by_training
from robomill.config.base import parse
from robomill.config.export import TRAINED_ON
from robomill.utils.files import read_json

TIMED_RECORDS = 25
"""The ETA takes the median step time of this many records, so that one slow step cannot sway it."""
SEARCHED_BYTES = 2**17  # of a log's end, for the last held-out loss


@dataclass(kw_only=True)
class Training:
    """Describes one target of a run. Its fields are those of `runs --json`."""

    id: str
    experiment: str | None
    overrides: list[str] | None
    dataset: str | None
    state: str
    step: int
    target: int | None
    loss: float | None
    eta_seconds: float | None
    scores: Scores
    differences: list[str] = field(default_factory=list)
    tags: list[str]
    date: str | None
    job: str | None
    saved_step: int | None
    ending: ExitStatus | None
    evaluations: list[Evaluation]
    """Its evaluations apart from those in `scores`."""


def list_trainings(catalog: Catalog) -> list[Training]:
    """Returns the trainings that have begun, are queued or wait for their data, oldest first."""
    results, evaluations = catalog.results, evaluations_by_training(catalog)
    queued = [artifact for artifact in catalog.queue if step_of(artifact) == "train"]
    # A Snakemake's job list also has the trainings that lie beyond its `--until`.
    planned = (artifact for artifact in planned_by_running(results) if step_of(artifact) == "train")
    waiting = [artifact for artifact in planned if recorded_invocation(results, artifact)]
    ids = catalog.with_bare_runs([*results.artifacts("train"), *queued, *waiting])
    specs = {artifact: _spec(catalog, artifact) for artifact in ids}
    trainings = [_describe(catalog, a, spec, evaluations.get(a, [])) for a, spec in specs.items()]
    _set_apart(catalog, trainings, specs)
    return sorted(trainings, key=lambda training: (training.date or "", training.differences))


def _spec(catalog: Catalog, artifact: str) -> Spec | None:
    """Returns the target's spec, or for a run without one its last checkpoint's."""
    if spec := catalog.spec(artifact):
        return spec
    run = catalog.run(artifact)
    with suppress(*UNREADABLE):
        return parse(Spec, read_json(run.checkpoint(run.last_saved_step()) / SPEC))
    return None


def _describe(
    catalog: Catalog, artifact: str, spec: Spec | None, evaluations: list[Evaluation]
) -> Training:
    asked, manifest = recorded_invocation(catalog.results, artifact), catalog.manifest(artifact)
    run, job, folder = (
        catalog.run(artifact),
        catalog.queue.get(artifact),
        catalog.results.folder(artifact),
    )
    state = _state(catalog, artifact)
    is_finished = state == "finished"
    log = folder / METRICS if is_finished else run.metrics
    records = _up_to(artifact, read_backwards(log))
    latest = list(islice(records, TIMED_RECORDS if state == "running" else 1))
    last = latest[0] if latest else {"step": 0}
    target = _target_step(artifact, last)
    step = (target or 0) if is_finished else last["step"]
    scores: Scores = {}
    # A release that wrote no such file may have validated on episodes that it had trained on.
    if not is_finished or (folder / CHECKPOINT / TRAINED_ON).exists():
        validated = _up_to(artifact, read_backwards(log, "val_loss", SEARCHED_BYTES))
        if record := next(validated, None):
            scores["val_loss"] = record["val_loss"]
    own = _own_evaluations(asked, evaluations)
    _set_evaluations_apart(catalog, evaluations)
    return Training(
        id=artifact,
        experiment=asked.experiment if asked else spec.config.get("experiment") if spec else None,
        overrides=asked.overrides if asked else None,
        dataset=asked.dataset if asked and asked.dataset else dataset_of(catalog, spec),
        state=state,
        step=step,
        target=target,
        loss=last.get("loss"),
        eta_seconds=_eta(latest, target) if state == "running" else None,
        scores={name: value for one in own for name, value in one.scores.items()} | scores,
        tags=catalog.tags.get(artifact, []),
        date=asked.date if asked else manifest.finished if manifest else _started(run),
        job=job and job.id,
        saved_step=step if is_finished else run.last_saved_step() or None,
        ending=None if is_finished else catalog.ending(artifact),
        evaluations=[evaluation for evaluation in evaluations if evaluation not in own],
    )


def _state(catalog: Catalog, artifact: str) -> str:
    """Returns the state as `ls` does, but without reading a finished target's checkpoint."""
    if catalog.results.is_finished(artifact):
        is_whole = (
            catalog.manifest(artifact) and (catalog.results.folder(artifact) / CHECKPOINT).is_dir()
        )
        return "finished" if is_whole else "damaged"
    state = catalog.state(artifact)
    return "waiting" if state in ("planned", "deleted") else state


def _up_to(artifact: str, records: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Leaves out the records that a longer target has added to the run's log."""
    for record in records:
        if (target := _target_step(artifact, record)) is None or record["step"] <= target:
            yield record


def _target_step(artifact: str, record: dict[str, Any]) -> int | None:
    """Returns the target in steps. One in epochs is known once a step has been logged."""
    if artifact == own_folder(artifact):
        return None
    if "/steps-" in artifact:
        return target_length(artifact)
    epoch = record.get("epoch")
    return target_length(artifact) * round(record["step"] / epoch) if epoch else None


def _eta(latest: list[dict[str, Any]], target: int | None) -> float | None:
    timed = takewhile(lambda record: record["step"] > 1, latest)  # the first is mostly start-up
    times = [seconds for record in timed if (seconds := record.get("step_seconds"))]
    return round((target - latest[0]["step"]) * median(times), 1) if times and target else None


def _started(run: Run) -> str | None:
    return next((attempt.record.started for attempt in attempts(run)), None)


def _own_evaluations(asked: Invocation | None, evaluations: list[Evaluation]) -> list[Evaluation]:
    """Chooses one of each step: the recorded command's, or if it had none the first of its own.

    So a row's scores are never those of other overrides than it shows.
    """
    own = (evaluation.id for evaluation in reversed(evaluations) if evaluation.is_own)
    recorded = asked.scored_by if asked else []
    chosen = {step_of(artifact): artifact for artifact in [*own, *recorded]}
    return [evaluation for evaluation in evaluations if evaluation.id in chosen.values()]


def _set_evaluations_apart(catalog: Catalog, evaluations: list[Evaluation]) -> None:
    for is_own in (True, False):
        group = [evaluation for evaluation in evaluations if evaluation.is_own == is_own]
        compared = [Compared(catalog.spec(evaluation.id)) for evaluation in group]
        compare_keys(compared)
        for evaluation, own in zip(group, compared, strict=True):
            evaluation.differences = own.differences


def _set_apart(catalog: Catalog, trainings: list[Training], specs: dict[str, Spec | None]) -> None:
    """Fills in how each training differs from the others of its experiment."""
    by_experiment = defaultdict(list)
    for training in trainings:
        by_experiment[training.experiment].append(training)
    for group in by_experiment.values():
        compared = [Compared(specs[own.id], own.overrides, own.dataset) for own in group]
        compare_trainings(compared, catalog.spec)
        for training, own in zip(group, compared, strict=True):
            training.differences = own.differences
