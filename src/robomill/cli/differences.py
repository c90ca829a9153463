"""Says in a few `KEY=VALUE` words what sets each of many trainings apart from the others.

Overrides do not tell all, since a recipe or a dataset may have been edited between two commands.
So the specs are compared too, all at once. `spec_changes.py` compares one pair, in full.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from robomill.artifacts.registry import find_step
from robomill.artifacts.spec import Spec, digest, own_folder
from robomill.config.base import spelled

TOLD_ELSEWHERE = ("dataset.source", "train.steps", "train.epochs")
SHAPING_SCORES = ("sampling", "validation")
"""These are no part of a training's id, but change its scores. Other such keys change nothing."""
PRESETS = ("size", "model")
"""Overrides that change so many settings that these are not listed."""
SHAPING_ROLES = ("filter", "captions", "frames", "codec")
"""The inputs of a training whose own keys are compared too."""
SHOWN_DIGITS = 6


@dataclass
class Compared:
    """Holds what is known of one artifact, and collects the words that set it apart."""

    spec: Spec | None
    overrides: list[str] | None = None
    dataset: str | None = None
    words: dict[str, str] = field(default_factory=dict)
    """The value that it has of each key that differs."""

    @property
    def differences(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.words.items()]


class Column(NamedTuple):
    """A setting that differs, with its value in each spec. None means that a spec omits it."""

    name: str
    values: list[str | None]
    is_key: bool


def compare_trainings(members: list[Compared], spec_of: Callable[[str], Spec | None]) -> None:
    """Gives each member its overrides that not all share, rarest first, and then its other keys."""
    unhashed = {key for spec in _specs(members) for key in spec.unhashed_keys}
    idle = tuple(f"{key}." for key in unhashed.union(TOLD_ELSEWHERE).difference(SHAPING_SCORES))
    typed = [_by_key(member.overrides or [], idle) for member in members]
    counts = Counter(pair for own in typed for pair in own.items())
    known = sum(member.overrides is not None for member in members)
    for member, own in zip(members, typed, strict=True):
        rare = (pair for pair in own.items() if counts[pair] < known)
        member.words = dict(sorted(rare, key=counts.__getitem__))
    for group in _groups(members, lambda own: (own.dataset, *map(own.words.get, PRESETS))):
        specs = _specs(group)
        keys = (column for column in _with_inputs(specs, spec_of) if column.is_key)
        _add(group, [*keys, _input_hashes(specs, "stage", "data")])
        # Runs that still look alike differ in what follows from other keys, or in an input.
        for alike in _look_alikes(group):
            _add(alike, _with_inputs(_specs(alike), spec_of))
        for alike in _look_alikes(group):
            specs = _specs(alike)
            roles = dict.fromkeys(role for spec in specs for role in spec.inputs)
            _add(alike, (_input_hashes(specs, role, role) for role in roles))


def compare_keys(members: list[Compared]) -> None:
    """Gives each member the keys in which it differs from the others of its step."""
    for group in _groups(members, lambda own: own.spec and own.spec.step):
        _add(group, (column for column in _columns(_specs(group)) if column.is_key))


def _by_key(overrides: list[str], left_out: tuple[str, ...]) -> dict[str, str]:
    parts = (word.lstrip("+").partition("=") for word in overrides)
    return {key: value for key, _, value in parts if not f"{key}.".startswith(left_out)}


def _groups(members: list[Compared], key: Callable[[Compared], Hashable]) -> list[list[Compared]]:
    """Groups the members that have a spec, and leaves out those that are alone."""
    groups = defaultdict(list)
    for member in members:
        if member.spec:
            groups[key(member)].append(member)
    return [group for group in groups.values() if len(group) > 1]


def _look_alikes(members: list[Compared]) -> list[list[Compared]]:
    groups = _groups(members, lambda member: frozenset(member.words.items()))
    return [group for group in groups if len({own_folder(spec.id) for spec in _specs(group)}) > 1]


def _specs(members: list[Compared]) -> list[Spec]:
    return [member.spec for member in members if member.spec]


def _add(members: list[Compared], columns: Iterable[Column]) -> None:
    """Gives each member its values, unless most have the same or an override has said it."""
    for name, values, _ in columns:
        counts = Counter(values)
        for member, value in zip(members, values, strict=True):
            is_rare = value is not None and 2 * counts[value] <= len(members)
            if is_rare and not any(f"{name}.".startswith(f"{key}.") for key in member.words):
                member.words[name] = str(value)


def _with_inputs(specs: list[Spec], spec_of: Callable[[str], Spec | None]) -> Iterator[Column]:
    yield from _columns(specs)
    for role in SHAPING_ROLES:
        ids = [spec.inputs[role][0] for spec in specs if role in spec.inputs]
        if len(set(ids)) > 1 and len(inputs := list(filter(None, map(spec_of, ids)))) == len(specs):
            yield from _columns(inputs)


def _input_hashes(specs: list[Spec], role: str, name: str) -> Column:
    inputs = [() if role in s.unhashed_roles else tuple(s.inputs.get(role, [])) for s in specs]
    hashes = {ids: f"#{digest(ids)[:SHOWN_DIGITS]}" for ids in set(inputs) if ids}
    return Column(name, list(map(hashes.get, inputs)), is_key=False)


def _columns(specs: list[Spec]) -> Iterator[Column]:
    """Yields the hashed settings that differ between specs of one step."""
    first, unhashed = specs[0], {key for spec in specs for key in spec.unhashed_keys}
    if len({spec.version for spec in specs}) > 1:
        yield Column(f"{first.step}_version", [str(spec.version) for spec in specs], is_key=False)
    for path, values in _varying("", [spec.config for spec in specs], unhashed):
        kind, name, _ = find_step(first.step).name_setting(first, path, first.step)
        if kind != "repeated":
            yield Column(name if kind == "key" else path, list(map(_text, values)), kind == "key")


def _varying(
    path: str, values: Sequence[Any], left_out: Collection[str]
) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yields each dotted path at which the values differ. `...` stands for an omitted one."""
    if path in left_out or values.count(values[0]) == len(values):
        return
    if not all(isinstance(value, dict) for value in values):
        yield path, values
        return
    for key in dict.fromkeys(key for value in values for key in value):
        inner = [value.get(key, ...) for value in values]
        yield from _varying(f"{path}.{key}" if path else key, inner, left_out)


def _text(value: Any) -> str | None:
    return None if value is ... else spelled(value)
