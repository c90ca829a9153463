"""`robomill ls` and `robomill show`."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from robomill.artifacts.attempts import Ending, last_ending
from robomill.artifacts.links import experiments_using
from robomill.artifacts.locks import is_being_built
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.run import Run
from robomill.cluster.queue import QueuedJob, queued_jobs
from robomill.cluster.slurm import SlurmError
from robomill.config.base import plain
from robomill.config.experiment import DEFAULT_RESULTS
from robomill.errors import RobomillError, some

MAX_VALUE_LENGTH = 200


def open_results(word: str) -> Results:
    key, _, folder = (word or f"results={DEFAULT_RESULTS}").partition("=")
    if key != "results":
        raise RobomillError(f"{word!r}: name the folder as results=DIR.")
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise RobomillError(f"There is no folder {root.absolute()}. Name it as results=DIR.")
    return Results(root)


def list_artifacts(results: Results, *, as_json: bool) -> None:
    users, queue = experiments_using(results), _queue(results)
    begun = list(results.artifacts())
    rows: list[dict[str, Any]] = [
        _summary(results, artifact, queue) | {"experiments": users.get(artifact, [])}
        for artifact in dict.fromkeys([*begun, *queue])
    ]
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    table = Table(
        "id", "state", "size", "took", "finished", "experiments", box=None, pad_edge=False
    )
    for row in rows:
        took = "" if row["seconds"] is None else f"{row['seconds']:.1f} s"
        details = [
            row["job"] and f"job {row['job']}",
            row["ending"] and str(Ending(**row["ending"])),
            row["saved_step"] and f"step {row['saved_step']} saved",
        ]
        state = row["state"] + (f" ({', '.join(filter(None, details))})" if any(details) else "")
        when = (row["finished"] or "").replace("T", " ").replace("+00:00", "Z")
        size = decimal(row["bytes"])
        table.add_row(row["id"], state, size, took, when, ", ".join(row["experiments"]))
    # Wide, so that no id is cut or wrapped: they are for copying.
    Console(markup=False, highlight=False, emoji=False, width=400).print(table)
    for row in rows:
        if row["state"] == "failed":
            print(f"\n{row['id']}: {row['ending']['message']}")


def show_artifact(results: Results, name: str, *, as_json: bool) -> None:
    artifact = _find(results, name)
    folder, facts = results.folder(artifact), _summary(results, artifact, _queue(results))
    facts |= {"folder": str(folder), "log": f"{results.log(artifact)}.all"}
    if results.is_finished(artifact):
        manifest = plain(read_manifest(folder))
        spec = manifest.pop("spec")
        facts |= manifest | {"config": spec["config"], "inputs": spec["inputs"]}
    if as_json:
        print(json.dumps(facts, indent=1))
    else:
        print("\n".join(_outline({k: v for k, v in facts.items() if v is not None})))


def _summary(results: Results, artifact: str, queue: dict[str, QueuedJob]) -> dict[str, Any]:
    folder, job = results.folder(artifact), queue.get(artifact)
    manifest = read_manifest(folder) if results.is_finished(artifact) else None
    is_training = artifact.startswith("train/")
    saved, ending = [], None
    if is_training and not manifest:
        saved = Run(folder.parent).saved_steps()
        ending = last_ending(Run(folder.parent), target=folder.name)
        if ending and ending.cause == "finished":  # and the target has been deleted since
            ending = None
    if manifest:
        state = "finished"
    elif job or is_being_built(folder):
        state = job.state if job else "running"
    else:
        state = "failed" if ending and ending.is_failure else "unfinished"
    return {
        "id": artifact,
        "state": state,
        "job": job and job.id,
        "ending": plain(ending),
        "bytes": _bytes_in(folder.parent if is_training else folder),
        "seconds": manifest and manifest.seconds,
        "finished": manifest and manifest.finished,
        "saved_step": max(saved, default=None),
    }


def _bytes_in(folder: Path) -> int:
    total = 0
    for home, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a running job has just pruned it
                total += Path(home, name).lstat().st_size
    return total


def _queue(results: Results) -> dict[str, QueuedJob]:
    if not results.planner_file("submitters").exists() or not shutil.which("squeue"):
        return {}
    try:
        return queued_jobs(results)
    except SlurmError as error:
        print(f"Warning: queued jobs are not shown. {error}", file=sys.stderr)
        return {}


def _find(results: Results, name: str) -> str:
    artifacts, path = list(results.artifacts()), Path(name).resolve()
    exact = [a for a in artifacts if a == name or results.folder(a).resolve() == path]
    matches = exact or [artifact for artifact in artifacts if name in artifact]
    if len(matches) > 1:
        raise RobomillError(f"{name!r} fits {len(matches)} artifacts: {some(matches)}.")
    if not matches:
        raise RobomillError(f"{results.root} has no artifact {name!r}. `robomill ls` lists them.")
    return matches[0]


def _outline(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{key}:"
            yield from _outline(value, indent + "  ")
        else:
            text = json.dumps(value, ensure_ascii=False).strip('"')
            cut = "... (--json has all)" if len(text) > MAX_VALUE_LENGTH else ""
            yield f"{indent}{key}: {text[:MAX_VALUE_LENGTH]}{cut}"
