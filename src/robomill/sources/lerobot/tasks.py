"""The text of each row: from the task table, checked against the episode's own list."""

from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.errors import EpisodeError, some
from robomill.sources.episode import Finding
from robomill.sources.lerobot.catalogue import Listed
from robomill.sources.lerobot.metadata import read_texts, summary, text_of
from robomill.sources.lerobot.tables import DataFile
from robomill.sources.records import Record

TASK_FILES = ("meta/tasks.jsonl", "meta/tasks.parquet")
TASK_INDEX = "task_index"
TEXT_COLUMNS = ("task", "language_instruction", "instruction", "prompt")
LABELS = ("valid", "invalid")  # GR00T keeps these in the task table


class TaskTable:
    def __init__(self, root: Path, version: str, episodes: Collection[Listed]) -> None:
        names = TASK_FILES[::-1] if version == "v3.0" else TASK_FILES
        self.file = next((name for name in names if (root / name).exists()), None)
        self.texts, faults = read_texts(root, self.file or names[0], "task")
        self.findings = []
        if faults:
            message = f"{summary(faults)} Where a task is lost, an episode's own text is used."
            self.findings.append(Finding("broken_metadata", "warning", message))
        if self.file and not (root / self.file).stat().st_size:
            self.file = None
        self._indices: dict[str, list[int]] = defaultdict(list)
        for index, text in sorted(self.texts.items()):
            self._indices[text].append(index)
        self._listed = {episode.id: self._own(episode) for episode in episodes}
        listed = {_gist(text) for own in self._listed.values() for text in own}
        self._is_edited = any(_gist(text) not in listed for text in self._indices)

    def part_of(self, episode: int, description: str | None) -> tuple[list[str], Record]:
        """An entry's files and details. It carries just its own tasks, so that a new task leaves
        it as it was, unless its rows may point to a text that it does not list."""
        listed = self._listed[episode]
        details: Record = {"listed_tasks": listed}
        if description:
            details["description"] = description
        is_in_table = all(text in self._indices for text in listed)
        if not self.file or (listed and is_in_table and not description):
            own = [[index, text] for text in listed for index in self._indices.get(text, [])]
            return [], details | {"tasks": own}
        return [self.file], details | {"may_differ": self._is_edited and not is_in_table}

    def _own(self, episode: Listed) -> list[str]:
        stated = episode.record.get("tasks") or episode.record.get("task") or []
        try:
            return [
                text_of(self.texts.get(task, task) if isinstance(task, int) else task)
                for task in (stated if isinstance(stated, list) else [stated])
            ]
        except ValueError as error:
            message = f"The tasks that episode {episode.id} lists are not used: {error}."
            episode.warnings.append(["task_text", message])
            return []


class RowTasks:
    def __init__(
        self,
        file: DataFile,
        rows: NDArray[np.intp],
        details: Record,
        table: dict[int, str],
        warn: Callable[[str, str], None],
    ) -> None:
        self._file, self._rows, self._details, self._table = file, rows, details, table
        self._warn = warn
        self._listed = [text for text in details["listed_tasks"] if not _is_label(text)]

    def read(self) -> list[str]:
        indices = self._cells(TASK_INDEX)
        known = {self._table[index] for index in set(indices) if index in self._table}
        if described := self._cells(self._details.get("description", "")):
            own = {cell if isinstance(cell, str) else self._table.get(cell) for cell in described}
            # Beside a description, a single word is the task's name.
            self._listed = [text for text in self._listed if text in own or " " in text]
            if all(text not in own and " " not in text for text in known):
                return self._texts(described)
            if known != own:
                message = f"{TASK_INDEX} and {self._details['description']} give different texts"
                self._warn("task_text", f"{self._file.path}: {message}. The first is used.")
        if not known and (name := next(filter(self._file.is_text, TEXT_COLUMNS), None)):
            return self._texts(self._cells(name))
        if indices and not (known and all(map(_is_label, known))):
            return self._texts(indices)
        if known or len(self._listed) > 1:
            message = "the rows point to no task, so the first that the episode lists is used"
            self._warn("task_text", f"{self._file.path}: {message}.")
        return [self._listed[0] if self._listed else ""] * len(self._rows)

    def _cells(self, name: str) -> list[Any]:
        """Each row's index or text; none without the column."""
        if self._file.is_text(name):
            return [cell or "" for cell in self._file.cells(name, self._rows).to_pylist()]
        return self._file.scalars(name, self._rows).tolist() if name in self._file.numeric else []

    def _texts(self, cells: list[Any]) -> list[str]:
        texts = {c: c if isinstance(c, str) else self._text_of(c) for c in dict.fromkeys(cells)}
        return [texts[cell] for cell in cells]

    def _text_of(self, index: float) -> str:
        listed, text = self._listed, self._table.get(index)  # type: ignore[call-overload]
        if text is None:
            if len(listed) == 1 and listed[0] not in self._table.values():
                self._warn(
                    "task_text", f"The task table lacks task {index:g}; the episode's is used."
                )
                return listed[0]
            if not listed and self._details.get("tasks") == []:  # there is no table
                return ""
        elif not listed or _gist(text) in map(_gist, listed):
            return str(text)
        elif self._details.get("may_differ"):
            self._warn(
                "task_text",
                f"The episode lists {listed[0]!r}, but its rows point to {text!r} in the task "
                "table. The table's text is used.",
            )
            return str(text)
        raise EpisodeError(
            "task_mismatch",
            f"{self._file.path}: the rows point to task {index:g}, which the task table does not "
            f"give to any that the episode lists ({some(map(repr, listed))}). Mend either.",
        )


def _is_label(text: str) -> bool:
    return _gist(text) in LABELS


def _gist(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")
