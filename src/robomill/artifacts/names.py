"""Turns the name that a user gives a training into its run, its target and its checkpoint."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from robomill.artifacts.links import experiments_using, links_of
from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINT, CHECKPOINTS, Run
from robomill.artifacts.spec import FOLDER, TARGET, own_folder, target_length
from robomill.artifacts.tags import tagged
from robomill.utils.errors import RobomillError, format_list

_IN_RUN = re.compile(
    rf"(?P<root>.*)/(?P<run>train/{FOLDER})"
    rf"(?:/(?P<target>{TARGET})(?:/{CHECKPOINT})?|/{CHECKPOINTS}/step-(?P<step>\d+))?"
)


@dataclass(frozen=True)
class NamedRun:
    """Holds a run, and the target or checkpoint in it that a name stands for."""

    results: Results
    """The folder that holds the run. For a path, it may be another than the one searched."""
    id: str
    """The run's id, `train/<label>-<hash>`."""
    target: str | None
    """The id of the target that was named, or else of the run's longest finished one, or else of
    its longest. None if a checkpoint was named, or if no job has begun."""
    step: int | None = None
    """The step of the checkpoint, if one in `checkpoints/` was named."""

    @property
    def run(self) -> Run:
        return Run(self.results.folder(self.id))

    def checkpoint(self) -> Path:
        """Returns the folder of the weights that the name stands for, and raises if it has none."""
        if self.step is not None:
            folder = self.run.checkpoint(self.step)
            problem = f"{self.id} has no checkpoint at step {self.step}."
        else:
            folder = self.results.folder(self.target or self.id) / CHECKPOINT
            problem = f"{self.target or self.id} is not finished."
        if folder.is_dir():
            return folder
        if not (saved := self.run.saved_steps()):
            raise RobomillError(f"{problem} It has saved no weights yet.")
        raise RobomillError(
            f"{problem} Name one of its checkpoints, at step {format_list(saved, 24)}, as "
            f"{self.id}/{CHECKPOINTS}/step-{saved[-1]}"
        )


def find_run(results: Results, name: str) -> NamedRun | None:
    """Returns the run that a name stands for, or None if it is no run's. Raises if several fit.

    In this order, the name is tried as a tag, a path or a link, an id, an experiment or a sweep's
    member, and a part of an id. A path or an id may be that of a run, a target or a checkpoint.
    """
    if not name:
        return None
    if target := tagged(results, name):
        return _in_results(results, target)
    if os.path.lexists(path := Path(name).expanduser()):
        return _at_path(results, path)
    if results.folder(own_folder(name)).is_dir() and (found := _in_results(results, name)):
        return found
    if experiment := find_experiment(results, name):
        target = experiment_links(results, experiment).get("train")
        return _in_results(results, target) if target else None
    return _by_part(results, name.rstrip("/"))


def find_experiment(results: Results, word: str) -> str | None:
    """Finds an experiment by name or folder. A sweep's member needs no prefix if it is unique."""
    known = sorted({name for names in experiments_using(results).values() for name in names})
    path, home = Path(word).resolve(), results.experiment("").resolve()
    name = path.relative_to(home).as_posix() if path.is_relative_to(home) else word.rstrip("/")
    if name in known:
        return name
    members = [member for member in known if member.partition("/")[2] == name != ""]
    if len(members) > 1:
        raise RobomillError(f"{word!r} fits {len(members)} members: {format_list(members)}.")
    return next(iter(members), None)


def experiment_links(results: Results, experiment: str) -> dict[str, str]:
    """Returns the links of an experiment or of a sweep's member, and raises for a whole sweep."""
    links = links_of(results, experiment)
    folders = dict.fromkeys(link.partition("/")[0] for link in links)
    if members := [f"{experiment}/{folder}" for folder in folders if "=" in folder]:
        raise RobomillError(
            f"{experiment} is a sweep. Name one of its members: {format_list(members)}."
        )
    return links


def _at_path(results: Results, path: Path) -> NamedRun | None:
    """Follows links one at a time, since the last may lead from a target to its checkpoint, or
    from a results folder to another disk."""
    if path.name == CHECKPOINT:
        path = path.parent
    if path.is_dir() and (path / "train").is_symlink():  # an experiment's folder
        path /= "train"
    written = os.path.normpath(path.absolute())
    linked = path.parent.resolve() / path.readlink() if path.is_symlink() else written
    for form in (written, os.path.normpath(linked), path.resolve()):
        if match := _IN_RUN.fullmatch(str(form)):
            root = Path(match["root"])
            return _named(
                results if root.resolve() == results.root.resolve() else Results(root), match
            )
    if experiment := find_experiment(results, str(path)):
        experiment_links(results, experiment)  # a sweep's folder is refused
    return None


def _in_results(results: Results, name: str) -> NamedRun | None:
    match = _IN_RUN.fullmatch(f"/{name.rstrip('/')}")
    return _named(results, match) if match and not match["root"] else None


def _named(results: Results, match: re.Match[str]) -> NamedRun:
    run = match["run"]
    if match["step"]:
        return NamedRun(results, run, None, int(match["step"]))
    if match["target"]:
        return NamedRun(results, run, f"{run}/{match['target']}")
    names = (path.name for path in results.folder(run).glob("*"))
    targets = [f"{run}/{name}" for name in names if re.fullmatch(TARGET, name)]
    targets.sort(key=lambda target: (results.is_finished(target), target_length(target)))
    return NamedRun(results, run, targets[-1] if targets else None)


def _by_part(results: Results, name: str) -> NamedRun | None:
    """Matches a part of a run's id, which a target or a checkpoint may follow."""
    match = re.fullmatch(rf"(.*?)(/{TARGET}|/{CHECKPOINTS}/step-\d+)?", name, re.DOTALL)
    assert match
    part, inner = match[1], match[2] or ""
    runs = (f"train/{path.name}" for path in sorted(results.root.glob("train/[!.]*/")))
    fitting = [run for run in runs if part and part in run]
    if len(fitting) > 1:
        raise RobomillError(f"{name!r} fits {len(fitting)} runs: {format_list(fitting)}.")
    return _in_results(results, fitting[0] + inner) if fitting else None
