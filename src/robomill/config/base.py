"""How config dataclasses are declared, checked and turned into plain data."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from robomill.config.keys import declared_keys, describe_unknown
from robomill.errors import ConfigError, NewerFormatError

T = TypeVar("T")
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_UNKNOWN = "unexpected_keyword_argument"
_TRIED_TYPE = re.compile(r"\[|^(bool|(constrained-)?(str|int|float))$")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """A frozen dataclass that `parse` checks: no unknown keys, no NaN, values of the right type."""
    cls.__pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)  # type: ignore[attr-defined]
    return dataclass(frozen=True, kw_only=True)(cls)


def unhashed(default: T) -> T:
    """Declares a key that cannot change a step's result, and so is left out of its id."""
    return field(default=default, metadata={"hashed": False})


@section
class Place:
    """Where something lies. Data counts by its content, so this is never hashed."""

    path: str | None = unhashed(None)


def plain(value: Any, *, hashed_only: bool = False) -> Any:
    """`value` as JSON data."""
    if isinstance(value, (str, int, float)):  # most values, and the next check is slow
        return value
    if hasattr(value, "as_plain"):  # a shortcut, for a class of which there are very many
        return value.as_plain()
    if is_dataclass(value):
        value = {
            key.name: getattr(value, key.name)
            for key in fields(value)
            if not hashed_only or key.metadata.get("hashed", True)
        }
    if isinstance(value, dict):
        return {key: plain(item, hashed_only=hashed_only) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, hashed_only=hashed_only) for item in value]
    return value


def parse(kind: type[T], data: Any) -> T:
    """The inverse of `plain`. The error names every wrong key with its value."""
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
