"""`robomill ls`."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from rich.filesize import decimal

from robomill.artifacts.registry import STEP_NAMES
from robomill.artifacts.results import Results
from robomill.artifacts.run import ExitStatus
from robomill.cli.catalog import Catalog, shard_of, step_of
from robomill.cli.scores import most_telling, told_score
from robomill.cli.terminal import at_most, cut, say, say_json, say_table
from robomill.cli.trainings import Training, list_trainings
from robomill.utils.errors import RobomillError, format_list, suggest

Row = dict[str, Any]
MOST_UNFOLDED = 3
MOST_FAULTS = 10
LONGEST_ABOUT = 50
UNITS = {"d": 86_400, "h": 3600, "min": 60, "s": 1}


def list_artifacts(results: Results, step: str | None, *, as_json: bool) -> None:
    """Prints a table of the artifacts, or of one step's."""
    if step is not None and step not in STEP_NAMES:
        raise RobomillError(f"There is no step {step!r}. {suggest(step, STEP_NAMES)}")
    catalog = Catalog(results)
    artifacts = dict.fromkeys([*catalog.begun, *catalog.queue])
    rows = [catalog.summary(a) for a in artifacts if step in (None, step_of(a))]
    trainings = {
        own: training
        for training in list_trainings(catalog)
        for own in (training.id, *(evaluation.id for evaluation in training.evaluations))
    }
    for row in rows:
        row["about"] = _about(catalog, row["id"], trainings)
    if as_json:
        say_json(rows)
        return
    groups = [[row] for row in rows] if step else _folded(rows)
    if groups:
        say_table(list(map(_line, groups)))
    total = decimal(sum(row["bytes"] for row in rows))
    hint = " --step NAME lists each shard." if len(groups) < len(rows) else ""
    say(f"{len(rows)} artifact{'s' * (len(rows) != 1)}, {total}.{hint}", style="bold")
    faults = (f"{row['id']}: {fault}" for row in rows if (fault := fault_of(row)))
    for fault in at_most(faults, MOST_FAULTS):
        say("", *fault.splitlines())


def told_state(row: Row) -> str:
    """Formats a row's state, with its Slurm job, its ending and its last saved step."""
    details = [
        row["job"] and f"job {row['job']}",
        row["ending"] and str(ExitStatus(**row["ending"])),
        row["saved_step"] and f"step {row['saved_step']} saved",
    ]
    return row["state"] + (f" ({', '.join(filter(None, details))})" if any(details) else "")


def told_users(row: Row) -> str:
    """Formats the experiments that link an artifact, and in brackets those that need it."""
    direct = format_list(row["experiments"], 4) if row["experiments"] else ""
    indirect = f"({format_list(row['needed_by'], 4)})" if row["needed_by"] else ""
    return f"{direct} {indirect}".strip()


def fault_of(row: Row) -> str | None:
    """Returns the error message of a failed or damaged artifact, if any."""
    return row["ending"]["message"] if row["state"] == "failed" else row["damage"]


def age(finished: str) -> str:
    """Formats the time since an ISO timestamp in its largest unit, such as `3 h`."""
    seconds = max(0, (datetime.now(UTC) - datetime.fromisoformat(finished)).total_seconds())
    unit = next((unit for unit, length in UNITS.items() if seconds >= length), "s")
    return f"{seconds // UNITS[unit]:.0f} {unit}"


def _about(catalog: Catalog, artifact: str, trainings: dict[str, Training]) -> str | None:
    """Says which training an artifact is, with its first score, or which it was made from."""
    step, target = step_of(artifact), artifact
    if STEP_NAMES.index(step) > STEP_NAMES.index("train") and (spec := catalog.spec(artifact)):
        target = next(iter(spec.inputs.get("train", [])), artifact)
    if not (training := trainings.get(target)):
        return None
    scores = training.scores if step == "train" else {}
    first = [f"({name} {told_score(name, scores[name])})" for name in most_telling([scores])[:1]]
    tags = [f"[{tag}]" for tag in training.tags]
    return " ".join(filter(None, [*tags, training.experiment, *first, *training.differences]))


def _folded(rows: list[Row]) -> list[list[Row]]:
    """Groups a step's shards that have the same state and the same users."""
    groups = defaultdict(list)
    for row in rows:
        alike = (row["step"], row["state"], *row["experiments"], None, *row["needed_by"])
        groups[alike if shard_of(row["id"]) else row["id"]].append(row)
    return [
        part
        for group in groups.values()
        for part in ([group] if len(group) > MOST_UNFOLDED else ([row] for row in group))
    ]


def _line(group: list[Row]) -> dict[str, str]:
    first, is_one = group[0], len(group) == 1
    return {
        "id": first["id"] if is_one else f"{first['step']}/ ({len(group)} shards)",
        "state": told_state(first) if is_one else first["state"],
        "size": decimal(sum(row["bytes"] for row in group)),
        "age": age(newest) if (newest := max(row["finished"] or "" for row in group)) else "",
        "about": cut(first["about"] or "", LONGEST_ABOUT),
        "used by": told_users(first),
    }
