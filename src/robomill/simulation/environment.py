"""What an adapter gives the closed loop."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.config.dotted import find_class
from robomill.errors import ConfigError, some

Picture = NDArray[np.uint8]
Values = NDArray[np.float64]
BUILT_IN = {
    "pusht": "robomill.simulation.pusht.PushTEnvironment",
    "gymnasium": "robomill.simulation.gym.GymEnvironment",
}


class View(NamedTuple):
    """All that a policy may know of one moment."""

    cameras: dict[str, Picture]
    state: Values
    """The leading channels of the dataset's state column. NaN stands for one that is hidden."""


class Outcome(NamedTuple):
    """Of one step."""

    reward: float
    success: bool
    ended: bool
    measures: dict[str, float]
    """Of progress: more is better."""


class Environment(ABC):
    """One simulator. `rollouts.options` are its keyword arguments.

    The planner imports its module for the version, and only worker processes make one.
    """

    version: ClassVar[int]
    """Raised by hand whenever the same options and seed would give another episode."""

    action_channels: int
    max_steps: int | None = None
    fps: float | None = None

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Begin an episode, which must owe nothing to those before it."""

    @abstractmethod
    def step(self, action: Values) -> Outcome:
        """`action` is in the units of the dataset's action column."""

    @abstractmethod
    def observe(self) -> View:
        """Called only when the policy plans, so this is the place to render."""

    def picture(self) -> Picture:
        """A frame for a video."""
        return next(iter(self.observe().cameras.values()))

    def close(self) -> None:
        pass


def find_adapter(name: str, options: Mapping[str, Any]) -> type[Environment]:
    adapter = find_class("rollouts.environment", name, Environment, BUILT_IN)
    signature = inspect.signature(adapter)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise ConfigError(
            f"rollouts.options={dict(options)}: {error}. The options of {name} are: "
            f"{some(signature.parameters, 24)}."
        ) from None
    return adapter
