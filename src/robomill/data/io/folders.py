"""Walks a dataset's folders, and numbers the episodes of formats that have no table of them."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeVar
from unicodedata import normalize

from robomill.artifacts.manifest import MANIFEST, RECEIPT
from robomill.data.io.limits import MOST_FOLDER_DEPTH, require_at_most
from robomill.utils.errors import EpisodeError, SourceError

T = TypeVar("T")
U = TypeVar("U")
THREADS = 16  # on a network file system the time goes to waiting
QUICK_READ = 50e-6  # seconds; a round trip to a file server takes longer
PATIENCE = 0.05  # seconds by which reads may fall behind that pace
BLOCK = 10_000_000
SPLIT_BLOCKS = {"val": 1, "test": 2, "valid": 3, "validation": 4, "eval": 5}
MAC_EXTRAS = "__MACOSX"  # a zip from a Mac repeats its folders in this one
RESULTS_SIGNS = ("specs/stage", "specs/fetch", "planner/fingerprints", "planner/revisions")
"""Every results folder has one of these from its first plan on."""
DIGITS = re.compile(r"([0-9]+)")


class Folder(NamedTuple):
    """The names of the subfolders and files in one folder of a dataset."""

    prefix: str
    """Its path in the dataset with a closing slash, or empty for the dataset itself."""
    folders: list[str]
    files: list[str]


@dataclass(frozen=True)
class FolderKeys:
    """The `dataset` config keys that say which files of a video folder are videos and captions."""

    videos: Sequence[str] | None = None
    caption_files: Sequence[str] | None = None
    caption_column: str | None = None


NO_KEYS = FolderKeys()


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Returns the paths that a pattern names: by wildcards, exactly, or as a folder above them."""
    patterns = [composed(pattern).removeprefix("./").rstrip("/") for pattern in patterns]
    return [
        name
        for name in names
        for path in [composed(name)]
        if any(f"{path}/".startswith(f"{own}/") or fnmatchcase(path, own) for own in patterns)
    ]


def is_visible(path: str) -> bool:
    """Returns whether no part of a path is hidden or is macOS's `__MACOSX` folder."""
    return not any(map(_is_hidden, path.split("/")))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == MAC_EXTRAS


def look_in(root: Path, prefix: str) -> Folder:
    """Lists a folder, in no order and without hidden names. A missing folder is empty."""
    path, found = f"{root}/{prefix}", Folder(prefix, [], [])
    try:
        with os.scandir(path) as items:
            for item in items:
                if _is_hidden(item.name):
                    continue
                require_utf8(item.path)
                # A broken link is a missing file. A pipe or a device may never end.
                if (item.is_symlink() and not Path(item).exists()) or item.is_file():
                    found.files.append(item.name)
                elif item.is_dir() and not (item.is_symlink() and _leads_up(Path(item.path))):
                    found.folders.append(item.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise SourceError(f"{path} cannot be listed: {error.strerror}.") from None
    return found


def walk(
    root: Path, prefix: str = "", enter: Callable[[Folder], bool] = lambda _: True
) -> Iterator[Folder]:
    """Yields a folder, and what lies below each folder that `enter` accepts.

    robomill's own results are skipped, since their videos and downloads are not episodes.
    """
    with refusing_the_source():
        require_at_most(f"{root}/{prefix}", prefix.count("/"), MOST_FOLDER_DEPTH, "nested folders")
    folder = look_in(root, prefix)
    if prefix and (_is_results(root, folder) or _is_artifact(folder)):
        return
    if _is_results(root, folder):
        raise SourceError(
            f"{root} was used as a results folder, so its recordings cannot be told from "
            "robomill's output. Move the recordings to a folder of their own, and name that as "
            "dataset.source."
        )
    yield folder
    if enter(folder):
        for name in folder.folders:
            if name != "lost+found":  # only root may list it
                yield from walk(root, f"{prefix}{name}/", enter)


def files_below(root: Path, prefix: str = "") -> list[str]:
    """Returns all visible files at any depth below `prefix`, as paths relative to `root`."""
    return [folder.prefix + name for folder in walk(root, prefix) for name in folder.files]


def split_suffix(name: str) -> tuple[str, str]:
    """Splits a name into its stem and its lowercased suffix."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (faster)
    return stem, suffix.lower()


def composed(name: str) -> str:
    """Normalizes a name to NFC, since macOS may store an accent apart from its letter."""
    return normalize("NFC", name)


def require_utf8(path: str) -> None:
    """Raises if a path is not valid UTF-8, which specs, tables and reports all need."""
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise SourceError(f"The name of {shown} is not UTF-8. Rename it.") from None


def natural(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts `2` before `10`."""
    pieces = enumerate(DIGITS.split(composed(name).casefold()))
    return [int(piece) if place % 2 else piece for place, piece in pieces], name


def own_numbers(names: Collection[str]) -> dict[int, str] | None:
    """Returns the paths by number if their names differ only in a final number, or else None."""
    numbers, texts = {}, set()
    for name in names:
        last = name.rpartition("/")[2]
        text = last.rstrip("0123456789")
        texts.add(composed(text))
        if text == last or len(texts) > 1 or int(last[len(text) :]) >= BLOCK:
            return None
        numbers[int(last[len(text) :])] = name
    return dict(sorted(numbers.items())) if len(numbers) == len(names) else None


def numbered(names: Collection[str]) -> dict[int, str]:
    """Assigns episode ids to paths without suffixes, and returns the paths by increasing id.

    If the names have unique numbers, those are the ids, so they never move. Otherwise each held-out
    split gets a separate block of ids, so that new training episodes do not move it.
    """
    if (numbers := own_numbers(names)) is not None:
        return numbers
    blocks = defaultdict(list)
    for name in names:
        top, slash, _ = name.partition("/")
        blocks[SPLIT_BLOCKS.get(top, 0) if slash else 0].append(name)
    return {
        block * BLOCK + number: name
        for block, members in sorted(blocks.items())
        for number, name in (
            own_numbers(members) or dict(enumerate(sorted(members, key=natural)))
        ).items()
    }


def probes(items: Sequence[T], count: int) -> list[T]:
    """Returns up to `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[step * (len(items) - 1) // (count - 1)] for step in range(count)]


@contextmanager
def refusing_the_source() -> Iterator[None]:
    """Turns an EpisodeError into a SourceError, for reads that all episodes depend on."""
    try:
        yield
    except EpisodeError as error:
        raise SourceError(str(error)) from None


def in_threads(read: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Maps `read` over items, in threads only once it proves slow.

    Fast reads contend for the GIL.
    """
    answers: list[U] = []
    deadline = time.monotonic() + PATIENCE
    for done, item in enumerate(items):
        if time.monotonic() > deadline + done * QUICK_READ:
            return answers + _side_by_side(read, items[done:])
        answers.append(read(item))
    return answers


def _side_by_side(read: Callable[[T], U], items: Sequence[T]) -> list[U]:
    lots = [items[start::THREADS] for start in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        answers = list(pool.map(lambda lot: list(map(read, lot)), lots))
    return [answers[place % THREADS][place // THREADS] for place in range(len(items))]


def _is_results(root: Path, folder: Folder) -> bool:
    signs = (sign for sign in RESULTS_SIGNS if sign.partition("/")[0] in folder.folders)
    return any((root / folder.prefix / sign).is_dir() for sign in signs)


def _is_artifact(folder: Folder) -> bool:
    """Returns whether a folder is a step's output, such as one copied out of a results folder."""
    return RECEIPT in folder.files and MANIFEST in folder.files


def _leads_up(link: Path) -> bool:
    target = link.resolve()
    return any(folder.resolve().is_relative_to(target) for folder in link.parents)
