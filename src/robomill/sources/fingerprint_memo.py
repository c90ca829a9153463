"""Remembers the fingerprints of a folder's files, each with the state in which it was read."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from robomill.artifacts.results import Results
from robomill.artifacts.spec import digest
from robomill.files import write_bytes

FORMAT = 2
"""Raised whenever the table changes, or the same file would get another fingerprint."""


class Remembered(NamedTuple):
    name: str
    state: str
    fingerprint: str


SCHEMA = pa.schema([(name, pa.string()) for name in Remembered._fields])


class FingerprintMemo:
    """A table, since each shard's job picks its few files out of all the dataset's.

    It is replaced whole. If it is damaged, or a rival's wins, files are only read again.
    """

    def __init__(self, results: Results, root: Path) -> None:
        self._path = results.planner_file(f"fingerprints/{digest(str(root))}.v{FORMAT}.parquet")
        try:
            content = pa.BufferReader(self._path.read_bytes())
            file = pq.ParquetFile(content, page_checksum_verification=True)
            self._table = file.read(use_threads=False).cast(SCHEMA)
        except (OSError, ValueError, pa.ArrowException):
            self._table = SCHEMA.empty_table()

    def recall(self, states: Mapping[str, str | None]) -> dict[str, str]:
        """The fingerprints of those of the files that are in the state that they were read in."""
        columns = self._table.filter(self._is_among(states)).to_pydict().values()
        rows = zip(*columns, strict=True)
        return {name: fingerprint for name, state, fingerprint in rows if states[name] == state}

    def keep(self, files: Iterable[Remembered]) -> None:
        if not (columns := list(zip(*files, strict=True))):
            return
        others = self._table.filter(pc.invert(self._is_among(columns[0])))
        self._table = pa.concat_tables([others, pa.table(columns, schema=SCHEMA)])
        content = pa.BufferOutputStream()
        pq.write_table(self._table, content, use_dictionary=False, write_page_checksum=True)
        write_bytes(self._path, content.getvalue().to_pybytes())

    def _is_among(self, names: Iterable[str]) -> pa.ChunkedArray:
        return pc.is_in(self._table["name"], pa.array(list(names), pa.string()))
