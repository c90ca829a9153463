"""Provides file operations that a kill at any moment cannot leave half done."""

import errno
import glob
import json
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from robomill.utils.errors import RobomillError

CHECKSUMS = "checksums.json"
"""The file in which a checkpoint or an export lists the checksums of its other files."""
DRAFT_SUFFIX = r"(?:\.[0-9a-f]{16})?\.draft"
_diversions: list[Path] = []
_JSON_END = b"\n}\n"


class BrokenJsonError(RobomillError, ValueError):
    """A JSON file is truncated or invalid."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path} cannot be read: {self.reason}"


def read_json(path: Path) -> Any:
    """Parses a JSON file. Raises a BrokenJsonError if it is truncated or invalid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise BrokenJsonError(path, f"it is cut short, or no JSON ({error}).") from None


def is_whole_json(path: Path) -> bool:
    """Returns whether a file ends as an indented JSON object does. It reads only the end."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - len(_JSON_END), 0))
            return file.read() == _JSON_END
    except FileNotFoundError:
        return False


def write_json(path: Path, value: Any) -> None:
    """Writes indented JSON atomically. NaN and infinity are refused."""
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_text(path: Path, text: str, check: Callable[[], None] = lambda: None) -> None:
    """Writes UTF-8 text atomically, as `write_bytes` does."""
    write_bytes(path, text.encode(), check)


def write_bytes(path: Path, content: bytes, check: Callable[[], None] = lambda: None) -> None:
    """Replaces the file atomically. `check` is called just before, and may raise to prevent it."""
    path = writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _unique_draft(path)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # a failed write names no file
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    check()
    draft.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, which then replaces `path`, or is deleted on an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _unique_draft(path)
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def unless_read_only() -> Iterator[None]:
    """Ignores permission and read-only errors, for writes that only save later commands work."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise


@contextmanager
def writing_elsewhere() -> Iterator[None]:
    """Diverts this process's `write_bytes` to a temporary folder, for a command that only looks."""
    with tempfile.TemporaryDirectory(prefix="robomill-") as folder:
        _diversions.append(Path(folder))
        try:
            yield
        finally:
            _diversions.pop()


def writable(path: Path) -> Path:
    """Returns `path`, or within `writing_elsewhere` the path that is written in its place."""
    if not _diversions or path.is_relative_to(_diversions[-1]):
        return path
    return _diversions[-1].joinpath(*path.resolve().parts[1:])


def cache_file(path: Path) -> Path:
    """Returns where a cache's file is read from: `path` if it exists, or where it is written."""
    return writable(path) if _diversions and not path.exists() else path


def write_link(path: Path, target: Path) -> None:
    """Atomically links `path` to `target`. The link is relative, so the tree can be moved."""
    relative = Path(os.path.relpath(target, path.parent))
    if path.is_symlink() and path.readlink() == relative:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _unique_draft(path)
    draft.symlink_to(relative)
    draft.replace(path)


def fresh_draft(folder: Path) -> Path:
    """Makes an empty hidden folder beside `folder`, with a new name, to fill and `publish`."""
    draft = _draft_folder(folder)
    draft.mkdir(parents=True)
    return draft


def drafted(draft: Path) -> Path:
    """Returns the folder that a draft will be published as."""
    return draft.with_name(re.sub(rf"^\.|{DRAFT_SUFFIX}$", "", draft.name))


def remove_drafts(folder: Path, check: Callable[[], None]) -> None:
    """Deletes what earlier builders of `folder` left. `check` raises unless it is still locked."""
    alike = folder.parent.glob(f".{glob.escape(folder.name)}*.draft")
    drafts = [draft for draft in alike if drafted(draft) == folder]
    check()  # after listing, or the drafts might belong to the lock's next holder
    for draft in drafts:
        remove_draft(draft)


def remove_draft(draft: Path) -> None:
    """Deletes a draft, after renaming it so that a stalled builder cannot publish the remains."""
    with suppress(FileNotFoundError):
        # What a builder that still runs adds meanwhile stays for `robomill gc`.
        shutil.rmtree(draft.rename(_draft_folder(drafted(draft))), ignore_errors=True)


def publish(draft: Path, folder: Path, check: Callable[[], None] = lambda: None) -> None:
    """Puts a filled draft in place, whole even after a power cut, and as readable as a new file.

    `check` is called just before, and may raise to prevent it.
    """
    for path in [*draft.rglob("*"), draft]:
        follow_umask(path, like=draft)
        flush(path)
    check()
    draft.replace(folder)


def follow_umask(path: Path, like: Path) -> None:
    """Gives a private file the mode of a new one in the folder `like`, which this process made.

    safetensors writes through a temporary file, which only its owner can read under any umask.
    """
    status = path.lstat()
    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and not status.st_mode & 0o077:
        with suppress(PermissionError):  # some file systems have no modes
            path.chmod(like.stat().st_mode & 0o666)


def flush(path: Path) -> None:
    """Syncs a file or folder to disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(folder: Path) -> None:
    """Deletes a folder. It is hidden first, so a half-deleted one never shows under its name."""
    shutil.rmtree(hide(folder))


def hide(folder: Path) -> Path:
    """Renames a folder to a hidden draft, and returns the new path."""
    return folder.replace(_draft_folder(folder))


def timestamp() -> str:
    """Returns the current UTC time as a file name that sorts chronologically."""
    return datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")


def share(source: Path, destination: Path) -> None:
    """Hard-links a file that never changes, or copies it.

    It is copied across file systems, and if some who may read the new folder could not read it.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    file, home = source.stat(), destination.parent.stat()
    lacking = home.st_mode & ~file.st_mode & (stat.S_IRGRP | stat.S_IROTH)
    is_other_groups = home.st_mode & stat.S_IRGRP and file.st_gid != home.st_gid
    if not lacking and (file.st_mode & stat.S_IROTH or not is_other_groups):
        with suppress(OSError):
            destination.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, destination)


def is_leftover(path: Path) -> bool:
    """Returns whether `path` is named like the temporary file or link of an interrupted write."""
    return bool(re.fullmatch(r"\..+\.[0-9a-f]{32}", path.name))


def _unique_draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def _draft_folder(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.{os.urandom(8).hex()}.draft")
