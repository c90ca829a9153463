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
def lock(folder: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold `folder` alone to build or remove it, or `shared` to read it."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _lock_file(folder).open("a+") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise HeldError(f"{folder} is in use by a running job.") from None
            print(f"Waiting for another job that holds {folder}", flush=True)
            fcntl.flock(file, mode)
        yield


@contextmanager
def lock_all(
    folders: Collection[Path], *, shared: bool = False, wait: bool = True
) -> Iterator[None]:
    """Each lock is an open file, and a large dataset has more shards than the usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = len(folders) + SPARE_FILES
    if 0 <= soft < wanted:  # a negative limit is none
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )
    with ExitStack() as locks:
        for folder in folders:
            locks.enter_context(lock(folder, shared=shared, wait=wait))
        yield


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
