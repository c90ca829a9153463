"""`metadata.csv` or `metadata.jsonl`: a row for each video."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robomill.config.attributes import SPLIT
from robomill.errors import SourceError, some
from robomill.sources.cell_values import shows_decimal_comma, typed, typed_cells
from robomill.sources.episode import Attribute, Finding
from robomill.sources.fingerprint import VIDEO_SUFFIXES
from robomill.sources.folders import composed
from robomill.sources.limits import MOST_COLUMNS, MOST_METADATA_BYTES, require_at_most
from robomill.sources.reader import require_content
from robomill.sources.records import first_text, scalars
from robomill.sources.text_files import (
    Line,
    delimiter_of,
    json_lines,
    plain_title,
    read_text,
    table_lines,
    tidy,
    wrong_line,
)

FILE_TITLES = ("file_name", "filename", "file", "video", "video_path", "path")
CAPTION_TITLES = ("caption", "text", "prompt", "description", "instruction")

Finder = Callable[[str], str | None]
"""Gives the video that a cell names."""


@dataclass(frozen=True)
class Row:
    file: str
    caption: str
    attributes: dict[str, Attribute]


@dataclass(frozen=True)
class Table:
    path: Path
    titles: list[str]
    rows: list[dict[int, Any]]
    """The cells that are not blank, by their column's place."""

    def texts(self, place: int) -> list[str]:
        return [str(row.get(place, "")) for row in self.rows]

    def titled(self, known: Iterable[str]) -> int | None:
        titles = list(map(plain_title, self.titles))
        return next((titles.index(title) for title in known if title in titles), None)


def read_table(path: Path, find: Finder) -> tuple[list[Row], list[Finding]]:
    require_content(path)
    text, is_csv = read_text(path, MOST_METADATA_BYTES), path.suffix.lower() == ".csv"
    table = _from_csv(path, text) if is_csv else _from_json(path, text)
    if not table.rows:
        return [], [_no_captions(f"{path} has no rows")]
    file = _file_column(table, find)
    caption, findings = _caption_column(table, file)
    others = {p: name for p, name in enumerate(table.titles) if name and p not in (file, caption)}
    if is_csv:
        findings += _type_cells(table, others, delimiter_of(text))
    place, title = (-1, "") if caption is None else (caption, table.titles[caption])
    rows = [
        Row(
            file=name.strip(),
            caption=tidy(first_text(path, {title: row.get(place)}, (title,))),
            attributes=scalars({others[p]: value for p, value in row.items() if p in others}),
        )
        for name, row in zip(table.texts(file), table.rows, strict=True)
    ]
    return rows, findings


def _from_json(path: Path, text: str) -> Table:
    records = json_lines(path, text).values()
    titles = list(dict.fromkeys(key for record in records for key in record))
    require_at_most(path, len(titles), MOST_COLUMNS, "columns")
    places = {title: place for place, title in enumerate(titles)}
    rows = [{places[k]: v for k, v in record.items() if v not in (None, "")} for record in records]
    return Table(path, titles, rows)


def _from_csv(path: Path, text: str) -> Table:
    lines, delimiter = table_lines(path, composed(text)), delimiter_of(text)
    if not lines or len(lines[0].cells) < 2:
        raise SourceError(
            f"{path} starts with {lines[0].text if lines else ''!r:.80}, not with a header like "
            "file_name,caption. Remove what stands above the header."
        )
    # A first row that names a video is no header.
    if is_headed := not any(map(_is_video, lines[0].cells)):
        table = Table(path, lines.pop(0).cells, [])
    else:
        table = Table(path, ["file", "caption"][:: 1 if _is_video(lines[0].cells[0]) else -1], [])
    counts = Counter(filter(None, map(plain_title, table.titles)))
    if twice := [title for title, count in counts.items() if count > 1]:
        raise SourceError(f"{path} has several columns titled {some(twice)}. Keep one, or rename.")
    ends_in_caption = is_headed and len(table.titles) == 2 and table.titled(FILE_TITLES) != 1
    for line in lines:
        cells = _cells(table, line, delimiter, ends_in_caption)
        table.rows.append({place: cell for place, cell in enumerate(cells) if cell})
    return table


def _cells(table: Table, line: Line, delimiter: str, ends_in_caption: bool) -> list[str]:
    for cell in line.cells:
        for later in cell.split("\n")[1:]:
            if delimiter in later and any(map(_is_video, map(str.strip, later.split(delimiter)))):
                fault = f"a quote stays open over the row {later!r:.60}. Close it"
                raise wrong_line(table.path, line.number, fault)
    if len(line.cells) <= len(table.titles):
        return line.cells
    name, _, rest = (piece.strip() for piece in line.text.partition(delimiter))
    is_plain = name == line.cells[0] and not re.search(f'(^|{re.escape(delimiter)}) *"', rest)
    if ends_in_caption and is_plain and not any(map(_is_video, line.cells[1:])):
        return [name, rest.rstrip(delimiter)]  # an unquoted caption can only be all the rest
    raise SourceError(
        f"{table.path}, line {line.number}, has {len(line.cells)} cells for {len(table.titles)} "
        f"titles. Title each column in the first line, and quote cells that hold {delimiter!r}."
    )


def _type_cells(table: Table, names: dict[int, str], delimiter: str) -> list[Finding]:
    """Turns the attributes' cells into their values."""
    decimal_comma = delimiter != "," and any(
        shows_decimal_comma(row[place]) for row in table.rows for place in row if place in names
    )
    findings = []
    for place, name in names.items():
        rows = [row for row in table.rows if place in row]
        values, doubted = typed_cells([row[place] for row in rows], decimal_comma=decimal_comma)
        for row, value in zip(rows, values, strict=True):
            row[place] = value
        if doubted:
            message = (
                f"{table.path}: in the column {name!r}, {some(f'{c!r:.30}' for c in doubted)} "
                "stay text. If numbers are meant, write them like 1200.5, or leave the cell blank."
            )
            findings.append(Finding("text_attribute", "warning", message))
    return findings


def _file_column(table: Table, find: Finder) -> int:
    """By its title, or else the one column whose cells name videos."""
    if (titled := table.titled(FILE_TITLES)) is not None:
        return titled
    titles, caption = table.titles, table.titled(CAPTION_TITLES)
    places = [place for place in range(len(titles)) if place != caption]
    # Row numbers can pass for the names of numbered videos, so cells with a suffix go first, and
    # an untitled column, as pandas writes its index, needs one.
    suffixed = [place for place in places if any(map(_is_video, table.texts(place)))]
    named = {
        place: videos
        for place in suffixed or [place for place in places if titles[place]]
        if any(videos := tuple(find(cell) if cell else None for cell in table.texts(place)))
    }
    if len(set(named.values())) != 1:
        fault = f"each of {some(titles[p] for p in named)} may name" if named else "no column names"
        raise SourceError(f"In {table.path}, {fault} the videos. Title their column file_name.")
    return min(named)


def _caption_column(table: Table, file: int) -> tuple[int | None, list[Finding]]:
    """By its title, or else the other of two columns if that holds text."""
    if (titled := table.titled(CAPTION_TITLES)) is not None:
        blank = f"In {table.path}, the column {table.titles[titled]!r} is blank"
        return titled, [] if any(titled in row for row in table.rows) else [_no_captions(blank)]
    lack, other = f"{table.path} has no column titled {some(CAPTION_TITLES)}", 1 - file
    if len(table.titles) == 2 and table.titles[other].lower() != SPLIT:
        cells = [row[other] for row in table.rows if other in row]
        if all(isinstance(cell, str) for cell in cells) and any(map(_is_wording, cells)):
            message = f"{lack}, so {table.titles[other]!r} is taken for the captions."
            return other, [Finding("caption_column", "warning", message)]
    return None, [_no_captions(lack)]


def _no_captions(cause: str) -> Finding:
    return Finding("caption_column", "warning", f"{cause}, so it gives no captions.")


def _is_wording(cell: str) -> bool:
    return isinstance(typed(cell), str) and any(map(str.isalpha, cell))


def _is_video(cell: str) -> bool:
    return cell.lower().endswith(VIDEO_SUFFIXES)
