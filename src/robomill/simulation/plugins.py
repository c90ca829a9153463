"""Finds the class that a key names: one of robomill's, or a user's."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from robomill.errors import ConfigError, some


def find_class(key: str, name: str, built_in: Mapping[str, str], base: type) -> Any:
    module, _, member = built_in.get(name, name).rpartition(".")
    try:  # pkgutil.resolve_name would hide which of the module's own imports failed
        found = getattr(import_module(module or member), member)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}={name} cannot be imported: {error}. Name one of {some(built_in)}, or give the "
            "dotted name of an installed class."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key}={name} is not a subclass of {base.__module__}.{base.__name__}.")
    if "version" not in vars(found):
        raise ConfigError(
            f"{key}={name} has no version of its own. Add `version = 1` to the class."
        )
    return found
