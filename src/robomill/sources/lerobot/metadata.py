"""The tables in `meta/`, as far as they can be read."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from robomill.errors import EpisodeError
from robomill.sources.lerobot.tables import MOST_FILE_BYTES, unreadable_table
from robomill.sources.limits import (
    MOST_EPISODES,
    MOST_METADATA_BYTES,
    require_at_most,
    require_small_file,
)
from robomill.sources.reader import require_content
from robomill.sources.records import Record

NOT_UNICODE = re.compile("[\ud800-\udfff]")
"""Bytes that were not UTF-8, or half of an emoji, which JSON can hold but no later file could."""


@dataclass
class Table:
    records: list[Record] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """A sentence for each line or file that gave no record. None names the dataset's place."""
    is_cut: bool = False
    """Whether just the last line is at fault."""


def read_json(path: Path) -> Record:
    try:
        record = json.loads(_text(path))
    except (ValueError, RecursionError) as error:
        raise EpisodeError("corrupt_metadata", f"{path} cannot be read: {error}.") from None
    if not isinstance(record, dict):
        raise EpisodeError("corrupt_metadata", f"{path} holds no JSON object.")
    return record


def read_table(root: Path, name: str) -> Table:
    """Parquet or JSON lines. Raises only if the file is past a limit."""
    path = root / name
    try:
        if path.suffix == ".parquet":
            return Table(_parquet_records(path))
        text = _text(path).rstrip()
    except EpisodeError as error:
        if error.code == "too_large":
            raise
        return Table(faults=[error.message.replace(f"{root}/", "")])
    is_array = text.startswith("[")  # one JSON value, which may take many lines
    table, lines = Table(), [text] if is_array else re.split("\r\n?|\n", text)
    for number, line in enumerate(lines, start=1):
        try:
            found = json.loads(line) if line.strip() and not line.startswith(("#", "//")) else []
            for record in found if isinstance(found, list) else [found]:
                if not isinstance(record, dict):
                    raise ValueError("it is another kind of value")
                table.records.append(record)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            table.faults.append(f"{name}, line {number}, is not a JSON object: {cause}.")
            table.is_cut = (len(table.faults), number) == (1, len(lines))
    return table


def read_texts(root: Path, name: str, noun: str) -> tuple[dict[int, str], list[str]]:
    """Tasks or subtasks by their index, whatever the order of the rows; and the faults."""
    table = read_table(root, name)
    texts: dict[int, str] = {}
    disputed = set()
    for record in table.records:
        try:
            # pandas writes an unnamed index under the second name.
            text = text_of(record[noun] if noun in record else record["__index_level_0__"])
            index = whole(record[f"{noun}_index"])
        except KeyError:
            table.faults.append(f"{name} needs the columns {noun} and {noun}_index.")
        except ValueError as error:
            table.faults.append(f"{name} is wrong: {error}.")
        else:
            if texts.setdefault(index, text) != text:
                disputed.add(index)
                table.faults.append(f"{name} has two texts for {noun}_index {index}.")
    return {index: text for index, text in texts.items() if index not in disputed}, table.faults


def summary(faults: list[str]) -> str:
    return faults[0] + (f" {len(faults) - 1} more faults follow." if faults[1:] else "")


def text_of(task: Any) -> str:
    if not isinstance(task, str | None) or NOT_UNICODE.search(task or ""):
        raise ValueError(f"{task!a:.80} is not text in UTF-8")
    return task or ""


def whole(value: Any) -> int:
    """An index or count. Some writers store them as floats, or in quotes."""
    if type(value) is int and 0 <= value < 2**63:  # nearly all, and the checks below are slow
        return value
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if not isinstance(value, int | float) or not 0 <= value < 2**63 or value % 1:
        raise ValueError(f"{value!r:.40} is not a whole number")
    return int(value)


def _text(path: Path) -> str:
    require_small_file(path, MOST_METADATA_BYTES)
    require_content(path)
    content = path.read_bytes()
    try:
        # A line that was cut within a letter must not cost the others.
        return content.decode(json.detect_encoding(content), "surrogateescape")
    except UnicodeDecodeError:
        raise EpisodeError("corrupt_metadata", f"{path} is not text. Save it as UTF-8.") from None


def _parquet_records(path: Path) -> list[Record]:
    require_small_file(path, MOST_FILE_BYTES)
    require_content(path)
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            rows = max(file.metadata.num_rows, sum(group.num_rows for group in groups))
            require_at_most(path, rows, MOST_EPISODES, "rows")
            names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            return file.read(names).to_pylist()
    except (ValueError, OverflowError, OSError, pa.ArrowException) as error:
        raise unreadable_table(path, error) from None
