"""Episode ids that a key gives inline, or as a file."""

import re
from collections.abc import Collection
from pathlib import Path

from robomill.errors import ConfigError
from robomill.plan.source import require_episodes


def listed_episodes(key: str, value: list[int] | str, known: Collection[int]) -> list[int]:
    """In order and each once, so that a step's id depends on nothing but the set."""
    if isinstance(value, str):
        key, value = f"{key}={value}", _read_ids(key, value)
    require_episodes(known, key, value)
    return value


def _read_ids(key: str, name: str) -> list[int]:
    path = Path(name).expanduser().absolute()
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(
            f"{key}={name}: {path} cannot be read: {error.strerror}. "
            f"Name a file of ids, or give them as {key}=[3,7]."
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"{key}: {path} is not UTF-8. Save it as UTF-8.") from None
    text = re.sub("#.*", "", text)
    if as_list := re.fullmatch(r"(\s*)\[(.*)\]\s*", text, re.DOTALL):
        text = as_list[1] + as_list[2]
    ids = set()
    for number, line in enumerate(text.split("\n"), start=1):
        for word in line.replace(",", " ").split():
            if not re.fullmatch("[0-9]{1,18}", word):
                raise ConfigError(
                    f"{key}: {path}, line {number}: {word!r:.80} is no episode id. "
                    "Write whole numbers with commas or spaces between, and # before a comment."
                )
            ids.add(int(word))
    return sorted(ids)
