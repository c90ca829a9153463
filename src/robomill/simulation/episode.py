"""One episode: while it is played, and its record."""

import math
from dataclasses import dataclass

import numpy as np

from robomill.errors import RobomillError
from robomill.simulation.environment import Environment, Values, View


@dataclass(frozen=True, eq=False)
class Episode:
    seed: int
    success: bool
    figures: dict[str, float]
    """`best_` and `last_` of the reward and of each of the adapter's measures."""
    actions: Values
    """Steps x channels: those that were carried out."""
    last_state: Values

    @property
    def steps(self) -> int:
        return len(self.actions)

    @property
    def record(self) -> dict[str, float]:
        return {"seed": self.seed, "success": self.success, "steps": self.steps} | self.figures

    def ends_like(self, other: "Episode") -> bool:
        mine, theirs = ([*e.record.values(), *e.last_state] for e in (self, other))
        return np.allclose(mine, theirs, equal_nan=True)


class Play:
    """It ends at the first success, when the environment ends it, or at `max_steps`."""

    def __init__(self, environment: Environment, seed: int, max_steps: int) -> None:
        environment.reset(seed)
        self.environment = environment
        self.is_over = False
        self._seed, self._max_steps = seed, max_steps
        self._success = False
        self._figures: dict[str, float] = {}
        self._actions: list[Values] = []

    def advance(self, actions: Values) -> None:
        for action in actions:
            if self.is_over:
                return
            outcome = self.environment.step(action.copy())
            self._actions.append(action)
            self._success = bool(outcome.success)
            for name, value in ({"reward": outcome.reward} | outcome.measures).items():
                self._note(name, float(value))
            self.is_over = self._success or outcome.ended or len(self._actions) == self._max_steps

    def report(self) -> View | Episode:
        view = self.environment.observe()
        if not self.is_over:
            return view
        return Episode(
            self._seed, self._success, self._figures, np.array(self._actions), np.array(view.state)
        )

    def _note(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise RobomillError(
                f"The environment's {name} is {value} at step {len(self._actions)} of the episode "
                f"with seed {self._seed}."
            )
        self._figures[f"best_{name}"] = max(value, self._figures.get(f"best_{name}", value))
        self._figures[f"last_{name}"] = value
