"""Finds and deletes unneeded files, while other jobs may be running in the results.

It looks only at names that robomill creates and follows no link. Anything that could not be rebuilt
is kept.
"""

import os
import re
import shutil
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robomill.artifacts.gc_roots import Lineage, needs, planned_in, running_plans
from robomill.artifacts.invocations import INVOCATIONS
from robomill.artifacts.locks import HeldError, clear_dead_holders, is_held, lock, lockable_in
from robomill.artifacts.manifest import MANIFEST, RECEIPT, read_manifest
from robomill.artifacts.registry import STEP_NAMES, find_step
from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINT, CHECKPOINTS, METRICS, ORIGIN, Run
from robomill.artifacts.spec import FOLDER, HASH, TARGET, own_folder
from robomill.artifacts.thinning import FOREIGN, Thinner
from robomill.artifacts.trash import TRASH
from robomill.utils.errors import RobomillError
from robomill.utils.files import DRAFT_SUFFIX, drafted, flush, hide, remove_draft

Kind = Literal["cache", "checkpoint", "draft", "trash", "download", "preview", "record"]
TRASHED_WEIGHTS = "trashed weights"
_STEP = "|".join(STEP_NAMES)
_TIME = r"\d{8}T\d{6}\.\d{6}Z"
_DRAFT = rf"\.{FOLDER}{DRAFT_SUFFIX}"
AT_WORK = ("running", "queued")
_LEFTOVER = r"(.*/)?\..+\.(lock|draft|[0-9a-f]{32})"


@dataclass(frozen=True)
class Garbage:
    """Describes a file or folder that can be deleted."""

    kind: Kind
    path: str
    """The path relative to the results folder."""
    bytes: int
    """The bytes that deleting frees. Files with a hard link outside the garbage do not count."""


class GarbageFinder:
    """Finds the garbage, and deletes nothing but the locks of dead jobs.

    `queued` are the ids that Slurm has jobs for.
    """

    def __init__(
        self,
        results: Results,
        queued: Collection[str],
        *,
        trashed_weights: bool,
        thin: bool = False,
        is_held: Callable[[Path], bool] = is_held,
    ) -> None:
        self._results, self._queued, self._is_held = results, queued, is_held
        if not self._within("specs", _STEP) and not self._within(_STEP, FOLDER, MANIFEST):
            raise RobomillError(
                f"{results.root.absolute()} is no results folder: it has no specs and no "
                "artifacts. Name one as results=DIR."
            )
        homes = [*self._within(_STEP), *self._within("train", FOLDER)]
        homes.append(results.planner_file("running"))
        clear_dead_holders(folder for home in homes for folder in lockable_in(home))
        self._lineage = Lineage(results)
        self._needs = needs(results, self._lineage, queued)
        self._busy = {own_folder(a) for a, reason in self._needs.items() if reason in AT_WORK}
        self._found: dict[Path, Kind] = {}
        self.spared: dict[str, str] = {}
        """Why each artifact and run is kept, by its path, including those in the trash."""
        self._find_caches()
        if thin:
            self._find_checkpoints()
        self._find_drafts()
        self._find_trash(trashed_weights)
        self._find_downloads()
        self._add("preview", self._within("previews", _STEP, rf"{FOLDER}\.png"))
        self._add("preview", self._within("previews", "train", FOLDER, rf"{TARGET}\.png"))
        self._find_records()

    def garbage(self, among: Collection[str] | None = None) -> list[Garbage]:
        """Lists the garbage with its sizes, limited to the paths in `among` if given."""
        paths = [path for path in self._found if among is None or self._name(path) in among]
        files = {path: list(_files(path)) for path in paths}
        names = Counter(_inode(file) for own in files.values() for file in own)
        items = []
        for path, own in files.items():
            size = sum(file.st_size for file in own if names.pop(_inode(file), 0) >= file.st_nlink)
            items.append(Garbage(self._found[path], self._name(path), size))
        return items

    def _find_caches(self) -> None:
        folders = [f for step in STEP_NAMES for f in self._within(step, FOLDER) if f.is_dir()]
        names = list(map(self._name, folders))
        reasons = reasons_to_spare(self._results, self._lineage, names)
        reasons |= {own_folder(artifact): reason for artifact, reason in self._needs.items()}
        self._add("cache", [folder for folder in folders if self._name(folder) not in reasons])
        for name, folder in zip(names, folders, strict=True):
            if folder not in self._found:
                self.spared[name] = reasons.get(name, "held")

    def _find_checkpoints(self) -> None:
        thinner = Thinner(self._results, self._lineage, self._needs)
        by_run = defaultdict(list)
        for checkpoint in self._within("train", FOLDER, CHECKPOINTS, r"step-\d{8,}"):
            by_run[self._name(checkpoint.parents[1])].append(checkpoint)
        for run, checkpoints in by_run.items():
            if reason := thinner.reason_to_leave(run):
                self.spared[f"{run}/{CHECKPOINTS}"] = reason
                continue
            kept = thinner.kept_steps(run)
            for checkpoint in checkpoints:
                if not (reason := kept.get(int(checkpoint.name.removeprefix("step-")))):
                    self._add("checkpoint", [checkpoint])
                if checkpoint not in self._found:
                    self.spared[self._name(checkpoint)] = reason or "held"

    def _find_drafts(self) -> None:
        for draft in self._within(_STEP, _DRAFT):
            if self._name(drafted(draft)) not in self._busy:
                self._add("draft", [draft])
        for draft in self._within("train", FOLDER, CHECKPOINTS, rf"\.step-\d+{DRAFT_SUFFIX}"):
            run = draft.parents[1]
            if run not in self._found and self._name(run) not in self._busy:
                self._add("draft", [draft])
        self._add("draft", self._within("fetch", r"\.downloads", rf"\.{HASH}{DRAFT_SUFFIX}"))
        self._add("draft", self._within(TRASH, _TIME, _STEP, _DRAFT))  # of a gc that was killed

    def _find_trash(self, with_weights: bool) -> None:
        for entry in filter(Path.is_dir, self._within(TRASH, _TIME, _STEP, FOLDER)):
            if holds_weights(entry) and not with_weights:
                self.spared[self._name(entry)] = TRASHED_WEIGHTS
            elif has_foreign_files(entry):
                self.spared[self._name(entry)] = FOREIGN
            elif f"{entry.parent.name}/{entry.name}" in self._busy:  # see `was_discarded`
                self.spared[self._name(entry)] = "running"
            else:
                self._add("trash", [entry])

    def _find_downloads(self) -> None:
        """Finds unlinked downloads, unless an unfinished fetch or listing may still link them."""
        results = self._results
        fetches = (artifact for artifact in self._needs if artifact.startswith("fetch/"))
        waiting = (self._lineage.specs(a) for a in fetches if not results.is_finished(a))
        if any(spec.config["files"]["kind"] == "shard" for specs in waiting for spec in specs):
            return
        folders = [*lockable_in(results.downloads.parent), *lockable_in(results.downloads)]
        if any(self._is_held(folder) for folder in folders if not (folder / MANIFEST).exists()):
            return
        freed = Counter(_inode(file) for path in self._found for file in _files(path))
        for path in self._within("fetch", r"\.downloads", "[0-9a-f]{2}", r"[0-9a-f]{32}(\.part)?"):
            if path.is_file() and (file := path.stat()).st_nlink - freed[_inode(file)] == 1:
                self._found[path] = "download"

    def _find_records(self) -> None:
        known = self._remembered()
        for *homes, name in (
            ("specs", _STEP, rf"({FOLDER})(\.{TARGET})?\.{HASH}\.json"),
            ("logs", _STEP, rf"({FOLDER})\.log(\.all)?"),
            (INVOCATIONS, _STEP, rf"({FOLDER})\.json"),
        ):
            for path in filter(Path.is_file, self._within(*homes, name)):
                if re.sub(name, rf"{path.parent.name}/\1", path.name) not in known:
                    self._add("record", [path])
        of_target = rf"{TARGET}\.(log|log\.all|json)"
        for path in self._within(f"logs|{INVOCATIONS}", "train", FOLDER, of_target):
            if f"train/{path.parent.name}" not in known:
                self._add("record", [path])
        running = running_plans(self._results)
        for path in self._within("planner", "jobs", rf"{HASH}\.json"):
            with suppress(RobomillError):
                planned = set(planned_in(path))
                is_read = path in running or not planned.isdisjoint(self._queued)
                if not is_read and not known.issuperset(map(own_folder, planned)):
                    self._add("record", [path])

    def _remembered(self) -> set[str]:
        """Returns the artifacts whose specs and logs stay: kept or pending ones, and upstream."""
        root, lineage = self._results.root, self._lineage
        there = {f for step in STEP_NAMES for f in (root / step).glob("*")} - self._found.keys()
        held = (f for step in STEP_NAMES for f in lockable_in(root / step) if self._is_held(f))
        kept = {f"{p.parent.name}/{p.name}" for p in [*there, *held, *map(Path, self.spared)]}
        artifacts = [*self._results.artifacts("train"), *lineage.spec_files]
        staying = [*kept, *(artifact for artifact in artifacts if own_folder(artifact) in kept)]
        return set(map(own_folder, lineage.with_upstream([*staying, *self._needs])))

    def _add(self, kind: Kind, paths: list[Path]) -> None:
        for path in paths:
            if not any(map(self._is_held, guards(self._results, kind, path))):
                self._found[path] = kind

    def _name(self, path: Path) -> str:
        return path.relative_to(self._results.root).as_posix()

    def _within(self, *patterns: str) -> list[Path]:
        """Lists the paths that match one pattern per folder level, without symlinks."""
        paths = [self._results.root]
        for pattern in patterns:
            inner = (path for home in filter(Path.is_dir, paths) for path in home.iterdir())
            paths = sorted(p for p in inner if re.fullmatch(pattern, p.name) and not p.is_symlink())
        return paths


def guards(results: Results, kind: Kind, path: Path) -> list[Path]:
    """Returns the folders that a job locks in order to use `path`."""
    if path.is_relative_to(results.root / TRASH):
        return []
    if kind == "download":
        return [results.downloads]
    if kind == "checkpoint":  # whoever holds any target may read any of the run's checkpoints
        return [path.parents[1], *lockable_in(path.parents[1])]
    if path.parent.name == CHECKPOINTS:
        return [path.parents[1]]
    if kind == "draft":
        return [drafted(path)]
    if kind == "cache" and path.parent.name == "train":
        return [path, *lockable_in(path)]
    return [path] if kind == "cache" else []


def _files(path: Path) -> Iterator[os.stat_result]:
    within = (Path(home, name) for home, _, names in os.walk(path) for name in names)
    for file in [path, *within]:
        with suppress(FileNotFoundError):  # a job has just taken over its draft
            if stat.S_ISREG((status := file.lstat()).st_mode):
                yield status


def _inode(file: os.stat_result) -> tuple[int, int]:
    return file.st_dev, file.st_ino


def reasons_to_spare(results: Results, lineage: Lineage, names: list[str]) -> dict[str, str]:
    """Returns why each protected artifact or run is kept. `names` are in the DAG's order."""
    # Also those that lie on another disk behind a link, and so are not among the names.
    homes = {*names, *map(own_folder, results.artifacts("train", "export"))}
    weights = {name for name in homes if holds_weights(results.folder(name))}
    trashed = filter(holds_weights, results.root.glob(f"{TRASH}/*/train/[!.]*/"))
    scored_runs = weights | {f"train/{run.name}" for run in trashed}
    trained = (artifact for artifact in results.artifacts() if own_folder(artifact) in weights)
    sources = lineage.with_upstream(trained)
    reasons: dict[str, str] = {}
    for name in names:
        folder, step = results.folder(name), find_step(name.partition("/")[0])
        scored = lineage.read_by(name) if step.holds_scores and results.is_finished(name) else set()
        if name in weights:
            reasons[name] = "weights"
        elif has_foreign_files(folder):
            reasons[name] = FOREIGN
        elif name.startswith("train/") or not set(_contents(folder)) - {RECEIPT}:
            continue
        elif _listed(folder) is None:
            reasons[name] = "damaged"  # or a newer robomill's
        elif scored and "model" in lineage.specs(name)[0].inputs:
            reasons[name] = "scores"  # of `robomill eval`, whose model may lie anywhere
        elif any(own_folder(a) in scored_runs or reasons.get(a) == "scores" for a in scored):
            reasons[name] = "scores"
        elif step.is_irreplaceable or (
            name in sources and step.is_evidence(lineage.specs(name)[0])
        ):
            reasons[name] = "irreplaceable"
    return reasons


def holds_weights(folder: Path) -> bool:
    """Returns whether an artifact or a run, in the trash or not, holds trained weights."""
    if folder.parent.name == "export":
        return bool(set(_contents(folder)) - {RECEIPT})
    if folder.parent.name != "train":
        return False
    untrained = folder / "steps-0" / CHECKPOINT
    checkpoints = Run(folder).checkpoints
    return checkpoints.is_symlink() or untrained.is_dir() or any(checkpoints.glob("[!.]*"))


def has_foreign_files(folder: Path) -> bool:
    """Returns whether the folder has files that robomill did not write."""
    if folder.parent.name == "train":
        run = Run(folder)
        own = [run.videos, run.tensorboard, run.attempts, run.diagnostics, run.compiled]
        names = {path.name for path in folder.iterdir()} - {path.name for path in own}
        names -= {CHECKPOINTS, METRICS, ORIGIN, "wandb"}
        return any(not re.fullmatch(f"{TARGET}|{_LEFTOVER}", name) for name in names)
    listed = _listed(folder)
    return listed is not None and not listed.issuperset(_contents(folder))


def _listed(folder: Path) -> set[str] | None:
    try:
        return {*read_manifest(folder).files, MANIFEST, RECEIPT}
    except (RobomillError, FileNotFoundError):
        return None


def _contents(folder: Path) -> Iterator[str]:
    for home, _, files in os.walk(folder):
        names = (Path(home, file).relative_to(folder).as_posix() for file in files)
        yield from (name for name in names if not re.fullmatch(_LEFTOVER, name))


def collect(
    results: Results, shown: list[Garbage], queued: Collection[str], *, trashed_weights: bool
) -> list[Garbage]:
    """Deletes the items of `shown` that are still garbage once locked, and returns them."""
    root = results.root
    wanted = {guard for item in shown for guard in guards(results, item.kind, root / item.path)}
    with lock(results.planner_file("gc"), holder="gc"), ExitStack() as throughout:
        with ExitStack() as briefly:
            planning = lock(results.planner_file("planning"), holder="Snakemake")
            no_planning, own, claims = briefly.enter_context(planning), set(), {}
            for guard in sorted(wanted):
                # The locks within a run are deleted along with it.
                locks = briefly if guard.parent.parent.name == "train" else throughout
                with suppress(HeldError):
                    if guard.parent.exists():
                        claims[guard] = locks.enter_context(lock(guard, wait=False))
                    own.add(guard)
            plans = running_plans(results)
            survey = GarbageFinder(
                results,
                queued,
                trashed_weights=trashed_weights,
                thin=any(item.kind == "checkpoint" for item in shown),
                is_held=lambda folder: folder not in own and (folder in wanted or is_held(folder)),
            )
            gone = {}
            for item in sorted(survey.garbage({i.path for i in shown}), key=_is_bulky):
                if _is_bulky(item) and running_plans(results) != plans:
                    break
                no_planning.require()
                for guard in claims.keys() & guards(results, item.kind, root / item.path):
                    claims[guard].require()
                gone[item] = _hide(item, root / item.path)
        for item, hidden in gone.items():
            _delete(item, hidden)
    return list(gone)


def _is_bulky(item: Garbage) -> bool:
    return item.kind != "record"


def _hide(item: Garbage, path: Path) -> Path:
    """Deletes a file, or renames a folder to a draft so that a kill cannot leave half of it."""
    if item.kind in ("cache", "checkpoint", "trash"):
        path = hide(path)
        flush(path.parent)
    elif item.kind != "draft":
        path.unlink()
    return path


def _delete(item: Garbage, path: Path) -> None:
    if item.kind == "draft":
        remove_draft(path)
    elif path.exists():
        shutil.rmtree(path)
    # The levels of folders that are its own.
    homes = {TRASH: 2} | {f"{home}/train": 1 for home in ("logs", "previews", INVOCATIONS)}
    levels = sum(count for home, count in homes.items() if item.path.startswith(f"{home}/"))
    for folder in path.parents[:levels]:
        with suppress(OSError):  # it is not empty
            folder.rmdir()
