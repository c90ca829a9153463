"""Describes the command and the changed keys that a page shows at its top.

The planner puts them into the page's spec, so that the page is made from its spec alone.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from robomill.artifacts.invocations import portable, run_command
from robomill.config.step_settings import ChangedKey, Request

if TYPE_CHECKING:
    from robomill.config.compose import Composed


def experiment_request(composed: "Composed") -> Request:
    """Describes one experiment, whose keys may come from overrides, its recipe or its dataset."""
    written = (f"{key}={value}" for key, value in composed.written_values().items())
    chosen = (f"{key}={value}" for key, value in composed.chosen_values().items())
    typed = portable(composed.overrides)
    keys = [
        *(ChangedKey(key=k, value=v, origin="command") for k, v in _split(typed)),
        *(ChangedKey(key=k, value=v, origin="recipe") for k, v in _split(portable(written))),
        *(ChangedKey(key=k, value=v, origin="dataset") for k, v in _split(portable(chosen))),
    ]
    last = {own.key.lstrip("+"): own for own in keys}
    return Request(command=run_command(composed.name, typed), keys=list(last.values()))


def eval_request(composed: "Composed", named: Sequence[str]) -> Request:
    """Describes a `robomill eval`, whose arguments are the values of the keys in `named`."""
    typed = dict(_split(portable(composed.overrides)))
    arguments = [typed.pop(key, "") for key in named]
    words = ["robomill", "eval", *arguments, *(f"{key}={value}" for key, value in typed.items())]
    keys = [ChangedKey(key=key, value=value, origin="command") for key, value in typed.items()]
    return Request(command=shlex.join(words), keys=keys)


def sweep_request(name: str, overrides: Sequence[str], members: Sequence[Request]) -> Request:
    """Describes a sweep. A key on which the members differ has each of their values."""
    values = defaultdict(list)
    for own in (key for member in members for key in member.keys):
        values[own.key, own.origin].append(own.value)
    keys = [
        ChangedKey(key=key, value=" | ".join(dict.fromkeys(own)), origin=origin)
        for (key, origin), own in values.items()
    ]
    return Request(command=run_command(name, portable(overrides)), keys=keys)


def _split(words: Iterable[str]) -> list[list[str]]:
    return [word.split("=", 1) for word in words]
