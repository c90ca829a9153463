"""`meta/subtasks.parquet`, which holds the texts that the column `subtask_index` points to."""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

from robomill.artifacts.spec import digest
from robomill.errors import EpisodeError
from robomill.sources.annotations import UNREAD_ANNOTATIONS
from robomill.sources.lerobot.metadata import read_texts

SUBTASK_INDEX = "subtask_index"
SUBTASK_FILE = "meta/subtasks.parquet"


class SubtaskTable:
    """One that cannot be read raises only when it is asked for a text."""

    def __init__(self, root: Path) -> None:
        texts, faults = read_texts(root, SUBTASK_FILE, "subtask")
        self._texts, self._fault = ({}, faults[0]) if faults else (texts, "")
        entries = sorted(self._texts.items())
        self._indices = [index for index, _ in entries]
        self._digests = list(accumulate(entries, _chained, initial=digest(self._fault)))

    def identity(self, last: float | None) -> str:
        """A hash of the entries up to the index `last`, or of all."""
        return self._digests[-1 if last is None else bisect_right(self._indices, last)]

    def text(self, index: int) -> str:
        if index not in self._texts:
            lack = f"{SUBTASK_FILE} lacks {SUBTASK_INDEX} {index}."
            raise EpisodeError(UNREAD_ANNOTATIONS, self._fault or lack)
        return self._texts[index]


def _chained(before: str, entry: tuple[int, str]) -> str:
    return digest([before, entry])
