"""Records a robot's trials step by step as a LeRobot dataset, without holding up its loop.

    with Recorder(folder, model.trial_format) as recorder:
        recorder.start_episode("Pick up the cube.")
        for observation, action in ...:
            recorder.add(observation, action)
        recorder.end_episode(success=True)

`trial_format` is a property of `ExportedModel`. A process of its own encodes and writes, since a
thread would compete with the loop for the GIL.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robomill.config.data import Flip
from robomill.config.export import TrialFormat
from robomill.data.episode_view import FLIPPED_AXES
from robomill.utils.errors import RobomillError, format_list

WRITER = "robomill.data.formats.lerobot.trial_writer"
USUAL_STATE = "observation.state"
MOST_WAITING_BYTES = 2**31
Row = dict[str, NDArray[Any]]


class Recorder:
    """Appends episodes to the recording in `folder`, or begins one. Use it as a context manager.

    The dataset is valid after each `end_episode`. An episode that is not ended is left out.
    Images are stored as the policy sees them, so `flip` is what is applied to them on their way to
    it. Opening and `end_episode` wait for the disk; `start_episode` and `add` never do.
    """

    def __init__(
        self, folder: str | os.PathLike[str], trials: TrialFormat, flip: Flip | None = None
    ) -> None:
        if not trials.fps:
            raise RobomillError("The policy's training data states no frame rate. Give one as fps.")
        self.folder = Path(folder).expanduser().resolve()
        self._trials, self._flipped_axes = trials, FLIPPED_AXES[flip or "none"]
        self._steps: int | None = None  # of the episode under way
        self._has_overrun, self._unanswered = False, 0
        self._outbox: SimpleQueue[tuple[str, Any] | None] = SimpleQueue()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", WRITER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # after Ctrl-C, the caller may still end its episode
            )
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()
        try:
            self._shapes: dict[str, tuple[int, ...]] = self._ask("open", (self.folder, trials))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start_episode(self, task: str | None = None) -> None:
        """Starts an episode, and drops one that was not ended. The default task is training's."""
        self.discard_episode()
        self._steps, self._has_overrun = 0, False
        self._outbox.put(("start", task or self._trials.only_task or ""))

    def add(self, observation: Mapping[str, Any], action: ArrayLike) -> None:
        """Copies one step: the observation, and the action that was sent after it.

        Both are in the dataset's keys and units, with one uint8 image (H, W, 3) for each camera.
        """
        if self._steps is None:
            raise RobomillError("No episode is being recorded. Call start_episode first.")
        row = self._row(observation, action)
        shapes = {name: values.shape for name, values in row.items()}
        self._shapes = self._shapes or shapes
        if shapes != self._shapes:
            raise RobomillError(
                f"The step has {_described(shapes)}, and the recording in {self.folder} has "
                f"{_described(self._shapes)}. Give the same, or record into another folder."
            )
        waiting = self._outbox.qsize() * sum(values.nbytes for values in row.values())
        self._has_overrun |= waiting > MOST_WAITING_BYTES
        if not self._has_overrun:
            self._steps += 1
            self._outbox.put(("step", row))

    def end_episode(self, success: bool) -> int | None:
        """Waits until the episode is on disk, and returns its id, or None if it had no steps."""
        if not isinstance(success, bool | np.bool_):
            raise RobomillError(f"An episode's success is True or False, not {success!r:.40}.")
        if self._has_overrun or not self._steps:
            has_overrun = self._has_overrun
            self.discard_episode()
            if has_overrun:
                raise RobomillError(
                    f"The episode was not saved, since writing to {self.folder} fell behind by "
                    f"{MOST_WAITING_BYTES / 2**30:g} GiB. Use a faster disk, or smaller images."
                )
            return None
        self._steps = None
        return int(self._ask("end", bool(success)))

    def discard_episode(self) -> None:
        """Drops the episode under way, if there is one."""
        if self._steps is not None:
            self._outbox.put(("discard", None))
        self._steps, self._has_overrun = None, False

    def close(self) -> None:
        """Drops the episode under way, and waits for the writing process to exit."""
        self._outbox.put(None)
        self._sender.join()
        self._connection.close()
        self._process.wait()

    def _row(self, observation: Mapping[str, Any], action: ArrayLike) -> Row:
        trials, row = self._trials, {}
        for camera in trials.cameras:
            image = np.asarray(_entry(observation, camera))
            if image.dtype != np.uint8 or image.shape[2:] != (3,):
                raise RobomillError(
                    f"{camera} is {image.dtype} {image.shape}, not uint8 (H, W, 3)."
                )
            row[camera] = np.flip(image, self._flipped_axes).copy()
        # A state that this policy does not read is kept for the next one.
        if state := trials.state or (USUAL_STATE if USUAL_STATE in observation else None):
            parts = (state not in observation and trials.state_parts) or [state]
            row[state] = np.hstack([_numbers(part, _entry(observation, part)) for part in parts])
        return row | {trials.action: _numbers(trials.action, action)}

    def _ask(self, request: str, argument: Any) -> Any:
        self._outbox.put((request, argument))
        self._unanswered += 1  # more than one if Ctrl-C interrupted an earlier wait
        try:
            while self._unanswered:
                answer = self._connection.recv()
                self._unanswered -= 1
        except (EOFError, OSError):
            raise RobomillError(
                f"The process that writes {self.folder} died. The earlier episodes are saved."
            ) from None
        if isinstance(answer, RobomillError):
            raise answer
        return answer

    def _send_all(self) -> None:
        while message := self._outbox.get():
            with suppress(OSError):  # `_ask` reports that the writer is gone
                self._connection.send(message)


def _entry(observation: Mapping[str, Any], key: str) -> Any:
    if key not in observation:
        raise RobomillError(f"The observation has no {key!r}. It has: {format_list(observation)}.")
    return observation[key]


def _numbers(key: str, value: Any) -> NDArray[np.float32]:
    try:
        return np.array(value, np.float32).reshape(-1)
    except (TypeError, ValueError):
        raise RobomillError(f"{key} is no array of numbers.") from None


def _described(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())
