"""A LeRobot data file."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from robomill.errors import EpisodeError, some
from robomill.sources.episode import Frames, Picture
from robomill.sources.images import decode_image
from robomill.sources.reader import require_content

BATCH_ROWS = 4096


class DataFile:
    """Reads a column when first asked for it; pictures and annotations by the row group."""

    def __init__(self, path: Path) -> None:
        require_content(path)
        self.path = path
        with self._opened() as file:
            self.names: list[str] = file.schema_arrow.names
            self.numeric = [field.name for field in file.schema_arrow if _holds_numbers(field.type)]
            sizes = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes])
        self._columns: dict[str, pa.ChunkedArray] = {}
        self._groups: dict[str, tuple[range, pa.ChunkedArray]] = {}

    def rows_of(self, episode: int) -> NDArray[np.intp]:
        """The episode's row numbers in this file, in the order of its frames."""
        owners = self.numbers("episode_index").reshape(-1)
        rows = np.flatnonzero(owners == episode)
        if not rows.size:
            raise EpisodeError(
                "no_rows",
                f"{self.path} has no rows of episode {episode}, "
                f"only of: {some(f'{owner:g}' for owner in np.unique(owners))}.",
            )
        if "frame_index" not in self.numeric:
            return rows
        frames = self.numbers("frame_index", rows).reshape(-1)
        if not np.array_equal(np.sort(frames), np.arange(len(rows))):
            raise EpisodeError(
                "frame_index",
                f"{self.path}: the {len(rows)} rows of episode {episode} are not frames 0 to "
                f"{len(rows) - 1}, so rows were lost or repeated.",
            )
        return rows[np.argsort(frames)]

    def numbers(self, name: str, rows: NDArray[np.intp] | None = None) -> NDArray[Any]:
        if name not in self.numeric:
            raise EpisodeError("missing_column", f"{self.path} has no numbers named {name!r}.")
        if name not in self._columns:
            with self._opened() as file:
                self._columns[name] = _whole(file.read([name])[name], self._group_starts[-1])
        column = self._columns[name]
        values = (column if rows is None else column.take(rows)).combine_chunks()
        shape = [len(values)]
        while not values.null_count and is_list(values.type):
            widths = pc.unique(pc.list_value_length(values)).to_pylist()
            if len(widths) != 1:
                raise EpisodeError(
                    "ragged_column", f"{self.path}: {name} has rows of {some(widths)} values."
                )
            shape += widths
            values = values.flatten()
        if values.null_count:
            raise EpisodeError("null_values", f"{self.path}: {name} has empty cells.")
        return values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)

    def cells(self, name: str, rows: NDArray[np.intp]) -> pa.Array:
        stretch = self._stretch(name, int(rows.min()), int(rows.max()))
        with self._reading():
            cells = stretch.take(rows - rows.min()).combine_chunks()
            cells.validate(full=True)  # parquet does not check that text is UTF-8
        return cells

    def highest(self, name: str) -> float | None:
        """The column's largest number, if the file's footer states it."""
        with self._opened() as file:
            footer = file.metadata
            groups = map(footer.row_group, range(footer.num_row_groups))
            paths = [footer.schema.column(i).path for i in range(footer.num_columns)]
            places = [i for i, path in enumerate(paths) if path.partition(".")[0] == name]
            stated = [group.column(place).statistics for group in groups for place in places]
            stated = [own for own in stated if own is None or own.num_values]
            if name in self.numeric and all(own and own.has_min_max for own in stated):
                top = float(max((own.max for own in stated), default=-1))
                return top if math.isfinite(top) else None
        return None

    def image_bytes(self, name: str, row: int) -> bytes:
        cell = self._stretch(name, row, row)[0].as_py()
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise EpisodeError("missing_image", f"{self.path}: row {row} of {name} has no image.")
        return content

    def _stretch(self, name: str, first: int, last: int) -> pa.ChunkedArray:
        """The cells from one row to another. The row groups that hold them are kept."""
        low, high = np.searchsorted(self._group_starts, [first, last], side="right").tolist()
        groups = range(low - 1, high)
        start, stop = self._group_starts[[groups.start, groups.stop]].tolist()
        if name not in self._groups or self._groups[name][0] != groups:
            with self._opened() as file:
                # One batch could not hold over 2 GB of nested text.
                batches = file.iter_batches(BATCH_ROWS, list(groups), [name])
                cells = pa.chunked_array([batch[name] for batch in batches])
                self._groups[name] = groups, _whole(cells, stop - start)
        return self._groups[name][1].slice(first - start, last + 1 - first)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self._reading(), pq.ParquetFile(self.path) as file:
            yield file

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            raise EpisodeError("corrupt_table", f"{self.path} cannot be read: {error}") from None


@dataclass(frozen=True)
class ImageFrames(Frames):
    """Pictures that are whole image files in a column."""

    file: DataFile
    name: str
    rows: NDArray[np.intp]

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        for row in self.rows[list(indices)].tolist():
            content = self.file.image_bytes(self.name, row)
            yield decode_image(content, f"{self.file.path}: row {row} of {self.name}")


def _whole(column: pa.ChunkedArray, rows: int) -> pa.ChunkedArray:
    if len(column) != rows:
        raise ValueError(f"a column has {len(column)} of its {rows} rows")
    return column


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _holds_numbers(kind: pa.DataType) -> bool:
    while is_list(kind):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
