"""Chooses episodes by their attributes."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from robomill.config.attributes import Where, accepted, canonical
from robomill.errors import ConfigError, some, suggest

Attributes = Mapping[int, Mapping[str, str]]
"""By episode and name."""


def failing(key: str, where: Where, episodes: Attributes) -> dict[int, str]:
    """Why each episode fails the conditions under `key`, for those that do."""
    reasons: dict[int, str] = {}
    for name, wanted in where.items():
        values = accepted(wanted)
        for episode, own in episodes.items():
            if name not in own:
                reasons.setdefault(episode, f"no {name}, which {key}.{name} asks for")
            elif canonical(own[name]) not in values:
                reasons.setdefault(episode, f"{name} is {own[name]}, outside {key}.{name}")
    return reasons


def mismatches(key: str, where: Where, episodes: Attributes) -> dict[int, str]:
    """As `failing`, but not all may fail, and each value that is asked for must occur."""
    reasons = failing(key, where, episodes)
    found = {
        name: sorted({own[name] for own in episodes.values() if name in own}) for name in where
    }
    if where and len(reasons) == len(episodes):
        lines = [f"{key} matches none of the {len(episodes)} episodes that it chooses from:"]
        lines += [
            f"{name} must be {some(accepted(wanted))}; they have: {some(found[name], 24)}"
            for name, wanted in where.items()
        ]
        raise ConfigError("\n  ".join(lines))
    for name, wanted in where.items():
        if absent := sorted(set(accepted(wanted)) - set(map(canonical, found[name]))):
            raise ConfigError(
                f"{key}.{name} asks for {some(absent)}, which none of the {len(episodes)} "
                f"episodes that it chooses from has. {suggest(absent[0], found[name])}"
            )
    return reasons


def surplus(name: str, episodes: Attributes, seed: int) -> dict[int, str]:
    """The episodes to drop, and why, so that each value of an attribute keeps as many.

    An episode's rank follows from its id, so one that comes or goes displaces at most one a value.
    """
    groups: dict[str, list[int]] = defaultdict(list)
    reasons = {}
    for episode, own in episodes.items():
        if name in own:
            groups[canonical(own[name])].append(episode)
        else:
            reasons[episode] = f"no {name}, which filter.balance asks for"
    if not groups:
        raise ConfigError(f"filter.balance={name}: no training episode has this attribute.")
    if len(groups) == 1:
        (group,) = groups.values()
        raise ConfigError(
            f"filter.balance={name}: the training episodes have only the value "
            f"{episodes[group[0]][name]}, so there is nothing to balance. Set filter.balance=null."
        )
    count = min(map(len, groups.values()))
    for group in groups.values():
        ranked = sorted(group, key=lambda episode: np.random.default_rng([episode, seed]).random())
        for episode in ranked[count:]:
            value = episodes[episode][name]
            reasons[episode] = f"{name} is {value}, of which filter.balance keeps {count}"
    return reasons
