"""The `meta/` folder of a LeRobot dataset, in one form for all versions."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from robomill.errors import EpisodeError, SourceError
from robomill.sources.reader import require_content

VERSIONS = ("v2.0", "v2.1", "v3.0")
NOT_NUMBERS = ("video", "image", "string", "language")
Record = dict[str, Any]


@dataclass(frozen=True)
class Info:
    """`meta/info.json`."""

    version: str
    fps: float
    features: dict[str, Record]
    data_path: str
    video_path: str
    chunks_size: int
    total_episodes: int | None

    @property
    def shares_files(self) -> bool:
        return self.version == "v3.0"

    def named(self, *dtypes: str) -> list[str]:
        return [name for name, feature in self.features.items() if feature["dtype"] in dtypes]

    @property
    def columns(self) -> list[str]:
        others = self.named(*NOT_NUMBERS)
        return [name for name in self.features if name not in others]

    def is_depth(self, camera: str) -> bool:
        feature = self.features[camera]
        details = feature.get("info") or feature.get("video_info") or {}
        return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))

    def file_of(self, episode: Record, camera: str | None = None) -> str | None:
        """The episode's data file, or the video file of one of its cameras, if it has one."""
        number = whole(episode["episode_index"])
        chunk: int | None = number // self.chunks_size
        file: int | None = 0
        if self.shares_files:
            prefixes = (f"videos/{camera}/",) if camera else ("data/", "data_")
            chunk, file = (_pointer(episode, prefixes, key) for key in ("chunk", "file"))
        if chunk is None or file is None:
            return None
        template = self.video_path if camera else self.data_path
        name = template.format(
            episode_index=number,
            video_key=camera,
            **dict.fromkeys(("episode_chunk", "chunk_index"), chunk),
            **dict.fromkeys(("episode_file", "file_index"), file),
        )
        if name.startswith("/") or ".." in name.split("/"):
            raise SourceError(f"meta/info.json names {name!r}, which is outside the dataset.")
        return name


def read_info(root: Path) -> Info:
    path = root / "meta/info.json"
    (info,) = _records(path)
    if info.get("codebase_version") not in VERSIONS:
        raise SourceError(
            f"{path} has codebase_version {info.get('codebase_version')!r}. "
            f"robomill reads {', '.join(VERSIONS)}."
        )
    if info.get("storage_format") == "lance":
        raise SourceError(f"{root} is stored as Lance tables. robomill reads parquet and video.")
    fps = float(info["fps"])
    if not 0 < fps < math.inf:
        raise SourceError(f"{path} has fps {info['fps']!r}, which is no frame rate.")
    return Info(
        version=info["codebase_version"],
        fps=fps,
        features=info["features"],
        data_path=info["data_path"],
        video_path=info.get("video_path") or "",
        chunks_size=whole(info.get("chunks_size") or 1000),
        total_episodes=info.get("total_episodes"),
    )


def read_episodes(root: Path, info: Info) -> dict[int, Record]:
    """The episodes' records, by id."""
    if info.shares_files:
        paths = sorted(root.glob("meta/episodes/*/[!.]*.parquet"))
    else:
        paths = [root / "meta/episodes.jsonl"]
    episodes: dict[int, Record] = {}
    for path in paths:
        for record in _records(path):
            number = whole(record["episode_index"])
            if episodes.setdefault(number, record) != record:
                raise SourceError(f"{path} describes episode {number} twice, and differently.")
    if not episodes:
        raise SourceError(f"{root / 'meta'} lists no episodes.")
    return dict(sorted(episodes.items()))


def task_file(info: Info) -> str:
    return "meta/tasks.parquet" if info.shares_files else "meta/tasks.jsonl"


def read_tasks(path: Path) -> dict[int, str]:
    return read_texts(path, "task") if path.exists() else {}


def read_texts(path: Path, noun: str) -> dict[int, str]:
    """Tasks or subtasks by their index, whatever the order of the rows."""
    texts: dict[int, str] = {}
    for record in _records(path):
        # pandas writes an unnamed index under the second name.
        text = text_of(record[noun] if noun in record else record["__index_level_0__"])
        index = whole(record[f"{noun}_index"])
        if texts.setdefault(index, text) != text:
            raise SourceError(f"{path} has two texts for {noun}_index {index}.")
    return texts


def text_of(task: Any) -> str:
    # JSON can hold half of an emoji, which no later file could.
    if not isinstance(task, str | None) or re.search("[\ud800-\udfff]", task or ""):
        raise ValueError(f"the task {task!a} is not text")
    return task or ""


def whole(value: Any) -> int:
    """An index or count. Some writers store them as floats."""
    if int(value) != value or value < 0:
        raise ValueError(f"{value!r} is not a whole number")
    return int(value)


def file_pattern(template: str) -> str:
    """A glob for the files that a path template can name."""
    path = PurePosixPath(template)
    return "/".join(["*"] * (len(path.parts) - 1) + [f"[!.]*{path.suffix}"])


def _pointer(episode: Record, prefixes: tuple[str, ...], key: str) -> int | None:
    """A chunk or file number. A dataset that is one file may leave these columns out."""
    names = (f"{prefix}{key}_index" for prefix in prefixes)
    value = next((episode[name] for name in names if name in episode), 0)
    return None if value is None else whole(value)


def _records(path: Path) -> list[Record]:
    try:
        require_content(path)
        if path.suffix == ".parquet":
            file = pq.ParquetFile(path)
            names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            return file.read(names).to_pylist()
        content = path.read_bytes()
        if path.suffix == ".json":
            return [json.loads(content)]
    except EpisodeError as error:
        raise SourceError(str(error)) from None
    except (ValueError, OSError, pa.ArrowException) as error:
        raise SourceError(f"{path} cannot be read: {error}") from None
    records = []
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise SourceError(f"{path}, line {number}, is not JSON: {error}") from None
    return records
