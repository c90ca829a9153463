"""Parses a recipe's resolver expressions, such as `active_at(t, style=subtask)`."""

import re

from robomill.config.base import parse
from robomill.config.recipe import SUBTASK, Resolver
from robomill.errors import ConfigError, some, suggest

PERSISTENT_STYLES = (SUBTASK, "plan", "memory", "motion", "task_aug")
CAMERA_STYLES = ("vqa", "trace")
STYLES = (*PERSISTENT_STYLES, *CAMERA_STYLES, "interjection")
FILTERS = ("style", "role", "camera", "tool_name")
ARGUMENTS = {
    "active_at": FILTERS,
    "emitted_at": FILTERS,
    "nth_prev": (*FILTERS, "offset"),
    "nth_next": (*FILTERS, "offset"),
}
DEFAULT_BINDINGS = {
    **{style: Resolver(kind="active_at", style=style) for style in (SUBTASK, "memory", "plan")},
    "interjection": Resolver(kind="emitted_at", style="interjection"),
    "speech": Resolver(kind="emitted_at", role="assistant", tool_name="say"),
    "vqa_query": Resolver(kind="emitted_at", style="vqa", role="user"),
    "vqa": Resolver(kind="emitted_at", style="vqa", role="assistant"),
}


def parse_resolver(expression: object) -> Resolver:
    call = re.fullmatch(r"\s*(\w+)\(([^()]*)\)\s*", str(expression))
    if not call:
        raise ConfigError(
            f'{expression!r} is no resolver. Write one like "active_at(t, style=subtask)".'
        )
    kind = call[1]
    if kind not in ARGUMENTS:
        raise ConfigError(f"There is no resolver {kind}. {suggest(kind, ARGUMENTS)}")
    resolver = parse(Resolver, {"kind": kind, **_arguments(kind, call[2])})
    style = resolver.style
    if style is not None and style not in STYLES:
        raise ConfigError(f"There is no style {style}. {suggest(style, STYLES)}")
    if kind != "emitted_at" and style not in PERSISTENT_STYLES:
        raise ConfigError(
            f"{kind} needs a style that lasts: {some(PERSISTENT_STYLES)}. "
            "For an event, use emitted_at."
        )
    if resolver.camera and style not in (None, *CAMERA_STYLES):
        raise ConfigError(f"The style {style} has no camera. Remove camera={resolver.camera}.")
    if resolver.offset == 0:
        raise ConfigError("offset=0 is the active annotation. Use active_at.")
    return resolver


def _arguments(kind: str, text: str) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for word in text.split(","):
        key, equals, value = (part.strip() for part in word.partition("="))
        if not equals and key in ("", "t"):
            continue
        if not equals:
            raise ConfigError(f"{kind} cannot read {key!r}. Write NAME=VALUE, as in style=subtask.")
        if key not in ARGUMENTS[kind]:
            raise ConfigError(f"{kind} has no argument {key}. {suggest(key, ARGUMENTS[kind])}")
        if key in arguments:
            raise ConfigError(f"{kind} is given {key} twice. Keep one.")
        arguments[key] = value.strip("\"'")
    return arguments
