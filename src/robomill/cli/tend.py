"""`robomill rm` and `robomill gc`."""

import json
import re
from pathlib import Path

from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINTS
from robomill.artifacts.spec import own_folder
from robomill.artifacts.trash import is_checkpoint, left_behind, set_aside, with_linking_targets
from robomill.cli.lookup import find_artifact, open_results
from robomill.cluster.queue import QueuedJob, queued_jobs
from robomill.cluster.slurm import SlurmError
from robomill.errors import RobomillError, some


def remove_named(words: list[str], *, as_json: bool) -> None:
    places = [word for word in words if word.startswith("results=")]
    given = [word for word in words if word not in places]
    if len(places) > 1 or not given or not all(given):
        raise RobomillError("Name what to remove, and one folder: robomill rm ID... [results=DIR]")
    results = open_results(places[0] if places else "")
    names = with_linking_targets(results, [_find(results, word) for word in given])
    _require_unqueued(results, names)
    left = left_behind(results, names)
    trash = set_aside(results, names).absolute()
    if as_json:
        print(json.dumps({"trash": str(trash), "moved": names, "left": left}, indent=1))
        return
    print(f"Moved to {trash}:", *names, sep="\n  ")
    if left:
        print("These were made from it, and stay as they are:", *left, sep="\n  ")
        print("It is built again when a step needs it. To redo these too, use --forcerun.")


def _find(results: Results, word: str) -> str:
    """A run or a checkpoint must be named in full."""
    root, path = results.root, Path(word).resolve()
    runs = sorted(root.glob("train/[!.]*/"))
    for folder in [*runs, *root.glob(f"train/[!.]*/{CHECKPOINTS}/step-*/")]:
        name = folder.relative_to(root).as_posix()
        if word.rstrip("/") in (name, re.sub(r"/step-0+", "/step-", name)):
            return name
        if folder.resolve() == path:
            return name
    artifact = find_artifact(results, word)
    if word == artifact or path == results.folder(artifact).resolve():
        return artifact
    if artifact.startswith("train/") and word in own_folder(artifact):
        raise RobomillError(
            f"{word!r} fits the run {own_folder(artifact)} and its target {artifact}. Name one."
        )
    if re.search(r"s-\d+$", word) and re.search(rf"{re.escape(word)}\d", artifact):
        raise RobomillError(f"{root} has no artifact {word!r}. Did you mean {artifact}?")
    return artifact


def _require_unqueued(results: Results, names: list[str]) -> None:
    runs = {own_folder(name) for name in names if is_checkpoint(name) or name == own_folder(name)}
    queue = _queue(results)
    if built := [a for a in queue if a in names or own_folder(a) in runs]:
        jobs = " ".join(queue[artifact].id for artifact in built)
        raise RobomillError(f"Slurm has a job for {some(built)}. Wait for it, or: scancel {jobs}")


def _queue(results: Results) -> dict[str, QueuedJob]:
    """Unlike a listing, a removal cannot do without an answer."""
    sign = results.planner_file("submitters")
    if not sign.exists():
        return {}
    try:
        return queued_jobs(results)
    except SlurmError as error:
        raise RobomillError(
            f"Nothing was removed, since queued jobs may need it. {error}\n"
            f"If these results are no longer on a cluster, delete {sign}."
        ) from None
