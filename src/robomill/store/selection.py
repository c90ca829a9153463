"""The filter's verdict on each episode, and the statistics of those kept for training."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from robomill.config.base import parse, plain
from robomill.config.model import ChannelStats
from robomill.files import read_json, write_json
from robomill.store.staged import read_records

Split = Literal["train", "val"]
ABSOLUTE = ".absolute"
"""Ends the name of a state's statistics, where its own holds those of relative actions."""
VERDICTS = pa.schema(
    [
        ("episode", pa.int64()),
        ("frames", pa.int64()),
        ("kept", pa.bool_()),
        ("split", pa.string()),
        ("reason", pa.string()),
        ("dataset", pa.string()),
    ]
)


@dataclass(frozen=True)
class Verdict:
    episode: int
    frames: int
    kept: bool
    split: Split | None
    reason: str | None
    """Why it was dropped."""
    dataset: str


def write_verdicts(folder: Path, verdicts: Sequence[Verdict]) -> None:
    table = pa.Table.from_pylist([asdict(verdict) for verdict in verdicts], VERDICTS)
    pq.write_table(table, folder / "episodes.parquet")


def read_verdicts(folder: Path) -> list[Verdict]:
    return [Verdict(**record) for record in read_records(folder / "episodes.parquet")]


def episodes_of(folder: Path, split: Split) -> list[int]:
    return [verdict.episode for verdict in read_verdicts(folder) if verdict.split == split]


def write_stats(folder: Path, stats: dict[str, ChannelStats]) -> None:
    write_json(folder / "stats.json", plain(stats))


def read_stats(folder: Path) -> dict[str, ChannelStats]:
    """By column."""
    return parse(dict[str, ChannelStats], read_json(folder / "stats.json"))
