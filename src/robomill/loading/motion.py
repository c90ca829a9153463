"""A window's actions and state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.augment import MirrorConfig
from robomill.config.data import MAIN
from robomill.config.model import Blueprint
from robomill.loading.columns import read_actions
from robomill.store.staged import Staged
from robomill.transforms.actions import ActionTransform, Values
from robomill.transforms.mirror import is_mirrored, reflect
from robomill.transforms.states import StateTransform

Window = tuple[int, int]


def chunks_at(column: Mapping[int, Values], windows: Sequence[Window], steps: int) -> Values:
    """Windows x steps x channels. Beyond an episode its ends repeat."""
    rows = np.arange(steps)
    return np.stack([column[e].take(start + rows, 0, mode="clip") for e, start in windows])


def first_rows(column: Mapping[int, Values], windows: Sequence[Window]) -> Values:
    """Windows x 1 x channels."""
    return np.stack([column[episode][start] for episode, start in windows])[:, None]


class Motion:
    """Of one source. Where that has a layout, the robot's units are those of the 20 channels."""

    def __init__(
        self, staged: Staged, episodes: list[int], blueprint: Blueprint, source: str = MAIN
    ) -> None:
        actions, state = blueprint.samples.staged_actions[source], blueprint.samples.state
        own = blueprint.of(source)
        assert own.action_stats
        self.transform = ActionTransform(actions, own.action_stats, blueprint.action_channels)
        self._steps = blueprint.samples.clip.window.action_steps
        self._actions = read_actions(staged, actions.column, episodes, actions.layout)
        column = state.column if state else actions.state
        self._states = staged.column(column, episodes) if column else None
        self._proprio = None
        if state and own.state_stats:
            self._proprio = StateTransform(state, own.state_stats, blueprint.state_channels)

    def actions(self, windows: Sequence[Window]) -> Values:
        """Windows x steps x channels, in the robot's units. Beyond an episode its ends repeat."""
        return chunks_at(self._actions, windows, self._steps)

    def episode_actions(self, episode: int) -> Values:
        """Rows x channels, in the robot's units."""
        return self._actions[episode]

    def states(self, windows: Sequence[Window]) -> Values | None:
        """Windows x 1 x channels: the first rows, if the model or its actions depend on them."""
        return first_rows(self._states, windows) if self._states else None

    def batch(
        self, windows: Sequence[Window], seeds: NDArray[np.int64], mirror: MirrorConfig | None
    ) -> dict[str, NDArray[Any]]:
        actions, states = self.actions(windows), self.states(windows)
        chosen = is_mirrored(seeds)
        if mirror and mirror.action:
            actions[chosen] = reflect(actions[chosen], mirror.action, "action")
        if mirror and mirror.state and states is not None:
            states[chosen] = reflect(states[chosen], mirror.state, "state")
        batch = {
            "actions": self.transform(actions, states if self.transform.config.state else None)
        }
        if self._proprio and states is not None:
            batch["state"] = self._proprio(states[:, 0])
        return batch
