"""Keys for varying training samples."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt

from robomill.config.base import section

Affine = list[list[float]]
"""A row for each channel: a factor for every channel, and then a constant."""


@section
class MirrorConfig:
    """A reflection under which the task stays the same."""

    axis: Literal["vertical", "horizontal", "diagonal", "antidiagonal"]
    """The line in the picture that stays in place. The diagonal starts at the top left."""
    action: Affine | None = None
    state: Affine | None = None

    def __post_init__(self) -> None:
        for key, rows in [("action", self.action), ("state", self.state)]:
            if rows is None:
                continue
            if not rows or any(len(row) != len(rows) + 1 for row in rows):
                raise ValueError(
                    f"train.augment.mirror.{key}={rows} needs a row for each channel, with a "
                    "factor for every channel and then a constant."
                )
            matrix = np.array([*rows, [0] * len(rows) + [1]])
            if not np.allclose(matrix @ matrix, np.eye(len(matrix)), atol=1e-4):
                raise ValueError(
                    f"train.augment.mirror.{key}={rows} is no reflection: applied twice, it must "
                    "give the values back."
                )


@section
class AugmentConfig:
    shift: NonNegativeInt = 0
    """Pixels by which a view's clip may move each way. Actions and states stay as they are."""
    mirror: MirrorConfig | None = None
    """Half of the samples are reflected."""

    def __bool__(self) -> bool:
        return bool(self.shift or self.mirror)
