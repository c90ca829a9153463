"""Finds a results folder, and what is in it."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from robomill.artifacts.results import Results
from robomill.cluster.queue import QueuedJob, queued_jobs
from robomill.cluster.slurm import SlurmError
from robomill.config.experiment import DEFAULT_RESULTS
from robomill.errors import RobomillError, some


def open_results(word: str) -> Results:
    key, _, folder = (word or f"results={DEFAULT_RESULTS}").partition("=")
    if key != "results":
        raise RobomillError(f"{word!r}: name the folder as results=DIR.")
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise RobomillError(f"There is no folder {root.absolute()}. Name it as results=DIR.")
    return Results(root)


def find_artifact(results: Results, name: str) -> str:
    return choose_artifact(results, name, list(results.artifacts()))


def choose_artifact(results: Results, name: str, *pools: list[str]) -> str:
    """By its id or its path, or else by a part of its id, in the first pool where that fits."""
    path = Path(name).resolve()
    named = {a for pool in pools for a in pool if a == name or a.endswith(f"/{path.name}")}
    exact = [a for a in named if a == name or results.folder(a).resolve() == path]
    fitting = ([artifact for artifact in pool if name in artifact] for pool in pools)
    matches = exact or next(filter(None, fitting), [])
    if len(matches) > 1:
        raise RobomillError(f"{name!r} fits {len(matches)} artifacts: {some(matches)}.")
    if not matches:
        raise RobomillError(f"{results.root} has no artifact {name!r}. `robomill ls` lists them.")
    return matches[0]


def slurm_queue(results: Results) -> dict[str, QueuedJob]:
    if not results.planner_file("submitters").exists() or not shutil.which("squeue"):
        return {}
    try:
        return queued_jobs(results)
    except SlurmError as error:
        print(f"Warning: queued jobs are not shown. {error}", file=sys.stderr)
        return {}


def bytes_in(folder: Path) -> int:
    """Links are not followed."""
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:  # it is gone, or not ours to read
        for entry in entries:
            with suppress(FileNotFoundError):  # a running job has just pruned it
                if not entry.is_dir():
                    total += entry.stat(follow_symlinks=False).st_size
                elif not entry.is_symlink():
                    total += bytes_in(Path(entry))
    return total
