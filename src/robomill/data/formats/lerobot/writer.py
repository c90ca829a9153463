"""Writes episodes as a LeRobot v3.0 dataset, with PNGs in the parquet files."""

import io
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

EPISODES_PER_FILE = 64
FILES_PER_CHUNK = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"

Episode = Mapping[str, NDArray[Any]]  # feature name -> [frames, ...]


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
    def of_images(cls, images: NDArray[np.uint8]) -> "Stats":
        """Summarizes [frames, height, width, 3] images as [3, 1, 1] values between 0 and 1."""
        # Histograms give exact statistics without a floating-point copy of the episode.
        counts = np.stack([np.bincount(images[..., c].ravel(), minlength=256) for c in range(3)])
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
    columns: Episode


def write_dataset(
    folder: Path,
    episodes: Iterable[LabeledEpisode],
    *,
    features: Mapping[str, ColumnSpec],
    fps: int,
    robot_type: str,
) -> None:
    """Writes `episodes` to `folder`, with only one episode's frames in memory at a time.

    meta/info.json is written last, so a folder that has it is complete.
    """
    _refuse_to_overwrite(folder)
    features = {**features, **INDEX_FEATURES}
    schema = _frame_schema(features)
    catalog = _Catalog()

    by_file = itertools.groupby(enumerate(episodes), lambda pair: pair[0] // EPISODES_PER_FILE)
    for file_number, numbered_episodes in by_file:
        chunk_index, file_index = divmod(file_number, FILES_PER_CHUNK)
        path = folder / DATA_PATH.format(chunk_index=chunk_index, file_index=file_index)
        with pq.ParquetWriter(_with_parents(path), schema) as data_file:
            for _, episode in numbered_episodes:
                task_index = catalog.tasks.setdefault(episode.task, len(catalog.tasks))
                columns = _with_indices(episode, task_index, catalog.num_frames, fps)
                arrays = [_to_arrow(columns[name], feature) for name, feature in features.items()]
                data_file.write_table(pa.table(arrays, schema=schema))  # one row group
                catalog.add(episode, _episode_stats(columns, features), chunk_index, file_index)

    pq.write_table(pa.Table.from_pylist(catalog.rows), _with_parents(folder / EPISODES_PATH))
    pq.write_table(_task_table(catalog.tasks), folder / "meta/tasks.parquet")
    _write_json(folder / "meta/stats.json", {k: v.as_lists() for k, v in catalog.stats.items()})
    _write_json(folder / "meta/info.json", _info(catalog, features, fps, robot_type))


class _Catalog:
    """Accumulates the episode table and the statistics of the episodes written so far."""

    def __init__(self) -> None:
        self.tasks: dict[str, int] = {}
        self.num_frames = 0
        self.rows: list[dict[str, Any]] = []
        self.stats: dict[str, Stats] = {}

    def add(
        self, episode: LabeledEpisode, stats: Mapping[str, Stats], chunk_index: int, file_index: int
    ) -> None:
        length = stats["index"].num_frames
        self.rows.append(
            {
                "episode_index": episode.id,
                "tasks": [episode.task],
                "length": length,
                "data/chunk_index": chunk_index,
                "data/file_index": file_index,
                "dataset_from_index": self.num_frames,
                "dataset_to_index": self.num_frames + length,
                **{
                    f"stats/{name}/{statistic}": values
                    for name in stats
                    for statistic, values in stats[name].as_lists().items()
                },
                "meta/episodes/chunk_index": 0,
                "meta/episodes/file_index": 0,
            }
        )
        self.num_frames += length
        for name, new in stats.items():
            self.stats[name] = self.stats[name].pooled_with(new) if name in self.stats else new


def _refuse_to_overwrite(folder: Path) -> None:
    # Empty folders are fine: Snakemake creates the parents of a rule's outputs.
    if any(path.is_file() for part in ("data", "meta") for path in (folder / part).rglob("*")):
        raise FileExistsError(f"{folder} already holds a dataset: remove it or use another folder")


def _with_indices(episode: LabeledEpisode, task_index: int, first_index: int, fps: int) -> Episode:
    frame_index = np.arange(len(next(iter(episode.columns.values()))), dtype=np.int64)
    return {
        **episode.columns,
        "timestamp": (frame_index / fps).astype(np.float32),
        "frame_index": frame_index,
        "episode_index": np.full_like(frame_index, episode.id),
        "index": first_index + frame_index,
        "task_index": np.full_like(frame_index, task_index),
    }


def _episode_stats(columns: Episode, features: Mapping[str, ColumnSpec]) -> dict[str, Stats]:
    return {
        name: (Stats.of_images if feature.dtype == "image" else Stats.of_values)(columns[name])
        for name, feature in features.items()
    }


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


def _to_arrow(values: NDArray[Any], feature: ColumnSpec) -> pa.Array:
    cells: Sequence[Any]
    if feature.dtype == "image":
        cells = [{"bytes": _png(v), "path": f"frame-{i:06d}.png"} for i, v in enumerate(values)]
    else:
        cells = values.tolist()
    return pa.array(cells, _arrow_type(feature))


def _png(picture: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    # For rendered images the default level takes three times as long, and saves 6%.
    Image.fromarray(picture).save(buffer, format="PNG", compress_level=1)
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


def _info(
    catalog: _Catalog, features: Mapping[str, ColumnSpec], fps: int, robot_type: str
) -> dict[str, Any]:
    ids = [row["episode_index"] for row in catalog.rows]
    return {
        "codebase_version": "v3.0",
        "fps": fps,
        "features": {name: vars(feature) for name, feature in features.items()},
        "total_episodes": len(catalog.rows),
        "total_frames": catalog.num_frames,
        "total_tasks": len(catalog.tasks),
        "chunks_size": FILES_PER_CHUNK,
        # LeRobot's defaults. They only matter if it appends to the dataset.
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "data_path": DATA_PATH,
        "video_path": None,
        "robot_type": robot_type,
        "splits": {"train": f"{min(ids)}:{max(ids) + 1}"},
    }


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")
    partial.replace(path)


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
