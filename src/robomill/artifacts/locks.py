"""Locks beside folders. The kernel frees them when their holder dies, however it dies."""

import fcntl
import resource
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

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
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _lock_file(folder).open("a+") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise HeldError(f"{folder} is in use by a running job.") from None
            if holder:
                print(f"Waiting for another {holder} that holds {folder}", flush=True)
            fcntl.flock(file, mode)
        yield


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
    """Only safe while nobody else can be about to take it."""
    _lock_file(folder).unlink()


def is_being_built(folder: Path) -> bool:
    if not _lock_file(folder).exists():
        return False
    try:
        with lock(folder, shared=True, wait=False):
            return False
    except HeldError:
        return True


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")
