"""How a column of numbers moves, in whatever units it has."""

import math

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]
"""Rows x channels."""
Channels = NDArray[np.float64]
"""One value for each channel."""
NOISE_WIDTH = 6
"""Noise stays within so many times its median second difference."""


def unwrapped(values: Rows) -> Rows:
    """With angles, in radians or degrees, continued where they wrap at a half or a whole turn."""
    if np.abs(values[1:] - values[:-1]).max(initial=0) <= math.pi:  # as in most episodes
        return values
    steps = np.diff(values, axis=0, prepend=values[:1])
    low, high = values.min(axis=0), values.max(axis=0)
    for turn in (2 * math.pi, 360):
        is_centred = np.maximum(-low, high) <= 0.501 * turn
        may_be_angle = is_centred | ((low >= 0) & (high <= 1.001 * turn))
        wraps = np.sign(steps) * (may_be_angle & (np.abs(steps) > 0.75 * turn))
        values = values - turn * wraps.cumsum(axis=0)
    return values


def noise(values: Rows) -> Channels:
    """How far each channel may stray at rest."""
    if len(values) < 3:
        return np.zeros(values.shape[1])
    return np.asarray(NOISE_WIDTH * np.median(np.abs(np.diff(values, 2, axis=0)), axis=0))


def telling(ranges: Channels, noises: Channels) -> NDArray[np.bool_]:
    """The channels whose motion stands out of their noise, or else all that vary."""
    is_smooth = ranges > 2 * noises
    return is_smooth if is_smooth.any() else ranges > 0


def runs(is_set: NDArray[np.bool_]) -> list[range]:
    edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


def spans(stretches: list[range]) -> str:
    """For a message."""
    words = [f"{own[0]} to {own[-1]}" if len(own) > 1 else str(own[0]) for own in stretches[:4]]
    return ", ".join(words) + (", ..." if len(stretches) > 4 else "")
