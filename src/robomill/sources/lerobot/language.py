"""An episode's annotations, from the language columns and from `subtask_index`."""

import json
import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from robomill.config.recipe import SUBTASK
from robomill.errors import EpisodeError
from robomill.sources.annotations import NEAR_SECONDS, UNREAD_ANNOTATIONS, Annotation
from robomill.sources.lerobot.subtasks import SUBTASK_FILE, SUBTASK_INDEX, SubtaskTable
from robomill.sources.lerobot.tables import DataFile, is_list
from robomill.sources.records import Record

PERSISTENT = "language_persistent"
EVENTS = "language_events"
ANNOTATION_COLUMNS = (PERSISTENT, EVENTS, SUBTASK_INDEX)
SLACK_FRAMES = 0.01  # a time that was rounded to float32 must still meet its own row
NO_SUBTASK = -1


class LanguageColumns:
    """Each method raises an EpisodeError unless all of its column can be read right."""

    def __init__(self, file: DataFile, rows: NDArray[np.intp], fps: float) -> None:
        self._file = file
        self._rows = rows
        self._steady_seconds = np.arange(len(rows)) / fps
        self._slack = SLACK_FRAMES / fps

    def persistent(self) -> list[Annotation]:
        cells = self._lists(PERSISTENT)
        if cells is None:
            return []
        entries = cells[0].as_py() or []
        fields = [self._fields(PERSISTENT, entry) for entry in entries]
        times = [self._time(entry) for entry in entries]
        if not cells.equals(cells.take(np.zeros(len(cells), np.intp))):
            raise self._fault(f"{PERSISTENT} is not the same list on all of the episode's rows")
        seconds = self._seconds()
        return [
            Annotation(*self._place(seconds, time), **own)
            for time, own in sorted(zip(times, fields, strict=True), key=lambda pair: pair[0])
        ]

    def events(self) -> list[Annotation]:
        cells = self._lists(EVENTS)
        if cells is None:
            return []
        rows = pc.list_parent_indices(cells).to_pylist()
        return [
            Annotation(row, False, (row, row + 1), **self._fields(EVENTS, entry))
            for row, entry in zip(rows, cells.flatten().to_pylist(), strict=True)
        ]

    def indexed_subtasks(self, table: SubtaskTable | None) -> list[Annotation]:
        """One for each run of equal indices. A run with no subtask ends the one before."""
        found: list[Annotation] = []
        for row, index in self._index_runs():
            content = None
            if index != NO_SUBTASK:
                if table is None:
                    raise self._fault(f"{SUBTASK_INDEX} is {index}, but {SUBTASK_FILE} is missing")
                content = table.text(index) or None
            if content or (found and found[-1].content):
                place = self._place(self._steady_seconds, self._steady_seconds[row])
                found.append(Annotation(*place, "assistant", content, SUBTASK))
        return found

    def has_indexed_subtasks(self) -> bool:
        return any(index != NO_SUBTASK for _, index in self._index_runs())

    def _index_runs(self) -> Iterator[tuple[int, int]]:
        """Each run's first row and index."""
        if SUBTASK_INDEX not in self._file.names:
            return
        row, cells = 0, self._file.cells(SUBTASK_INDEX, self._rows).to_pylist()
        for index, run in groupby(map(self._index, cells)):
            yield row, index
            row += len(list(run))

    def _index(self, cell: Any) -> int:
        value = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return NO_SUBTASK
        if not isinstance(value, int | float) or not float(value).is_integer():
            raise self._fault(f"{SUBTASK_INDEX} is {cell!r:.80}, not a whole number")
        return int(value)

    def _lists(self, name: str) -> pa.Array | None:
        """None where the episode has no entry in this column."""
        if name not in self._file.names:
            return None
        cells = self._file.cells(name, self._rows)
        if cells.null_count == len(cells):
            return None
        if not is_list(cells.type):
            raise self._fault(f"{name} has the type {cells.type}, not that of a list")
        return cells if len(cells.flatten()) else None

    def _fields(self, name: str, entry: Any) -> Record:
        if not isinstance(entry, dict) or entry.get("role") is None:
            raise self._fault(f"{name} has an entry with no role: {entry!r:.80}")
        fields = {key: entry.get(key) for key in ("role", "content", "style", "camera")}
        for key, value in fields.items():
            if not isinstance(value, str | None):
                raise self._fault(f"{name} has the {key} {value!r:.80}, which is not text")
        calls = entry.get("tool_calls")
        try:
            return fields | {"tool_calls": _as_json(calls)}
        except (TypeError, ValueError):
            raise self._fault(f"{name} has tool_calls {calls!r:.80}, not a list of JSON") from None

    def _time(self, entry: Record) -> float:
        time = entry.get("timestamp")
        if not isinstance(time, int | float) or not math.isfinite(time):
            raise self._fault(f"{PERSISTENT} has an entry whose timestamp is {time!r:.80}")
        return time

    def _seconds(self) -> NDArray[np.float64]:
        if "timestamp" not in self._file.names:
            return self._steady_seconds
        seconds = self._file.numbers("timestamp", self._rows).reshape(-1).astype(np.float64)
        if len(seconds) != len(self._rows) or not (np.diff(seconds, prepend=-np.inf) > 0).all():
            raise self._fault(f"the rows' timestamps do not rise, so {PERSISTENT} fits no rows")
        return seconds

    def _place(
        self, seconds: NDArray[np.float64], time: float
    ) -> tuple[int, bool, tuple[int, int]]:
        """The first three fields of a persistent annotation."""
        reach = NEAR_SECONDS + self._slack
        bounds = [time - self._slack, time - reach, time + reach]
        start, first, stop = np.searchsorted(seconds, bounds).tolist()
        return start, True, (first, stop)

    def _fault(self, cause: str) -> EpisodeError:
        return EpisodeError(UNREAD_ANNOTATIONS, f"{self._file.path}: {cause}.")


def _as_json(calls: Any) -> tuple[str, ...]:
    """Writers store a call as a struct, or as JSON text."""
    if not isinstance(calls, list | None):
        raise TypeError
    texts = [c if isinstance(c, str) else json.dumps(c, ensure_ascii=False) for c in calls or []]
    for text in texts:
        json.loads(text)
    return tuple(texts)
