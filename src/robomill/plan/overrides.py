"""Reads `KEY=VALUE` words."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robomill.config.attributes import Value
from robomill.config.experiment import Experiment
from robomill.config.model import ModelConfig
from robomill.errors import ConfigError, suggest

GROUPS = ("experiment", "model")
"""Keys that choose a file in `config/`."""
BY_SOURCE = ("init", "dream.world")
"""Sections that can be written as their `source` alone."""
IDS_OR_FILE = ("filter.include", "filter.exclude")


def words_from_snakemake(config: Mapping[str, Any], arguments: Iterable[str]) -> list[str]:
    """The words in Snakemake's `config`, which came from the `--config` `arguments` or a file."""
    for key, value in config.items():
        if key not in ("experiment", "overrides"):
            raise ConfigError(f'--config {key}={value}: pass it as overrides="{key}={value}".')
    overrides = config.get("overrides") or []
    if not isinstance(overrides, list):
        # Snakemake reads a value as YAML, which splits text at ": " and " #" and drops quotes.
        typed = dict(argument.split("=", 1) for argument in arguments)
        text = typed.get("overrides", str(overrides))
        overrides = _split("overrides", text)
    chosen = [f"experiment={config['experiment']}"] if "experiment" in config else []
    return chosen + [str(word) for word in overrides]


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Values by their dotted key, in Hydra's grammar. The last word for a key counts."""
    values: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        if not equals:
            raise ConfigError(f"{word!r} is not of the form KEY=VALUE.")
        if key in BY_SOURCE and not text.startswith("{"):
            key += ".source"
        values.pop(key, None)
        if key in GROUPS:
            values[key] = text
        elif key.endswith(".overrides") and not re.match(r"""\[\s*['"\]]""", text):
            _declared_type(key)
            if text.startswith("["):
                raise ConfigError(f'{key}={text}: write them as one text, {key}="A=1 B=2".')
            values[key] = list(map(_verbatim, _split(key, text)))
        elif _is_text(key, text):
            values[key] = _verbatim(text)
        else:
            values[key] = _parse_value(key, text)
    return values


def _split(key: str, text: str) -> list[str]:
    try:
        return shlex.split(text.strip('"') if re.fullmatch('"[^"]*"', text) else text)
    except ValueError as error:
        raise ConfigError(f"{key}={text}: {error}.") from None


def _is_text(key: str, text: str) -> bool:
    kind = _declared_type(key)
    if key in IDS_OR_FILE or kind in (Value | list[Value], str | list[str] | None):
        return text != "null" and not text.startswith("[")
    return kind is str or (kind == str | None and text != "null")


def _declared_type(key: str) -> Any:
    """None for a model's keys, which only its own dataclass knows."""
    kind: Any = Experiment
    path: list[str] = []
    for name in key.split("."):
        if ModelConfig in (kind, *get_args(kind)):
            return str if key == "model.weights.source" else None
        if type(None) in get_args(kind):  # an optional section
            kind = get_args(kind)[0]
        if get_origin(kind) is dict:
            hints = {name: get_args(kind)[1]}
        else:
            hints = get_type_hints(kind) if is_dataclass(kind) else {}
        if name not in hints:
            choices = [".".join([*path, hint]) for hint in hints] or [".".join(path)]
            raise ConfigError(f"{key} is not a config key. {suggest(key, choices)}")
        kind = hints[name]
        path.append(name)
    return kind


def _verbatim(text: str) -> str:
    """Paths and prompts stay text: no commas, brackets or `${...}` mean anything in them."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf's escapes


def _parse_value(key: str, text: str) -> Any:
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise ConfigError(f"{key}={text} cannot be read: {str(error).splitlines()[0]}") from None
    if override.is_sweep_override():
        raise ConfigError(f"{key}={text} gives several values. For a list, write {key}=[A,B].")
    return override.value()
