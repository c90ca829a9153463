"""Identifies files by their content, and caches what was read from a file until it changes."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from robomill.artifacts.results import Results
from robomill.artifacts.spec import digest
from robomill.data.io.folders import in_threads, require_utf8
from robomill.utils.errors import EpisodeError, SourceError, format_list
from robomill.utils.files import cache_file, unless_read_only, write_bytes

T = TypeVar("T")
VERSION = 1
"""Increase this whenever the same file would get a different fingerprint."""
VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
VIDEO_END_BYTES = 256 * 1024
FORMAT = 1
SCHEMA = pa.schema([(column, pa.string()) for column in ("name", "state", "answer")])
Read = Callable[[list[str]], Iterable[str | None]]
"""A function that returns an answer for each named file. An answer of None is not cached."""


def fingerprint(path: Path) -> str | None:
    """Hashes a whole file, or a large video's size, head and tail.

    Returns None if it is missing.
    """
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


def is_sampled(path: Path) -> bool:
    """Returns whether the file's fingerprint leaves out its middle."""
    return path.suffix.lower() in VIDEO_SUFFIXES and path.stat().st_size > 2 * VIDEO_END_BYTES


def fingerprints(results: Results, root: Path, names: Iterable[str]) -> dict[str, str | None]:
    """Returns each file's fingerprint by name. Unchanged files are answered from a cache."""
    memo = Memo(results.planner_folder, root, "fingerprints", VERSION)
    return memo.answers(names, partial(in_threads, lambda name: fingerprint(root / name)))


def require_unchanged(results: Results, root: Path, planned: dict[str, str | None]) -> None:
    """Raises if a file changed since planning, so that no other data gets the planned id."""
    found = fingerprints(results, root, planned)
    changed = [name for name in planned if found[name] != planned[name]]
    if changed:
        raise changed_since_planning(root, changed)


class PlannedFiles:
    """Guards source files that a job reads for hours, so that it only sees their planned content.

    A read costs two calls of `stat`. A file is fingerprinted again only if it was touched.
    """

    def __init__(self, results: Results, root: Path, planned: dict[str, str | None]) -> None:
        self._root = root
        self._planned = planned
        self._names = {root / name: name for name in planned}
        # Before the check, so that a file that changes meanwhile is checked again.
        self._states = dict(zip(planned, in_threads(self._state, list(planned)), strict=True))
        require_unchanged(results, root, planned)

    def read(self, path: Path, read: Callable[[], T]) -> T:
        """Returns what `read` gives, once it has run while `path` had its planned content."""
        if (name := self._names.get(path)) is None:
            return read()
        while True:
            state = self._verify(name)
            try:
                result = read()
            except EpisodeError:
                self._verify(name)  # a replaced file is the better explanation
                raise
            if self._state(name) == state:
                return result

    def _verify(self, name: str) -> str | None:
        if (state := self._state(name)) != self._states[name]:
            if fingerprint(self._root / name) != self._planned[name]:
                raise changed_since_planning(self._root, [name])
            self._states[name] = state
        return state

    def _state(self, name: str) -> str | None:
        return file_state(str(self._root), name)


def changed_since_planning(root: Path, names: list[str]) -> SourceError:
    """Builds the error for source files that changed after a job was planned."""
    return SourceError(
        f"{root} changed after this job was planned: {format_list(names)}. Run the same command "
        "again."
    )


class Memo:
    """Caches one string for each file of a dataset, until that file changes.

    The cache is a Parquet table, since each shard's job picks its few files out of the whole
    dataset's. It is replaced whole. If it is damaged, or another process overwrites it, the only
    cost is that files are read again.
    """

    def __init__(self, home: Path | None, root: Path, question: str, version: int) -> None:
        """Selects the cache named `question` under `home`. With no `home`, nothing is cached.

        `version` must increase whenever the same file would give a different answer.
        """
        self._root = str(root)
        self._path = home and home / question / f"{digest([FORMAT, version, self._root])}.parquet"

    def answers(self, names: Iterable[str], read: Read) -> dict[str, str | None]:
        """Returns each file's answer, and calls `read` only on the new or changed files."""
        wanted = list(dict.fromkeys(names))
        for name in filterfalse(str.isascii, wanted) if self._root.isascii() else wanted:
            require_utf8(f"{self._root}/{name}")
        if not self._path:
            return dict(zip(wanted, read(wanted), strict=True))
        # Taken before reading, so that a file that changes meanwhile is read again next time.
        states = in_threads(partial(file_state, self._root), wanted)
        table = _load(cache_file(self._path))
        known = _still_valid(table, wanted, states)
        unknown = {n: s for n, s, own in zip(wanted, states, known, strict=True) if own is None}
        found = dict(zip(unknown, read(list(unknown)), strict=True))
        if new := {name: answer for name, answer in found.items() if answer and unknown[name]}:
            _store(self._path, table, new, unknown)
        answers = dict(zip(wanted, known, strict=True))
        answers.update(found)
        return answers


def file_state(root: str, name: str) -> str | None:
    """Returns a string that changes when the file is written or replaced.

    None means that the file is missing or inaccessible.
    """
    try:
        status = os.stat(f"{root}/{name}" if name != "." else root)  # noqa: PTH116 (faster)
    except OSError:
        return None
    # Tools restore a file's mtime, but nothing can restore its ctime.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _load(path: Path) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True)
        return file.read(use_threads=False).cast(SCHEMA)
    except (OSError, ValueError, pa.ArrowException):
        return SCHEMA.empty_table()


def _still_valid(table: pa.Table, names: list[str], states: list[str | None]) -> list[str | None]:
    """Returns each file's cached answer, or None if there is none for its present state."""
    rows = table.take(pc.index_in(pa.array(names, pa.string()), table["name"].combine_chunks()))
    is_unchanged = pc.equal(rows["state"], pa.array(states, pa.string()))
    return pc.if_else(is_unchanged, rows["answer"], None).to_pylist()


def _store(
    path: Path, table: pa.Table, answers: Mapping[str, str], states: Mapping[str, str | None]
) -> None:
    names = list(answers)
    new = pa.table([names, [states[n] for n in names], list(answers.values())], schema=SCHEMA)
    table = pa.concat_tables([table.filter(pc.invert(_is_among(table, names))), new])
    content = pa.BufferOutputStream()
    pq.write_table(table, content, use_dictionary=False, write_page_checksum=True)
    with unless_read_only():
        write_bytes(path, content.getvalue().to_pybytes())


def _is_among(table: pa.Table, names: list[str]) -> pa.ChunkedArray:
    return pc.is_in(table["name"], pa.array(names, pa.string()))
