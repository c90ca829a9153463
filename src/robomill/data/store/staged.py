"""Writes the tables of a staged shard, and reads them across all shards."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from robomill.artifacts.manifest import read_manifest, read_verified
from robomill.config.data import DATASET
from robomill.config.language import has_words
from robomill.data.episode import Annotation, Attribute, Finding
from robomill.data.io.proxy_video import ProxyVideo
from robomill.data.io.video import VideoFrames
from robomill.utils.errors import MACHINE_FAULT_TEXT, RobomillError

Record = dict[str, Any]
EPISODE = pa.field("episode", pa.int64())
EPISODES = pa.schema(
    [EPISODE, ("frames", pa.int64()), ("usable", pa.bool_()), ("dataset", pa.string())]
).append(pa.field("lost_task", pa.string()))
ATTRIBUTES = pa.schema([EPISODE, ("name", pa.string()), ("value", pa.string())])
FINDINGS = pa.schema([EPISODE, *((name, pa.string()) for name in ("code", "severity", "message"))])
TASKS = pa.schema([EPISODE, ("start", pa.int64()), ("text", pa.string())])
ANNOTATIONS = pa.schema(
    [
        EPISODE,
        ("start", pa.int64()),
        ("persistent", pa.bool_()),
        ("near_start", pa.int64()),
        ("near_stop", pa.int64()),
        *((name, pa.string()) for name in ("role", "content", "style", "camera")),
        ("tool_calls", pa.list_(pa.string())),
    ]
)
STAMPS = pa.list_(pa.int64())
VIDEOS = pa.schema(
    [
        EPISODE,
        ("camera", pa.string()),
        ("file", pa.string()),
        ("stamps", STAMPS),
        ("keyframes", STAMPS),
        ("decoder", pa.string()),
        ("tick", pa.float64()),
    ]
)
THUMBNAILS = pa.schema([EPISODE, ("jpeg", pa.binary())])
STREAMS = pa.schema(
    [EPISODE, ("stream", pa.string()), ("file", pa.string()), ("signature", pa.binary())]
)


@dataclass
class AuditedEpisode:
    """Everything that the audit read from one episode, with the problems that it found."""

    id: int
    frames: int = 0
    findings: list[Finding] = field(default_factory=list)
    columns: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """Each column's values, as (rows, channels)."""
    attributes: dict[str, Attribute] = field(default_factory=dict)
    row_tasks: list[str] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    videos: dict[str, VideoFrames] = field(default_factory=dict)
    thumbnail: bytes | None = None
    """A JPEG of a few small frames side by side, if any could be read."""
    files: dict[str, str] = field(default_factory=dict)
    """The file or folder that findings name for each camera, and under SHARED for the rows."""
    signatures: dict[str, bytes] = field(default_factory=dict)
    """A signature of each stream, for finding copies. A stream that never changes has none."""
    non_finite: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """The columns that `columns` lacks because they hold NaN or infinity."""
    proxies: dict[str, ProxyVideo] = field(default_factory=dict)
    """If they were asked for, a small video of each camera, as far as it could be read."""

    @property
    def usable(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)


def write_staged(
    folder: Path,
    episodes: Sequence[AuditedEpisode],
    columns: Sequence[str],
    root: Path,
    dataset: str,
) -> None:
    """Writes a shard's tables. Only usable episodes get rows, tasks, annotations and videos."""
    usable = [episode for episode in episodes if episode.usable]
    listed = [
        {"episode": e.id, "frames": e.frames, "usable": e.usable, "dataset": dataset}
        | {"lost_task": None if e.usable else next(iter(e.row_tasks), None)}
        for e in episodes
    ]
    tables = {
        "episodes": pa.Table.from_pylist(listed, EPISODES),
        "attributes": pa.Table.from_pylist(
            [a for e in episodes for a in _attributes(e)], ATTRIBUTES
        ),
        "findings": pa.Table.from_pylist(
            [{"episode": e.id, **own.as_plain()} for e in episodes for own in e.findings], FINDINGS
        ),
        "tasks": pa.Table.from_pylist([run for e in usable for run in _task_runs(e)], TASKS),
        "annotations": _annotations(usable),
        "videos": pa.Table.from_pylist([v for e in usable for v in _videos(e, root)], VIDEOS),
        "rows": _rows(usable, columns),
        "streams": pa.Table.from_pylist([s for e in episodes for s in _streams(e)], STREAMS),
        "thumbnails": pa.Table.from_pylist(
            [{"episode": e.id, "jpeg": e.thumbnail} for e in episodes if e.thumbnail], THUMBNAILS
        ),
    }
    for name, table in tables.items():
        pq.write_table(table, folder / f"{name}.parquet", compression="zstd")


@dataclass(frozen=True)
class EpisodeLocation:
    """Where a usable episode is stored. Its rows and its stored frames have the same indices."""

    shard: int
    first_row: int
    frames: int


class Staged:
    """Reads the tables of all staged shards. `places` has only the usable episodes."""

    def __init__(self, shards: Sequence[Path], orders: dict[str, list[int]] | None = None) -> None:
        """`orders` lists, by column, the stored channels in the order to read them in."""
        self.shards, self._orders = list(shards), orders or {}
        self.frames: dict[int, int] = {}
        """The length of every episode, usable or not."""
        self.datasets: dict[int, str] = {}
        """The name of every episode's source."""
        self.places: dict[int, EpisodeLocation] = {}
        self.shard_rows: list[int] = []
        self._shards_with_errors: set[Path] = set()
        for shard, folder in enumerate(shards):
            row = 0
            for episode in read_records(folder / "episodes.parquet"):
                self.frames[episode["episode"]] = episode["frames"]
                self.datasets[episode["episode"]] = episode["dataset"]
                if episode["usable"]:
                    self.places[episode["episode"]] = EpisodeLocation(shard, row, episode["frames"])
                    row += episode["frames"]
                else:
                    self._shards_with_errors.add(folder)
            self.shard_rows.append(row)

    def require_no_machine_faults(self) -> None:
        """Raises if a shard dropped an episode for what may have been a fault of the machine.

        Such faults were recorded only before artifacts had checksums.
        """
        for folder in sorted(self._shards_with_errors):
            findings = filter(_may_be_machine_fault, read_records(folder / "findings.parquet"))
            if (found := next(findings, None)) and read_manifest(folder).checksum is None:
                raise RobomillError(
                    f"An earlier robomill dropped episode {found['episode']} in {folder}, for what "
                    f"may have been a fault of the machine: {found['message']}\n"
                    "To read it again, add `--forcerun stage` to the same command. That also "
                    "trains anew; to keep a training, run once with `--forcerun stage --until "
                    "stage` instead."
                )

    def by_source(self, episodes: Iterable[int]) -> dict[str, list[int]]:
        """Groups episodes by the name of their source, keeping their order."""
        sources = defaultdict(list)
        for episode in episodes:
            sources[self.datasets[episode]].append(episode)
        return dict(sources)

    def findings(self) -> list[tuple[int, Finding]]:
        """Returns the audit's findings as (episode, finding) pairs."""
        return [(found.pop("episode"), Finding(**found)) for found in self._records("findings")]

    def attributes(self, episodes: Iterable[int]) -> dict[int, dict[str, str]]:
        """Returns each episode's attributes by name. With several sources, one names its source."""
        found = self._pairs("attributes", episodes, "name", "value")
        if len(set(self.datasets.values())) > 1:
            for episode, own in found.items():
                own[DATASET] = self.datasets[episode]
        return found

    def column(self, name: str, episodes: Iterable[int]) -> dict[int, NDArray[np.float64]]:
        """Returns each episode's values as (rows, channels)."""
        return dict(self.each_column(name, episodes))

    def each_column(
        self, name: str, episodes: Iterable[int]
    ) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Yields the items of `column`, holding only one shard in memory at a time."""
        for shard, group in groupby(episodes, key=lambda episode: self.places[episode].shard):
            rows = read_table(self.shards[shard] / "rows.parquet", [name])[name].combine_chunks()
            values, starts = rows.values.to_numpy(), rows.offsets.to_numpy()
            for episode in group:
                first, frames = self.places[episode].first_row, self.places[episode].frames
                own = values[starts[first] : starts[first + frames]].reshape(frames, -1)
                yield episode, own[:, self._orders[name]] if name in self._orders else own

    def thumbnails(self, episodes: Collection[int]) -> dict[int, bytes]:
        """Returns the JPEG thumbnail of each of the episodes that has one."""
        records = self._records("thumbnails")
        return {own["episode"]: own["jpeg"] for own in records if own["episode"] in episodes}

    def files(self, episodes: Iterable[int]) -> dict[int, dict[str, str]]:
        """Returns the file that findings name for each episode and stream."""
        return self._pairs("streams", episodes, "stream", "file")

    def signatures(self) -> list[tuple[int, str, bytes]]:
        """Returns (episode, stream, signature) for each stream that has a signature."""
        signed = (own for own in self._records("streams") if own["signature"])
        return [(own["episode"], own["stream"], own["signature"]) for own in signed]

    def with_text(self) -> set[int]:
        """Returns the usable episodes that have words in any of their texts."""
        return {run["episode"] for run in self._records("tasks") if has_words(run["text"])}

    def texts(self) -> dict[int, list[str]]:
        """Returns each episode's texts in order. An unusable one has at most its first."""
        lost = (own for own in self._records("episodes") if own.get("lost_task"))
        texts = {own["episode"]: [own["lost_task"]] for own in lost}
        for run in self._records("tasks"):
            texts.setdefault(run["episode"], []).append(run["text"])
        return texts

    def only_text(self) -> str | None:
        """Returns the text of all episodes, if they have the same one."""
        texts = {text for own in self.texts().values() for text in own}
        return texts.pop() if len(texts) == 1 else None

    def videos(self, shard: int, root: Path) -> dict[tuple[int, str], VideoFrames]:
        """Returns a shard's video index by episode and camera, with paths under `root`."""
        table = read_table(self.shards[shard] / "videos.parquet")
        stamps, keyframes = (table[name].to_numpy() for name in ("stamps", "keyframes"))
        videos = table.drop_columns(["stamps", "keyframes"]).to_pylist()
        paths = {file: root / file for file in {video["file"] for video in videos}}
        return {
            (video["episode"], video["camera"]): VideoFrames(
                paths[video["file"]],
                stamps[row],
                keyframes[row],
                video["decoder"],
                video.get("tick"),
            )
            for row, video in enumerate(videos)
        }

    def _records(self, table: str) -> Iterator[Record]:
        return (own for folder in self.shards for own in read_records(folder / f"{table}.parquet"))

    def _pairs(
        self, table: str, episodes: Iterable[int], key: str, value: str
    ) -> dict[int, dict[str, str]]:
        found: dict[int, dict[str, str]] = {episode: {} for episode in episodes}
        for record in self._records(table):
            if record["episode"] in found:
                found[record["episode"]][record[key]] = record[value]
        return found


def read_records(path: Path) -> list[Record]:
    """Reads a stored table as one dict for each row, after verifying its checksum."""
    return read_table(path).to_pylist()


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Reads a stored table, after checking the file against its checksum."""
    content = pa.BufferReader(read_verified(path))
    with pq.ParquetFile(content, page_checksum_verification=True) as file:
        return file.read(columns, use_threads=False)  # a shard's tables are too small to gain


def _may_be_machine_fault(finding: Record) -> bool:
    if finding["code"] == "unreadable_file":
        return "is no plain file" not in finding["message"]
    is_named = finding["code"].startswith("reader_") or MACHINE_FAULT_TEXT.search(
        finding["message"]
    )
    return finding["severity"] == "error" and bool(is_named)


def _attributes(episode: AuditedEpisode) -> list[Record]:
    return [
        {"episode": episode.id, "name": name, "value": str(value)}
        for name, value in episode.attributes.items()
    ]


def _streams(episode: AuditedEpisode) -> list[Record]:
    signatures = episode.signatures if episode.usable else {}
    return [
        {"episode": episode.id, "stream": name, "file": file, "signature": signatures.get(name)}
        for name, file in episode.files.items()
    ]


def _task_runs(episode: AuditedEpisode) -> list[Record]:
    """Returns a record for each run of rows. A text applies from its `start` until the next."""
    texts = episode.row_tasks
    starts = (row for row in range(len(texts)) if row == 0 or texts[row] != texts[row - 1])
    return [{"episode": episode.id, "start": row, "text": texts[row]} for row in starts]


def _annotations(episodes: Sequence[AuditedEpisode]) -> pa.Table:
    """Builds the table sorted by episode, which the binary search in `Annotations` needs."""
    records = [
        {"episode": e.id, "near_start": own.near[0], "near_stop": own.near[1], **asdict(own)}
        for e in sorted(episodes, key=lambda episode: episode.id)
        for own in e.annotations
    ]
    return pa.Table.from_pylist(records, ANNOTATIONS)


def _videos(episode: AuditedEpisode, root: Path) -> list[Record]:
    return [
        {
            "episode": episode.id,
            "camera": camera,
            "file": video.path.relative_to(root).as_posix(),
            "stamps": video.stamps,
            "keyframes": video.keyframes,
            "decoder": video.decoder,
            "tick": video.tick,
        }
        for camera, video in episode.videos.items()
    ]


def _rows(episodes: Sequence[AuditedEpisode], columns: Sequence[str]) -> pa.Table:
    table = {
        "episode_index": pa.array([e.id for e in episodes for _ in range(e.frames)], pa.int64()),
        "frame_index": pa.array([row for e in episodes for row in range(e.frames)], pa.int64()),
    }
    for name in columns:
        rows = [row for episode in episodes for row in episode.columns[name]]
        table[name] = pa.array(rows, pa.list_(pa.float64()))
    return pa.table(table)
