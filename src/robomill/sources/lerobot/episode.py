"""One episode of a LeRobot dataset."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.base import parse
from robomill.config.recipe import SUBTASK
from robomill.errors import EpisodeError, some
from robomill.sources.annotations import UNREAD_ANNOTATIONS, Annotation
from robomill.sources.episode import Episode, Frames
from robomill.sources.lerobot.language import PERSISTENT, LanguageColumns
from robomill.sources.lerobot.spans import Span, first_frame
from robomill.sources.lerobot.subtasks import SUBTASK_INDEX, SubtaskTable
from robomill.sources.lerobot.tables import DataFile, ImageFrames
from robomill.sources.reader import SHARED, Entry
from robomill.sources.video import VideoFrames


class LeRobotEpisode(Episode):
    def __init__(
        self,
        entry: Entry,
        file: DataFile,
        tasks: dict[int, str],
        subtasks: SubtaskTable | None,
        index_video: Callable[[str], tuple[VideoFrames, NDArray[np.float64]]],
    ) -> None:
        super().__init__(entry.id, (name for name in entry.parts if name != SHARED))
        self._parts = entry.parts
        self._fps: float = entry.parts[SHARED].details["fps"]
        self._file = file
        self._rows = file.rows_of(entry.id)
        self._tasks = tasks
        self._subtasks = subtasks
        self._index_video = index_video
        if entry.declared_length not in (None, len(self)):
            self.warn(
                "length",
                f"The metadata says {entry.declared_length} frames, but {file.path} "
                f"has {len(self)} rows. The rows were counted.",
            )
        self._check_clock()

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        return self._file.numeric

    @cached_property
    def row_tasks(self) -> list[str]:
        listed: list[str] = self._parts[SHARED].details["listed_tasks"]
        if "task_index" not in self.columns:
            return [listed[0] if listed else ""] * len(self)
        indices = self.column("task_index").reshape(-1).tolist()
        texts = {index: self._text_of(index, listed) for index in dict.fromkeys(indices)}
        return [texts[index] for index in indices]

    @cached_property
    def annotations(self) -> list[Annotation]:
        columns = LanguageColumns(self._file, self._rows, self._fps)
        try:
            found = columns.persistent() + columns.events()
            if not any(own.persistent and own.style == SUBTASK for own in found):
                found = columns.indexed_subtasks(self._subtasks) + found
            elif columns.has_indexed_subtasks():
                message = f"{SUBTASK_INDEX} is not read, since {PERSISTENT} has subtasks too."
                self.warn("two_subtasks", f"{self._file.path}: {message}")
        except EpisodeError as error:
            self.warn(UNREAD_ANNOTATIONS, f"{error} None of the episode's annotations are used.")
            return []
        return sorted(found, key=lambda annotation: annotation.start)

    def _text_of(self, index: int, listed: list[str]) -> str:
        if index in self._tasks:
            if listed and self._tasks[index] not in listed:
                self.warn(
                    "task_text",
                    f"The episode lists {listed[0]!r}, but its rows point to "
                    f"{self._tasks[index]!r} in the task table. The table's text is used.",
                )
            return self._tasks[index]
        if len(listed) == 1 and listed[0] not in self._tasks.values():
            self.warn("task_text", f"The task table lacks task {index}; the episode's is used.")
            return listed[0]
        if not listed and not self._tasks:
            return ""
        raise EpisodeError(
            "task_mismatch",
            f"{self._file.path}: episode {self.id} has task_index {index}, which the task table "
            f"does not give to any of its listed tasks ({some(map(repr, listed))}).",
        )

    def _read_column(self, name: str) -> NDArray[Any]:
        return self._file.numbers(name, self._rows)

    def _open_camera(self, name: str) -> Frames:
        part = self._parts[name]
        if not part.files:
            if name not in self._file.names:
                raise EpisodeError(
                    "missing_camera", f"Episode {self.id} has no video and no column of {name}."
                )
            return ImageFrames(self._file, name, self._rows)
        video, seconds = self._index_video(part.files[0])
        span = parse(Span, part.details) if part.details else None
        try:
            first, doubt = first_frame(seconds, span, len(self), self._fps)
        except EpisodeError as error:
            raise EpisodeError(error.code, f"{video.path}: {error}.") from None
        if doubt:
            self.warn("video_pairing", f"{video.path}: {doubt}.")
        return video.cut(first, len(self))

    def _check_clock(self) -> None:
        if "timestamp" not in self.columns:
            return
        try:
            seconds = self.column("timestamp").reshape(-1).astype(np.float64)
        except EpisodeError as error:
            self.warn("timestamps", f"{error} Row i gets frame i.")
            return
        drift = np.abs(seconds - seconds[0] - np.arange(len(seconds)) / self._fps).max()
        if drift * self._fps >= 0.5:
            self.warn(
                "timestamps",
                f"{self._file.path}: the timestamps stray {drift:.3g} s from {self._fps:g} fps. "
                "Row i gets frame i.",
            )
