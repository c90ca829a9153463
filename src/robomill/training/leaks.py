"""Tells a leak from memory that merely varies, or settles."""

from dataclasses import dataclass
from itertools import pairwise

WARM_UP = 2  # readings
STRETCHES = 5
LEAST_BYTES = 16 * 2**20
LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Leak:
    since: int
    bytes: float
    bytes_per_step: float


class Floor:
    """The readings of one kind of memory."""

    def __init__(self) -> None:
        self._readings: list[tuple[int, float]] = []

    def add(self, step: int, used: float) -> Leak | None:
        """Windows of every length are tried: a slow leak needs a long one, a late leak a short."""
        self._readings.append((step, used))
        readings, length = self._readings[WARM_UP:], 2
        while STRETCHES * length <= len(readings):
            if leak := _steady_rise(readings[-STRETCHES * length :], length):
                return leak
            length *= 2
        return None


def _steady_rise(readings: list[tuple[int, float]], length: int) -> Leak | None:
    """The least value of each stretch must be above the one before, by about as much each time."""
    stretches = [readings[start : start + length] for start in range(0, len(readings), length)]
    floors = [min(used for _, used in stretch) for stretch in stretches]
    growth = floors[-1] - floors[0]
    least_rise = min(later - earlier for earlier, later in pairwise(floors))
    if growth < max(LEAST_BYTES, LEAST_SHARE * floors[0]) or least_rise < growth / 8:
        return None
    since = stretches[0][0][0]
    return Leak(since, growth, growth / (stretches[-1][0][0] - since))
