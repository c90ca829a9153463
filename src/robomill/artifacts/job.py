"""Running one spec: each artifact is built once, and appears whole or not at all."""

import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from robomill.artifacts.locks import lock, lock_all
from robomill.artifacts.manifest import write_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.spec import Spec
from robomill.config.base import parse
from robomill.files import fresh_draft, publish, read_json

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """What a step sees: its config, its inputs' folders and the folder to fill."""

    spec_file: Path
    spec: Spec
    results: Results
    out: Path
    copies: Path | None = None
    """Holds links, by id, to the inputs that have a copy on the node's disk."""

    @classmethod
    def read(cls, spec_file: Path) -> "Job":
        spec = parse(Spec, read_json(spec_file))
        results = Results.holding(spec_file)
        return cls(spec_file, spec, results, results.folder(spec.id))

    def config(self, key: str, kind: type[T]) -> T:
        return parse(kind, self.spec.config[key])

    def optional(self, key: str, kind: type[T]) -> T | None:
        return None if self.spec.config[key] is None else self.config(key, kind)

    def has(self, role: str) -> bool:
        return role in self.spec.inputs

    def inputs(self, role: str) -> list[Path]:
        return [self._nearest(artifact) for artifact in self.spec.inputs.get(role, [])]

    def input(self, role: str) -> Path:
        (folder,) = self.inputs(role)
        return folder

    def optional_input(self, role: str) -> Path | None:
        return self.input(role) if self.has(role) else None

    @property
    def threads(self) -> int:
        """The cores that Snakemake granted."""
        return int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)

    def _nearest(self, artifact: str) -> Path:
        if self.copies and (self.copies / artifact).exists():
            return self.copies / artifact
        return self.results.folder(artifact)


def execute(job: Job, build: Callable[[Job], None], *, in_place: bool = False) -> None:
    """Build the job's artifact unless it is there, and write its receipt."""
    results, artifact = job.results, job.spec.id
    if not results.is_finished(artifact):
        with lock(job.out):
            if not results.is_finished(artifact):
                _build(job, build, in_place)
    results.settle_receipt(artifact)


def _build(job: Job, build: Callable[[Job], None], in_place: bool) -> None:
    started = time.monotonic()
    with lock_all([job.results.folder(artifact) for artifact in job.spec.upstream], shared=True):
        for artifact in job.spec.upstream:
            job.results.verify(artifact)
        if in_place:
            job.out.mkdir(parents=True, exist_ok=True)
            build(job)
            write_manifest(job.out, job.spec, started)
            return
        draft = fresh_draft(job.out)
        try:
            build(Job(job.spec_file, job.spec, job.results, draft))
            write_manifest(draft, job.spec, started)
            if any(job.out.glob("*")):  # what is left of an artifact that lost its manifest
                shutil.rmtree(job.out)
            publish(draft, job.out)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
