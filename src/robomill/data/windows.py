"""Numbers the windows of a set of episodes, and reads each one's actions and state."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.action_layout import ActionLayout
from robomill.config.augment import MirrorConfig
from robomill.config.data import MAIN, WindowConfig
from robomill.config.model import Blueprint
from robomill.config.samples import SampleConfig
from robomill.data.rotations import read_rotations
from robomill.data.store.staged import Staged
from robomill.data.transforms.actions import Values
from robomill.data.transforms.mirror import is_mirrored, reflect
from robomill.data.transforms.sample import ACTION_KEYS, SampleTransform
from robomill.data.transforms.two_arm_layout import action_names, lay_out
from robomill.utils.errors import ConfigError, RobomillError

Window = tuple[int, int]


class Windows:
    """A sequence of windows, each an (episode, first row). No window spans two episodes."""

    def __init__(
        self,
        episodes: Mapping[int, range],
        config: WindowConfig,
        *,
        first_only: bool = False,
    ) -> None:
        """`episodes` has each episode's rows after trimming. Padding begins where those end."""
        self.episodes = list(episodes)
        self._config = config
        self._ends = {episode: rows.stop for episode, rows in episodes.items()}
        limit = 1 if first_only else None
        self._starts = [config.starts_within(rows)[:limit] for rows in episodes.values()]
        self.counts = list(map(len, self._starts))
        """The number of windows in each episode."""
        self._firsts = [0, *accumulate(self.counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> tuple[int, int]:
        place = bisect_right(self._firsts, number) - 1
        return self.episodes[place], self._starts[place][number - self._firsts[place]]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return map(self.__getitem__, range(len(self)))

    def frame_rows(self, episode: int, start: int) -> list[int]:
        """Returns the row of each frame in a window. Padding repeats the last kept row."""
        return self._config.frame_rows(start, self._ends[episode])

    def length(self, episode: int, start: int) -> int:
        """Returns how many of a window's rows are not padding."""
        return min(self._config.rows, self._ends[episode] - start)

    def spread(self, count: int) -> list[int]:
        """Returns the indices of up to `count` evenly spaced windows."""
        return spread(len(self), count)

    def covering(self, count: int) -> list[int]:
        """Returns the indices of `spread`, and the middle window of each episode that it misses."""
        chosen = self.spread(count)
        reached = {bisect_right(self._firsts, number) - 1 for number in chosen}
        missed = (place for place, own in enumerate(self.counts) if own and place not in reached)
        return sorted([*chosen, *(self._firsts[p] + self.counts[p] // 2 for p in missed)])


def spread(total: int, count: int) -> list[int]:
    """Returns up to `count` evenly spaced numbers from `range(total)`."""
    count = min(count, total)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def rows_at(
    column: Mapping[int, Values], windows: Sequence[Window], offsets: Sequence[int]
) -> Values:
    """Returns (windows, offsets, channels). Outside an episode, its first or last row repeats."""
    rows = np.array(offsets, np.int64)
    return np.stack([column[e].take(start + rows, 0, mode="clip") for e, start in windows])


def without_trimmed_ends(
    column: Mapping[int, Values], kept: Mapping[int, range]
) -> dict[int, Values]:
    """Ends each episode with its last kept row, which is then the one that padding repeats."""
    return {episode: rows[: kept[episode].stop] for episode, rows in column.items()}


class ActionStateReader:
    """Reads one source's actions and states. With a layout, "robot units" are its 20 channels."""

    def __init__(
        self,
        staged: Staged,
        episodes: list[int],
        blueprint: Blueprint,
        source: str = MAIN,
        kept: Mapping[int, range] | None = None,
    ) -> None:
        """`kept` has each episode's rows after trimming. None keeps all rows."""
        actions, state = blueprint.samples.staged_actions[source], blueprint.samples.state
        own = blueprint.of(source)
        assert own.action_stats
        self._sample = SampleTransform(blueprint, source)
        assert self._sample.actions
        self.transform = self._sample.actions
        self._offsets = blueprint.samples.clip.window.offsets.by_key
        self._actions = read_actions(staged, actions.column, episodes, actions.layout)
        column = state.column if state else actions.state
        self._states = staged.column(column, episodes) if column else {}
        if kept:
            self._actions = without_trimmed_ends(self._actions, kept)
        self._kept_states = without_trimmed_ends(self._states, kept) if kept else self._states
        self.names = action_names(own.samples)
        """The names of the channels of `actions`, if they have any."""
        if own.action_stats.rotations is None:
            self._require_no_rotations(own.samples)

    def _require_no_rotations(self, samples: SampleConfig) -> None:
        """Raises if an earlier release computed the statistics across a rotation's jumps."""
        columns = {"action": list(self._actions.values())}
        columns |= {"state": list(self._states.values())} if self._states else {}
        if found := columns["action"] and read_rotations(samples, columns):
            role, (rotation, *_) = next(iter(found.items()))
            raise RobomillError(
                f"The {role} holds a rotation that jumps, in the channels {rotation.channels}, and "
                "an earlier robomill took its statistics across those jumps. Run the same command "
                "with --forcerun normalizer, which also trains again."
            )

    def actions(self, windows: Sequence[Window]) -> Values:
        """Returns (windows, steps, channels) in robot units, padded with the episode's end rows."""
        return rows_at(self._actions, windows, self._offsets["actions"])

    def episode_actions(self, episode: int) -> Values:
        """Returns an episode's actions as (rows, channels), in robot units."""
        return self._actions[episode]

    def states(self, windows: Sequence[Window]) -> Values | None:
        """Returns the present state (windows, 1, channels), or None if no state is used."""
        return rows_at(self._states, windows, [0]) if self._states else None

    def batch(
        self, windows: Sequence[Window], seeds: NDArray[np.int64], mirror: MirrorConfig | None
    ) -> dict[str, NDArray[Any]]:
        """Returns the batch's normalized actions and states. `seeds` pick the mirrored samples."""
        chosen, config, recorded = is_mirrored(seeds), self.transform.config, {}
        for key, offsets in self._offsets.items():
            if key in ACTION_KEYS:
                role, column, order = "action", self._actions, config.order
            else:
                role, column, order = "state", self._kept_states, config.state_order
            if column:
                recorded[key] = values = rows_at(column, windows, offsets)
                if reflection := mirror and getattr(mirror, role):
                    values[chosen] = reflect(values[chosen], reflection, role, order)
        return self._sample(recorded)


def read_actions(
    staged: Staged, column: str, episodes: Iterable[int], layout: ActionLayout | None
) -> dict[int, Values]:
    """Returns each episode's actions as (rows, channels), converted to `layout` if there is one."""
    actions = staged.column(column, episodes)
    for episode, rows in actions.items():
        try:
            _require_radians(rows, layout)
            actions[episode] = lay_out(rows, layout)
        except ConfigError as error:
            source = staged.datasets[episode]
            raise ConfigError(f"Episode {episode} of the source {source}: {error}") from None
    return actions


def _require_radians(rows: Values, layout: ActionLayout | None) -> None:
    if layout and not layout.degrees and rows.shape[1] == layout.channels:
        peak = np.abs(rows.reshape(len(rows), len(layout.arms), -1)[..., 3:-1]).max()
        if peak > 4 * math.pi and not layout.rotation.startswith("quaternion"):
            raise ConfigError(
                f"Its layout takes angles in radians, and they reach {peak:.4g}. If they are in "
                "degrees, set the source's layout.degrees=true."
            )
