"""Which episodes the data files really hold. Their footers are asked first, which is quick.

An empty file tells nothing: while a remote dataset is planned, all data files are empty.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from robomill.errors import EpisodeError
from robomill.sources.folders import probes
from robomill.sources.lerobot.tables import OWNER, DataFile
from robomill.sources.memo import Memo

PROBED_FILES = 8
THREADS = 4  # few, since a footer with a row group for each episode takes tens of MB
Claims = Mapping[int, int | None]
"""Episodes, with the length that is stated for each."""


class Holdings:
    def __init__(self, root: Path, files: set[str]) -> None:
        self._root = root
        self._files = files
        self.faults: dict[str, str] = {}
        """Why each of the files that were opened so far cannot be read."""

    @cached_property
    def by_episode(self) -> dict[int, dict[str, int]]:
        """How many of an episode's rows each file has."""
        names, held = sorted(self._files), defaultdict[int, dict[str, int]](dict)
        for name, counts in self._each_count(names):
            for episode, rows in counts.items():
                held[episode][name] = rows
        return dict(held)

    def doubted(self, claims: Mapping[str | None, Claims], memo: Memo) -> list[str | None]:
        """The files that are missing, or whose footers do not bear out what is claimed of them."""
        present = (name for name in claims if name and name in self._files)
        footers = memo.answers(present, self._each_footer)

        def is_doubted(name: str | None, own: Claims) -> bool:
            if name is None or name not in footers:
                return True
            if (footer := footers[name]) is None:
                return name in self.faults
            rows = sum(length or 0 for length in own.values())
            return bool(json.loads(footer) != [rows, [min(own), max(own)]])

        return [name for name, own in claims.items() if is_doubted(name, own)]

    def misnumbered(self, owners: Mapping[str, int]) -> Iterator[tuple[str, tuple[int, int]]]:
        """Files of one episode whose rows all name another: that one, and their count."""
        names = [name for name in owners if name in self._files]
        # Renumbering moves all later episodes, so the last file shows it.
        if all(self._counts(name).keys() <= {owners[name]} for name in probes(names, PROBED_FILES)):
            return
        for name, counts in self._each_count(names):
            if len(counts) == 1 and owners[name] not in counts:
                yield name, counts.popitem()

    def _each_footer(self, names: list[str]) -> list[str | None]:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(self._footer, names))

    def _footer(self, name: str) -> str | None:
        """The count of rows, and the lowest and highest episode, as JSON."""
        try:
            file = DataFile(self._root / name)
            return json.dumps([file.rows, file.bounds(OWNER)])
        except EpisodeError as error:
            self._note(name, error)
            return None

    def _each_count(self, names: list[str]) -> Iterator[tuple[str, dict[int, int]]]:
        with ThreadPoolExecutor(THREADS) as pool:
            return zip(names, pool.map(self._counts, names), strict=True)

    def _counts(self, name: str) -> dict[int, int]:
        try:
            return DataFile(self._root / name).episodes()
        except EpisodeError as error:
            self._note(name, error)
            return {}

    def _note(self, name: str, error: EpisodeError) -> None:
        if error.code not in ("empty_file", "missing_column"):
            self.faults[name] = error.message.replace(f"{self._root}/", "")
