"""Reflects actions and states along with the picture."""

from typing import Any

import numpy as np

from robomill.config.augment import Affine
from robomill.errors import ConfigError
from robomill.transforms.actions import Values


def is_mirrored(seeds: Any) -> Any:
    """Of a sample's seed, or a tensor of them: the loader reflects numbers, the device pictures."""
    return seeds % 2 == 1


def reflect(values: Values, rows: Affine | None, role: str) -> Values:
    """(..., channels) of the action or the state. Channels past those of `rows` stay."""
    if rows is None:
        raise ConfigError(f"train.augment.mirror.{role} must say what the mirror does to it.")
    count, matrix = len(rows), np.array(rows)
    if count > values.shape[-1]:
        raise ConfigError(
            f"train.augment.mirror.{role} has {count} rows, and the {role} {values.shape[-1]} "
            "channels."
        )
    reflected = values[..., :count] @ matrix[:, :-1].T + matrix[:, -1]
    return np.concatenate([reflected, values[..., count:]], axis=-1)
