"""From a window's actions, in the robot's units, to what a model takes."""

import numpy as np
from numpy.typing import NDArray

from robomill.config.model import ChannelStats
from robomill.config.samples import ActionInput
from robomill.errors import ConfigError
from robomill.transforms.normalizer import Normalizer

Values = NDArray[np.float64]


class ActionTransform:
    def __init__(
        self, config: ActionInput, stats: ChannelStats, channels: int | None = None
    ) -> None:
        """`channels` are the model's. Those beyond the source's own are 0, like constant ones."""
        self.config = config
        self.stats = stats
        self._channels = channels
        self.normalizer = Normalizer(stats, config.normalizer)

    def __call__(self, actions: Values, state: Values | None) -> NDArray[np.float32]:
        """`actions` are steps x channels. `state`, for relative ones, is the first row's."""
        if state is not None:
            actions = actions - origins(state, actions.shape[-1], self.config.anchors)
        return widened(self.normalizer.normalise(actions), self._channels)

    def restore(self, values: NDArray[np.float32], state: Values | None) -> Values:
        actions = self.normalizer.restore(values[..., : len(self.stats.mean)].astype(np.float64))
        if state is None:
            return actions
        return actions + origins(state, actions.shape[-1], self.config.anchors)


def widened(values: Values, channels: int | None) -> NDArray[np.float32]:
    wide = np.zeros((*values.shape[:-1], channels or values.shape[-1]), np.float32)
    wide[..., : values.shape[-1]] = values
    return wide


def origins(states: Values, action_channels: int, anchors: list[int | None] | None) -> Values:
    """What relative actions are measured from: (..., state channels) to (..., action channels)."""
    state_channels = states.shape[-1]
    if anchors is None:
        if state_channels != action_channels:
            raise ConfigError(
                f"actions.mode=relative: the action has {action_channels} channels and the state "
                f"{state_channels}. Name each action channel's state channel, as in "
                "actions.anchors=[0,1,null]."
            )
        return states
    anchored = {action: state for action, state in enumerate(anchors) if state is not None}
    if len(anchors) != action_channels or max(anchored.values(), default=0) >= state_channels:
        raise ConfigError(
            f"actions.anchors={anchors} must have {action_channels} entries, "
            f"each null or a state channel below {state_channels}."
        )
    values = np.zeros((*states.shape[:-1], action_channels))
    values[..., list(anchored)] = states[..., list(anchored.values())]
    return values
