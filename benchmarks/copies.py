"""Copies of a dataset for the data benchmarks: longer ones, and ones at another picture size."""

import json
import os
import shutil
from pathlib import Path

import av
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

INFO = "meta/info.json"
LEROBOT_AV1 = {"g": "2", "crf": "30", "preset": "12"}


def copy(source: Path, root: Path) -> Path:
    """Writable, even if the source is not."""
    for file in filter(Path.is_file, source.rglob("*")):
        shutil.copyfile(file, made_way_for(root / file.relative_to(source)))
    return root


def reencode(root: Path, height: int, width: int) -> None:
    """A LeRobot dataset's videos at another size, coded as LeRobot does by default."""
    os.environ.setdefault("SVT_LOG", "0")
    for path in list(root.rglob("*.mp4")):
        draft = path.with_name("draft.mp4")
        with av.open(path) as old, av.open(draft, "w") as new:
            rate = old.streams.video[0].average_rate
            stream = new.add_stream("libsvtav1", rate, options=LEROBOT_AV1)
            stream.height, stream.width = height, width
            for frame in old.decode(video=0):
                frame.pict_type = av.video.frame.PictureType.NONE
                new.mux(stream.encode(frame))
            new.mux(stream.encode())
        draft.replace(path)
    info = json.loads((root / INFO).read_text())
    for feature in info["features"].values():
        if feature["dtype"] == "video":
            feature["shape"] = [height, width, 3]
            feature["info"] |= {"video.height": height, "video.width": width}
    (root / INFO).write_text(json.dumps(info))


def repeat(root: Path, times: int) -> None:
    """Repeats the episodes in files of their own, so that no reader's cache knows them."""
    if not (root / INFO).exists():
        _repeat_annotated(root, times)
        return
    info = json.loads((root / INFO).read_text())
    grow = _repeat_v3 if info["codebase_version"] == "v3.0" else _repeat_v2
    episodes, rows = grow(root, times)
    info |= {"total_episodes": episodes * times, "total_frames": rows * times, "splits": {}}
    (root / INFO).write_text(json.dumps(info))


def _repeat_annotated(root: Path, times: int) -> None:
    for path in list(root.glob("annotation/*/*.json")):
        for turn in range(1, times):
            record = json.loads(path.read_text())
            record["episode_id"] += turn * 10**6
            for video in record["videos"]:
                old = Path(video["video_path"])
                new = old.parent.with_name(str(record["episode_id"])) / old.name
                shutil.copyfile(root / old, made_way_for(root / new))
                video["video_path"] = str(new)
            path.with_stem(str(record["episode_id"])).write_text(json.dumps(record))


def _repeat_v2(root: Path, times: int) -> tuple[int, int]:
    listing = root / "meta/episodes.jsonl"
    records = [json.loads(line) for line in listing.read_text().splitlines()]
    episodes, rows = len(records), sum(record["length"] for record in records)
    files = list(root.rglob("episode_*.*"))
    for turn in range(1, times):
        for path in files:
            number = int(path.stem.removeprefix("episode_")) + turn * episodes
            shifts = {"episode_index": turn * episodes, "index": turn * rows}
            _copy_shifted(path, path.with_stem(f"episode_{number:06d}"), shifts)
    lines = (record | {"episode_index": number} for number, record in enumerate(records * times))
    listing.write_text("\n".join(map(json.dumps, lines)))
    return episodes, rows


def _repeat_v3(root: Path, times: int) -> tuple[int, int]:
    """Each turn is a chunk."""
    listing = pq.read_table(root / "meta/episodes/chunk-000")
    episodes, rows = len(listing), pc.sum(listing["length"]).as_py()
    files = list(root.rglob("chunk-000/*"))
    for turn in range(1, times):
        shifts = {name: turn for name in listing.column_names if name.endswith("/chunk_index")}
        shifts |= dict.fromkeys(["index", "dataset_from_index", "dataset_to_index"], turn * rows)
        shifts["episode_index"] = turn * episodes
        for path in files:
            _copy_shifted(path, path.parent.with_name(f"chunk-{turn:03d}") / path.name, shifts)
    return episodes, rows


def _copy_shifted(old: Path, new: Path, shifts: dict[str, int]) -> None:
    if old.suffix != ".parquet":
        shutil.copyfile(old, made_way_for(new))
        return
    table = pq.read_table(old)
    columns = [
        pc.add(table[name], shifts[name]) if name in shifts else table[name]
        for name in table.column_names
    ]
    pq.write_table(pa.table(columns, schema=table.schema), made_way_for(new))


def made_way_for(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
