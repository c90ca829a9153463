"""Builds and reads a filter artifact: its verdicts, drop counts and episode identities.

Artifacts of earlier releases lack the last two, which are then derived from the stage again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.spec import Spec
from robomill.config.base import parse, plain
from robomill.config.filter import FilterRules, SplitConfig
from robomill.config.samples import Streams
from robomill.data.curation.drop_limit import SourceLosses, require_few_losses
from robomill.data.curation.duplicates import content_key
from robomill.data.curation.filter import judge, losses_of
from robomill.data.curation.outliers import Comparison, as_filtered, compare
from robomill.data.curation.selection import WindowRule
from robomill.data.curation.thumbnails import DIGEST_BYTES
from robomill.data.reader import SHARED, Entry
from robomill.data.shard import Shard
from robomill.data.store.staged import EPISODE, Staged, read_table
from robomill.data.store.verdicts import Verdict, read_verdicts
from robomill.utils.files import read_json, write_json

LOSSES_FILE, IDENTITIES_FILE = "losses.json", "identities.parquet"
IDENTITIES = pa.schema(
    [
        EPISODE,
        ("split", pa.string()),
        ("frames", pa.int64()),
        ("keys", pa.list_(pa.int64())),
        ("sketch", pa.list_(pa.uint32())),
        ("video", pa.binary()),
    ]
)


class Filtered:
    """A filter artifact in `folder`, which its job may still be writing."""

    def __init__(self, results: Results, spec: Spec, folder: Path) -> None:
        self.folder = folder
        self._results = results
        self._spec = spec
        self._rules = parse(FilterRules, spec.config["filter"])
        self._streams = parse(Streams, spec.config["streams"])

    @classmethod
    def open(cls, results: Results, artifact: str) -> "Filtered":
        """Opens a finished filter artifact by its id."""
        folder = results.folder(artifact)
        return cls(results, read_manifest(folder).spec, folder)

    @property
    def is_saved(self) -> bool:
        """Whether the drop counts and identities are stored, and need not be recomputed."""
        return (self.folder / IDENTITIES_FILE).exists()

    @property
    def is_readable(self) -> bool:
        """False for an artifact of an earlier release whose stage was deleted."""
        return self.is_saved or all(map(self._results.is_finished, self._spec.inputs["stage"]))

    @cached_property
    def comparison(self) -> Comparison:
        """The findings, active rows and duplicates from comparing the staged episodes."""
        found = compare(self._staged, self._streams.action, self._streams.state)
        return as_filtered(found, self._rules)

    def judge(self) -> list[Verdict]:
        """Computes the verdicts from the stage."""
        config = self._spec.config
        split = parse(SplitConfig, config["split"])
        windows = WindowRule(config["min_rows"], config["stride"], "trims_repeated_row" in config)
        return judge(self._staged, self.comparison, self._streams, self._rules, split, windows)

    def splits_otherwise_now(self) -> bool:
        """Returns whether the current code would split the episodes differently than is stored."""
        pairs = zip(self.judge(), read_verdicts(self.folder), strict=True)
        return any(new.split != stored.split for new, stored in pairs)

    def save(self) -> None:
        """Writes the drop counts and identities. The verdicts must already be written."""
        losses, identities = self.losses, self.identities
        write_json(self.folder / LOSSES_FILE, {"format": 1, "sources": plain(losses)})
        pq.write_table(identities, self.folder / IDENTITIES_FILE, write_page_checksum=True)

    @cached_property
    def losses(self) -> list[SourceLosses]:
        """The dropped episodes of each source, counted by cause."""
        if self.is_saved:
            return parse(list[SourceLosses], read_json(self.folder / LOSSES_FILE)["sources"])
        verdicts = read_verdicts(self.folder)
        if all(verdict.kept for verdict in verdicts):
            return []
        return losses_of(self._staged, verdicts, self._rules, self._entries())

    @cached_property
    def identities(self) -> pa.Table:
        """A row for each kept episode. Two episodes that share one of their `keys` are the same.

        The keys hash its actions, each camera's frames, and its position in its files, which does
        not depend on how they are read. The `sketch` of its actions identifies a trimmed copy, and
        the signature of its first `video` identifies a re-encoded one.
        """
        if self.is_saved:
            return read_table(self.folder / IDENTITIES_FILE)
        actions, sketches = self.comparison.duplicates.keys, self.comparison.duplicates.sketches
        files, videos = dict(self._file_keys()), _videos(self._staged)
        rows = []
        for verdict in (verdict for verdict in read_verdicts(self.folder) if verdict.kept):
            episode, signatures = verdict.episode, videos[verdict.episode]
            keys = [*actions.get(episode, []), *files[episode]]
            keys += [content_key(signature[:DIGEST_BYTES]) for signature in signatures]
            sketch, video = sketches.get(episode, []), next(iter(signatures), None)
            rows.append(vars(verdict) | {"keys": keys, "sketch": sketch, "video": video})
        return pa.Table.from_pylist(rows, IDENTITIES)

    @cached_property
    def _staged(self) -> Staged:
        return Staged(list(map(self._results.folder, self._spec.inputs["stage"])))

    def _shards(self) -> Iterator[tuple[Spec, Shard]]:
        for folder in self._staged.shards:
            spec = read_manifest(folder).spec
            yield spec, parse(Shard, spec.config["shard"])

    def _entries(self) -> Iterator[tuple[int, Entry]]:
        for _, shard in self._shards():
            yield from ((shard.first_id + entry.id, entry) for entry in shard.entries)

    def _file_keys(self) -> Iterator[tuple[int, list[int]]]:
        """Identifies each episode, for each camera, by its files' content and its place in them."""
        for spec, shard in self._shards():
            entries = {entry.id: entry for entry in shard.entries}
            for number in shard.episodes:
                if fetched := spec.inputs.get("source"):  # its id is a hash of the files
                    places = [f"{fetched} {number}"]
                else:
                    cameras = shard.streams.cameras or [SHARED]
                    places = [_place(entries[number], c, shard.fingerprints) for c in cameras]
                yield shard.first_id + number, [content_key(p.encode()) for p in places if p]


def recheck_losses(results: Results, spec: Spec) -> None:
    """Checks a finished filter against `filter.max_dropped`, which is not part of its id."""
    results.verify(spec.id)
    filtered = Filtered(results, spec, results.folder(spec.id))
    if filtered.is_readable:
        require_few_losses(filtered.losses, spec.config["filter"]["max_dropped"])


def _place(entry: Entry, camera: str, fingerprints: Mapping[str, str | None]) -> str:
    files = sorted({fingerprints.get(name) or "" for name in entry.limited_to([camera]).files})
    details = entry.parts[SHARED].details if SHARED in entry.parts else {}
    # An HDF5 demo's id depends on the other files in its folder, and its group does not.
    return f"{files} {details.get('group', entry.id)}" if files else ""


def _videos(staged: Staged) -> defaultdict[int, list[bytes]]:
    """Returns each episode's video signatures, except a placeholder that most of a source has."""
    videos = [(e, signature) for e, stream, signature in staged.signatures() if stream != SHARED]
    counts = Counter((staged.datasets[e], signature) for e, signature in set(videos))
    sizes = Counter(staged.datasets[episode] for episode in staged.places)
    found = defaultdict(list)
    for episode, signature in videos:
        source = staged.datasets[episode]
        if counts[source, signature] <= max(2, sizes[source] / 2):
            found[episode].append(signature)
    return found
