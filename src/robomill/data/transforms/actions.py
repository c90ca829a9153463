"""Converts actions and states between the robot's units and the model's normalized ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.action_layout import ActionLayout, FittedRotation
from robomill.config.data import Anchors, NormalizerMode
from robomill.config.model import ChannelStats
from robomill.config.samples import ActionInput, StateInput
from robomill.data.rotations import as_recorded, centered, continued, nearest
from robomill.data.transforms.two_arm_layout import lay_out, lay_out_mask
from robomill.utils.errors import ConfigError, RobomillError

Values = NDArray[np.float64]
# Quantiles that span less of a channel's range than this describe its rest position, not its
# motion (a gripper that closes in one row of a thousand). Such a channel is scaled by its range.
MIN_QUANTILE_SHARE = 0.01


class ActionTransform:
    """Converts action chunks from the robot's units to the model's normalized ones, and back."""

    def __init__(
        self, config: ActionInput, stats: ChannelStats, channels: int | None = None
    ) -> None:
        """`channels` is the model's width. Channels beyond the source's are 0, like constants."""
        self.config = config
        self.stats = stats
        self._channels = channels
        self.normalizer = Normalizer(stats, config.normalizer, config.least_range)

    def __call__(self, actions: Values, state: Values | None) -> NDArray[np.float32]:
        """Normalizes (..., steps, channels). Relative actions need the first row's `state`."""
        base = self.origins(state)
        actions = self.normalizer.checked(actions)
        values = actions if state is None else actions - base
        if rotations := self.stats.rotations:
            values, mask = values.astype(np.float64), self.anchored(state)
            for rotation in rotations:
                own = rotation.channels
                values[..., own] = offsets(rotation, actions[..., own], base[..., own], mask[own])
        normalised = self.normalizer.normalise(values)
        return widened(reordered(normalised, self.config.order), self._channels)

    def restore(self, values: NDArray[np.float32], state: Values | None) -> Values:
        """Converts the model's output back to the robot's units and channel order."""
        own = reordered(values[..., : len(self.stats.mean)], inverse(self.config.order))
        return self.absolute(self.normalizer.restore(own.astype(np.float64)), state)

    def absolute(self, values: Values, state: Values | None) -> Values:
        """Adds the state back to denormalized actions, and restores the robot's rotation form."""
        if state is not None:
            base, mask = self.origins(state).astype(np.float64), self.anchored(state)
            for rotation in self.stats.rotations or []:
                own = rotation.channels
                base[..., own] = _start(rotation, base[..., own], mask[own]) * mask[own]
            values = values + base
        return as_recorded(values, self.stats.rotations)

    def anchored(self, state: Values | None) -> NDArray[np.bool_]:
        """Returns which channels are relative to this state."""
        width, config = len(self.stats.mean), self.config
        if state is None:
            return np.zeros(width, bool)
        return anchored(width, config.anchors, config.layout)

    def origins(self, state: Values | None) -> Values:
        """Returns what is subtracted from each channel."""
        width = len(self.stats.mean)
        if state is None:
            return np.zeros(width)
        return origins(state, width, self.config.anchors, self.config.layout)


def offsets(
    rotation: FittedRotation, actions: Values, base: Values, mask: NDArray[np.bool_]
) -> Values:
    """Returns chunks of a rotation without jumps, minus the `base` of the channels in `mask`."""
    start = _start(rotation, base, mask)
    return continued(rotation, actions, start) - start * mask


def _start(rotation: FittedRotation, base: Values, mask: NDArray[np.bool_]) -> Values:
    """Returns the rotation that a chunk begins near: the state's, or else the usual one."""
    center = np.array(rotation.center)
    return nearest(rotation, np.where(mask, base, center), center)


def reordered(values: NDArray[Any], order: Sequence[int] | None) -> NDArray[Any]:
    """Returns the channels that `order` lists, or with None all as they are."""
    if order is None:
        return values
    if len(order) != values.shape[-1]:
        raise ConfigError(
            f"A source names {len(order)} channels of a column that has {values.shape[-1]}. "
            "Correct its action_names or state_names."
        )
    return values[..., order]


def inverse(order: Sequence[int] | None) -> list[int] | None:
    """Returns the permutation that undoes `order`, or None for None."""
    return None if order is None else np.argsort(order).tolist()


def widened(values: Values, channels: int | None) -> NDArray[np.float32]:
    """Pads the last axis with zeros to `channels`, as float32. None keeps the width."""
    wide = np.zeros((*values.shape[:-1], channels or values.shape[-1]), np.float32)
    wide[..., : values.shape[-1]] = values
    return wide


def anchored(width: int, anchors: Anchors | None, layout: ActionLayout | None) -> NDArray[np.bool_]:
    """Returns which of the channels of relative actions have the state subtracted."""
    if anchors is None:
        return np.ones(width, bool)
    mask = np.array([anchor is not None for anchor in anchors])
    return lay_out_mask(mask, layout) if layout and len(mask) == layout.channels else mask


def origins(
    states: Values, action_channels: int, anchors: Anchors | None, layout: ActionLayout | None
) -> Values:
    """Maps states (..., channels) to what relative actions are measured from, in their channels.

    With a layout, anchors may be for the robot's own channels. The state is then laid out too.
    """
    state_channels = states.shape[-1]
    if layout and (state_channels if anchors is None else len(anchors)) != action_channels:
        own = origins(states, layout.channels, anchors, None)
        mask = anchored(layout.channels, anchors, None)
        # Where a rotation has no anchor, 0.5 fills its channels: that is valid in every form.
        rows = np.where(mask, own, 0.5).reshape(-1, layout.channels)
        common = lay_out(rows, layout) * lay_out_mask(mask, layout)
        return common.reshape(*own.shape[:-1], action_channels)
    if anchors is None:
        if state_channels != action_channels:
            raise ConfigError(
                f"actions.mode=relative: the action has {action_channels} channels and the state "
                f"{state_channels}. Name each action channel's state channel, as in "
                "actions.anchors=[0,1,null]."
            )
        return states
    paired = {action: state for action, state in enumerate(anchors) if state is not None}
    if len(anchors) != action_channels or max(paired.values(), default=0) >= state_channels:
        raise ConfigError(
            f"actions.anchors={anchors} must have {action_channels} entries, "
            f"each null or a state channel below {state_channels}."
        )
    values = np.zeros((*states.shape[:-1], action_channels))
    values[..., list(paired)] = states[..., list(paired.values())]
    return values


class StateTransform:
    """Normalizes a state, selects the channels that the model reads, and pads them with zeros."""

    def __init__(self, config: StateInput, stats: ChannelStats, width: int | None) -> None:
        """`stats` cover the whole column, and `width` is the model's state width."""
        self._width = width
        self.config = config
        self._stats = stats
        self._normalizer = Normalizer(stats, config.normalizer, config.least_range)
        self._channels = config.channels or slice(None)

    def __call__(self, state: Values) -> NDArray[np.float32]:
        rotations = self._stats.rotations if state.shape[-1] == len(self._stats.mean) else None
        normalised = self._normalizer.normalise(centered(state, rotations))
        return widened(reordered(normalised, self.config.order)[..., self._channels], self._width)


def own_channels(config: StateInput) -> list[int] | None:
    """Returns the channels that the model reads, in the source's own numbering. None means all."""
    order = dict(enumerate(config.order or []))
    return [order.get(channel, channel) for channel in config.channels] if config.channels else None


class Normalizer:
    """Shifts and scales each channel by its statistics, without clamping.

    A constant channel normalizes to 0, and any value in it is restored as the constant.
    """

    def __init__(self, stats: ChannelStats, mode: NormalizerMode, least_range: float = 0) -> None:
        """A channel whose range is below `least_range` is scaled as if it had that range."""
        low, high = np.array(stats.min), np.array(stats.max)
        widening = np.divide(
            least_range, high - low, out=np.ones_like(low, float), where=high > low
        )
        if mode == "quantile":
            q01, q99 = np.array(stats.q01), np.array(stats.q99)
            is_spread = q99 - q01 >= MIN_QUANTILE_SHARE * (high - low)
            low, high = np.where(is_spread, q01, low), np.where(is_spread, q99, high)
        centre, radius = (low + high) / 2, (high - low) / 2
        if mode == "z_score":
            centre, radius = np.array(stats.mean), np.array(stats.std)
        constant = np.array(stats.constant)
        self._centre = np.where(constant, stats.mean, centre)
        self._radius = np.where(constant, 0, radius * np.maximum(widening, 1))
        self._gain = np.divide(1, self._radius, out=np.zeros_like(radius), where=~constant)

    def normalise(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Maps the range or the quantiles to [-1, 1], or in `z_score` mode standardizes."""
        return (self.checked(values) - self._centre) * self._gain

    def restore(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Maps normalized values back to their original units."""
        return self.checked(values) * self._radius + self._centre

    @property
    def affine(self) -> tuple[Values, Values]:
        """Returns the value that maps to 0, and the distance that maps to 1 (0 for a constant)."""
        return self._centre, self._radius

    def checked(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns the values, or raises if they have another number of channels."""
        if values.shape[-1:] != self._centre.shape:
            raise RobomillError(
                f"Values of shape {values.shape} do not have the {len(self._centre)} channels "
                "that the statistics were made for."
            )
        return values
