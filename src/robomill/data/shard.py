"""A shard: the episodes of a source that one job reads. Importing it loads no dataset reader."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field
from pathlib import Path
from typing import Annotated

from robomill.artifacts.integrity import file_checksum, require_checksum
from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.config.base import DATASET_PLACE, REPEATED, code_version, section, unhashed, user_key
from robomill.config.data import MAIN, Reading
from robomill.config.samples import Streams
from robomill.data.reader import Entry, Reader
from robomill.utils.errors import SourceError

SOURCE = "<source>"
"""Stands in a user key for `dataset`, or for `dataset.others.NAME` in a further source's shard."""


@section
class Shard:
    """The episodes that one job reads from a source, with all that it needs to open them."""

    root: Annotated[str | None, DATASET_PLACE] = unhashed(None)
    """The dataset's local path, or None if another step downloads or records the files."""
    fetched_as: Annotated[str, REPEATED] = unhashed("")
    """The dataset's root within that step's artifact, if `root` is None."""
    reader: Annotated[str, user_key(f"{SOURCE}.format")]
    reader_version: Annotated[int, code_version("the reader's version")]
    streams: Annotated[Streams, user_key(SOURCE)]
    reading: Annotated[Reading, user_key(SOURCE)] = field(default_factory=Reading)
    dataset: str = MAIN
    first_id: int = 0
    """An offset that is added to the source's own ids, which `episodes` and `entries` hold."""
    staged_as: Annotated[list[str], REPEATED]
    """The first source's name for each of `streams.staged_columns`."""
    episodes: list[int]
    entries: list[Entry] = field(default_factory=list)
    """The episodes' entries. It is empty for a source that is yet to be recorded."""
    fingerprints: dict[str, str | None] = field(default_factory=dict)

    @property
    def files(self) -> list[str]:
        """The files of all entries, relative to the dataset. A shared file is repeated."""
        return [name for entry in self.entries for name in entry.files]

    @contextmanager
    def opened(self, job: Job) -> Iterator[tuple[Reader, list[Entry]]]:
        """Yields the reader and the entries.

        Raises if the reader's version changed since planning, or if a local file did. The files are
        checked both before and after the block.
        """
        from robomill.data.formats.registry import find_reader
        from robomill.data.io.fingerprint import require_unchanged

        kind = find_reader(self.reader)
        if kind.version != self.reader_version:
            raise SourceError(
                f"This job was planned for version {self.reader_version} of the reader "
                f"{self.reader}, which is now at {kind.version}. Run the same command again."
            )
        if self.root is None:
            reader = kind(job.input("source") / self.fetched_as)
            listed = {e.id: e for e in self.entries} or reader.listing().entries
            entries = [listed[episode] for episode in self.episodes]
            if job.spec.inputs["source"][0].startswith("rollouts/"):
                self._verify_own_files(job.input("source"), entries)
            yield reader, entries
            return
        root = Path(self.root)
        require_unchanged(job.results, root, self.fingerprints)
        yield kind(root), self.entries
        require_unchanged(job.results, root, self.fingerprints)  # a recorder may be at work

    def _verify_own_files(self, artifact: Path, entries: list[Entry]) -> None:
        """Checks the metadata and these entries' files, in a recording that all shards share."""
        own = {f"{self.fetched_as}/{name}" for entry in entries for name in entry.files}
        for name, expected in read_manifest(artifact).crc32c.items():
            if name in own or name.startswith(f"{self.fetched_as}/meta/"):
                require_checksum(artifact / name, file_checksum(artifact / name), expected)
