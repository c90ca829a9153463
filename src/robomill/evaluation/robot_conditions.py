"""Gives rollouts what a policy meets on a robot: the latency of its chunks, and the limits."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from robomill.envs.base import Values
from robomill.envs.episode import EpisodeKey, Observed, RolloutEpisode
from robomill.envs.vector import PolicyFunction
from robomill.inference.continuation import UnderWay
from robomill.inference.limits import ActionLimits, Limited


class Latency:
    """Has each chunk of an episode arrive `delay` steps after its observation.

    The policy is asked every `execute` steps. Until its answer arrives the robot executes the old
    chunk, and then the new one from the row for that step. It waits for an episode's first chunk.
    """

    def __init__(self, delay: int, execute: int, channels: int) -> None:
        self._delay, self._execute = delay, execute
        self._nothing = UnderWay(np.zeros((0, channels)))
        self._under_way: dict[EpisodeKey, UnderWay] = {}

    def under_way(self, episode: EpisodeKey) -> UnderWay:
        """Returns what is left of the episode's last chunk when the policy is asked again."""
        return self._under_way.get(episode, self._nothing)

    def executed(self, episode: EpisodeKey, chunk: Values) -> Values:
        """Takes the policy's answer, and returns the actions from this observation to the next."""
        old, delay = self.under_way(episode)
        self._under_way[episode] = UnderWay(chunk[self._execute :], self._delay)
        return np.concatenate([old[:delay], chunk[delay : self._execute]])


class RolloutLimits:
    """Limits each chunk as a server does, and each action as the control loop does."""

    def __init__(self, limits: ActionLimits, execute: int | None) -> None:
        self._limits, self._execute = limits, execute
        self._previous: dict[EpisodeKey, Values] = {}
        self._was_limited: dict[EpisodeKey, Iterator[np.bool_]] = {}
        self._counts = Counter[EpisodeKey]()

    def foreseen(self, episode: Observed, actions: Values) -> Limited:
        """Returns what the limits would make of an episode's next actions."""
        return self._limits(actions, episode.views[0].state, self._previous.get(episode.key))

    def around(self, policy: PolicyFunction) -> PolicyFunction:
        """Wraps a policy, so that its chunks are limited. Play it with `each_action`."""

        def act(episodes: list[Observed], seeds: list[int]) -> Values:
            return np.stack(list(map(self._executed, episodes, policy(episodes, seeds))))

        return act

    def each_action(self, episode: Observed, planned: Values) -> Values:
        """Limits the next action of the episode's chunk anew, with the state of its own step."""
        key, found = episode.key, self.foreseen(episode, planned[None])
        self._counts[key] += bool(next(self._was_limited[key]) or found.changed.any())
        self._previous[key] = found.actions[0]
        return self._previous[key]

    def counted(self, episode: RolloutEpisode) -> RolloutEpisode:
        """Adds `limited_steps` to the metrics of an episode that was played with these limits."""
        return replace(episode, limited_steps=self._counts[episode.key])

    def _executed(self, episode: Observed, asked: Values) -> Values:
        found = self.foreseen(episode, asked[: self._execute])
        self._was_limited[episode.key] = map(np.any, found.changed)
        return found.actions
