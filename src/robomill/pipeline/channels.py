"""Pairs channels by their names, and looks for rotations among them.

Both happen while planning, so that the ids can depend on them.

The data steps find rotations for themselves, in all episodes. The planner's look only decides
whether a run still has the id that it had before rotations were made continuous.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property, partial

import numpy as np

from robomill.artifacts.memos import remembered
from robomill.artifacts.results import Results
from robomill.artifacts.spec import digest
from robomill.config.action_layout import COMMON_CHANNELS, ActionLayout, RotationChannels
from robomill.config.base import plain, section
from robomill.config.data import MAIN, Anchors, SourceConfig
from robomill.config.experiment import Experiment
from robomill.config.samples import SampleConfig, SourceChannels
from robomill.data.channels import (
    column_channels,
    contradict,
    find_order,
    match_channels,
    meaning,
)
from robomill.data.episode import Episode
from robomill.data.io.folders import probes
from robomill.data.rotations import Values, multichannel_rotations, read_rotations
from robomill.pipeline.source import Source
from robomill.pipeline.survey import read_episodes
from robomill.utils.errors import (
    ConfigError,
    format_list,
)

Names = dict[str, list[str]]
"""The names of a source's channels, by role."""
Orders = dict[str, list[int]]
"""By role, a source's index for each channel of another source. Identical orders are omitted."""
ROLES = ("action", "state")
VERSION = 1
PROBED_EPISODES = 16
Found = dict[str, list[RotationChannels]]
"""By role. A role with no rotations is left out."""


@section
class _Answer:
    read_by_model: Found = field(default_factory=dict)
    multichannel: Found = field(default_factory=dict)


class RotationProbe:
    """Looks for rotations in a few episodes of each local source, and caches what it finds."""

    def __init__(
        self, results: Results, sources: Mapping[str, Source], samples: SampleConfig
    ) -> None:
        self._results, self._sources, self._samples = results, sources, samples

    def read_by_model(self, source: str) -> Found:
        """Returns the rotations in the channels that the model reads."""
        return self._answers[source].read_by_model

    def multichannel(self) -> dict[str, Found]:
        """Returns, by source, the multi-channel rotations that the audit makes continuous."""
        return {name: own.multichannel for name, own in self._answers.items() if own.multichannel}

    @cached_property
    def _answers(self) -> dict[str, _Answer]:
        return {n: self._answer(own, self._samples.of(n)) for n, own in self._sources.items()}

    def _answer(self, source: Source, samples: SampleConfig) -> _Answer:
        roles = {"action": source.streams.action, "state": source.streams.state}
        columns = {role: column for role, column in roles.items() if column}
        if not (source.origin.root and columns):
            return _Answer()
        listed = [(entry, shard) for shard in source.shards.values() for entry in shard.entries]
        chosen = probes(listed, PROBED_EPISODES)
        contents = [[entry, [own.fingerprints[n] for n in entry.files]] for entry, own in chosen]
        kind, read = source.origin.reader, [samples.actions, samples.state, samples.names]
        question = [VERSION, kind.name, kind.version, contents, columns, source.reading, read]
        memo = self._results.planner_file(f"rotations/{digest(plain(question))}.json")

        def probe() -> _Answer:
            found = read_episodes(source, [entry for entry, _ in chosen], partial(_rows, columns))
            return _find([own for own in found if own], samples)

        return remembered(memo, _Answer, probe)


def _rows(columns: dict[str, str], episode: Episode) -> dict[str, Values]:
    """Returns an episode's rows by role, or nothing if they are faulty: staging says why."""
    rows = {
        role: episode.column(name).astype(np.float64).reshape(len(episode), -1)
        for role, name in columns.items()
    }
    return rows if all(own.size and np.isfinite(own).all() for own in rows.values()) else {}


def _find(episodes: list[dict[str, Values]], samples: SampleConfig) -> _Answer:
    if not episodes:
        return _Answer()
    widths = [tuple(rows.shape[1] for rows in own.values()) for own in episodes]
    ((usual, _),) = Counter(widths).most_common(1)
    alike = [own for own, width in zip(episodes, widths, strict=True) if width == usual]
    columns = {role: [own[role] for own in alike] for role in alike[0]}
    found = {role: multichannel_rotations(rows) for role, rows in columns.items()}
    return _Answer(
        read_by_model=read_rotations(samples, columns),
        multichannel={role: own for role, own in found.items() if own},
    )


def source_names(config: SourceConfig, source: Source) -> Names:
    """Returns the names of the channels of the action and of the state, where they have any."""
    return {role: own for role, own in _channels(config, source).items() if any(own)}


def paired_by_name(
    samples: SampleConfig, config: Experiment, sources: Mapping[str, Source]
) -> SampleConfig:
    """Adds the channels' names to the samples, with the anchors and orders that they call for."""
    dataset = config.dataset
    paired: dict[str, SampleConfig] = {}
    channels = {name: _channels(dataset.sources[name], own) for name, own in sources.items()}
    to_owner = _orders_to_owners(samples, config, sources)
    to_main: dict[str, Orders] = {}
    # A source that shares statistics follows the one that it shares them with.
    for name in sorted(sources, key=lambda name: dataset.normalizers[name] != name):
        own, owner, key = samples.of(name), dataset.normalizers[name], sources[name].key
        names = source_names(dataset.sources[name], sources[name])
        if not (actions := own.actions):
            continue
        if actions.layout:
            _require_layout(key, actions.layout, names.get("action", []))
        if owner == name:
            orders = _orders(channels[MAIN], channels[name], _ordered_roles(samples, name, MAIN))
        else:
            orders = _chained(to_main[owner], to_owner[name])
        to_main[name], anchors = orders, actions.anchors
        if actions.state:
            if anchors is None and (owner == name or actions.layout or len(names) == len(ROLES)):
                anchors = _anchors(key, channels[name], actions.layout)
            elif owner != name:
                theirs = paired[owner].actions
                anchors = _translated(theirs.anchors if theirs else None, to_owner[name])
            elif name != MAIN and not dataset.others[name].anchors:
                anchors = _translated(anchors, orders)
        mirror = config.train.augment.mirror
        paired[name] = replace(
            own,
            names=names,
            actions=replace(
                actions,
                anchors=anchors,
                order=orders.get("action"),
                state_order=orders.get("state") if mirror else None,
            ),
            state=own.state and replace(own.state, order=orders.get("state")),
        )
    others = {
        name: replace(samples.others[name], actions=own.actions, state=own.state, names=own.names)
        for name, own in paired.items()
        if name != MAIN
    }
    return replace(paired.get(MAIN, samples), others=samples.others | others)


def source_channels(
    samples: SampleConfig, config: Experiment, sources: Mapping[str, Source], probe: RotationProbe
) -> dict[str, SourceChannels]:
    """Returns what the normalizer needs to know of each source's channels."""
    orders, told = _orders_to_owners(samples, config, sources), {}
    for name, own in config.dataset.sources.items():
        stated = {"action": own.action_rotations, "state": own.state_rotations}
        declared = {role: rotations for role, rotations in stated.items() if rotations is not None}
        key, owner = sources[name].key, config.dataset.normalizers[name]
        if declared and owner != name:
            raise ConfigError(
                f"{key}.{next(iter(declared))}_rotations: with the normalizer of {owner}, this "
                "source has that one's rotations. Declare them there."
            )
        if "action" in declared and own.layout:
            raise ConfigError(
                f"{key}.layout says where the rotations are. Unset {key}.action_rotations."
            )
        if "state" in declared and not sources[name].streams.state:
            raise ConfigError(f"{key}.state_rotations needs a state. Name it as {key}.state.")
        other = config.dataset.others.get(owner)
        told[name] = SourceChannels(
            orders=orders.get(name, {}),
            declared=declared,
            probed=probe.read_by_model(name),
            names=samples.of(name).names,
            has_typed_anchors=bool(config.actions.anchors or (other and other.anchors)),
        )
    return told


def require_same_channels(samples: SampleConfig, theirs: SampleConfig, name: str) -> None:
    """Raises if the statistics of the model `name` are clearly for other channels."""
    for source in samples.staged_actions.keys() & theirs.staged_actions.keys():
        ours, earlier = samples.of(source), theirs.of(source)
        for role in ours.names.keys() & earlier.names.keys():
            is_kept = bool(ours.state and earlier.state) if role == "state" else _is_own(ours)
            one, other = ours.names[role], earlier.names[role]
            if is_kept and len(one) == len(other) and not is_in_order(one, other):
                raise ConfigError(
                    f"{name} learned the {role} channels {format_list(other, 24)}, and the source "
                    f"{source} has {format_list(one, 24)}. Set init.normalizer=refit to learn "
                    f"these instead, or correct the names as the source's {role}_names."
                )


def _channels(config: SourceConfig, source: Source) -> Names:
    """Returns the channel names by role: [] if the width is unknown, and "" if unnamed."""
    channels: Names = {}
    for role, typed in {"action": config.action_names, "state": config.state_names}.items():
        column, key = getattr(source.streams, role), f"{source.key}.{role}_names"
        parts = source.reading.joined.get(column)
        stated = column_channels(source.listing.channels, column, parts) if column else []
        if typed is not None and not column:
            raise ConfigError(f"{key} needs a column. Name it as {source.key}.{role}.")
        if typed is not None and stated and len(typed) != len(stated):
            raise ConfigError(
                f"{key} has {len(typed)} names, and {column} has {len(stated)} channels. "
                "Give one for each."
            )
        channels[role] = typed or stated
    return channels


def is_in_order(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Returns whether two columns' channel names are consistent with the same order."""
    matches = match_channels(ours, theirs)
    is_moved = any(found not in (None, place) for place, found in enumerate(matches))
    return not is_moved and not any(map(contradict, ours, theirs))


def _anchors(key: str, channels: Names, layout: ActionLayout | None) -> Anchors | None:
    """Pairs the action with the state. None means channel by channel, or that it is not known."""
    action, state = channels["action"], channels["state"]
    if layout and (len(state) == COMMON_CHANNELS or not state):
        return None
    if len(action) == len(state) and is_in_order(action, state):
        return list(range(len(state))) if layout else None
    if not (any(action) and any(state)):
        return None
    matches = match_channels(action, state)
    unpaired = [name for name, found in zip(action, matches, strict=True) if found is None]
    # A gripper's command often has no counterpart, and is then used as it is.
    if len(unpaired) < len(action) and all(meaning(name) == "gripper" for name in unpaired):
        return matches
    anchors = "actions.anchors" if key == "dataset" else f"{key}.anchors"
    typed = ",".join("null" if found is None else str(found) for found in matches)
    raise ConfigError(
        f"actions.mode=relative: in {key}.source, no channel of the state "
        f"({format_list(state, 24)}) is plainly that of the action's {format_list(unpaired)}. Give "
        "each action channel its state channel, or null to keep it absolute, starting from "
        f"{anchors}=[{typed}]. Or name them alike with {key}.action_names and {key}.state_names."
    )


def _translated(anchors: Anchors | None, orders: Orders) -> Anchors | None:
    """Rewrites another source's anchors for a source whose channels are in `orders`."""
    if not orders or (anchors is None and orders.get("action") == orders.get("state")):
        return anchors
    theirs = list(range(len(next(iter(orders.values()))))) if anchors is None else anchors
    state = dict(enumerate(orders.get("state", [])))
    moved = [None if anchor is None else state.get(anchor, anchor) for anchor in theirs]
    order = orders.get("action", [])
    if len(order) != len(moved):  # the normalizer refuses anchors of a wrong length
        return moved
    return [moved[order.index(channel)] for channel in range(len(order))]


def _is_own(samples: SampleConfig) -> bool:
    """Whether the model gets the robot's own action channels, and not those of a layout."""
    return bool(samples.actions and not samples.actions.layout)


def _ordered_roles(samples: SampleConfig, name: str, other: str) -> list[str]:
    """Returns the roles whose order of channels matters between two sources."""
    own = samples.of(name)
    matters = {
        "action": _is_own(own) and _is_own(samples.of(other)),
        "state": bool(own.state or (own.actions and own.actions.state)),
    }
    return [role for role in ROLES if matters[role]]


def _orders(theirs: Names, ours: Names, roles: Sequence[str]) -> Orders:
    """Returns the orders of the roles that have all the same channels in another order."""
    return {role: order for role in roles if (order := find_order(theirs[role], ours[role]))}


def _orders_to_owners(
    samples: SampleConfig, config: Experiment, sources: Mapping[str, Source]
) -> dict[str, Orders]:
    """Pairs each source that shares statistics with the one that it shares them with."""
    dataset, found = config.dataset, {}
    for name, owner in dataset.normalizers.items():
        if name == owner:
            continue
        ours, theirs = (_channels(dataset.sources[own], sources[own]) for own in (name, owner))
        roles, key = _ordered_roles(samples, name, owner), sources[name].key
        found[name] = _orders(theirs, ours, roles)
        one, other = ours["state"], theirs["state"]
        # The normalizer step would tell only after the policy that plays them has been trained.
        if sources[name].holds_trials and one and other and len(one) != len(other):
            raise ConfigError(
                f"{key}.source records a state of {len(one)} channels, and shares its statistics "
                f"with {owner}, whose state has {len(other)}. Have the adapter give all channels, "
                f"or set {key}.normalizer={name}."
            )
        for role in roles:
            one, other = ours[role], theirs[role]
            if role not in found[name] and len(one) == len(other) and not is_in_order(one, other):
                raise ConfigError(
                    f"{key}.normalizer={owner} pools the {role} channels {format_list(one, 24)} "
                    f"with {format_list(other, 24)}, which are not plainly the same. Set "
                    f"{key}.{role}_names to what {owner} calls each of them, or set "
                    f"{key}.normalizer={name}."
                )
    return found


def _chained(first: Orders, then: Orders) -> Orders:
    """Returns the orders from one source to a third, given those to and from a second."""
    orders = first | then
    for role in first.keys() & then.keys():
        orders[role] = [then[role][channel] for channel in first[role]]
    return {role: order for role, order in orders.items() if order != sorted(order)}


def _require_layout(key: str, layout: ActionLayout, names: Sequence[str]) -> None:
    """Raises if the names of the action's channels say that it is not laid out so."""
    kind, _, order = layout.rotation.partition("_")
    rotation = {"euler": ["euler"] * 3, "axis": ["rotvec"] * 3}.get(kind, [f"q{p}" for p in order])
    expected = ["x", "y", "z", *rotation, "gripper"] * len(layout.arms)
    if len(names) != len(expected):
        return
    pairs = [(a, b) for a, b in zip(names, expected, strict=True) if meaning(a) != "rate"]
    if any(contradict(*pair) for pair in pairs):
        raise ConfigError(
            f"{key}.layout has rotation={layout.rotation}, so each arm needs x, y, z, that "
            f"rotation and a gripper, but the action's channels are {format_list(names, 24)}. "
            f"Correct the layout, or the names as {key}.action_names."
        )
