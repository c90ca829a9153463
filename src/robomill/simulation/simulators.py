"""The closed loop: simulators step in worker processes, and the policy answers them in batches."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np

from robomill.config.rollouts import LoopConfig
from robomill.errors import ConfigError, RobomillError, some
from robomill.simulation.environment import Picture, Values, View
from robomill.simulation.episode import Episode
from robomill.simulation.processes import PATIENCE, Worker

Policy = Callable[[list[View], list[int]], Values]
"""From B views, each with a seed for its noise, to B x steps x channels of actions."""


@dataclass(frozen=True)
class Facts:
    """What an environment says of itself."""

    action_channels: int
    max_steps: int | None
    fps: float | None
    view: View


def noise_seed(episode_seed: int, replan: int) -> int:
    digest = hashlib.sha256(f"{episode_seed} {replan}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def planned_chunks(
    policy: Policy, views: dict[int, View], noise: list[int], execute: int | None, channels: int
) -> dict[int, Values]:
    """The actions to carry out, by the seeds of the episodes."""
    chunks, least = np.asarray(policy(list(views.values()), noise), np.float64), execute or 1
    if chunks.shape[::2] != (len(views), channels) or chunks.shape[1] < least:
        raise RobomillError(
            f"The policy gave actions of shape {chunks.shape}, "
            f"not ({len(views)}, {least} or more, {channels})."
        )
    if not np.isfinite(chunks).all():
        broken = [s for s, c in zip(views, chunks, strict=True) if not np.isfinite(c).all()]
        raise RobomillError(f"The policy's actions are not finite at the seeds {some(broken)}.")
    return dict(zip(views, chunks[:, :execute], strict=True))


class Simulators:
    """A context manager. After an error it is of no further use."""

    def __init__(self, config: LoopConfig, workers: int) -> None:
        self._config = config
        self._count = min(workers, config.batch_size)
        self._workers: list[Worker] = []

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

    def play(self, policy: Policy, seeds: Sequence[int]) -> list[Episode]:
        """An episode for each seed, in their order."""
        if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
            raise RobomillError(f"The seeds {some(repeated)} would count more than once.")
        waiting, replans = deque(seeds), Counter[int]()
        ended: dict[int, Episode] = {}
        chunks: dict[int, Values] = {}
        held: dict[Worker, list[int]] = {worker: [] for worker in self._workers}
        while chunks or waiting:
            new: dict[Worker, list[int]] = {worker: [] for worker in held}
            for _ in range(min(len(waiting), self._config.batch_size - len(chunks))):
                new[min(held, key=lambda w: len(held[w]) + len(new[w]))].append(waiting.popleft())
            for worker, own in held.items():
                worker.send("advance", {s: chunks[s] for s in own}, new[worker], self.max_steps)
            views: dict[int, View] = {}
            for worker in held:
                reports = worker.receive()
                ended |= {s: found for s, found in reports.items() if isinstance(found, Episode)}
                held[worker] = [seed for seed in reports if seed not in ended]
                views |= {seed: reports[seed] for seed in held[worker]}
            chunks = self._plan(policy, views, replans) if views else {}
            replans.update(views.keys())
        return [ended[seed] for seed in seeds]

    def replay(
        self, episodes: Sequence[Episode], watch: Callable[[Episode, Iterator[Picture]], object]
    ) -> None:
        """Carry out their actions again. `watch` is called from several threads."""

        def replay_share(number: int) -> None:
            for episode in episodes[number :: self._count]:
                watch(episode, self._pictures(self._workers[number], episode))

        with ThreadPoolExecutor(self._count) as threads:
            list(threads.map(replay_share, range(self._count)))

    def _open(self) -> None:
        config = self._config
        for _ in range(self._count):
            self._workers.append(Worker())
            self._workers[-1].send("open", str(config.environment), config.options)
        self.facts, *_ = [Facts(**worker.receive()) for worker in self._workers]
        if not (max_steps := config.max_steps or self.facts.max_steps):
            raise ConfigError(
                f"rollouts.environment={config.environment} has no time limit. "
                "Set rollouts.max_steps."
            )
        self.max_steps = max_steps

    def _plan(
        self, policy: Policy, views: dict[int, View], replans: Counter[int]
    ) -> dict[int, Values]:
        noise = [noise_seed(seed, replans[seed]) for seed in views]
        return planned_chunks(
            policy, views, noise, self._config.execute, self.facts.action_channels
        )

    def _pictures(self, worker: Worker, episode: Episode) -> Iterator[Picture]:
        seed, actions = episode.seed, episode.actions
        worker.call("advance", {}, [seed], episode.steps)
        for chunk in [actions[:0], *actions[:, None]]:
            yield worker.call("film", seed, chunk)
        again = worker.call("advance", {seed: actions[:0]}, [], episode.steps)[seed]
        if not again.ends_like(episode):
            raise RobomillError(
                f"The episode with seed {seed} ended otherwise when its actions were replayed for "
                "a video. Make the environment depend on its seed alone, or set rollouts.videos=0."
            )
