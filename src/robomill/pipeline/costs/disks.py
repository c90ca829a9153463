"""Finds the disks that a plan writes to. A step's or a run's folder may be a link to another."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from robomill.artifacts.results import Results, bytes_in
from robomill.artifacts.run import Run
from robomill.artifacts.spec import own_folder


class Disk(NamedTuple):
    """Describes a file system, and the artifacts that will lie on it."""

    folder: Path
    free: int | None
    """The bytes that jobs can fill, or None if the file system tells no size."""
    artifacts: list[str]


def disks_of(results: Results, artifacts: Iterable[str]) -> list[Disk]:
    """Groups artifacts by their disk. That of the results folder comes first."""
    by_home: dict[Path, list[str]] = defaultdict(list, {results.root: []})
    for artifact in artifacts:
        step = artifact.partition("/")[0]
        run = Run(results.folder(own_folder(artifact))) if step == "train" else None
        by_home[run.checkpoints if run else results.root / step].append(artifact)
    by_device = defaultdict(list)
    for home in by_home:
        by_device[_device(_existing(home))].append(home)
    disks: list[Disk] = []
    for homes in by_device.values():
        folder = _existing(homes[0])
        usage = shutil.disk_usage(folder)
        # A training begins by deleting the checkpoint that a kill has left half written.
        drafts = sum(bytes_in(draft) for home in homes for draft in home.glob(".step-*.draft"))
        free = usage.free + drafts if usage.total else None
        own = [artifact for home in homes for artifact in by_home[home]]
        disks.append(Disk(folder if disks else results.root, free, own))
    return disks


def _existing(folder: Path) -> Path:
    """Returns the nearest folder that exists, with its links resolved."""
    folder = folder.resolve()
    return next(own for own in [folder, *folder.parents] if own.exists())


def _device(folder: Path) -> int:
    return folder.stat().st_dev
