"""Reads `KEY=VALUE` words."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robomill.config.attributes import Value
from robomill.config.experiment import Experiment
from robomill.config.families import unknown_override
from robomill.config.model import ModelConfig
from robomill.errors import ConfigError

GROUPS = ("experiment", "model")
"""Keys that choose a file in `config/`."""
BY_SOURCE = ("init", "dream.world")
"""Sections that can be written as their `source` alone."""
IDS_OR_FILE = ("filter.include", "filter.exclude")
_PIECE = re.compile(r"""\\.|(?<!\w)('[^']*'|"[^"]*")|.""", re.DOTALL)
"""An escape, a quoted text, or any character, such as the apostrophe within a word."""


def words_from_snakemake(config: Mapping[str, Any], settings: Any) -> list[str]:
    """The words in `config`, which came from a file, a module or the `--config` in `settings`."""
    for key, value in config.items():
        if key not in ("experiment", "overrides"):
            raise ConfigError(f'--config {key}={value}: pass it as overrides="{key}={value}".')
    overrides = config.get("overrides") or []
    if not isinstance(overrides, list):
        text = str(overrides)
        if settings.config.get("overrides") == overrides:
            # Snakemake reads a value as YAML, which splits text at ": " and " #" and drops quotes.
            typed = dict(argument.split("=", 1) for argument in settings.config_args or [])
            text = typed.get("overrides", text)
        overrides = _split("overrides", text)
    chosen = [f"experiment={config['experiment']}"] if "experiment" in config else []
    return chosen + [str(word) for word in overrides]


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Values by their dotted key, in Hydra's grammar. The last word for a key counts."""
    values: dict[str, Any] = {}
    for word in words:
        key, text = key_and_text(word)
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


def key_and_text(word: str) -> tuple[str, str]:
    key, equals, text = word.lstrip("+").partition("=")
    if not equals:
        raise ConfigError(f"{word!r} is not of the form KEY=VALUE.")
    if key in BY_SOURCE and not text.startswith("{"):
        key += ".source"
    return key, text


def swept_values(key: str, text: str) -> Iterator[str]:
    """The values that a word gives its key, as typed. Commas in paths and prompts are text, so
    only `choice(A,B)` sweeps those."""
    if chosen := re.fullmatch(r"choice\((.*)\)", text, re.DOTALL):
        return iter(_at_commas(chosen[1]))
    if key in GROUPS:
        return iter(_at_commas(text))
    if key.endswith(".overrides") or _is_text(key, text):
        return iter([text])
    if bounds := re.fullmatch(r"range\( *(\d+) *(?:, *(\d+) *)?\)", text):
        if _takes_list(key):
            raise ConfigError(f"{key}={text} would be a sweep. For a list, write {key}=[A,B].")
        return map(str, range(*map(int, filter(None, bounds.groups()))))
    values = _at_commas(text)
    if len(values) > 1 and _takes_list(key) and not any(v.startswith("[") for v in values):
        raise ConfigError(
            f"{key}={text}: for a list, write {key}=[{text}], and for a sweep {key}=choice({text})."
        )
    return iter(values)


def _at_commas(text: str) -> list[str]:
    """Cut at those outside brackets and quotes. Hydra's parser would respell 1e-4 as 0.0001."""
    values, depth = [""], 0
    for piece in (match[0] for match in _PIECE.finditer(text)):
        depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _takes_list(key: str) -> bool:
    kind = _declared_type(key)
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    return any(get_origin(option) in (list, tuple) for option in options)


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
            raise unknown_override(key)
        kind = hints[name]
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
        raise ConfigError(
            f"{key}={text} gives several values where one is needed. A list is [A,B]; "
            "docs/sweeps.md says what can be swept."
        )
    return override.value()
