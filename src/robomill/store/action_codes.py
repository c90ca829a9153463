"""A FAST tokenizer's files: ours, and a published one's."""

from pathlib import Path

from tokenizers import Tokenizer

from robomill.config.base import parse, plain
from robomill.config.language import ActionCodes
from robomill.errors import ConfigError
from robomill.files import read_json, write_json

CODES = "codes.json"
PUBLISHED_PAIRS = "tokenizer.json"
PUBLISHED_SETTINGS = "processor_config.json"
_SETTINGS = {"scale": "scale", "lowest": "min_token", "vocabulary": "vocab_size"}


def write_action_codes(folder: Path, codes: ActionCodes) -> None:
    write_json(folder / CODES, plain(codes))


def read_action_codes(folder: Path) -> ActionCodes:
    return parse(ActionCodes, read_json(folder / CODES))


def read_published_codes(folder: Path) -> ActionCodes:
    """From the layout of `physical-intelligence/fast`. The Python file in it is never run."""
    try:
        merges = (folder / PUBLISHED_PAIRS).read_text(encoding="utf-8")
        highest = max(Tokenizer.from_str(merges).get_vocab().values())
        settings = read_json(folder / PUBLISHED_SETTINGS)
        values = {ours: settings[theirs] for ours, theirs in _SETTINGS.items()}
        codes = parse(ActionCodes, values | {"merges": merges})
    except Exception as error:  # the tokenizers library raises the bare class
        raise ConfigError(
            f"language.fast.published: {folder} needs a {PUBLISHED_PAIRS}, and a "
            f"{PUBLISHED_SETTINGS} with {', '.join(_SETTINGS.values())}. "
            f"{type(error).__name__}: {error}"
        ) from None
    if highest >= codes.vocabulary:
        raise ConfigError(
            f"language.fast.published: its {PUBLISHED_PAIRS} has the id {highest}, but its "
            f"{PUBLISHED_SETTINGS} says vocab_size={codes.vocabulary}. Make that {highest + 1}."
        )
    return codes
