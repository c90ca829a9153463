"""Writes episodes as a LeRobot v3.0 dataset, with the images in the Parquet files."""

import io
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from robomill.utils.files import is_leftover, replacing, write_text

VERSION = "v3.0"
EPISODES_PER_FILE = 64
FILES_PER_CHUNK = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
TASKS_PATH = "meta/tasks.parquet"
STATS_PATH = "meta/stats.json"
INFO_PATH = "meta/info.json"


@dataclass(frozen=True)
class Pngs:
    """Holds a camera's frames that are already encoded."""

    files: list[bytes]
    histogram: NDArray[np.int64]
    """How often each level occurs in each color, as [3, 256]."""

    def __len__(self) -> int:
        return len(self.files)


Episode = Mapping[str, NDArray[Any]]  # feature name -> [frames, ...]
Rows = Mapping[str, NDArray[Any] | Pngs]


@dataclass(frozen=True)
class Stats:
    """Statistics of each dimension of a feature over `num_frames` frames."""

    num_frames: int
    minimum: NDArray[np.float64]
    maximum: NDArray[np.float64]
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]

    @classmethod
    def of_values(cls, values: NDArray[Any]) -> "Stats":
        """Summarizes numbers of shape [frames] or [frames, width]."""
        rows = values.reshape(len(values), -1).astype(np.float64)
        return cls(len(rows), rows.min(0), rows.max(0), rows.mean(0), rows.var(0))

    @classmethod
    def of_images(cls, images: NDArray[np.uint8] | Pngs) -> "Stats":
        """Summarizes [frames, height, width, 3] images as [3, 1, 1] values between 0 and 1."""
        # Histograms give exact statistics without a floating-point copy of the episode.
        counts = (
            images.histogram
            if isinstance(images, Pngs)
            else np.stack([np.bincount(images[..., c].ravel(), minlength=256) for c in range(3)])
        )
        shares = (counts / counts.sum(-1, keepdims=True)).reshape(3, 1, 1, 256)
        levels = np.arange(256) / 255
        mean = (shares * levels).sum(-1)
        return cls(
            num_frames=len(images),
            minimum=np.where(shares > 0, levels, 1).min(-1),
            maximum=np.where(shares > 0, levels, 0).max(-1),
            mean=mean,
            variance=(shares * (levels - mean[..., None]) ** 2).sum(-1),
        )

    @classmethod
    def of_row(cls, row: Mapping[str, Any], name: str) -> "Stats":
        """Reads a feature's statistics from an episode's row in the episode table."""
        low, high, mean, std, count = (
            np.array(row[f"stats/{name}/{key}"]) for key in ("min", "max", "mean", "std", "count")
        )
        return cls(count.item(), low, high, mean, std**2)

    def pooled_with(self, other: "Stats") -> "Stats":
        """Returns the exact statistics of both sets of frames together."""
        num_frames = self.num_frames + other.num_frames
        share = other.num_frames / num_frames
        shift = other.mean - self.mean
        return Stats(
            num_frames=num_frames,
            minimum=np.minimum(self.minimum, other.minimum),
            maximum=np.maximum(self.maximum, other.maximum),
            mean=self.mean + share * shift,
            variance=(1 - share) * (self.variance + share * shift**2) + share * other.variance,
        )

    def as_lists(self) -> dict[str, list[Any]]:
        """Returns the statistics in the form of LeRobot's `stats.json`."""
        return {
            "min": self.minimum.tolist(),
            "max": self.maximum.tolist(),
            "mean": self.mean.tolist(),
            "std": np.sqrt(self.variance).tolist(),
            "count": [self.num_frames],
        }


@dataclass(frozen=True)
class ColumnSpec:
    """A column as info.json describes it. LeRobot gives scalars the shape (1,)."""

    dtype: str  # a numpy name, or "image" for uint8 RGB
    shape: tuple[int, ...] = (1,)
    names: tuple[str, ...] | None = None


class JpegSpec(ColumnSpec):
    """An image column that is stored as JPEG. LeRobot tells the kinds apart by their content."""


INDEX_FEATURES = {
    "timestamp": ColumnSpec("float32"),
    "frame_index": ColumnSpec("int64"),
    "episode_index": ColumnSpec("int64"),
    "index": ColumnSpec("int64"),
    "task_index": ColumnSpec("int64"),
}


class LabeledEpisode(NamedTuple):
    """An episode with its id and the text of its task."""

    id: int
    task: str
    columns: Rows | Iterable[Rows]
    """All its rows, or consecutive pieces, of which only one is in memory at a time."""
    attributes: Mapping[str, bool | int | str] | None = None
    """Further columns of its row in the episode table. They are read after the last piece."""


def write_dataset(
    folder: Path,
    episodes: Iterable[LabeledEpisode],
    *,
    features: Mapping[str, ColumnSpec],
    fps: float,
    robot_type: str | None,
) -> None:
    """Writes `episodes` to `folder`, with only one episode's frames in memory at a time.

    meta/info.json is written last, so a folder that has it is complete.
    """
    if _holds_dataset(folder):
        raise FileExistsError(f"{folder} already holds a dataset: remove it or use another folder")
    writer = DatasetWriter(folder, features, fps, robot_type)
    by_file = itertools.groupby(enumerate(episodes), lambda pair: pair[0] // EPISODES_PER_FILE)
    for _, numbered_episodes in by_file:
        writer.write_file(episode for _, episode in numbered_episodes)
    writer.write_metadata()


def _holds_dataset(folder: Path) -> bool:
    """Returns whether `folder` has any data or metadata. Snakemake may have made empty folders."""
    paths = (path for part in ("data", "meta") for path in (folder / part).rglob("*"))
    return any(path.is_file() and not is_leftover(path) for path in paths)


class DatasetWriter:
    """Adds data files to a dataset, and writes the metadata that lists their episodes.

    Each file appears by a rename, and only after all that it refers to. So a kill at any moment
    leaves the episodes of the last `write_metadata` readable.
    """

    def __init__(
        self, folder: Path, features: Mapping[str, ColumnSpec], fps: float, robot_type: str | None
    ) -> None:
        self.rows: list[dict[str, Any]] = []
        """The episode table."""
        self._folder, self._fps, self._robot_type = folder, fps, robot_type
        self._features = {**features, **INDEX_FEATURES}
        self._tasks: dict[str, int] = {}
        self._stats: dict[str, Stats] = {}

    def resume(self) -> None:
        """Takes over the episodes that a writer with the same features listed in the folder."""
        for row in pq.read_table(self._folder / EPISODES_PATH).to_pylist():
            self._list(row)

    def write_file(self, episodes: Iterable[LabeledEpisode]) -> None:
        """Writes the next data file. `write_metadata` then makes its episodes part of the data."""
        chunk_index, file_index = divmod(self._num_files, FILES_PER_CHUNK)
        path = self._folder / DATA_PATH.format(chunk_index=chunk_index, file_index=file_index)
        with (
            replacing(path) as draft,
            pq.ParquetWriter(draft, _frame_schema(self._features)) as data_file,
        ):
            for episode in episodes:
                stats = self._write_rows(data_file, episode)
                self._list(self._row(episode, stats, chunk_index, file_index))

    def write_metadata(self) -> None:
        """Writes the tables and the statistics of all episodes so far, and then info.json."""
        if self.rows:
            tables = {
                TASKS_PATH: _task_table(self._tasks),
                EPISODES_PATH: pa.Table.from_pylist(self.rows),
            }
            for name, table in tables.items():
                with replacing(self._folder / name) as draft:
                    pq.write_table(table, draft)
            self._write_json(STATS_PATH, {k: v.as_lists() for k, v in self._stats.items()})
        self._write_json(INFO_PATH, self._info())

    @property
    def _num_frames(self) -> int:
        return self.rows[-1]["dataset_to_index"] if self.rows else 0

    @property
    def _num_files(self) -> int:
        if not self.rows:
            return 0
        last = self.rows[-1]
        return int(last["data/chunk_index"] * FILES_PER_CHUNK + last["data/file_index"] + 1)

    def _write_rows(self, data_file: pq.ParquetWriter, episode: LabeledEpisode) -> dict[str, Stats]:
        """Writes each piece of an episode as a row group, and returns the episode's statistics."""
        stats: dict[str, Stats] = {}
        task_index, first = self._tasks.get(episode.task, len(self._tasks)), 0
        pieces = [episode.columns] if isinstance(episode.columns, Mapping) else episode.columns
        for piece in pieces:
            frame_index = first + np.arange(len(next(iter(piece.values()))), dtype=np.int64)
            columns = {
                **piece,
                "timestamp": (frame_index / self._fps).astype(np.float32),
                "frame_index": frame_index,
                "episode_index": np.full_like(frame_index, episode.id),
                "index": self._num_frames + frame_index,
                "task_index": np.full_like(frame_index, task_index),
            }
            arrays = [_to_arrow(columns[name], own, first) for name, own in self._features.items()]
            data_file.write_table(pa.table(arrays, schema=data_file.schema))
            stats = _pooled(
                stats, {n: _stats(columns[n], own) for n, own in self._features.items()}
            )
            first += len(frame_index)
        return stats

    def _row(
        self, episode: LabeledEpisode, stats: Mapping[str, Stats], chunk_index: int, file_index: int
    ) -> dict[str, Any]:
        length = stats["index"].num_frames
        return {
            "episode_index": episode.id,
            "tasks": [episode.task],
            "length": length,
            **(episode.attributes or {}),
            "data/chunk_index": chunk_index,
            "data/file_index": file_index,
            "dataset_from_index": self._num_frames,
            "dataset_to_index": self._num_frames + length,
            **{
                f"stats/{name}/{statistic}": values
                for name in stats
                for statistic, values in stats[name].as_lists().items()
            },
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }

    def _list(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self._tasks.setdefault(row["tasks"][0], len(self._tasks))
        own = {name: Stats.of_row(row, name) for name in self._features}
        self._stats = _pooled(self._stats, own)

    def _info(self) -> dict[str, Any]:
        ids = [row["episode_index"] for row in self.rows]
        return {
            "codebase_version": VERSION,
            "fps": int(self._fps) if self._fps % 1 == 0 else self._fps,
            "features": {name: vars(feature) for name, feature in self._features.items()},
            "total_episodes": len(self.rows),
            "total_frames": self._num_frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            # LeRobot's defaults. They only matter if it appends to the dataset.
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "data_path": DATA_PATH,
            "video_path": None,
            "robot_type": self._robot_type,
            "splits": {"train": f"{min(ids)}:{max(ids) + 1}"} if ids else {},
        }

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        write_text(self._folder / name, json.dumps(content, indent=4) + "\n")


def _pooled(earlier: Mapping[str, Stats], later: Mapping[str, Stats]) -> dict[str, Stats]:
    return {name: earlier[name].pooled_with(new) if earlier else new for name, new in later.items()}


def _stats(values: NDArray[Any] | Pngs, feature: ColumnSpec) -> Stats:
    if isinstance(values, Pngs) or feature.dtype == "image":
        return Stats.of_images(values)
    return Stats.of_values(values)


def _frame_schema(features: Mapping[str, ColumnSpec]) -> pa.Schema:
    """Builds the data files' schema, with the metadata that makes `datasets` decode images."""
    described = {name: _huggingface_type(feature) for name, feature in features.items()}
    return pa.schema(
        {name: _arrow_type(feature) for name, feature in features.items()},
        metadata={"huggingface": json.dumps({"info": {"features": described}})},
    )


def _arrow_type(feature: ColumnSpec) -> pa.DataType:
    if feature.dtype == "image":
        return pa.struct({"bytes": pa.binary(), "path": pa.string()})
    scalar = pa.from_numpy_dtype(np.dtype(feature.dtype))
    return scalar if feature.shape == (1,) else pa.list_(scalar, *feature.shape)


def _huggingface_type(feature: ColumnSpec) -> dict[str, Any]:
    if feature.dtype == "image":
        return {"_type": "Image"}
    scalar = {"dtype": feature.dtype, "_type": "Value"}
    if feature.shape == (1,):
        return scalar
    return {"feature": scalar, "length": feature.shape[0], "_type": "List"}


def _to_arrow(values: NDArray[Any] | Pngs, feature: ColumnSpec, first_frame: int) -> pa.Array:
    if isinstance(values, Pngs):
        cells = _image_cells(values.files, "png", first_frame)
    elif isinstance(feature, JpegSpec):
        cells = _image_cells(map(_jpeg, values), "jpg", first_frame)
    elif feature.dtype == "image":
        cells = _image_cells(map(_png, values), "png", first_frame)
    else:
        cells = (values.reshape(-1) if feature.shape == (1,) else values).tolist()
    return pa.array(cells, _arrow_type(feature))


def _image_cells(files: Iterable[bytes], suffix: str, first_frame: int) -> list[Any]:
    numbered = enumerate(files, first_frame)
    return [{"bytes": own, "path": f"frame-{i:06d}.{suffix}"} for i, own in numbered]


def _png(picture: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    # For rendered images the default level takes three times as long, and saves 6%.
    Image.fromarray(picture).save(buffer, format="PNG", compress_level=1)
    return buffer.getvalue()


def _jpeg(picture: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, format="JPEG", quality=95)
    return buffer.getvalue()


def _task_table(tasks: Mapping[str, int]) -> pa.Table:
    """Builds the task table so that pandas loads the text as its index, as LeRobot expects."""
    columns = [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    layout = {
        "index_columns": ["task"],
        "column_indexes": [],
        "columns": [
            {
                "name": name,
                "field_name": name,
                "pandas_type": pandas_type,
                "numpy_type": numpy_type,
                "metadata": None,
            }
            for name, pandas_type, numpy_type in columns
        ],
    }
    return pa.table(
        {
            "task_index": pa.array(tasks.values(), pa.int64()),
            "task": pa.array(tasks.keys(), pa.large_string()),
        },
        metadata={"pandas": json.dumps(layout)},
    )
