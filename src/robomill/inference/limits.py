"""Keeps a policy's actions near the recorded range, and no faster than the recordings were.

It needs no torch, so that the control loop can run it on a robot's computer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robomill.config.action_layout import FittedRotation
from robomill.config.limits import LimitsConfig, RecordedMotion
from robomill.data.rotations import Values, aligned, as_recorded, centered
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.numbers import as_numbers

ROUNDING = 1e-6  # of a channel's magnitude: recordings and models have float32
MOST_LENGTH_ERROR = 0.1  # of a unit vector that is passed on as it is


class Limited(NamedTuple):
    """A chunk within the limits. All arrays are (steps, channels)."""

    actions: Values
    range: NDArray[np.bool_]
    """Where the policy asked for a value outside the range."""
    speed: NDArray[np.bool_]
    """Where it asked for one too far from the action before, or from the state."""

    @property
    def changed(self) -> NDArray[np.bool_]:
        """Marks where either limit acted."""
        return self.range | self.speed


class ActionLimits:
    """Limits chunks of actions in the robot's units. What is within the limits is not touched.

    Every channel stays near its recorded range. A position also stays near the action before it,
    and near the state that it is the target of. A rate has no such limit, since its range bounds
    the speed already, and slowing its change would keep the robot from braking.

    The limits never move the robot themselves: a rate may always be 0, and a position that is
    outside the range may stay there or come back.
    """

    def __init__(self, motion: RecordedMotion, config: LimitsConfig, speedup: float = 1) -> None:
        """`speedup` is the rate of execution over the recorded one. Above 1, steps get smaller."""
        self.motion = motion
        kinds, share = np.array(motion.kinds), 1 / max(speedup, 1)
        self._is_position, is_rate = kinds == "position", kinds == "rate"
        low, high = _filled(motion.min, -np.inf), _filled(motion.max, np.inf)
        is_known = np.isfinite(high - low)
        rounding = ROUNDING * np.where(is_known, np.maximum(-low, high), 0)
        margin = config.range_margin * np.where(is_known, high - low, 0) + rounding
        self._low = np.where(is_rate, share * np.minimum(low - margin, 0), low - margin)
        self._high = np.where(is_rate, share * np.maximum(high + margin, 0), high + margin)
        self._peak = _filled(motion.peak, np.inf) + margin
        step, lead = _filled(motion.step, np.inf), _filled(motion.lead, np.inf)
        self._step = config.speed_factor * share * step + rounding
        self._lead = config.speed_factor * lead + rounding
        self._has_step = np.isfinite(step)
        # An angle that keeps out of a part of the circle must not take the short way through it.
        gaps = high - low + 2 * np.fmax(step, np.where(np.isfinite(lead), lead, np.nan))
        self._circular = [
            own for own in motion.rotations if own.kind != "angle" or gaps[own.channels] >= own.turn
        ]
        self._groups = [np.array(own) for own in motion.unit_groups]
        self._anchored = [c for c, anchor in enumerate(motion.anchors) if anchor is not None]
        self.state_channels = [anchor for anchor in motion.anchors if anchor is not None]
        """The channels of the state that the limits read."""

    def __call__(
        self, chunk: Values, state: Values | None = None, previous: ArrayLike | None = None
    ) -> Limited:
        """Limits a chunk, given the present `state` and the action that the robot got last.

        Without either, only the range limits the first step. State channels that are NaN or
        missing count as unknown.
        """
        width = len(self._low)
        if chunk.shape[1:] != (width,):
            raise RobomillError(f"The actions are {chunk.shape}, not (steps, {width}).")
        if not np.isfinite(chunk).all():
            raise RobomillError("The policy's actions: not all values are finite.")
        measured = np.full(width, np.nan)
        if state is not None and self._anchored:
            padded = np.r_[state, np.full(max(self.state_channels) + 1, np.nan)]
            measured[self._anchored] = padded[self.state_channels]
        before = np.full(width, np.nan) if previous is None else checked_action(previous, width)
        found = Limited(np.array(chunk, np.float64), *np.zeros((2, *chunk.shape), bool))
        for at, asked in enumerate(found.actions):
            found.actions[at], found.range[at], found.speed[at] = self._row(asked, measured, before)
            before, measured = found.actions[at], np.where(self._has_step, np.nan, measured)
        return found

    def gaps(self, names: Sequence[str] | None = None) -> list[str]:
        """Returns a sentence for each kind of limit that the statistics do not allow."""
        motion, found = self.motion, []

        def listed(lacks: NDArray[np.bool_]) -> str:
            return format_list(channel_names(names, len(lacks))[lacks])

        if (lacks := ~np.isfinite(self._high - self._low)).any():
            found.append(f"No range is known for {listed(lacks)}.")
        if (lacks := self._is_position & ~self._has_step).any():
            found.append(
                f"No speed is known for {listed(lacks)}. To limit it, run the model's experiment "
                "again, which exports it without training anew."
            )
        is_free = np.array([anchor is None for anchor in motion.anchors])
        if (lacks := self._is_position & self._has_step & is_free).any():
            found.append(
                f"No state channel follows {listed(lacks)}, so only the range limits the first "
                "action there, unless previous_action is given."
            )
        return found

    def _row(
        self, asked: Values, measured: Values, before: Values
    ) -> tuple[Values, NDArray[np.bool_], NDArray[np.bool_]]:
        """Returns one limited action, and where the range and the speed limited it."""
        rotations = self.motion.rotations
        wanted, measured, before = (
            centered(orthonormal(own, self._groups), rotations) for own in (asked, measured, before)
        )
        present = np.where(self._is_position, np.where(np.isnan(before), measured, before), np.nan)
        goal = wanted.clip(np.fmin(self._low, present), np.fmax(self._high, present))
        is_outside, goal = goal != wanted, orthonormal(goal, self._groups)
        measured, before = (aligned(own, goal, self._circular) for own in (measured, before))
        action, is_ahead = self._near(goal, measured, self._lead)
        # The state may only hold a target back. If it could pull one, a glitch would cause a jump,
        # and a robot whose calibration is off would chase its own state without end.
        held = action.clip(np.minimum(before, goal), np.maximum(before, goal))
        action = np.where(is_ahead & np.isfinite(before), held, action)
        action, is_fast = self._near(action, before, self._step)
        is_fast |= is_ahead & (action != goal)
        for group in self._groups:
            is_outside[group] |= np.abs(np.linalg.norm(asked[group], axis=1) - 1).max() > (
                MOST_LENGTH_ERROR
            )
        for rotation in rotations:
            is_outside[rotation.channels] |= self._is_foreign(asked, rotation)
        is_changed = is_outside | is_fast
        for channels in [*self._groups, *(own.channels for own in rotations)]:
            is_changed[channels] = is_changed[channels].any()
        return np.where(is_changed, as_recorded(action, rotations), asked), is_outside, is_fast

    def _near(
        self, action: Values, origin: Values, distance: Values
    ) -> tuple[Values, NDArray[np.bool_]]:
        """Moves the action to within `distance` of an origin, in the channels that have one."""
        offset = np.nan_to_num(action - origin)
        lengths = np.abs(offset)
        for group in self._groups:
            lengths[group] = np.linalg.norm(offset[group])
        is_far = lengths > distance
        shares = np.divide(distance, lengths, out=np.ones_like(lengths), where=is_far)
        return orthonormal(np.where(is_far, origin + shares * offset, action), self._groups), is_far

    def _is_foreign(self, asked: Values, rotation: FittedRotation) -> bool:
        """Returns whether a rotation is written as the robot never did, such as a turn further."""
        own = rotation.channels
        distances = np.abs(asked[own] - rotation.home)
        is_beyond = distances > np.maximum(self._peak[own], rotation.turn / 2)
        return rotation.kind != "quaternion" and bool(is_beyond.any())


def speedup_of(rate: float | None, fps: float | None) -> float:
    """Returns the rate of execution over the recorded one, or 1 if either is unknown."""
    return rate / fps if rate and fps else 1


def checked_action(previous: ArrayLike, width: int) -> Values:
    """Returns a caller's `previous_action` as an array, or raises if it is no action."""
    action = as_numbers("previous_action", previous)
    if action.shape != (width,) or not np.isfinite(action).all():
        raise RobomillError(f"previous_action must be {width} finite numbers, not {action!s:.80}.")
    return action


def orthonormal(rows: Values, groups: Sequence[NDArray[np.int_]]) -> Values:
    """Replaces each quaternion or matrix by the nearest valid one, unless it has a NaN."""
    for group in groups:
        if np.isfinite(vectors := rows[..., group]).all():
            left, _, right = np.linalg.svd(vectors, full_matrices=False)
            rows = rows.copy()
            rows[..., group] = left @ right
    return rows


def channel_names(names: Sequence[str] | None, width: int) -> NDArray[np.str_]:
    """Returns what messages call each action channel."""
    given = names if names and len(names) == width else [""] * width
    return np.array([name or f"channel {at}" for at, name in enumerate(given)])


def _filled(values: Sequence[float | None], unknown: float) -> Values:
    return np.array([unknown if value is None else value for value in values], np.float64)
