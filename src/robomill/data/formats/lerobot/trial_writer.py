"""Writes the steps that a `Recorder` sends. It runs as a process, and exits with the recorder."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from robomill.artifacts.locks import HeldError, lock
from robomill.config.export import ENVIRONMENT, POLICY, SUCCESS, TRIAL_MARK, TrialFormat
from robomill.data.formats.lerobot.writer import (
    EPISODES_PATH,
    INDEX_FEATURES,
    INFO_PATH,
    VERSION,
    ColumnSpec,
    DatasetWriter,
    Episode,
    JpegSpec,
    LabeledEpisode,
)
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import is_leftover, read_json

SUCCESS_ROW = "next.success"
IMAGE_AXES = ("height", "width", "channels")
MOST_PNG_PIXELS = 256 * 256
"""A camera's larger images are stored as JPEG, since PNG would not keep up with it."""
PIECE_ROWS = 32
Shapes = Mapping[str, tuple[int, ...]]


class _DiscardedError(Exception):
    """Signals that the episode under way is not to be saved."""


def trial_features(trials: TrialFormat, shapes: Shapes) -> dict[str, ColumnSpec]:
    """Describes the columns of a recording, whose cameras, state and action have these shapes."""
    features = {}
    for name, shape in shapes.items():
        if name in trials.cameras:
            kind = ColumnSpec if shape[0] * shape[1] <= MOST_PNG_PIXELS else JpegSpec
            features[name] = kind("image", shape, IMAGE_AXES)
        else:
            names = trials.names.get("action" if name == trials.action else "state", [])
            features[name] = ColumnSpec(
                "float32", shape, (*names,) if (len(names),) == shape else None
            )
    return features | {SUCCESS_ROW: ColumnSpec("bool")}


class TrialWriter:
    """Appends each episode that comes over a connection to a recording, as a data file."""

    def __init__(self, connection: Connection, folder: Path, trials: TrialFormat) -> None:
        self._connection, self._folder, self._trials = connection, folder, trials
        self._is_under_way = False
        self.shapes = self._recorded_shapes() if _holds_files(folder) else {}
        self._writer: DatasetWriter | None = None
        for part in ("data", "meta"):
            for path in filter(is_leftover, (folder / part).rglob(".*")):
                path.unlink()
        if self.shapes:
            self._open(self.shapes)

    def write_episode(self) -> None:
        """Writes the next episode, and answers its end with its id, or with why it is not saved."""
        _, task = self._connection.recv()
        attributes: dict[str, Any] = {TRIAL_MARK: True, POLICY: self._trials.policy}
        self._is_under_way, pieces = True, self._pieces(attributes)
        with suppress(_DiscardedError):
            first = next(pieces)
            try:
                shapes = {name: own.shape[1:] for name, own in first.items() if name != SUCCESS_ROW}
                writer = self._writer or self._open(shapes)
                number = len(writer.rows)
                writer.write_file(
                    [LabeledEpisode(number, task, chain([first], pieces), attributes)]
                )
                writer.write_metadata()
            except OSError as error:
                self._writer = None  # the next episode goes on from what is on the disk
                while self._is_under_way:
                    next(pieces)
                self._connection.send(
                    RobomillError(f"The episode could not be saved in {self._folder}: {error}")
                )
            else:
                self._connection.send(number)

    def _open(self, shapes: Shapes) -> DatasetWriter:
        assert self._trials.fps
        features = trial_features(self._trials, shapes)
        writer = DatasetWriter(self._folder, features, self._trials.fps, robot_type=None)
        if (self._folder / EPISODES_PATH).exists():
            writer.resume()
        # This marks a new folder as a recording, and completes one that a kill interrupted.
        writer.write_metadata()
        self._writer = writer
        return writer

    def _pieces(self, attributes: dict[str, Any]) -> Iterator[Episode]:
        """Yields the episode's rows a few at a time. At its end, `attributes` gets its success."""
        rows: list[Episode] = []
        while self._is_under_way:
            request, argument = self._connection.recv()
            self._is_under_way = request == "step"
            if request == "discard":
                raise _DiscardedError
            if request == "end" or len(rows) == PIECE_ROWS:
                flags = np.zeros(len(rows), bool)
                if request == "end":
                    flags[-1] = attributes[SUCCESS] = argument
                yield {n: np.stack([row[n] for row in rows]) for n in rows[0]} | {
                    SUCCESS_ROW: flags
                }
                rows = []
            rows.append(argument)

    def _recorded_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of an existing recording. Raises unless these trials may join it."""
        folder, trials, table = self._folder, self._trials, self._folder / EPISODES_PATH
        info = read_json(folder / INFO_PATH) if (folder / INFO_PATH).exists() else {}
        features = info.get("features", {})
        is_ours = not info.get("splits")  # it has no episode yet
        if table.exists():
            attributes = pq.read_schema(table).names
            is_ours = TRIAL_MARK in attributes and ENVIRONMENT not in attributes
        if not (is_ours and info.get("codebase_version") == VERSION and SUCCESS_ROW in features):
            raise RobomillError(
                f"{folder} holds files that robomill's recorder did not write. Record into a new "
                "folder. To train on two datasets, use dataset.others."
            )
        own = {n: f for n, f in features.items() if n not in (*INDEX_FEATURES, SUCCESS_ROW)}
        shapes = {name: tuple(feature["shape"]) for name, feature in own.items()}
        names = [*trials.cameras, *filter(None, [trials.state]), trials.action]
        wanted = trial_features(trials, shapes)
        is_alike = all(
            name in own and tuple(own[name]["names"] or ()) == (wanted[name].names or ())
            for name in names
        )
        cameras = {name for name, feature in own.items() if feature["dtype"] == "image"}
        if not is_alike or cameras != set(trials.cameras) or info["fps"] != trials.fps:
            raise RobomillError(
                f"The recording in {folder} has {format_list(own)} at {info['fps']:g} fps. This "
                f"policy has {format_list(names)} at {trials.fps:g} fps, or names their channels "
                "otherwise. Record into another folder."
            )
        return shapes


def _holds_files(folder: Path) -> bool:
    """Returns whether `folder` has a file that is not hidden, as locks and drafts are."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return any(not any(part.startswith(".") for part in file.parts) for file in files)


def serve(connection: Connection) -> None:
    """Opens the recording that the first message names, and writes episodes until it hangs up."""
    _, (folder, trials) = connection.recv()
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(lock(folder / "meta", wait=False))
            writer = TrialWriter(connection, folder, trials)
        except HeldError:
            connection.send(RobomillError(f"Another recorder is writing to {folder}."))
        except (OSError, RobomillError) as error:
            is_plain = type(error) is RobomillError
            connection.send(
                error if is_plain else RobomillError(f"Cannot record in {folder}: {error}")
            )
        else:
            connection.send(writer.shapes)
            while True:
                writer.write_episode()


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # the recorder has closed, or was killed
        serve(Connection(int(sys.argv[1])))
