"""Locks beside folders. The kernel frees them when their holder dies, however it dies."""

import fcntl
import os
import resource
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from robomill.errors import RobomillError

SPARE_FILES = 1024


class HeldError(RobomillError):
    """Another process is building or reading the folder."""


@contextmanager
def lock(
    folder: Path, *, shared: bool = False, wait: bool = True, holder: str | None = "job"
) -> Iterator[None]:
    """Hold `folder` alone to build or remove it, or `shared` to read it.

    `holder` is what one says to be waiting for; None is for waits too short to mention.
    """
    mode, path = fcntl.LOCK_SH if shared else fcntl.LOCK_EX, _lock_file(folder)
    while True:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+") as file:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise HeldError(f"{folder} is in use by a running job.") from None
                if holder:
                    print(f"Waiting for another {holder} that holds {folder}", flush=True)
                fcntl.flock(file, mode)
            # Its last holder may have deleted the file, or moved it to the trash with its run.
            if _is_at(file, path):
                yield
                return


@contextmanager
def lock_all(
    folders: Collection[Path], *, shared: bool = False, wait: bool = True
) -> Iterator[None]:
    allow_open_files(len(folders))
    with ExitStack() as locks:
        for folder in folders:
            locks.enter_context(lock(folder, shared=shared, wait=wait))
        yield


def allow_open_files(locks: int) -> None:
    """Each lock is an open file, and a large dataset has more shards than the usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = locks + SPARE_FILES
    if 0 <= soft < wanted:  # a negative limit is none
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def forget_lock(folder: Path) -> None:
    """The caller holds it alone, and does nothing more under it."""
    _lock_file(folder).unlink()


def is_being_built(folder: Path) -> bool:
    return _is_refused(folder, shared=True)


def is_held(folder: Path) -> bool:
    """Whether anyone builds or reads it."""
    return _is_refused(folder, shared=False)


def lockable_in(home: Path) -> list[Path]:
    """All that has a lock file there, whether or not it exists."""
    return [home / path.stem.removeprefix(".") for path in sorted(home.glob(".?*.lock"))]


def _is_refused(folder: Path, *, shared: bool) -> bool:
    if not _lock_file(folder).exists():
        return False
    try:
        with lock(folder, shared=shared, wait=False):
            return False
    except HeldError:
        return True


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def _is_at(file: IO[str], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
