"""What stands in for a simulator's state and score, where a world model gives only pictures."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.config.dotted import find_class
from robomill.errors import ConfigError
from robomill.simulation.environment import Picture, Values

BUILT_IN = {"pusht": "robomill.evaluation.pusht_judge.PushTJudge"}


class Judgement(NamedTuple):
    """Of N moments."""

    states: Values
    """N x the leading channels of the dataset's state column. NaN stands for one that is hidden."""
    successes: NDArray[np.bool_]
    measures: dict[str, Values]
    """(N,) each. More is better."""


class Judge(ABC):
    """The planner imports its module for the version, and only the job makes one."""

    version: ClassVar[int]
    """Raised by hand whenever the same pictures would be read otherwise."""
    score: ClassVar[str]
    """The measure by whose best value in an episode policies are ranked."""
    max_steps: ClassVar[int | None] = None

    @abstractmethod
    def read(self, cameras: Mapping[str, Picture]) -> Judgement:
        """Each of the world's cameras has N x H x W x 3, of any episodes and times."""


def find_judge(name: str) -> type[Judge]:
    judge: type[Judge] = find_class("dream.judge", name, Judge, BUILT_IN)
    if not hasattr(judge, "score"):
        raise ConfigError(
            f'dream.judge={name} has no score. Add `score = "NAME"` to the class, with the name of '
            "one of its measures."
        )
    return judge
