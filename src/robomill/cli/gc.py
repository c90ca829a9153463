"""`robomill rm` and `robomill gc`."""

import errno
import json
import re
import shlex
import sys
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import typer
from rich.filesize import decimal

from robomill.artifacts.gc import TRASHED_WEIGHTS, Garbage, GarbageFinder, collect
from robomill.artifacts.gc_roots import Lineage
from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINTS
from robomill.artifacts.spec import own_folder
from robomill.artifacts.tags import read_tags, tagged
from robomill.artifacts.trash import is_checkpoint, left_behind, set_aside, with_linking_targets
from robomill.cli.catalog import find_artifact, open_results, split_results
from robomill.launch.queue import QueuedJob, queued_jobs
from robomill.launch.slurm import SlurmError
from robomill.utils.errors import RobomillError, format_list


def free_space(
    results: Results, *, yes: bool, trashed_weights: bool, thin: bool, as_json: bool
) -> None:
    """Runs `robomill gc`: lists the garbage, and deletes it if the user agrees."""
    survey = GarbageFinder(results, _queue(results), trashed_weights=trashed_weights, thin=thin)
    items = shown = survey.garbage()
    if not as_json:
        _describe(shown, survey.spared)
        if items and not yes and _has_terminal():
            yes = typer.confirm("Delete it for good?")
    if yes:
        try:
            with redirect_stdout(sys.stderr):  # it may print that it is waiting for a lock
                items = collect(results, items, _queue(results), trashed_weights=trashed_weights)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RobomillError(_lack_of_room(results, shown, error)) from None
    if as_json:
        spared = [{"path": path, "reason": reason} for path, reason in survey.spared.items()]
        facts = {"deleted": yes, "bytes": _total(items), "items": list(map(asdict, items))}
        print(json.dumps(facts | {"spared": spared}, indent=1))
    elif items and not yes:
        print("Nothing was deleted. --yes deletes it.")
    elif shown:
        taken = " The rest has come into use, or is gone." * (len(items) < len(shown))
        print(f"Freed {decimal(_total(items))}.{taken}")


def _lack_of_room(results: Results, garbage: list[Garbage], error: OSError) -> str:
    """Returns the error for a disk that is too full even for gc's locks.

    Without locks, only the user can tell that no job is about to use the garbage.
    """
    message = f"gc has no room for its locks ({error.strerror}). Free a little and run it again."
    if not garbage:
        return message
    largest = max(garbage, key=lambda item: item.bytes)
    path = shlex.quote(str(results.root.absolute() / largest.path))
    return f"{message}\nIf no job is running, this frees {decimal(largest.bytes)}:\n  rm -r {path}"


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _total(items: list[Garbage]) -> int:
    return sum(item.bytes for item in items)


def _describe(garbage: list[Garbage], spared: dict[str, str]) -> None:
    groups: dict[str, list[Garbage]] = defaultdict(list)
    for item in garbage:
        groups[item.path.partition("/")[0] if item.kind == "cache" else item.kind].append(item)
    print(f"{decimal(_total(garbage))} can be freed:" if groups else "Nothing can be freed.")
    for kind, items in groups.items():
        is_named = items[0].kind in ("cache", "checkpoint", "draft", "trash")
        names = format_list((item.path for item in items), 3) if is_named else ""
        print(f"  {kind:<16} {len(items):>6} {decimal(_total(items)):>11}  {names}".rstrip())
    if spared:
        print("Spared:")
    for reason, count in Counter(spared.values()).items():
        hint = " (--trashed-weights frees them)" if reason == TRASHED_WEIGHTS else ""
        names = format_list((path for path in spared if spared[path] == reason), 3)
        print(f"  {reason:<16} {count:>6}  {names}{hint}")


def remove_named(words: list[str], *, as_json: bool) -> None:
    """Runs `robomill rm`: moves the named artifacts, runs or checkpoints to the trash."""
    places, given = split_results(words)
    if len(places) > 1 or not given or not all(given):
        raise RobomillError("Name what to remove, and one folder: robomill rm ID... [results=DIR]")
    results = open_results("".join(places))
    names = with_linking_targets(results, [_find(results, word) for word in given])
    _require_unqueued(results, names)
    left = left_behind(results, names)
    trash = set_aside(results, names).absolute()
    if as_json:
        print(json.dumps({"trash": str(trash), "moved": names, "left": left}, indent=1))
        return
    print(f"Moved to {trash}:", *names, sep="\n  ")
    targets = (name for name in names if name.startswith("train/") and "/steps-" in name)
    if not any(map(is_checkpoint, names)):
        for run in sorted(set(map(own_folder, targets)) - set(names)):
            print(f"The run and its checkpoints stay. `robomill rm {run}` removes them too.")
    for tag, target in read_tags(results).items():
        if target in names or own_folder(target) in names:
            print(f"The tag {tag} now names nothing. `robomill tag --delete {tag}` deletes it.")
    if left:
        print("These were made from it, and stay as they are:", *left, sep="\n  ")
        print("It is built again when a step needs it. To redo these too, use --forcerun.")


def mend_named(results: Results, word: str) -> None:
    """Runs `robomill mend`: rebuilds the damaged frozen weights of the named checkpoint."""
    if not is_checkpoint(name := _find(results, word)):
        raise RobomillError(f"{name} is no checkpoint. Name a folder in a run's {CHECKPOINTS}/.")
    from robomill.training.mending import mend_frozen  # which loads torch

    if mended := mend_frozen(results, results.folder(name)):
        print("Rebuilt:", *mended, sep="\n  ")
    else:
        print(f"{name} has no damaged frozen weights.")


def _find(results: Results, word: str) -> str:
    """Resolves a name to an id. A run or a checkpoint must be named in full."""
    word = tagged(results, word) or word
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
            f"{word!r} fits the run {own_folder(artifact)} and its target {artifact}. To remove "
            f"the run with its checkpoints: robomill rm {own_folder(artifact)}"
        )
    if re.search(r"s-\d+$", word) and re.search(rf"{re.escape(word)}\d", artifact):
        raise RobomillError(f"{root} has no artifact {word!r}. Did you mean {artifact}?")
    return artifact


def _require_unqueued(results: Results, names: list[str]) -> None:
    runs = {own_folder(name) for name in names if is_checkpoint(name) or name == own_folder(name)}
    lineage, queue = Lineage(results), _queue(results)
    for artifact, job in queue.items():
        if any(a in names or own_folder(a) in runs for a in [artifact, *lineage.read_by(artifact)]):
            raise RobomillError(
                f"Slurm job {job.id} ({job.state}) needs it, to build {artifact}. "
                f"Wait for it, or: scancel {job.id}"
            )


def _queue(results: Results) -> dict[str, QueuedJob]:
    """Returns the queued jobs, and raises if Slurm does not answer, as removal would be unsafe."""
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
