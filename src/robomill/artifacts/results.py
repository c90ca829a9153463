"""The layout of a results folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from robomill.artifacts.integrity import DamagedError, file_checksum, require_checksum
from robomill.artifacts.manifest import MANIFEST, RECEIPT, read_manifest
from robomill.artifacts.registry import STEP_NAMES
from robomill.artifacts.run import CHECKPOINT, verify_checkpoint
from robomill.artifacts.spec import Spec, digest, digest_bytes
from robomill.config.base import plain
from robomill.config.export import CARD
from robomill.utils.errors import RobomillError
from robomill.utils.files import (
    cache_file,
    is_whole_json,
    unless_read_only,
    write_bytes,
    write_json,
)


@dataclass(frozen=True)
class Results:
    """Locates the artifacts, specs, logs and caches in a results folder."""

    root: Path

    @classmethod
    def holding(cls, spec_file: Path) -> "Results":
        """Returns the results folder around a spec file. Specs hold no path, so it can be moved."""
        return cls(spec_file.absolute().parents[2])

    def folder(self, artifact: str) -> Path:
        """Returns an artifact's folder."""
        return self.root / artifact

    def receipt(self, artifact: str) -> Path:
        """Returns an artifact's `done.json`, the output file that Snakemake tracks."""
        return self.root / artifact / RECEIPT

    def log(self, artifact: str) -> Path:
        """Returns the log file of an artifact's job."""
        return self.root / "logs" / f"{artifact}.log"

    def experiment(self, name: str) -> Path:
        """Returns an experiment's folder of links."""
        return self.root / "experiments" / name

    @property
    def planner_folder(self) -> Path:
        """The folder in which the planner caches what it knows between runs."""
        return self.root / "planner"

    def planner_file(self, name: str) -> Path:
        """Returns the path of a file in the planner's folder."""
        return self.planner_folder / name

    def pin(self, asked: object) -> Path:
        """Returns the file that pins the Hub's or S3's answer to the request `asked`."""
        return cache_file(self.planner_file(f"revisions/{digest(plain(asked))}.json"))

    @property
    def downloads(self) -> Path:
        """The files of remote datasets. Fetch artifacts hold hard links to them."""
        return self.root / "fetch/.downloads"

    def is_finished(self, artifact: str) -> bool:
        """Returns whether the artifact has a manifest."""
        return (self.root / artifact / MANIFEST).exists()

    def artifacts(self, *steps: str) -> Iterator[str]:
        """Yields the ids of these steps' artifacts, or of all, finished or not, in DAG order."""
        for step in steps or STEP_NAMES:
            pattern = "[!.]*/[!.]*s-[0-9]*/" if step == "train" else "[!.]*/"  # steps-N, epochs-N
            for folder in sorted((self.root / step).glob(pattern)):
                yield folder.relative_to(self.root).as_posix()

    def spec_file(self, spec: Spec) -> Path:
        """Returns a spec's path. It is named by content, so no edit can reach a queued job."""
        name = spec.id.partition("/")[2].replace("/", ".")
        return self.root / "specs" / spec.step / f"{name}.{digest_bytes(spec.as_json())}.json"

    def write_spec(self, spec: Spec, path: Path | None = None) -> Path:
        """Writes a spec's file unless it is there, and returns `path`, which is its `spec_file`."""
        path = path or self.spec_file(spec)
        if not is_whole_json(path):
            write_bytes(path, spec.as_json(indent=1) + b"\n")
        return path

    def settle_receipt(self, artifact: str) -> bool:
        """Makes the receipt agree with the manifest, and returns whether it is finished."""
        receipt = self.receipt(artifact)
        # In this order: a job that finishes meanwhile writes its manifest before its receipt.
        has_receipt, finished = receipt.exists(), self.is_finished(artifact)
        with unless_read_only():
            if finished and not has_receipt:
                write_json(receipt, {"id": artifact})
            elif has_receipt and not finished:
                receipt.unlink(missing_ok=True)
        return finished

    def verify(self, artifact: str, *, content: bool = False) -> None:
        """Raises unless the artifact is finished, and its files and checkpoint are complete.

        With `content`, the files that have a checksum in the manifest are read and checked too.
        """
        folder = self.folder(artifact)
        if not self.is_finished(artifact):
            raise RobomillError(f"{folder} is missing. Run the same command again to rebuild it.")
        if not artifact.startswith("train/"):
            verify_files(folder, content=content)
            return
        try:
            verify_files(folder, content=content)
            verify_checkpoint(folder / CHECKPOINT)
        except DamagedError as error:
            raise self.with_products(error, artifact) from None

    def with_products(self, error: DamagedError, target: str) -> DamagedError:
        """Extends the command that rebuilds a damaged run to the artifacts made from it.

        While those exist nothing asks for the run, and retraining on GPUs gives other weights.
        """
        return DamagedError(error.finding, error.path, self._products(target))

    def _products(self, target: str) -> list[str]:
        """The scores, exports and pages of a training's target."""
        steps, found = STEP_NAMES, [target]
        for artifact in filter(
            self.is_finished, self.artifacts(*steps[steps.index("train") + 1 :])
        ):
            with suppress(RobomillError):  # a damaged one is reported separately
                if set(found).intersection(read_manifest(self.folder(artifact)).spec.upstream):
                    found.append(artifact)
        return found[1:]


def verify_files(folder: Path, *, content: bool) -> None:
    """Checks the sizes of an artifact's files, and with `content` their checksums."""
    manifest = read_manifest(folder)
    for name, size in manifest.files.items():
        if (manifest.spec.step, name) == ("export", CARD):  # its owner may edit the model card
            continue
        path = folder / name
        if not path.exists() or path.stat().st_size != size:
            raise DamagedError(
                f"{path} is missing or not the {size} bytes that were written.", path
            )
        if content and name in manifest.crc32c:
            require_checksum(path, file_checksum(path), manifest.crc32c[name])


def bytes_in(folder: Path) -> int:
    """Adds up the sizes of a folder's files. Hard links count once, and no symlink is followed."""
    return sum(dict(_sizes_by_inode(folder)).values())


def _sizes_by_inode(folder: Path) -> Iterator[tuple[int, int]]:
    with suppress(OSError), os.scandir(folder) as entries:  # it is gone, or not ours to read
        for entry in entries:
            with suppress(FileNotFoundError):  # a running job has just pruned it
                if not entry.is_dir():
                    status = entry.stat(follow_symlinks=False)
                    yield status.st_ino, status.st_size
                elif not entry.is_symlink():
                    yield from _sizes_by_inode(Path(entry))
