"""Decides where the episode viewer's files go, and touches no file that is not its own.

The page NAME.html loads its episodes from a subfolder of NAME_files, which is new at each write.
The page is replaced last, so a page never shows the episodes of another write, even after a kill.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from robomill.data.remote.hosts import is_remote
from robomill.utils.errors import ConfigError
from robomill.utils.files import write_bytes

MARK = b'<meta name="generator" content="robomill check">'
"""Near the start of every page, so that one can be told from a file of the user's."""
OWN_SUBFOLDER = re.compile(r"robomill-[0-9a-f]{16}")
OWN_FILE = re.compile(r"-?[0-9]+\.(?:js|jpg)")


class ViewerFiles:
    """Holds the paths of one write. Creating it raises if `page` must not be written."""

    def __init__(self, page: Path, source: str) -> None:
        self.page = page.expanduser()
        if self.page.suffix != ".html":
            raise ConfigError(f"--html {page}: give a file's name that ends in .html.")
        self.folder = self.page.with_name(f"{self.page.stem}_files")
        self.episodes = self.folder / f"robomill-{os.urandom(8).hex()}"
        self._is_published = False
        if source and not is_remote(source):
            self._require_outside(Path(source).expanduser())
        self._require_replaceable()
        self.episodes.mkdir(parents=True)

    def publish(self, html: str) -> None:
        """Replaces the page, and deletes the episodes of earlier writes."""
        write_bytes(self.page, html.encode(errors="backslashreplace"), self._require_replaceable)
        self._is_published = True
        for subfolder in self.folder.iterdir():
            if subfolder != self.episodes and OWN_SUBFOLDER.fullmatch(subfolder.name):
                _remove_episodes(subfolder)

    def close(self) -> None:
        """Deletes what was written, unless it was published."""
        if not self._is_published:
            _remove_episodes(self.episodes)
            with suppress(OSError):
                self.folder.rmdir()

    def _require_outside(self, source: Path) -> None:
        for path in (self.page, self.folder):
            # As typed too, since a folder in the dataset may be a link to another disk.
            places = [Path(os.path.abspath(path)), *Path(os.path.abspath(path)).parents]  # noqa: PTH100
            real = (Path(os.path.realpath(place)) for place in (path, *places))
            if any(place.is_relative_to(os.path.realpath(source)) for place in real):
                raise ConfigError(
                    f"--html {self.page}: {path} is inside the dataset, which is never written "
                    "to. Name a file outside it, such as ~/episodes.html."
                )

    def _require_replaceable(self) -> None:
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise ConfigError(
                f"--html {self.page}: its episodes go into {self.folder}, which exists and is no "
                "folder. Name another file."
            )
        if os.path.lexists(self.page) and not _is_page_or_empty(self.page):
            raise ConfigError(
                f"--html {self.page}: it exists, and is no page that `robomill check` wrote. "
                "Name another file, or remove this one."
            )


def _is_page_or_empty(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or MARK in head


def _remove_episodes(subfolder: Path) -> None:
    """Deletes the episodes' files in a subfolder, and the subfolder if that leaves it empty."""
    if subfolder.is_symlink():
        return
    with suppress(OSError):
        for path in list(subfolder.iterdir()):
            if OWN_FILE.fullmatch(path.name):
                path.unlink()
        subfolder.rmdir()
