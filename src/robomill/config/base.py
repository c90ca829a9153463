"""Declares, validates and serializes the config dataclasses, and lists their keys."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from robomill.utils.errors import ConfigError, NewerFormatError, format_list

T = TypeVar("T")
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_UNKNOWN = "unexpected_keyword_argument"
_TRIED_TYPE = re.compile(r"\[|^(bool|(constrained-)?(str|int|float))$")
_SCALARS = {str, int, float, bool, type(None)}
ENTRY = "NAME"
"""In a dotted key, the placeholder for any entry of a mapping or a list."""
KNOWN_AS = {"learning_rate": "LR"}  # not `lr`, since the key as typed is never suggested
ALIKE = 0.6  # difflib's own cutoff
ALIKE_ELSEWHERE = 0.8  # stricter, since among hundreds of keys some name always reaches ALIKE
SECTION_WEIGHT = 0.3


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass in which `parse` rejects unknown keys, NaN and wrong types."""
    cls.__pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)  # type: ignore[attr-defined]
    return dataclass(frozen=True, kw_only=True)(cls)


def unhashed(default: T | Any = MISSING, *, hashed_as: Any = MISSING) -> T:
    """Declares a key that cannot change a step's result, and so is left out of its id.

    If released ids include the key, `hashed_as` is the value that they go on including, whatever
    the key is set to.
    """
    return field(default=default, metadata={"hashed": False, "hashed_as": hashed_as})


def added(default: T) -> T:
    """Declares a key that was added after a release, without changing the released ids.

    `default` must give the behavior from before the key existed. Specs and ids leave the key out
    while it has that value, and stored files that lack the key are read with it.
    """
    if default.__hash__ is None:  # a list or a dict, which instances must not share
        return field(default_factory=lambda: deepcopy(default), metadata={"added": default})
    return field(default=default, metadata={"added": default})


def shown(default: T) -> T:
    """Declares a field that ids always leave out, and that specs omit while it has its default."""
    metadata = {"added": default, "hashed": False, "hashed_as": MISSING}
    return field(default_factory=lambda: deepcopy(default), metadata=metadata)


class SettingName(NamedTuple):
    """Annotates a step's setting with the name under which `why` and `diff` report its changes.

    The innermost annotation along a setting's path wins. With none, the path is the config key.
    """

    kind: Literal["key", "derived", "version", "repeated"]
    name: str
    covers: Literal["all", "rest", "itself"] = "all"
    """What the name applies to: `all` nested settings, the `rest` that have no name, or only the
    setting `itself`, as when it becomes null."""


REPEATED = SettingName("repeated", "")
"""Marks a setting that only follows from another, or from an input, whose change is reported."""


def user_key(key: str) -> SettingName:
    """Marks a setting as the value of a config key that has another name."""
    return SettingName("key", key, "rest")


def derived(words: str, covers: Literal["all", "rest", "itself"] = "all") -> SettingName:
    """Marks a setting that the planner derives. `words` describe it and name its keys."""
    return SettingName("derived", words, covers)


def code_version(words: str) -> SettingName:
    """Marks a setting as the version of some code, which `words` describe."""
    return SettingName("version", words)


Fps = Annotated[float | None, derived("the rate (the source's, dataset.fps, dataset.row_step)")]
Tolerance = Annotated[float, user_key("normalizer.tolerance")]
DATASET_PLACE = derived("where the dataset lies")


@section
class Place:
    """Holds a dataset's location. It is never hashed, since data is identified by its content."""

    path: Annotated[str | None, DATASET_PLACE] = unhashed(None)


def plain(value: Any, *, hashed_only: bool = False, for_spec: bool = False) -> Any:
    """Converts `value` to JSON data.

    `for_spec` leaves out the `added` keys that have their defaults. `hashed_only` leaves out the
    `unhashed` keys as well.
    """
    if isinstance(value, (str, int, float)):  # most values, and the next check is slow
        return value
    if hasattr(value, "as_plain"):  # a fast path for classes with very many instances
        return value.as_plain()
    if is_dataclass(value):
        value = dict(_items(value, hashed_only, for_spec or hashed_only))
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        if _SCALARS.issuperset(map(type, items)):  # such as a shard's ids and fingerprints
            return dict(value) if isinstance(value, dict) else list(value)
    if isinstance(value, dict):
        return {
            key: plain(item, hashed_only=hashed_only, for_spec=for_spec)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain(item, hashed_only=hashed_only, for_spec=for_spec) for item in value]
    return value


def _items(instance: Any, hashed_only: bool, for_spec: bool) -> Iterator[tuple[str, Any]]:
    for key in fields(instance):
        value = getattr(instance, key.name)
        if hashed_only and not key.metadata.get("hashed", True):
            value = key.metadata["hashed_as"]
        is_as_released = for_spec and "added" in key.metadata and value == key.metadata["added"]
        if value is not MISSING and not is_as_released:
            yield key.name, value


def parse(kind: type[T], data: Any) -> T:
    """Builds a `kind` from JSON data, undoing `plain`. The error lists every invalid key."""
    try:
        return adapter(kind).validate_python(data)
    except ValidationError as error:
        if newer := list(filter(_is_newer_format, error.errors())):
            raise NewerFormatError(
                f"It has format {newer[0]['input']}, from a newer robomill. Upgrade robomill."
            ) from None
        # A mistyped key comes first, since it is often why another is missing.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != _UNKNOWN)
        lines = dict.fromkeys(_describe(fault, kind, data) for fault in faults)
        raise ConfigError("\n".join(lines)) from None


def _is_newer_format(error: ErrorDetails) -> bool:
    is_format = error["type"] == "literal_error" and error["loc"][-1:] == ("format",)
    return is_format and isinstance(error["input"], int) and error["input"] > 1


def _describe(error: ErrorDetails, kind: type, data: Any) -> str:
    # Within a union, pydantic adds the name of each type that it tried.
    key = ".".join(str(part) for part in error["loc"] if not _TRIED_TYPE.search(str(part)))
    value = error["input"]
    wrong = f"{key}={value!r}: {error['msg']}."
    if error["type"] == _UNKNOWN:
        return describe_unknown(key, (own.name for own in declared_keys(kind, data)), value)
    match error["type"]:
        case "missing":
            return f"{key} has no value. Set it in the recipe, or pass {key}=VALUE."
        case "value_error":
            return str(error["ctx"]["error"])
        case "list_type":
            return f"{wrong} A list is written [A,B]."
        case "literal_error":
            choices = re.findall("'(.*?)'", error["ctx"]["expected"])
            if nearest := get_close_matches(str(value), choices, n=1):
                return f"{wrong} Did you mean {nearest[0]}?"
    return wrong


@dataclass(frozen=True)
class ChosenBy:
    """Annotates a section whose dataclass is chosen from its data."""

    choose: Callable[[Any], type]


class Key(NamedTuple):
    """Describes one declared config key."""

    name: str
    """The full dotted name."""
    section: type
    field: dataclasses.Field[Any]
    kind: Any


def declared_keys(kind: Any, data: Any = None, prefix: str = "") -> Iterator[Key]:
    """Yields every key of `kind`, each section before its keys. `data` resolves `ChosenBy`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind, include_extras=True)
        for member in fields(kind):
            key = Key(prefix + member.name, kind, member, hints[member.name])
            own = data.get(member.name) if isinstance(data, Mapping) else None
            yield key
            yield from declared_keys(key.kind, own, f"{key.name}.")
    elif origin is Annotated:
        kind, *marks = arguments
        for mark in marks:
            if isinstance(mark, ChosenBy):
                with suppress(ValueError):  # parsing reports the error
                    kind = mark.choose(data)
        yield from declared_keys(kind, data, prefix)
    else:
        inner = f"{prefix}{ENTRY}." if origin in (dict, list, tuple) else prefix
        for argument in arguments:
            yield from declared_keys(argument, data, inner)


def describe_unknown(key: str, known: Iterable[str], value: Any = None) -> str:
    """Returns the error for an unknown key, with the nearest key or else its section's keys."""
    typed = [KNOWN_AS.get(name, name) for name in key.split(".")]
    choices = [_filled(name.split("."), typed) for name in dict.fromkeys(known)]
    nearest = _nearest(typed, choices)
    if isinstance(value, Mapping) and not any(choice[:-1] == nearest for choice in choices):
        for name in value:  # the right key in a made-up section
            if inner := _nearest([*typed, str(name)], choices):
                return f"{key}.{name} is not a config key. Did you mean {'.'.join(inner)}?"
    if nearest:
        return f"{key} is not a config key. Did you mean {'.'.join(nearest)}?"
    beside: list[str] = []
    while typed and not beside:
        typed.pop()
        beside = [".".join(choice) for choice in choices if choice[:-1] == typed]
    return f"{key} is not a config key. Choose from: {format_list(beside, 40)}."


def _filled(choice: list[str], typed: list[str]) -> list[str]:
    """Replaces the `NAME` placeholder in `choice` with the entry that the user typed."""
    if ENTRY in choice and (place := choice.index(ENTRY)) < len(typed) - 1:
        return [*choice[:place], typed[place], *choice[place + 1 :]]
    return choice


def _nearest(typed: list[str], choices: list[list[str]]) -> list[str] | None:
    """Returns the most similar key. The last name weighs most, and ties go to the first key."""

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


def spelled(value: object) -> str:
    """Returns a plain value as an override would write it: text as it is, and the rest as JSON."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
