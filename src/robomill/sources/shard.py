"""The episodes of one shard, as a job finds them in its spec."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field
from pathlib import Path

from robomill.artifacts.job import Job
from robomill.config.base import section, unhashed
from robomill.config.data import MAIN
from robomill.config.reading import Reading
from robomill.config.samples import Streams
from robomill.errors import SourceError
from robomill.sources.fingerprint import require_unchanged
from robomill.sources.formats import find_reader
from robomill.sources.reader import Entry, Reader


@section
class Shard:
    root: str | None = unhashed(None)
    """None if the fetch step brings the files."""
    fetched_as: str = unhashed("")
    """Then, the root within that step's artifact."""
    reader: str
    reader_version: int
    streams: Streams
    reading: Reading = field(default_factory=Reading)
    dataset: str = MAIN
    first_id: int = 0
    """Added to the source's own ids, which `episodes` and `entries` hold."""
    staged_as: list[str]
    """The first source's name for each of `streams.staged_columns`."""
    episodes: list[int]
    entries: list[Entry] = field(default_factory=list)
    """Empty for a source that is yet to be recorded."""
    fingerprints: dict[str, str | None] = field(default_factory=dict)

    @property
    def files(self) -> list[str]:
        return [name for entry in self.entries for name in entry.files]

    @contextmanager
    def opened(self, job: Job) -> Iterator[tuple[Reader, list[Entry]]]:
        kind = find_reader(self.reader)
        if kind.version != self.reader_version:
            raise SourceError(
                f"This job was planned for version {self.reader_version} of the reader "
                f"{self.reader}, which is now at {kind.version}. Run the same command again."
            )
        if self.root is None:
            reader = kind(job.input("source") / self.fetched_as)
            listed = {e.id: e for e in self.entries} or reader.listing().entries
            yield reader, [listed[episode] for episode in self.episodes]
            return
        root = Path(self.root)
        require_unchanged(job.results, root, self.fingerprints)
        yield kind(root), self.entries
        require_unchanged(job.results, root, self.fingerprints)  # a recorder may be at work
