"""Writes LeRobot datasets of many episodes, each tiny and unlike the others."""

import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robomill.sources.lerobot.info import USUAL_PATHS

VERSIONS = ("v2.1", "v3.0")
CAMERAS = [f"observation.images.{name}" for name in ("left", "right", "wrist")]
WIDTHS = {"action": 12, "observation.state": 16}
FPS, SIDE, TASKS = 10, 16, 50
FEWEST_ROWS, MOST_ROWS = 10, 13
CHUNK = 1000  # files in a folder
SHARING = 200  # episodes in a file of v3.0


def write_dataset(root: Path, version: str, count: int) -> None:
    """`meta/info.json` comes last, so a folder that has it is whole."""
    step = SHARING if version == "v3.0" else 1
    groups = [range(first, min(first + step, count)) for first in range(0, count, step)]
    with ProcessPoolExecutor() as pool:
        written = pool.map(partial(_write_files, root, version), groups, chunksize=SHARING // step)
        records = [record for own in written for record in own]
    tasks = [{"task_index": index, "task": _task(index)} for index in range(TASKS)]
    if version == "v3.0":
        stops = accumulate(record["length"] for record in records)
        for record, stop in zip(records, stops, strict=True):
            record |= {"dataset_from_index": stop - record["length"], "dataset_to_index": stop}
        table = _made(root / "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(records), table)
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
    else:
        for name, lines in {"episodes": records, "tasks": tasks}.items():
            _made(root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    features = {camera: {"dtype": "video", "shape": [SIDE, SIDE, 3]} for camera in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": [width]} for name, width in WIDTHS.items()}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": CHUNK, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info | USUAL_PATHS[version]))


def _write_files(root: Path, version: str, episodes: range) -> list[dict[str, Any]]:
    """The table and the videos that these episodes share. Gives their rows of the metadata."""
    number = episodes.start // SHARING
    chunk, file = divmod(number, CHUNK)
    place = {
        "episode_index": episodes.start,
        "episode_chunk": episodes.start // CHUNK,
        "chunk_index": chunk,
        "file_index": file,
    }
    paths, random = USUAL_PATHS[version], np.random.default_rng(episodes.start)
    lengths = random.integers(FEWEST_ROWS, MOST_ROWS + 1, len(episodes)).tolist()
    tables = [_rows(e, length, random) for e, length in zip(episodes, lengths, strict=True)]
    path = _made(root / paths["data_path"].format(**place))
    with pq.ParquetWriter(path, tables[0].schema) as writer:
        for table in tables:  # as in LeRobot, each episode is a row group
            writer.write_table(table)
    for camera in CAMERAS:
        path = _made(root / paths["video_path"].format(video_key=camera, **place))
        _write_video(path, lengths, random)

    records, start = [], 0
    for episode, length in zip(episodes, lengths, strict=True):
        record = {"episode_index": episode, "tasks": [_task(episode % TASKS)], "length": length}
        if version == "v3.0":
            for prefix in ["data", *(f"videos/{camera}" for camera in CAMERAS)]:
                record |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}
            for camera in CAMERAS:
                record[f"videos/{camera}/from_timestamp"] = start / FPS
                record[f"videos/{camera}/to_timestamp"] = (start + length) / FPS
        records.append(record)
        start += length
    return records


def _rows(episode: int, length: int, random: np.random.Generator) -> pa.Table:
    frames = np.arange(length)
    walks = {
        name: list(random.normal(size=(length, width)).cumsum(axis=0, dtype=np.float32))
        for name, width in WIDTHS.items()
    }
    bookkeeping = {
        "timestamp": (frames / FPS).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.full(length, episode),
        "task_index": np.full(length, episode % TASKS),
    }
    return pa.table(walks | bookkeeping)


def _write_video(path: Path, lengths: Sequence[int], random: np.random.Generator) -> None:
    """In each episode, one chequered picture fades into another."""
    with av.open(str(path), "w") as container:
        # H.264's encoder takes several times as long to start as such a video takes to write.
        stream = container.add_stream("mpeg4", rate=FPS)
        stream.width, stream.height, stream.thread_count = SIDE, SIDE, 1
        for length in lengths:
            ends = random.integers(30, 220, (2, 6, 4)).repeat(SIDE // 4, 1).repeat(SIDE // 4, 2)
            for planes in np.linspace(ends[0], ends[1], length).astype(np.uint8):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode())


def _task(index: int) -> str:
    return f"put object {index} in the drawer"


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
