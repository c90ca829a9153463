"""Runs one spec, so that each artifact is built once and appears atomically."""

import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from robomill.artifacts.integrity import DamagedError, damaged, mended_by
from robomill.artifacts.locks import lock, lock_all, require_locks
from robomill.artifacts.manifest import MANIFEST, read_manifest, write_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.spec import HASH_DIGITS, Spec, digest_bytes
from robomill.artifacts.trash import TRASH, clear_place
from robomill.config.base import parse
from robomill.utils.errors import ConfigError, NewerFormatError, RobomillError
from robomill.utils.files import BrokenJsonError, fresh_draft, publish, read_json, remove_drafts

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """Gives a step its settings, its inputs' folders and the folder to write to."""

    spec_file: Path
    spec: Spec
    results: Results
    out: Path
    copies: Path | None = None
    """Holds links, by id, to the inputs that have a copy on the node's disk."""

    @classmethod
    def read(cls, spec_file: Path) -> "Job":
        """Reads a job from its spec file."""
        try:
            spec = parse(Spec, read_json(spec_file))
        except NewerFormatError:
            raise
        except (BrokenJsonError, ConfigError) as error:
            finding = damaged(spec_file, error)
            raise RobomillError(f"{finding}\n{mended_by('rm', spec_file.absolute())}") from None
        results = Results.holding(spec_file)
        return cls(spec_file, spec, results, results.folder(spec.id))

    def settings(self, kind: type[T]) -> T:
        """Returns the spec's config as the step's dataclass of settings."""
        return parse(kind, self.spec.config)

    def config(self, key: str, kind: type[T]) -> T:
        """Returns one setting. It also serves for a spec that an earlier release wrote."""
        return parse(kind, self.spec.config[key])

    def optional(self, key: str, kind: type[T]) -> T | None:
        """Returns one setting, or None if it is null."""
        return None if self.spec.config[key] is None else self.config(key, kind)

    def has(self, role: str) -> bool:
        """Returns whether the job has an input in this role."""
        return role in self.spec.inputs

    def inputs(self, role: str) -> list[Path]:
        """Returns the folders of the inputs in this role, preferring copies on the node's disk."""
        return [self._nearest(artifact) for artifact in self.spec.inputs.get(role, [])]

    def input(self, role: str) -> Path:
        """Returns the folder of the only input in this role."""
        (folder,) = self.inputs(role)
        return folder

    def optional_input(self, role: str) -> Path | None:
        """Returns the folder of the only input in this role, or None if there is none."""
        return self.input(role) if self.has(role) else None

    def require_inputs(self, *roles: str) -> None:
        """Raises unless the inputs in these roles are still there, and undamaged."""
        for artifact in (a for role in roles for a in self.spec.inputs.get(role, [])):
            if not self.results.is_finished(artifact):
                raise RobomillError(f"its input {artifact} has been deleted.")
            self.results.verify(artifact)

    @property
    def threads(self) -> int:
        """The cores that Snakemake granted."""
        return int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)

    def _nearest(self, artifact: str) -> Path:
        if self.copies and (self.copies / artifact).exists():
            return self.copies / artifact
        return self.results.folder(artifact)


def execute(job: Job, build: Callable[[Job], None], *, in_place: bool = False) -> None:
    """Builds the job's artifact unless it is finished, and writes its receipt."""
    results, artifact = job.results, job.spec.id
    if not results.is_finished(artifact):
        with lock(job.out):
            if not results.is_finished(artifact):
                _build(job, build, in_place)
    results.settle_receipt(artifact)


def _build(job: Job, build: Callable[[Job], None], in_place: bool) -> None:
    started = time.monotonic()
    _require_sound_spec(job)
    with lock_all([job.results.folder(artifact) for artifact in job.spec.upstream], shared=True):
        read_whole = _inputs_read_whole(job.spec)
        for artifact in job.spec.upstream:
            job.results.verify(artifact, content=artifact in read_whole)
        if in_place:
            job.out.mkdir(parents=True, exist_ok=True)
            build(job)
            require_locks()
            write_manifest(job.out, job.spec, started)
            return
        remove_drafts(job.out, require_locks)
        draft = fresh_draft(job.out)
        try:
            build(Job(job.spec_file, job.spec, job.results, draft))
            write_manifest(draft, job.spec, started)
            if job.spec.step == "fetch":
                _require_sound_links(job, draft)
            require_locks()
            clear_place(job.results, job.spec.id)
            publish(draft, job.out, require_locks)
        except DamagedError as error:
            for target in job.spec.inputs.get("train", []):  # its weights are checked as they load
                run = job.results.folder(target).parent
                if error.path.resolve().is_relative_to(run.resolve()):
                    raise job.results.with_products(error, target) from None
            raise
        except Exception:
            require_locks()  # report a lost lock as the cause, if another job took the draft
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _require_sound_spec(job: Job) -> None:
    """Checks the spec against the hash in its file's name."""
    named = re.search(rf"\.([0-9a-f]{{{HASH_DIGITS}}})\.json$", job.spec_file.name)
    if named and named[1] != digest_bytes(job.spec.as_json()):
        raise RobomillError(
            f"{job.spec_file} has changed since it was written.\n"
            + mended_by("rm", job.spec_file.absolute())
        )


def _inputs_read_whole(spec: Spec) -> set[str]:
    """Lists the inputs whose checksums are verified before the job starts.

    A job may be given every shard of a dataset and read little of each. So staged tables are
    checked as they are read, like the items of arrays, and source videos are not hashed. Of
    recorded rollouts, a shard checks its own files.
    """
    inputs = (ids for role, ids in spec.inputs.items() if role != "videos")
    read = {artifact for ids in inputs for artifact in ids if not artifact.startswith("stage/")}
    return read - {own for own in spec.inputs.get("source", []) if own.startswith("rollouts/")}


def _require_sound_links(job: Job, draft: Path) -> None:
    """Stops a repeated fetch from linking the same damaged file from its download cache again."""
    fetched, earlier = read_manifest(draft).crc32c, {}
    for manifest in job.results.root.glob(f"{TRASH}/*/{job.spec.id}/{MANIFEST}"):
        with suppress(DamagedError):
            earlier[manifest.parent] = read_manifest(manifest.parent).crc32c
    for folder, listed in earlier.items():
        for name in (name for name in listed if fetched.get(name, listed[name]) != listed[name]):
            if (folder / name).exists() and (folder / name).samefile(draft / name):
                from huggingface_hub.constants import HF_HUB_CACHE  # slow to import

                cache = job.results.downloads if "location" in job.spec.config else HF_HUB_CACHE
                raise RobomillError(
                    f"{name} of {job.spec.id} is also damaged in {cache}, from where it is linked."
                    f"\n{mended_by('find', cache, '-samefile', folder / name, '-delete')}"
                )
