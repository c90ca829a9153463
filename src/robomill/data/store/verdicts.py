"""Stores the filter's verdict on each episode, and the findings that it was based on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from robomill.data.episode import Finding
from robomill.data.store.staged import EPISODE, FINDINGS, read_records

Split = Literal["train", "val"]
VERDICTS = pa.schema(
    [
        EPISODE,
        ("frames", pa.int64()),
        ("kept", pa.bool_()),
        ("split", pa.string()),
        ("reason", pa.string()),
        ("dataset", pa.string()),
        ("start", pa.int64()),
        ("stop", pa.int64()),
        ("cause", pa.string()),
    ]
)


@dataclass(frozen=True)
class Verdict:
    """The filter's decision on one episode: whether it is kept, its split and its trimmed rows."""

    episode: int
    frames: int
    kept: bool
    split: Split | None
    reason: str | None
    """Why it was dropped."""
    dataset: str
    start: int
    stop: int
    """The half-open range of rows that trimming leaves."""
    cause: str | None = None
    """The kind of `reason`: a finding's code, a key, `too_short` or `unusual_width`."""


def write_verdicts(folder: Path, verdicts: Sequence[Verdict]) -> None:
    """Writes the verdicts to `episodes.parquet` in a filter artifact."""
    table = pa.Table.from_pylist(list(map(vars, verdicts)), VERDICTS)
    pq.write_table(table, folder / "episodes.parquet")


def read_verdicts(folder: Path) -> list[Verdict]:
    """Returns a filter artifact's verdicts on all episodes, kept or dropped."""
    return [Verdict(**record) for record in read_records(folder / "episodes.parquet")]


def episodes_of(folder: Path, split: Split) -> dict[int, range]:
    """Returns a split's episodes, each with its rows after trimming."""
    return {v.episode: range(v.start, v.stop) for v in read_verdicts(folder) if v.split == split}


def write_findings(folder: Path, findings: Sequence[tuple[int, Finding]]) -> None:
    """Writes (episode, finding) pairs to `findings.parquet`."""
    records = [{"episode": episode, **finding.as_plain()} for episode, finding in findings]
    pq.write_table(pa.Table.from_pylist(records, FINDINGS), folder / "findings.parquet")


def read_findings(folder: Path) -> list[tuple[int, Finding]]:
    """Returns the (episode, finding) pairs that `write_findings` wrote."""
    records = read_records(folder / "findings.parquet")
    return [(record.pop("episode"), Finding(**record)) for record in records]
