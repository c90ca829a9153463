"""Lists the keys that dataclasses declare, and finds the one that a mistyped key stands for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, fields, is_dataclass
from difflib import SequenceMatcher
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from robomill.errors import some

ENTRY = "NAME"
"""In a key, any entry of a mapping or a list."""
KNOWN_AS = {"learning_rate": "LR"}  # not quite `lr`, since the typed key is never offered
ALIKE = 0.6  # difflib's own cutoff
ALIKE_ELSEWHERE = 0.8  # among hundreds of keys, some name always reaches the other
SECTION_WEIGHT = 0.3


@dataclass(frozen=True)
class ChosenBy:
    """Annotates a section whose dataclass follows from its data."""

    choose: Callable[[Any], type]


class Key(NamedTuple):
    name: str
    """Dotted."""
    section: type
    field: Field[Any]
    kind: Any


def declared_keys(kind: Any, data: Any = None, prefix: str = "") -> Iterator[Key]:
    """Each section comes before its own keys. `data` serves only those that are `ChosenBy` it."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind, include_extras=True)
        for field in fields(kind):
            key = Key(prefix + field.name, kind, field, hints[field.name])
            own = data.get(field.name) if isinstance(data, Mapping) else None
            yield key
            yield from declared_keys(key.kind, own, f"{key.name}.")
    elif origin is Annotated:
        kind, *marks = arguments
        for mark in marks:
            if isinstance(mark, ChosenBy):
                with suppress(ValueError):  # which parsing reports
                    kind = mark.choose(data)
        yield from declared_keys(kind, data, prefix)
    else:
        inner = f"{prefix}{ENTRY}." if origin in (dict, list, tuple) else prefix
        for argument in arguments:
            yield from declared_keys(argument, data, inner)


def describe_unknown(key: str, known: Iterable[str], value: Any = None) -> str:
    """Offers the nearest key, in any section, or else those of the section that it is in."""
    typed = [KNOWN_AS.get(name, name) for name in key.split(".")]
    choices = [_filled(name.split("."), typed) for name in dict.fromkeys(known)]
    if nearest := _nearest(typed, choices):
        return f"{key} is not a config key. Did you mean {'.'.join(nearest)}?"
    for name in value if isinstance(value, Mapping) else ():  # the right key in a made-up section
        if nearest := _nearest([*typed, str(name)], choices):
            return f"{key}.{name} is not a config key. Did you mean {'.'.join(nearest)}?"
    beside: list[str] = []
    while typed and not beside:
        typed.pop()
        beside = [".".join(choice) for choice in choices if choice[:-1] == typed]
    return f"{key} is not a config key. Choose from: {some(beside, 40)}."


def _filled(choice: list[str], typed: list[str]) -> list[str]:
    """With the entry that was typed."""
    if ENTRY in choice and (place := choice.index(ENTRY)) < len(typed) - 1:
        return [*choice[:place], typed[place], *choice[place + 1 :]]
    return choice


def _nearest(typed: list[str], choices: list[list[str]]) -> list[str] | None:
    """The last names count most, and then the sections. Of equals, the first is taken."""

    def closeness(choice: list[str]) -> tuple[float, bool]:
        name = _likeness(typed[-1], choice[-1])
        found = [max((_likeness(p, own) for own in choice[:-1]), default=0) for p in typed[:-1]]
        section = sum(found) / len(found) if found else float(len(choice) == 1)
        is_near = name >= (ALIKE if section >= ALIKE else ALIKE_ELSEWHERE) and choice != typed
        return (name + SECTION_WEIGHT * section) * is_near, choice[:-1] == typed[:-1]

    best = max(choices, key=closeness, default=None)
    return best if best and closeness(best)[0] else None


def _likeness(one: str, other: str) -> float:
    ratio = SequenceMatcher(None, one.lower(), other.lower()).ratio()
    return ratio if ratio >= ALIKE else 0
