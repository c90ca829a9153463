"""How config dataclasses are declared, checked and turned into plain data."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from robomill.errors import ConfigError

T = TypeVar("T")
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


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
        raise ConfigError("\n".join(map(_describe, error.errors()))) from None


def _describe(error: ErrorDetails) -> str:
    # Within a union, pydantic adds the name of each type that it tried.
    key = ".".join(
        str(part) for part in error["loc"] if not re.search(r"\[|^str$|-int$", str(part))
    )
    match error["type"]:
        case "unexpected_keyword_argument":
            return f"{key} is not a config key. docs/configuration.md lists them."
        case "missing":
            return f"{key} has no value. Set it in the recipe, or pass {key}=VALUE."
        case "value_error":
            return str(error["ctx"]["error"])
    return f"{key}={error['input']!r}: {error['msg']}."
