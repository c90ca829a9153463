"""Errors that a user can mend. They are shown as a message, without a traceback."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice


class RobomillError(Exception):
    """Names what is wrong (the key or file, and the value) and what to do about it."""


class ConfigError(RobomillError):
    """The configuration is wrong, or does not fit the data."""


class NewerFormatError(ConfigError):
    """A stored file is not damaged, so it must not be rebuilt or removed."""


class SourceError(RobomillError):
    """A dataset cannot be opened, or is not what was planned."""


class EpisodeError(RobomillError):
    """One episode cannot be read right. `code` names the kind of fault."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    """Around a program's work: ends it with the message alone."""
    try:
        yield
    except (RobomillError, OSError) as error:  # such as a full disk, or a folder that is a file
        sys.exit(f"Error: {error}")


def some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, for a message."""
    shown = [str(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "") or "none"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {some(choices, 24)}."
