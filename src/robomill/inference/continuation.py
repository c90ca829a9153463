"""Makes a policy's new chunk continue the actions that the robot executes while it is computed."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.data.transforms.actions import ActionTransform, Values
from robomill.data.transforms.two_arm_layout import lay_out
from robomill.utils.errors import RobomillError
from robomill.utils.numbers import as_numbers

FADE_SHARE = 0.25  # of the delay


class UnderWay(NamedTuple):
    """The rest of the chunk that a robot is executing when it asks for the next one.

    Row 0 of `actions` and row 0 of the answer are both for the step of the observation. The
    answer's first `delay` rows repeat `actions`, and the caller drops as many rows as it has
    executed in the meantime.
    """

    actions: Values
    """All actions that are still to be executed, as (steps, channels) in the robot's units. There
    may be none, as at the start of an episode."""
    delay: int = 0
    """How many of them will have been executed when the answer comes. If unsure, guess high."""


def checked_under_way(given: UnderWay, steps: int, channels: int) -> UnderWay:
    """Validates what a caller gave, and cuts it to a chunk of `steps`."""
    rows, delay = given
    actions = as_numbers("under_way", rows)
    if not actions.size:
        actions = np.zeros((0, channels))
    if actions.shape[1:] != (channels,):
        raise RobomillError(f"under_way is {actions.shape}, not (steps, {channels}).")
    if not np.isfinite(actions).all():
        raise RobomillError("under_way: not all values are finite.")
    if isinstance(delay, bool) or not isinstance(delay, int | np.integer) or delay < 0:
        raise RobomillError(f"The delay {delay!r:.40} is no whole number of steps, 0 or more.")
    return UnderWay(actions[:steps], min(int(delay), len(actions), steps))


def as_prefix(
    under_way: UnderWay, steps: int, transform: ActionTransform, state: NDArray[Any] | None
) -> NDArray[np.float32]:
    """Returns the delay's actions as a model would give them at `state`, padded to `steps`."""
    actions, delay = under_way
    rows = transform(lay_out(actions[:delay], transform.config.layout), state)
    return np.pad(rows, [(0, steps - delay), (0, 0)])


def blended(
    chunk: NDArray[np.float32],
    under_way: UnderWay,
    transform: ActionTransform,
    state: NDArray[Any] | None,
) -> NDArray[np.float32]:
    """Fades from the actions under way to a new normalized chunk, which is relative to `state`.

    The fade begins after the delay, and is short, since the old chunk's observation is stale.
    """
    actions, delay = under_way
    if not (length := min(delay + math.ceil(FADE_SHARE * delay), len(actions))):
        return chunk
    # After the new chunk's first row, the old one has its rotations on the same side of a wrap.
    rows = [
        transform.restore(chunk[:1], state),
        lay_out(actions[:length], transform.config.layout),
    ]
    old = transform(np.concatenate(rows), state)[1:]
    steps_left = np.arange(length, 0, -1, dtype=np.float32)[:, None]
    weights = (steps_left / (length - delay + 1)).clip(max=1)
    return np.concatenate([weights * old + (1 - weights) * chunk[:length], chunk[length:]])
