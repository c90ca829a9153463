"""`robomill ls` and `robomill show`."""

import json
from collections.abc import Iterator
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
from robomill.cli.lookup import bytes_in, find_artifact, slurm_queue
from robomill.cluster.queue import QueuedJob
from robomill.config.base import plain

MAX_VALUE_LENGTH = 200


def list_artifacts(results: Results, *, as_json: bool) -> None:
    users, queue = experiments_using(results), slurm_queue(results)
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
    artifact = find_artifact(results, name)
    folder, facts = results.folder(artifact), _summary(results, artifact, slurm_queue(results))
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
        "bytes": bytes_in(folder.parent if is_training else folder),
        "seconds": manifest and manifest.seconds,
        "finished": manifest and manifest.finished,
        "saved_step": max(saved, default=None),
    }


def _outline(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{key}:"
            yield from _outline(value, indent + "  ")
        else:
            text = json.dumps(value, ensure_ascii=False).strip('"')
            cut = "... (--json has all)" if len(text) > MAX_VALUE_LENGTH else ""
            yield f"{indent}{key}: {text[:MAX_VALUE_LENGTH]}{cut}"
