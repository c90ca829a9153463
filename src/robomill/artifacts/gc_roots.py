"""Finds the artifacts that experiments, tags, running Snakemakes and queued jobs still need."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from robomill.artifacts.links import experiments_using
from robomill.artifacts.locks import is_held, lockable_in, looks_held
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.spec import FOLDER, HASH, TARGET, Spec, reachable
from robomill.artifacts.tags import read_tags
from robomill.config.base import parse
from robomill.utils.errors import RobomillError
from robomill.utils.files import read_json

_SPEC_FILE = re.compile(rf"({FOLDER})(?:\.({TARGET}))?\.{HASH}\.json")


class Lineage:
    """Looks up each artifact's inputs in its manifest, or in its spec files if it has none."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._specs: dict[str, list[Spec]] = {}

    @cached_property
    def spec_files(self) -> dict[str, list[Path]]:
        """The spec files by artifact id. An id has several if its unhashed keys have changed."""
        files = defaultdict(list)
        for path in sorted(self._results.root.glob("specs/*/*.json")):
            if match := _SPEC_FILE.fullmatch(path.name):
                files["/".join(filter(None, [path.parent.name, *match.groups()]))].append(path)
        return dict(files)

    def specs(self, artifact: str) -> list[Spec]:
        """Returns the artifact's readable specs."""
        if artifact not in self._specs:
            self._specs[artifact] = self._read(artifact)
        return self._specs[artifact]

    def read_by(self, artifact: str) -> set[str]:
        """Returns the ids of the artifact's direct inputs."""
        return {source for spec in self.specs(artifact) for source in spec.upstream}

    def with_upstream(self, artifacts: Iterable[str]) -> set[str]:
        """Returns the artifacts, and all that they depend on."""
        given = set(artifacts)
        return given.union(reachable(given, self.read_by))

    def _read(self, artifact: str) -> list[Spec]:
        with suppress(RobomillError, FileNotFoundError, NotADirectoryError):
            return [read_manifest(self._results.folder(artifact)).spec]
        specs = []
        for path in self.spec_files.get(artifact, []):
            with suppress(RobomillError, ValueError):
                specs.append(parse(Spec, read_json(path)))
        return specs


def needs(results: Results, lineage: Lineage, queued: Collection[str]) -> dict[str, str]:
    """Returns why each artifact is needed, by id, whether or not it exists yet."""
    running = [artifact for path in running_plans(results) for artifact in planned_in(path)]
    reasons: dict[str, str] = {}
    for reason, artifacts in (
        ("linked", experiments_using(results)),
        ("tagged", [a for a in read_tags(results).values() if results.folder(a).exists()]),
        ("running", running),
        ("queued", queued),
    ):
        reasons |= dict.fromkeys(lineage.with_upstream(artifacts), reason)
    for artifact in reasons:
        is_known = results.is_finished(artifact) or artifact in lineage.spec_files
        if is_known and not lineage.specs(artifact):
            raise RobomillError(
                f"Nothing was deleted, since what {artifact} reads is unknown: its manifest and "
                "specs are damaged, or from a newer robomill. Upgrade, or run its experiment again."
            )
    return reasons


def planned_by_running(results: Results) -> list[str]:
    """Guesses without waiting which artifacts running Snakemakes have planned."""
    planned = []
    for job_list in running_plans(results, looks_held):
        with suppress(RobomillError):  # it is only now being written
            planned += planned_in(job_list)
    return planned


def running_plans(results: Results, is_held: Callable[[Path], bool] = is_held) -> list[Path]:
    """Returns the job lists of running Snakemakes, which hold no other lock between jobs."""
    held = filter(is_held, lockable_in(results.planner_file("running")))
    return [results.planner_file(f"jobs/{plan.name}.json") for plan in held]


def planned_in(job_list: Path) -> list[str]:
    """Returns the artifact ids in a job list."""
    try:
        return list(read_json(job_list)["specs"])
    except (OSError, ValueError, KeyError, TypeError):
        raise RobomillError(
            f"{job_list} cannot be read, so wait for the Snakemake that wrote it to end."
        ) from None
