"""Plays one episode in a simulator, and records it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from robomill.envs.base import Environment, Values, View
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.history import History


class EpisodeKey(NamedTuple):
    """Identifies an episode. The tasks of a suite share their seeds."""

    seed: int
    task: str | None = None
    """The name of a suite's task."""

    def __str__(self) -> str:
        return f"{self.seed} of {self.task}" if self.task else str(self.seed)


@dataclass(frozen=True, eq=False)
class RolloutEpisode:
    """The record of one finished episode."""

    seed: int
    success: bool
    figures: dict[str, float]
    """The metrics: `best_` and `last_` of the reward and of each of the adapter's measures."""
    actions: Values
    """The actions that were executed, as (steps, channels)."""
    last_state: Values
    task: str | None = None
    max_steps: int | None = None
    """The step limit that a simulator gave it."""
    limited_steps: int | None = None
    """How many of its actions the limits changed, if it was played with them."""

    @property
    def key(self) -> EpisodeKey:
        """The episode's seed and task."""
        return EpisodeKey(self.seed, self.task)

    @property
    def steps(self) -> int:
        """The number of actions that were executed."""
        return len(self.actions)

    @property
    def record(self) -> dict[str, float | str]:
        """The task of a suite, and the seed, success, length and metrics, as one flat row."""
        task: dict[str, float | str] = {"task": self.task} if self.task else {}
        limited = {} if self.limited_steps is None else {"limited_steps": self.limited_steps}
        return {**task, "seed": self.seed, **self._outcome, **limited}

    @property
    def _outcome(self) -> dict[str, float]:
        return {"success": self.success, "steps": self.steps} | self.figures

    def ends_like(self, other: "RolloutEpisode") -> bool:
        """Returns whether both episodes have nearly the same metrics and final state."""
        mine, theirs = ([*e._outcome.values(), *e.last_state] for e in (self, other))
        return np.allclose(mine, theirs, equal_nan=True)


def require_same_measures(episodes: Sequence[RolloutEpisode]) -> None:
    """Raises if a measure is missing from some episodes, whose mean would then mislead."""
    names = [set(episode.figures) for episode in episodes]
    if odd := set.union(*names) - set.intersection(*names):
        raise RobomillError(
            f"Only some episodes have {format_list(sorted(odd))}. Have the adapter give every "
            "measure at every step, in every task."
        )


@dataclass(frozen=True)
class Observed:
    """What a policy gets of one episode: the views at its offsets, of which 0 is the present."""

    seed: int
    views: dict[int, View]
    task: str | None = None

    @property
    def key(self) -> EpisodeKey:
        """The episode's seed and task."""
        return EpisodeKey(self.seed, self.task)


class EpisodeRunner:
    """Runs one episode until the first success, the environment's end, or `max_steps`."""

    def __init__(
        self, environment: Environment, key: EpisodeKey, max_steps: int, offsets: Sequence[int]
    ) -> None:
        """`environment` must just have been reset for this episode."""
        self.environment = environment
        self._key = key
        self._history = History[View | None](offsets)
        self._history.add(self._observe())
        self.is_over = False
        self._tally, self._max_steps = EpisodeProgress(*key), max_steps

    def advance(self, actions: Values) -> None:
        """Executes actions (steps, channels), and discards any left when the episode ends."""
        for number, action in enumerate(actions, start=1):
            if self.is_over:
                return
            outcome = self.environment.step(action.copy())
            tally = self._tally
            tally.add(action[None], outcome.success, {"reward": outcome.reward} | outcome.measures)
            self.is_over = tally.success or outcome.ended or tally.steps == self._max_steps
            # Rendering is slow, and the policy plans only after whole chunks of this length.
            is_read = any((number - offset) % len(actions) == 0 for offset in self._history.offsets)
            self._history.add(self._observe() if is_read or self.is_over else None)

    def report(self) -> Observed | RolloutEpisode:
        """Returns what the policy observes now, or the episode's record if it is over."""
        history = self._history
        if self.is_over and (last := history[0]):
            return replace(self._tally.episode(last.state), max_steps=self._max_steps)
        views = {at: view for at in history.offsets if (view := history[at])}
        return Observed(self._key.seed, views, self._key.task)

    def _observe(self) -> View:
        return copied_view(self.environment)


def copied_view(environment: Environment) -> View:
    """Returns the observation as new arrays, since a simulator may reuse its buffers."""
    cameras, state = environment.observe()
    return View({name: np.array(image) for name, image in cameras.items()}, np.array(state))


class EpisodeProgress:
    """Accumulates an episode's actions, and the best and last value of each measure."""

    def __init__(self, seed: int, task: str | None = None) -> None:
        self.success = False
        self._key = EpisodeKey(seed, task)
        self._figures: dict[str, float] = {}
        self._actions: list[Values] = []

    @property
    def steps(self) -> int:
        """The number of actions so far."""
        return len(self._actions)

    def add(self, actions: Values, success: bool, measures: Mapping[str, float]) -> None:
        """Records some steps' actions, with the success and measures after the last of them."""
        self._actions.extend(actions)
        self.success = bool(success)
        for name, value in measures.items():
            self._note(name, float(value))

    def episode(self, state: Values) -> RolloutEpisode:
        """Returns the finished record, with `state` as the final state."""
        seed, task = self._key
        return RolloutEpisode(
            seed, self.success, self._figures, np.array(self._actions), np.array(state), task
        )

    def _note(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise RobomillError(
                f"The environment's {name} is {value} at step {len(self._actions)} of the episode "
                f"with seed {self._key}."
            )
        self._figures[f"best_{name}"] = max(value, self._figures.get(f"best_{name}", value))
        self._figures[f"last_{name}"] = value
