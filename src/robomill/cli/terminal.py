"""Prints lines, tables and JSON. A dataset's text is never taken for markup or for escapes."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from rich.cells import cell_len
from rich.console import Console

from robomill.utils.bars import Bars

LONGEST_VALUE = 80  # characters


def as_text(words: str) -> str:
    """Escapes unprintable characters, so that a dataset's text cannot control the terminal."""
    if words.isprintable():
        return words
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words)


def say(*lines: str, style: str | None = None) -> None:
    """Prints lines without wrapping them, so that ids and paths can be copied."""
    if lines:
        Console().out("\n".join(map(as_text, lines)), style=style, highlight=False)


def heading(title: str) -> None:
    """Prints a blank line and a bold title."""
    say("", title, style="bold")


def say_json(data: object) -> None:
    """Prints `data` as indented JSON."""
    print(json.dumps(data, indent=1), flush=True)  # flush, so that Typer handles a closed pipe


def say_table(rows: Sequence[Mapping[str, str]], indent: str = "") -> None:
    """Prints a table without its empty columns. Rich's takes seconds for thousands of rows."""
    header, *lines = table_lines(rows, indent)
    say(header, style="dim")
    say(*lines)


def table_lines(rows: Sequence[Mapping[str, str]], indent: str = "") -> list[str]:
    """Returns a table's header and lines."""
    names = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    cells = [[as_text(row[name]) for name in names] for row in [{n: n for n in names}, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        indent
        + "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def duration(seconds: float) -> str:
    """Formats a time to wait in at most two units, such as `3 h 05 min`."""
    minutes = round(seconds / 60)
    hours, days = minutes // 60, minutes // 1440
    if days:
        return f"{days} d {hours % 24} h"
    if hours:
        return f"{hours} h {minutes % 60:02d} min"
    return f"{minutes} min" if seconds >= 100 else f"{seconds:.0f} s"


def at_most(lines: Iterable[str], limit: int) -> Iterator[str]:
    """Yields up to `limit` lines, and then a count of the rest."""
    lines = list(lines)
    yield from lines[:limit]
    if lines[limit:]:
        yield more(len(lines) - limit)


def more(count: int) -> str:
    """Returns the line that stands for `count` omitted ones."""
    return f"... and {count} more (--json has all)"


def typed(value: Any) -> str:
    """Formats a key's value in full precision."""
    return cut(json.dumps(value, ensure_ascii=False))


def contrasted(old: Any, new: Any) -> str:
    """Formats `old -> new`. Long values are shown from just before where they differ."""
    texts = [json.dumps(value, ensure_ascii=False) for value in (old, new)]
    skipped = len(commonprefix(texts)) - LONGEST_VALUE // 4  # noqa: RUF071 (no paths)
    if skipped > 0 and max(map(len, texts)) > LONGEST_VALUE:
        texts = [f"...{text[skipped:]}" for text in texts]
    return " -> ".join(map(cut, texts))


def cell(value: Any) -> str:
    """Formats a result for a table, rounding floats."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.5g}"
        case Bars():
            return str(value)
        case list() | tuple():
            return cut(", ".join(map(cell, value)))
    return cut(str(value), 2 * LONGEST_VALUE)


def cut(text: str, length: int = LONGEST_VALUE) -> str:
    """Shortens a text that is longer than `length`."""
    return text if len(text) <= length else f"{text[: length - 3]}..."
