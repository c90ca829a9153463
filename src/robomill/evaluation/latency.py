"""Simulates a policy's latency: the robot moves on while the next chunk is computed."""

import numpy as np

from robomill.envs.base import Values
from robomill.envs.episode import EpisodeKey
from robomill.inference.continuation import UnderWay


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
