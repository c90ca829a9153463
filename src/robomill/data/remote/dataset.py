"""Lists a remote dataset, having downloaded only the files that its reader's listing needs."""

import json
import logging
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Literal

from robomill.artifacts.locks import lock
from robomill.artifacts.spec import digest
from robomill.config.base import adapter, parse, section
from robomill.config.data import AUTO
from robomill.config.step_settings import RemoteFile
from robomill.data.formats.registry import READERS, find_reader, open_reader
from robomill.data.io.folders import NO_KEYS, FolderKeys, matching
from robomill.data.reader import Entry, Listing, Reader
from robomill.data.remote.downloads import download_files, undownloaded
from robomill.data.remote.hosts import Snapshot
from robomill.utils.errors import ConfigError, SourceError
from robomill.utils.files import fresh_draft, read_json, writable, write_text

log = logging.getLogger(__name__)

QUIET_BYTES = 100_000_000


@section
class _Listed:
    format: Literal[1] = 1
    reader: str
    listing: Listing
    metadata: list[str]


class RemoteDataset:
    """The listing of a remote dataset. It is cached in `memos`, so later plans need no network."""

    def __init__(
        self,
        snapshot: Snapshot,
        format_name: str,
        store: Path,
        memos: Path,
        keys: FolderKeys = NO_KEYS,
    ) -> None:
        store = writable(store)
        self.snapshot, self._store, self._keys = snapshot, store, keys
        self.identity = digest([snapshot.location.url(snapshot.root), snapshot.files])
        names = READERS if format_name == AUTO else [format_name]
        versions = {name: find_reader(name).version for name in names}
        listed_keys = [key.name for key in fields(Listing)]
        key = digest([self.identity, format_name, vars(keys), versions, listed_keys])
        memo = memos / f"{key}.json"
        if not (listed := _remembered(memo)):
            memo = writable(memo)
            with lock(store / key, holder="run"):
                if not _remembered(memo):  # another plan may have listed it meanwhile
                    found = self._list(format_name, fresh_draft(store / key))
                    write_text(memo, json.dumps(adapter(_Listed).dump_python(found)))
            listed = parse(_Listed, read_json(memo))
        self.reader, self.listing = find_reader(listed.reader), listed.listing
        self.metadata = self._named(listed.metadata)
        """The files that the listing read and no episode owns.

        Episodes may need them, as in zarr.
        """

    def files_of(self, entries: Iterable[Entry]) -> dict[str, RemoteFile]:
        """Returns the entries' files. One that the host lacks is omitted, and fails when read."""
        names = (name for entry in entries for name in entry.files)
        return self._named(self.snapshot.root or posixpath.normpath(name) for name in names)

    @contextmanager
    def downloaded(self, entries: Iterable[Entry]) -> Iterator[Path]:
        """Gives a temporary root with these entries' files, which stay in the store for a fetch."""
        names = [*self.metadata, *self.files_of(entries)]
        place = self._store / digest([self.identity, names])
        with lock(place, holder="run"):
            folder = fresh_draft(place)
            try:
                self._bring(names, folder)
                yield (folder / self.snapshot.root).absolute()
            finally:
                shutil.rmtree(folder)

    def _named(self, names: Iterable[str]) -> dict[str, RemoteFile]:
        return {name: self.snapshot.files[name] for name in names if name in self.snapshot.files}

    def _list(self, format_name: str, folder: Path) -> _Listed:
        snapshot, root = self.snapshot, (folder / self.snapshot.root).absolute()
        url = snapshot.location.url(snapshot.root)
        try:
            reader, needed = self._open(format_name, folder)
            listing = reader.listing()
        except SourceError as error:
            error.args = (error.args[0].replace(str(root), url),)
            raise
        finally:
            shutil.rmtree(folder)
        findings = [
            replace(found, message=found.message.replace(f"{root}/", "").replace(str(root), url))
            for found in listing.findings
        ]
        owned = self.files_of(listing.entries.values())
        return _Listed(
            reader=reader.name,
            listing=replace(listing, findings=findings),
            metadata=[name for name in needed if name not in owned],
        )

    def _open(self, format_name: str, folder: Path) -> tuple[Reader, list[str]]:
        """Returns the reader, and the files downloaded for its listing. All others are empty."""
        names, root = list(self.snapshot.files), str(folder / self.snapshot.root)
        if self.snapshot.root:
            self._bring(names, folder)
            return open_reader(root, format_name, self._keys), names
        _lay_out(names, folder)
        needed: dict[str, list[str]] = {}
        # Names give only a guess at the format, which the files' content may correct.
        while (reader := open_reader(root, format_name, self._keys)).name not in needed:
            needed[reader.name] = reader.listing_files(names)
            needed[reader.name] += matching(names, self._keys.caption_files or [])
            self._bring(needed[reader.name], folder)
        return reader, needed[reader.name]

    def _bring(self, names: list[str], folder: Path) -> None:
        location, files = self.snapshot.location, self._named(names)
        size = sum(file.size for file in undownloaded(location, files, self._store).values())
        if size > QUIET_BYTES:
            url = location.url(self.snapshot.root)
            # As a warning, it also shows in a program that has not set up logging.
            log.warning(f"Downloading {size / 1e9:,.1f} GB to list {url}")
        download_files(location, files, self._store, folder)


def _remembered(memo: Path) -> _Listed | None:
    """Loads a cached listing. Returns None if it is missing, damaged or in another format."""
    try:
        return parse(_Listed, read_json(memo))
    except (FileNotFoundError, ValueError, ConfigError):
        return None


def _lay_out(names: list[str], folder: Path) -> None:
    for parent in {name.rpartition("/")[0] for name in names}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes(b"")
