"""Steps simulators in worker processes, while the policy answers them in batches."""

import hashlib
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, Self

import numpy as np

from robomill.config.evaluation import LoopConfig
from robomill.envs.base import Picture, Task, Values, View
from robomill.envs.episode import EpisodeKey, Observed, RolloutEpisode
from robomill.envs.interpreter import Interpreter
from robomill.envs.messages import send
from robomill.envs.suite import EpisodeQueue
from robomill.envs.tape import Taping
from robomill.utils.errors import RobomillError, format_list

PolicyFunction = Callable[[list[Observed], list[int]], Values]
"""Maps B observations, each with a noise seed, to actions of shape (B, steps, channels)."""
ActionFilter = Callable[[Observed, Values], Values]
"""Maps the observation of a step, and the action that was planned for it, to the one to execute."""
ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
PATIENCE = 2  # seconds


class Worker:
    """The parent's handle on a simulator process, which runs in a fresh interpreter.

    A fork would inherit CUDA, and multiprocessing's spawn would import the caller's script again,
    and with it torch.
    """

    def __init__(self, interpreter: Interpreter) -> None:
        self._has_ended = False
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                interpreter.worker_command(theirs.fileno()),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=interpreter.variables | dict.fromkeys(ONE_THREAD, "1"),
                process_group=0,  # Ctrl-C is for the parent, which then ends its workers
            )

    def send(self, method: str, *arguments: Any) -> None:
        """Starts a call to a method of the process's `EnvWorker`, without waiting for it."""
        try:
            send(self._connection, (method, arguments))
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        """Waits for the next result. Raises if the call failed or the process died."""
        try:
            # A child of the simulator may hold the pipe open after the worker's death.
            while not self._connection.poll(PATIENCE):
                if self._process.poll() is not None:
                    raise EOFError
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(answer, RobomillError):
            raise answer
        return answer

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the process's `EnvWorker`, and returns its result."""
        self.send(method, *arguments)
        return self.receive()

    def hang_up(self) -> None:
        """Closes the connection, which tells the process to close its simulators and exit."""
        self._connection.close()

    def end(self, patience: float) -> None:
        """Waits up to `patience` seconds, then kills the process and all that it started."""
        if self._has_ended:
            return
        self._has_ended = True
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _death(self) -> RobomillError:
        self.end(PATIENCE)
        code = self._process.returncode
        how = f"with exit code {code}" if code >= 0 else f"of: {signal.strsignal(-code)}"
        return RobomillError(
            f"A simulator's process died {how}. What it printed is above. If memory ran out, "
            "lower rollouts.batch_size."
        )


@dataclass(frozen=True)
class EnvSpec:
    """An environment's action width, time limit and frame rate, with a sample observation."""

    action_channels: int
    max_steps: int | None
    fps: float | None
    view: View
    tasks: Sequence[Task] = ()
    """The tasks of a suite that are played. The limit and the observation are the first one's."""


def noise_seed(episode: int | EpisodeKey, replan: int) -> int:
    """Returns the 63-bit seed of the policy's noise for an episode's `replan`-th chunk.

    An episode without a task may be given as its seed.
    """
    digest = hashlib.sha256(f"{episode} {replan}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def planned_chunks(
    policy: PolicyFunction,
    views: dict[int, Observed],
    noise: list[int],
    execute: int | None,
    channels: int,
) -> dict[int, Values]:
    """Runs the policy, and returns each chunk's first `execute` actions, keyed like `views`."""
    chunks, least = np.asarray(policy(list(views.values()), noise), np.float64), execute or 1
    if chunks.shape[::2] != (len(views), channels) or chunks.shape[1] < least:
        raise RobomillError(
            f"The policy gave actions of shape {chunks.shape}, "
            f"not ({len(views)}, {least} or more, {channels})."
        )
    if not np.isfinite(chunks).all():
        broken = [
            o.key for o, c in zip(views.values(), chunks, strict=True) if not np.isfinite(c).all()
        ]
        raise RobomillError(
            f"The policy's actions are not finite at the seeds {format_list(broken)}."
        )
    return dict(zip(views, chunks[:, :execute], strict=True))


class VectorEnv:
    """Runs batches of episodes in worker processes.

    There are up to `batch_size` simulators, which are numbered and dealt to the workers in turn.
    Use it as a context manager. It cannot be used again after an error.
    """

    def __init__(self, config: LoopConfig, workers: int, episodes: int | None = None) -> None:
        """`episodes` is the most that a task will play at once. No more workers are started."""
        self._config = config
        self._most_workers = min(workers, config.batch_size)
        self._episodes = episodes or workers
        self._workers: list[Worker] = []
        self._held: dict[int, str | None] = {}
        """The task of each simulator that exists."""

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for worker in self._workers:
            if error:  # it may be in the middle of a call
                worker.end(patience=0)
            worker.hang_up()
        for worker in self._workers:
            worker.end(PATIENCE)

    def play(
        self,
        policy: PolicyFunction,
        seeds: Sequence[int],
        offsets: Sequence[int] = (0,),
        stop_after: int | None = None,
        each_action: ActionFilter | None = None,
    ) -> list[RolloutEpisode]:
        """Runs one episode of each task for each seed, and returns them by task and then by seed.

        `offsets` are the steps that the policy observes. `stop_after` replaces the step limit.
        `each_action` may change each action, which has the simulators observed at every step.
        """
        if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
            raise RobomillError(f"The seeds {format_list(repeated)} would count more than once.")
        tasks: list[str | None] = [task.name for task in self.facts.tasks]
        keys = [EpisodeKey(seed, task) for task in tasks or [None] for seed in seeds]
        waiting, replans = EpisodeQueue(keys), Counter[EpisodeKey]()
        ended: dict[EpisodeKey, RolloutEpisode] = {}
        chunks: dict[int, Values] = {}
        views: dict[int, Observed] = {}
        while chunks or waiting:
            free = [number for number in range(self._config.batch_size) if number not in chunks]
            starts = waiting.assign(free, self._held, chunks)
            reports = self._step_by_step(chunks, views, each_action) if each_action else {}
            reports |= self._advance({} if each_action else chunks, starts, offsets, stop_after)
            reports = dict(sorted(reports.items()))
            ended |= {r.key: r for r in reports.values() if isinstance(r, RolloutEpisode)}
            views = {number: r for number, r in reports.items() if isinstance(r, Observed)}
            chunks = self._plan(policy, views, replans) if views else {}
            replans.update(view.key for view in views.values())
        return [ended[key] for key in keys]

    def tape(self, taping: Taping | None) -> None:
        """Has the workers save each later episode step by step, or with None no longer."""
        for worker in self._workers:
            worker.call("tape", taping)

    def replay(
        self,
        episodes: Sequence[RolloutEpisode],
        watch: Callable[[RolloutEpisode, Iterator[Picture]], object],
    ) -> None:
        """Replays the episodes. `watch` gets each with its frames, from several threads."""

        count = len(self._workers)

        def replay_share(worker: int) -> None:
            for episode in episodes[worker::count]:
                watch(episode, self._pictures(worker, episode))

        with ThreadPoolExecutor(count) as threads:
            list(threads.map(replay_share, range(count)))

    def _open(self) -> None:
        interpreter = Interpreter(self._config)
        self._add_workers(interpreter, self._episodes)
        self._add_workers(interpreter, self._episodes * len(self.facts.tasks))

    def _add_workers(self, interpreter: Interpreter, total: int) -> None:
        config, numbers = self._config, range(len(self._workers), min(total, self._most_workers))
        for number in numbers:
            self._workers.append(worker := Worker(interpreter))
            name = str(config.environment)
            worker.send("open", number, name, config.options, config.tasks, config.max_steps)
        for number in numbers:
            facts = EnvSpec(**self._workers[number].receive())
            if not number:
                self.facts = facts
            tasks = facts.tasks
            self._held[number] = tasks[number % len(tasks)].name if tasks else None

    def _advance(
        self,
        chunks: dict[int, Values],
        starts: dict[int, EpisodeKey],
        offsets: Sequence[int],
        stop_after: int | None,
    ) -> dict[int, Observed | RolloutEpisode]:
        """Calls `EnvWorker.advance` in all workers at once, each with its simulators' share."""
        count = len(self._workers)
        for place, worker in enumerate(self._workers):
            due = {number: chunk for number, chunk in chunks.items() if number % count == place}
            new = {number: key for number, key in starts.items() if number % count == place}
            worker.send("advance", due, new, offsets, stop_after)
        self._held |= {number: key.task for number, key in starts.items()}
        return {n: found for worker in self._workers for n, found in worker.receive().items()}

    def _step_by_step(
        self, chunks: dict[int, Values], views: dict[int, Observed], each_action: ActionFilter
    ) -> dict[int, Observed | RolloutEpisode]:
        """Executes the chunks that were planned from `views`, one filtered action at a time."""
        reports: dict[int, Observed | RolloutEpisode] = {}
        for row in range(max(map(len, chunks.values()), default=0)):
            actions = {n: each_action(view, chunks[n][row])[None] for n, view in views.items()}
            reports |= self._advance(actions, {}, (), None)
            views = {number: r for number, r in reports.items() if isinstance(r, Observed)}
        return reports

    def _plan(
        self, policy: PolicyFunction, views: dict[int, Observed], replans: Counter[EpisodeKey]
    ) -> dict[int, Values]:
        noise = [noise_seed(view.key, replans[view.key]) for view in views.values()]
        return planned_chunks(
            policy, views, noise, self._config.execute, self.facts.action_channels
        )

    def _pictures(self, place: int, episode: RolloutEpisode) -> Iterator[Picture]:
        worker, actions = self._workers[place], episode.actions
        own = range(place, self._config.batch_size, len(self._workers))
        number = next((n for n in own if self._held.get(n, "") == episode.task), place)
        self._held[number] = episode.task
        worker.call("advance", {}, {number: episode.key}, [], episode.steps)  # no policy observes
        for chunk in [actions[:0], *actions[:, None]]:
            yield worker.call("film", number, chunk)
        again = worker.call("advance", {number: actions[:0]}, {})[number]
        if not again.ends_like(episode):
            raise RobomillError(
                f"The episode with seed {episode.key} ended otherwise when its actions were "
                "replayed for a video. Make the environment depend on its seed alone, or set "
                "rollouts.videos=0."
            )
