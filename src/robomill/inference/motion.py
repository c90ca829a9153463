"""Measures how far and how fast the recorded actions moved, which is what the limits allow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from robomill.config.action_layout import FittedRotation, RotationChannels
from robomill.config.data import Anchors
from robomill.config.export import RecordedColumn
from robomill.config.limits import ChannelKind, RecordedMotion
from robomill.config.model import Blueprint
from robomill.data.channels import meaning
from robomill.data.curation.anchors import find_anchors
from robomill.data.rotations import (
    Values,
    action_rotations,
    aligned,
    centered,
    evident_rotations,
    fit_rotation,
)
from robomill.inference.limits import orthonormal

Rows = tuple[Values, Values | None]
"""An episode's actions, and its states if the dataset has any."""
LEAST_STEP = 0.01  # of a channel's range, for one that moved only between episodes
LEAST_CORRELATION = 0.5
UNIT_TOLERANCE = 0.01
MATRIX_LAYOUTS = [
    np.arange(9).reshape(3, 3),
    np.arange(6).reshape(2, 3),
    np.arange(6).reshape(3, 2).T,
]


def measure_motion(
    sample: Sequence[Rows],
    episodes: Iterable[Rows],
    action_names: Sequence[str] = (),
    state_names: Sequence[str] = (),
    declared: Anchors | None = None,
    known: Sequence[RotationChannels] = (),
    mirror: Callable[[Values], Values] | None = None,
) -> RecordedMotion:
    """Finds what the channels mean in a `sample` of the episodes, and their extremes in all.

    `declared` are the anchors of relative actions, and `known` the rotations that training found.
    `mirror` reflects actions, if training did.
    """
    actions, states = [own for own, _ in sample], [own for _, own in sample if own is not None]
    rows, width = np.concatenate(actions), actions[0].shape[1]
    names = list(action_names) if len(action_names) == width else [""] * width
    anchors: Anchors = [None] * width
    if states:
        found = find_anchors(actions, states, names, state_names) or anchors
        both = zip(declared or anchors, found, strict=True)
        anchors = [theirs if ours is None else ours for ours, theirs in both]
    kinds = [_kind(actions, states, c, names[c], anchors[c]) for c in range(width)]
    matrices = list(_matrices(rows))
    taken = {c for matrix in matrices for vector in matrix for c in vector}
    wrapping = [*known, *action_rotations(actions, names, states, anchors)]
    rotations = []
    for own in [*wrapping, *evident_rotations(names, rows[0], np.abs(rows).max(0))]:
        is_rate = own.kind != "quaternion" and any(kinds[c] == "rate" for c in own.channels)
        is_rotation = own in wrapping or (not is_rate and _is_plausible(own, rows))
        if is_rotation and taken.isdisjoint(own.channels):
            fitted = fit_rotation(own, actions)
            rotations.append(fitted if own in wrapping else _never_wrapped(fitted, rows))
            taken.update(own.channels)
    kinds = ["position" if c in taken else kind for c, kind in enumerate(kinds)]
    if states:
        anchors = _with_resting(anchors, rows, np.concatenate(states), kinds, taken)
    for channels in [*(own.channels for own in rotations), *(list(chain(*m)) for m in matrices)]:
        if any(anchors[c] is None for c in channels):  # half of a rotation cannot be compared
            anchors = [None if c in channels else own for c, own in enumerate(anchors)]
    for c in np.flatnonzero(np.ptp(rows, axis=0) == 0):  # a parked joint must be approached
        kinds[c] = kinds[c] if anchors[c] is None else "position"
    unknown: list[float | None] = [None] * width
    layout = RecordedMotion(
        kinds=kinds,
        anchors=[a if kind == "position" else None for a, kind in zip(anchors, kinds, strict=True)],
        rotations=rotations,
        matrices=matrices,
        **dict.fromkeys(("min", "max", "peak", "step", "lead"), unknown),
    )
    pairs = ((own, _followed(own, states, layout.anchors)) for own, states in episodes)
    if mirror:
        pairs = (own for pair in pairs for own in (pair, (mirror(pair[0]), mirror(pair[1]))))
    return _with_extremes(layout, pairs)


def motion_in(blueprint: Blueprint, recorded: RecordedColumn | None) -> RecordedMotion:
    """Returns what the normalizer's statistics tell of the motion, for a model that has no more.

    That is the range, and for relative actions how far a chunk gets from the state.
    """
    config, stats, state = blueprint.samples.actions, blueprint.action_stats, blueprint.state_stats
    assert config and stats
    width = config.layout.channels if config.layout else len(stats.mean)
    low, high, lead = np.full((3, width), np.nan)
    anchors: Anchors = [None] * width
    rotations: list[FittedRotation] = []
    if not config.layout:  # otherwise the statistics are of other channels
        low, high = np.array([stats.min, stats.max], np.float64)
        rotations += stats.rotations or []
        anchors = list(config.anchors or range(width)) if config.state else anchors
        for c, anchor in enumerate(anchors):
            if anchor is not None:
                lead[c] = max(-low[c], high[c], 0)
                is_known = state and not recorded and anchor < len(state.min)
                low[c] += state.min[anchor] if state and is_known else np.nan
                high[c] += state.max[anchor] if state and is_known else np.nan
    wraps = np.isin(range(width), [c for own in rotations for c in own.channels])
    low[wraps & np.isfinite(lead)] = high[wraps & np.isfinite(lead)] = np.nan
    names = recorded.names if recorded and recorded.names else [""] * width
    if recorded:
        low = np.where(wraps, low, np.fmin(low, recorded.min))
        high = np.where(wraps, high, np.fmax(high, recorded.max))
        ends = np.array([recorded.min, recorded.max])
        rotations += [
            _never_wrapped(fit_rotation(own, [ends]), ends)
            for own in evident_rotations(names, np.array(recorded.example), np.abs(ends).max(0))
            if own.kind == "angle" and np.isfinite(lead[own.channels]).all()
            if not wraps[own.channels].any() and _is_plausible(own, ends)
        ]
    for own in rotations:
        if own.kind == "quaternion":
            lead[own.channels] = np.linalg.norm(lead[own.channels])
    rates = [a is None and meaning(name) == "rate" for a, name in zip(anchors, names, strict=True)]
    return RecordedMotion(
        kinds=["rate" if is_rate else "position" for is_rate in rates],
        min=_listed(low),
        max=_listed(high),
        peak=[None] * width,
        step=[None] * width,
        anchors=anchors,
        lead=_listed(lead),
        rotations=rotations,
        matrices=[],
    )


def _kind(
    actions: Sequence[Values], states: Sequence[Values], channel: int, name: str, anchor: int | None
) -> ChannelKind:
    """Tells a channel's kind. If in doubt it is a position, which has the stricter limits."""
    if len(np.unique(np.concatenate([own[:, channel] for own in actions]))) <= 2:
        return "switch"
    if anchor is not None:
        return "position"
    if meaning(name) == "rate":
        return "rate"
    values = np.concatenate([own[:-1, channel] for own in actions])
    if not (states and len(values)):
        return "position"
    changes = np.concatenate([np.diff(own, axis=0) for own in states])
    changes = changes.clip(*np.quantile(changes, [0.01, 0.99], axis=0))  # such as where angles wrap
    level = _correlation(values, np.concatenate([own[:-1] for own in states]))
    return "rate" if _correlation(values, changes) > max(LEAST_CORRELATION, level) else "position"


def _correlation(values: Values, columns: Values) -> float:
    """Returns the strongest correlation of the values with any of the columns."""
    values, columns = values - values.mean(), columns - columns.mean(0)
    norms = np.linalg.norm(values) * np.linalg.norm(columns, axis=0)
    return float((np.abs(values @ columns) / np.where(norms > 0, norms, np.inf)).max())


def _are_orthonormal(vectors: Values) -> bool:
    """Returns whether each of (rows, vectors, length) is a set of orthogonal unit vectors."""
    products = vectors @ vectors.swapaxes(1, 2)
    return bool(np.abs(products - np.eye(vectors.shape[1])).max() < UNIT_TOLERANCE)


def _matrices(rows: Values) -> Iterator[list[list[int]]]:
    """Finds the neighboring channels that hold a rotation matrix, or two of its three vectors."""
    first, width = 0, rows.shape[1]
    while first < width:
        fitting = (first + own for own in MATRIX_LAYOUTS if first + own.size <= width)
        # Constants and switches can be orthonormal by chance.
        turning = (own for own in fitting if _are_orthonormal(rows[:, own]))
        matrix = next((own for own in turning if len(np.unique(rows[:, own])) > own.size), None)
        if matrix is not None:
            yield matrix.tolist()
        first += 1 if matrix is None else matrix.size


def _is_plausible(rotation: RotationChannels, rows: Values) -> bool:
    """Returns whether all rows agree with a rotation that the names or the first row suggest."""
    own = rows[:, rotation.channels]
    if rotation.kind == "quaternion":
        return _are_orthonormal(own[:, None])
    return bool(np.ptp(own, axis=0).max() < 0.9 * rotation.turn)


def _never_wrapped(rotation: FittedRotation, rows: Values) -> FittedRotation:
    """Has a rotation written near the middle of its range, since the robot may never wrap it."""
    own = rows[:, rotation.channels]
    middle = ((own.min(0) + own.max(0)) / 2).tolist()
    center = rotation.center if rotation.kind == "quaternion" else middle
    return replace(rotation, center=center, home=center)


def _with_resting(
    anchors: Anchors, actions: Values, states: Values, kinds: list[ChannelKind], turning: set[int]
) -> Anchors:
    """Pairs the joints that hardly moved as their neighbors are paired, if the values agree."""
    paired = {c: anchor for c, anchor in enumerate(anchors) if anchor is not None}
    if not paired:
        return anchors
    usual = np.median(np.abs(actions[:, list(paired)] - states[:, list(paired.values())]).max(0))
    usual = max(usual, np.median(np.ptp(actions[:, list(paired)], axis=0)) * LEAST_STEP)
    found = list(anchors)
    for c, values in enumerate(actions.T):
        neighbor = int(np.array(list(paired))[np.abs(np.array(list(paired)) - c).argmin()])
        anchor = c + paired[neighbor] - neighbor
        # A channel that is always 0 may be the velocity of a base that stood still.
        may_be_target = c in turning or (kinds[c] != "rate" and values.any())
        is_free = found[c] is None and anchor not in found and 0 <= anchor < states.shape[1]
        if may_be_target and is_free and np.abs(values - states[:, anchor]).max() <= usual:
            found[c] = anchor
    return found


def _followed(actions: Values, states: Values | None, anchors: Anchors) -> Values:
    """Returns the state in the actions' channels, and the action itself where none follows it."""
    if states is None:
        return actions
    return np.where([a is None for a in anchors], actions, states[:, [a or 0 for a in anchors]])


def _with_extremes(
    layout: RecordedMotion, episodes: Iterable[tuple[Values, Values]]
) -> RecordedMotion:
    """Fills in the ranges and speeds, from each episode's actions and the state that follows."""
    width, rotations = len(layout.kinds), layout.rotations
    groups = [np.array(own) for own in layout.unit_groups]
    is_anchored = np.array([anchor is not None for anchor in layout.anchors])
    home = np.full(width, np.nan)
    for rotation in rotations:
        home[rotation.channels] = rotation.home

    def farthest(one: Values, other: Values) -> Values:
        distances = np.abs(aligned(other, one, rotations) - one)
        for channels in map(np.ravel, groups):
            distances[:, channels] = np.linalg.norm(distances[:, channels], axis=1, keepdims=True)
        return np.asarray(distances.max(0, initial=0))

    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    peak, step, lead = np.zeros((3, width))
    for written, followed in episodes:
        actions = centered(orthonormal(written, groups), rotations)
        low, high = np.minimum(low, actions.min(0)), np.maximum(high, actions.max(0))
        peak = np.maximum(peak, np.abs(written - home).max(0))
        step = np.maximum(step, farthest(actions[1:], actions[:-1]))
        lead = np.maximum(lead, farthest(actions, orthonormal(followed, groups)))
    is_position = np.array(layout.kinds) == "position"
    step = np.maximum(step, LEAST_STEP * (high - low))
    if (moves := is_position & (high > low)).any():  # a parked joint goes as the slowest other one
        step = np.where(high > low, step, step[moves].min())
    for channels in map(np.ravel, groups):
        step[channels] = step[channels].max()
    return replace(
        layout,
        min=_listed(low),
        max=_listed(high),
        peak=_listed(peak),
        step=_listed(np.where(is_position, step, np.nan)),
        # Where the action is a copy of the state, a robot must still be allowed to lag by a step.
        lead=_listed(np.where(is_anchored, np.maximum(lead, step), np.nan)),
    )


def _listed(values: Values) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]
