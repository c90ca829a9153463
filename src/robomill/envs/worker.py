"""Implements the process that holds simulators, and answers calls to the methods of `EnvWorker`.

It may run in the simulator's own interpreter. So it, and all that it imports, must work with only
Python 3.10 and NumPy 1.21.
"""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from robomill.envs.base import Environment, Picture, Values, find_adapter
from robomill.envs.episode import EpisodeKey, EpisodeRunner, Observed, RolloutEpisode, copied_view
from robomill.envs.messages import send
from robomill.envs.suite import chosen_tasks
from robomill.envs.tape import Tape, Taping
from robomill.utils.errors import ConfigError, RobomillError

SHARED_BY_TASKS = ("action_channels", "fps")


class EnvWorker:
    """Holds simulators by the numbers that the parent gives them. Each plays one episode."""

    def __init__(self) -> None:
        self._simulators: dict[int, Environment] = {}
        self._tasks: dict[int, str] = {}
        self._plays: dict[int, EpisodeRunner] = {}
        self._facts: dict[str, Any] = {}
        self._taping: Taping | None = None

    def open(
        self,
        number: int,
        name: str,
        options: dict[str, Any],
        task_names: list[str] | None,
        max_steps: int | None,
    ) -> dict[str, Any]:
        """Creates the first simulator, and returns the fields of its `EnvSpec`.

        The arguments after `number` are the values of the `rollouts` keys. Of a suite, the
        simulator takes the task at its number, so that the workers begin with different ones.
        """
        self._adapter, self._options = find_adapter(name, options), options
        self._name, self._max_steps = f"rollouts.environment={name}", max_steps
        self._simulators[number] = environment = self._create()
        tasks = chosen_tasks(name, environment.tasks, task_names)
        self._reset(number, EpisodeKey(0, tasks[number % len(tasks)].name if tasks else None))
        if not hasattr(environment, "action_channels"):
            raise ConfigError(f"{self._name} must state its `action_channels`.")
        self._facts = {key: getattr(environment, key) for key in SHARED_BY_TASKS}
        view = copied_view(environment)
        return self._facts | {"max_steps": environment.max_steps, "view": view, "tasks": tasks}

    def advance(
        self,
        chunks: dict[int, Values],
        starts: dict[int, EpisodeKey],
        offsets: Sequence[int] = (),
        stop_after: int | None = None,
    ) -> dict[int, Observed | RolloutEpisode]:
        """Executes chunks and starts episodes. Returns each one's observation or final record.

        All are keyed by simulator. `stop_after` ends the new episodes before their step limit.
        """
        for number, actions in chunks.items():
            self._plays[number].advance(actions)
        for number, key in starts.items():
            environment = self._reset(number, key)
            if not (limit := self._max_steps or environment.max_steps):
                whose = f" for {key.task}" if key.task else ""
                raise ConfigError(f"{self._name} has no time limit{whose}. Set rollouts.max_steps.")
            if self._taping:
                environment = Tape(environment, key, self._taping)
            self._plays[number] = EpisodeRunner(environment, key, stop_after or limit, offsets)
        for play in (self._plays[number] for number in chunks):
            if play.is_over and isinstance(play.environment, Tape):
                play.environment.save()
        return {number: self._plays[number].report() for number in [*chunks, *starts]}

    def tape(self, taping: Taping | None) -> None:
        """Has the episodes that start from now on saved step by step, or with None no longer."""
        self._taping = taping

    def film(self, number: int, actions: Values) -> Picture:
        """Executes the actions, and returns a video frame of the result."""
        self._plays[number].advance(actions)
        return self._simulators[number].picture()

    def close(self) -> None:
        """Closes all simulators."""
        for environment in self._simulators.values():
            environment.close()

    def _reset(self, number: int, key: EpisodeKey) -> Environment:
        """Resets a simulator for an episode. It is created, or switched, only if it must be."""
        if number not in self._simulators:
            self._simulators[number] = self._create()
        environment = self._simulators[number]
        if key.task and self._tasks.get(number) != key.task:
            environment.select_task(key.task)
            self._tasks[number] = key.task
        environment.reset(key.seed)
        for fact, usual in self._facts.items():
            if key.task and (found := getattr(environment, fact)) != usual:
                raise ConfigError(
                    f"{self._name} has {fact}={found} for {key.task}, and {usual} for another "
                    "task. Choose tasks that agree, with rollouts.tasks."
                )
        return environment

    def _create(self) -> Environment:
        try:
            return self._adapter(**self._options)
        except ValueError as error:
            pydantic = sys.modules.get("pydantic")  # with which an adapter may check its options
            if not (pydantic and isinstance(error, pydantic.ValidationError)):
                raise
            faults = (
                f"rollouts.options.{e['loc'][0]}={e.get('input')!r}: {e['msg']}."
                for e in error.errors()
            )
            raise ConfigError("\n".join(faults)) from None


def serve(connection: Connection) -> None:
    """Answers calls until the parent closes the connection. Errors are sent back as results."""
    host = EnvWorker()
    while True:
        try:
            method, arguments = connection.recv()
        except (EOFError, OSError):
            host.close()
            return
        try:
            answer = getattr(host, method)(*arguments)
        except RobomillError as error:
            answer = error
        except ImportError:
            answer = ConfigError(
                f"The simulator cannot be imported in {sys.executable}. Install it there, or set "
                f"rollouts.python to an interpreter that has it.\n{traceback.format_exc().strip()}"
            )
        except Exception:
            answer = RobomillError(f"The environment failed:\n{traceback.format_exc().strip()}")
        send(connection, answer)


def _end_with_parent() -> None:
    """Exits with the parent, even during a step that hangs. Only the parent holds stdin open."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # its own group, with what the simulators started


if __name__ == "__main__":
    faulthandler.enable()  # prints where a simulator's native code crashed
    threading.Thread(target=_end_with_parent, daemon=True).start()
    serve(Connection(int(sys.argv[1])))
