"""Finds a results folder and its artifacts, whether they are finished, begun or gone."""

import os
import re
import shutil
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from robomill.artifacts.gc_roots import Lineage
from robomill.artifacts.integrity import UNREADABLE
from robomill.artifacts.links import experiments_using
from robomill.artifacts.locks import is_being_built
from robomill.artifacts.manifest import Manifest, read_manifest
from robomill.artifacts.registry import STEP_NAMES
from robomill.artifacts.results import Results, bytes_in
from robomill.artifacts.run import ExitStatus, Run, last_ending
from robomill.artifacts.spec import Spec, own_folder, reachable, target_length
from robomill.artifacts.tags import read_tags, tagged
from robomill.artifacts.trash import was_discarded
from robomill.config.base import parse, plain
from robomill.config.experiment import DEFAULT_RESULTS
from robomill.launch.queue import QueuedJob, queued_jobs
from robomill.launch.slurm import SlurmError
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import read_json
from robomill.utils.startup import collect_garbage_rarely

_SHARD = re.compile(r"\w+/(.*?)(\d{6,})-(\d{6,})-[0-9a-f]+")


def step_of(artifact: str) -> str:
    """Returns the step in an artifact's id."""
    return artifact.partition("/")[0]


def dag_order(artifact: str) -> tuple[int, str]:
    """Returns a key that sorts artifact ids in DAG order."""
    return STEP_NAMES.index(step_of(artifact)), artifact


@cache
def shard_of(artifact: str) -> tuple[str, range] | None:
    """Returns a shard's source prefix and range of episodes, or None if it is not a shard."""
    match = _SHARD.fullmatch(artifact)
    return (match[1], range(int(match[2]), int(match[3]) + 1)) if match else None


def overlap(first: str, second: str) -> bool:
    """Returns whether both are shards of one source, with an episode in common."""
    one, other = shard_of(first), shard_of(second)
    if not (one and other) or one[0] != other[0]:
        return False
    return max(one[1].start, other[1].start) < min(one[1].stop, other[1].stop)


class Catalog:
    """Answers queries about artifacts. Manifests are read once, and damaged ones do not raise."""

    def __init__(self, results: Results) -> None:
        collect_garbage_rarely()
        self.results = results
        self._manifests: dict[str, Manifest | None] = {}
        self._damages: dict[str, str | None] = {}

    @cached_property
    def begun(self) -> list[str]:
        """The artifacts that have a folder, and the runs with no target yet, in DAG order."""
        return sorted(self.with_bare_runs(list(self.results.artifacts())), key=dag_order)

    def with_bare_runs(self, artifacts: list[str]) -> list[str]:
        """Returns the artifacts, and the runs that have a folder but no target among them."""
        runs = {f"train/{path.name}" for path in self.results.root.glob("train/[!.]*/")}
        return [*dict.fromkeys(artifacts), *sorted(runs.difference(map(own_folder, artifacts)))]

    @cached_property
    def tags(self) -> dict[str, list[str]]:
        """The tags of each tagged training."""
        tags = defaultdict(list)
        for tag, target in read_tags(self.results).items():
            tags[target].append(tag)
        return dict(tags)

    @property
    def uses_slurm(self) -> bool:
        """Whether jobs have been submitted for these results, and Slurm can be asked here."""
        return self.results.planner_file("submitters").exists() and bool(shutil.which("squeue"))

    @cached_property
    def queue(self) -> dict[str, QueuedJob]:
        """The queued Slurm jobs, by artifact id, or none if Slurm is unused or fails."""
        try:
            return queued_jobs(self.results) if self.uses_slurm else {}
        except SlurmError as error:
            print(f"Warning: queued jobs are not shown. {error}", file=sys.stderr)
            return {}

    def find(self, name: str) -> str:
        """Resolves a name to an id, trying planned and deleted artifacts if no folder matches."""
        return choose_artifact(self.results, name, self.begun, list(self._spec_files))

    def manifest(self, artifact: str) -> Manifest | None:
        """Returns the artifact's manifest, or None if it is unfinished or damaged."""
        if artifact not in self._manifests:
            self._manifests[artifact] = None
            with suppress(*UNREADABLE):  # `damage` says why
                if self.results.is_finished(artifact):
                    self._manifests[artifact] = read_manifest(self.results.folder(artifact))
        return self._manifests[artifact]

    def spec(self, artifact: str) -> Spec | None:
        """Returns the spec that built the artifact, or else the last one planned for it."""
        if manifest := self.manifest(artifact):
            return manifest.spec
        for path in sorted(self._spec_files.get(artifact, []), key=os.path.getmtime, reverse=True):
            with suppress(*UNREADABLE):
                return parse(Spec, read_json(path))
        return None

    def damage(self, artifact: str) -> str | None:
        """Returns the error that a job reading the artifact would raise, if it is damaged."""
        if artifact not in self._damages:
            self._damages[artifact] = None
            try:
                if self.results.is_finished(artifact):
                    self.results.verify(artifact)
            except UNREADABLE as error:
                self._damages[artifact] = str(error)
        return self._damages[artifact]

    def state(self, artifact: str) -> str:
        """Returns the artifact's state, such as finished, running, failed or deleted."""
        folder = self.results.folder(artifact)
        if self.damage(artifact):
            return "damaged"
        if self.manifest(artifact):
            return "finished"
        if job := self.queue.get(artifact):
            return job.state
        if is_being_built(folder):
            return "running"
        if ending := self.ending(artifact):
            return "failed" if ending.is_failure else "unfinished"
        if folder.exists():
            return "unfinished"
        if self._was_built(artifact):
            return "deleted"
        return "unfinished" if self.log(artifact).exists() else "planned"

    def summary(self, artifact: str) -> dict[str, Any]:
        """Returns the artifact's row of `ls --json`."""
        manifest, job = self.manifest(artifact), self.queue.get(artifact)
        is_training = step_of(artifact) == "train" and not manifest
        saved = self.run(artifact).saved_steps() if is_training else []
        users, needers = self._users.get(artifact, []), self._needers.get(artifact, [])
        # A sweep's comparison needs all that its members do.
        told = {*users, *(name.partition("/")[0] for name in users + needers if "/" in name)}
        return {
            "id": artifact,
            "step": step_of(artifact),
            "state": self.state(artifact),
            "bytes": self._bytes(artifact),
            "finished": manifest and manifest.finished,
            "seconds": manifest and manifest.seconds,
            "experiments": users,
            "needed_by": [name for name in needers if name not in told],
            "tags": self.tags.get(artifact, []),
            "job": job and job.id,
            "saved_step": max(saved, default=None),
            "ending": plain(self.ending(artifact)) if is_training else None,
            "damage": self.damage(artifact),
        }

    def run(self, target: str) -> Run:
        """Returns the run that a training target belongs to."""
        return Run(self.results.folder(own_folder(target)))

    def log(self, artifact: str) -> Path:
        """Returns the log file that covers all attempts at the artifact."""
        return Path(f"{self.results.log(artifact)}.all")

    @cached_property
    def experiments(self) -> dict[str, list[str]]:
        """The ids that each experiment links, by its name."""
        linked = defaultdict(list)
        for artifact, names in self._users.items():
            for name in names:
                linked[name].append(artifact)
        return dict(sorted(linked.items()))

    def upstream(self, *artifacts: str) -> list[str]:
        """Returns all that the artifacts read or wait for, the nearest first."""
        return reachable(artifacts, lambda a: spec.upstream if (spec := self.spec(a)) else [])

    def downstream(self, artifact: str) -> list[str]:
        """Returns the finished artifacts that were made from this one, in DAG order."""
        made = set(reachable([artifact], lambda source: self._readers.get(source, [])))
        return [other for other in self.begun if other in made]

    @cached_property
    def _users(self) -> dict[str, list[str]]:
        return experiments_using(self.results)

    @cached_property
    def _needers(self) -> dict[str, list[str]]:
        needers = defaultdict(list)
        for name, linked in self.experiments.items():
            for artifact in self.upstream(*linked):
                needers[artifact].append(name)
        return needers

    @cached_property
    def _readers(self) -> dict[str, list[str]]:
        readers = defaultdict(list)
        for manifest in filter(None, map(self.manifest, self.begun)):
            for source in manifest.spec.upstream:
                readers[source].append(manifest.spec.id)
        return readers

    @cached_property
    def _spec_files(self) -> dict[str, list[Path]]:
        return Lineage(self.results).spec_files

    @cached_property
    def _last_targets(self) -> dict[str, str]:
        targets = [artifact for artifact in self.begun if artifact != own_folder(artifact)]
        by_length = sorted(targets, key=target_length)
        return {own_folder(target): target for target in by_length}

    def _bytes(self, artifact: str) -> int:
        """Returns its size. A run's shared files count with its longest target, so sizes add up."""
        run = own_folder(artifact)
        if self._last_targets.get(run) != artifact:
            return bytes_in(self.results.folder(artifact))
        lower = [a for a in self.begun if a.startswith(f"{run}/") and a != artifact]
        return bytes_in(self.results.folder(run)) - sum(map(self._bytes, lower))

    def ending(self, artifact: str) -> ExitStatus | None:
        """Returns how the last attempt at a training ended, if it said so and did not finish."""
        if step_of(artifact) != "train":
            return None
        try:
            ending = last_ending(self.run(artifact), target=artifact.rpartition("/")[2])
        except UNREADABLE:
            return None
        return None if ending and ending.cause == "finished" else ending

    def _was_built(self, artifact: str) -> bool:
        log = self.log(artifact)
        return (
            artifact in self._readers
            or was_discarded(self.results, artifact)
            or (log.exists() and f"Built {artifact} in".encode() in log.read_bytes())
        )


def open_results(word: str) -> Results:
    """Opens the folder that a `results=DIR` argument names, or the default one."""
    key, _, folder = (word or f"results={DEFAULT_RESULTS}").partition("=")
    if key != "results":
        raise RobomillError(f"{word!r}: name the folder as results=DIR.")
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise RobomillError(f"There is no folder {root.absolute()}. Name it as results=DIR.")
    return Results(root)


def split_results(words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the `results=DIR` arguments among the words, and the others."""
    places = [word for word in words if word.startswith("results=")]
    return places, [word for word in words if word not in places]


def find_artifact(results: Results, name: str) -> str:
    """Resolves a name to the id of an artifact that has a folder."""
    return choose_artifact(results, name, list(results.artifacts()))


def choose_artifact(results: Results, name: str, *pools: list[str]) -> str:
    """Resolves a tag, an id, a path, or a part of an id in the first pool that has such a part."""
    name = tagged(results, name) or name
    path = Path(name).resolve()
    named = {a for pool in pools for a in pool if a == name or a.endswith(f"/{path.name}")}
    exact = [a for a in named if a == name or results.folder(a).resolve() == path]
    fitting = ([artifact for artifact in pool if name in artifact] for pool in pools)
    matches = exact or next(filter(None, fitting), [])
    if len(matches) > 1:
        raise RobomillError(f"{name!r} fits {len(matches)} artifacts: {format_list(matches)}.")
    if not matches:
        raise RobomillError(f"{results.root} has no artifact {name!r}. `robomill ls` lists them.")
    return matches[0]
