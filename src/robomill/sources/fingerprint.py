"""Identifies files by their content, never by their path or time."""

import hashlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from robomill.artifacts.results import Results
from robomill.errors import SourceError, some
from robomill.sources.folders import in_threads
from robomill.sources.memo import Memo

VERSION = 1
"""Raised whenever the same file would get another fingerprint."""
VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
VIDEO_END_BYTES = 256 * 1024


def fingerprint(path: Path) -> str | None:
    """A hash of a whole file, or of a video's size, head and tail. None if it is missing."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if path.suffix.lower() not in VIDEO_SUFFIXES or size <= 2 * VIDEO_END_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]
            head = file.read(VIDEO_END_BYTES)
            file.seek(-VIDEO_END_BYTES, os.SEEK_END)
            return hashlib.sha256(b"%d:%b%b" % (size, head, file.read())).hexdigest()[:32]
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}.") from None


def fingerprints(results: Results, root: Path, names: Iterable[str]) -> dict[str, str | None]:
    """Fingerprints by name. A memo in the results spares reading files that nothing has touched."""
    memo = Memo(results.planner_folder, root, "fingerprints", VERSION)
    return memo.answers(names, partial(in_threads, lambda name: fingerprint(root / name)))


def require_unchanged(results: Results, root: Path, planned: dict[str, str | None]) -> None:
    """A job must not put other data under the id that was planned."""
    found = fingerprints(results, root, planned)
    changed = [name for name in planned if found[name] != planned[name]]
    if changed:
        raise SourceError(
            f"{root} changed after this job was planned: {some(changed)}. "
            "Run the same command again."
        )
