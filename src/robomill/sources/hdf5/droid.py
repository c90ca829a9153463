"""Raw DROID: a folder for each recording, as in `LAB/success/DAY/TIME/trajectory.h5`."""

import re
import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from robomill.errors import EpisodeError, SourceError
from robomill.sources.episode import Attribute, Episode, Finding
from robomill.sources.folders import Folder, in_threads, is_visible, look_in, numbered, probes, walk
from robomill.sources.hdf5.file import find, opened
from robomill.sources.hdf5.survey import SEARCH_DEPTH, surveyed
from robomill.sources.hdf5.trajectory import (
    RATE_TOLERANCE,
    STEREO,
    VIDEOS,
    FilmedTrajectory,
    Trajectory,
    serial_of,
)
from robomill.sources.probing import guarded, read_some
from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader
from robomill.sources.records import first_text, read_record
from robomill.sources.splits import folder_split

TRAJECTORY = "trajectory.h5"
METADATA = re.compile(r"metadata_(.+)\.json", re.IGNORECASE)
INSTRUCTIONS = re.compile(r"aggregated-annotations.*\.json", re.IGNORECASE)
TEXT_KEYS = tuple(f"language_instruction{number}" for number in (1, 2, 3))
OUTCOMES = {"success": True, "failure": False}
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
TIME = re.compile(rf"({'|'.join(MONTHS)})_+(\d\d?)_(\d\d)\D(\d\d)\D(\d\d)_(\d{{4}})/$")
"""`Fri_Jul__7_09:42:23_2023/`, whose colons some file systems replace."""
NOMINAL_FPS = 15.0
PROBED_EPISODES = 8


class DroidReader(Reader):
    name = "droid_raw"
    version = 2

    def __init__(self, root: Path) -> None:
        super().__init__(root.parent if root.is_file() else root)

    @staticmethod
    def recognises(root: Path) -> bool:
        if root.is_file():
            return root.name.lower() == TRAJECTORY and _is_droid(
                root.parent, look_in(root.parent, "")
            )
        near = walk(root, enter=lambda folder: folder.prefix.count("/") < SEARCH_DEPTH)
        return any(_is_droid(root, folder) for folder in near)

    @classmethod
    def listing_files(cls, names: Sequence[str]) -> list[str]:
        split = [(name, name[: name.rfind("/") + 1], name.rpartition("/")[2]) for name in names]
        held = (own for name, own, last in split if last.lower() == TRAJECTORY and is_visible(name))
        probed = set(_probed(list(held)))
        return [
            name
            for name, prefix, last in split
            if INSTRUCTIONS.fullmatch(last)
            or (prefix in probed and (last.lower() == TRAJECTORY or METADATA.fullmatch(last)))
        ]

    def listing(self) -> Listing:
        """Of most recordings it reads only the files' names."""
        folders, tables = self._search()
        if not folders:
            raise SourceError(f"{self.root} has no folder with a {TRAJECTORY}.")
        texts = {
            uuid: text for table in sorted(tables) for uuid, text in self._texts(table).items()
        }
        prefixes = _numbered(folders)
        videos = in_threads(self._videos, list(prefixes.values()))
        entries = {
            number: _entry(number, folders[prefix], own, texts)
            for (number, prefix), own in zip(prefixes.items(), videos, strict=True)
        }
        chosen = _probed([prefix for prefix, folder in folders.items() if _trajectory(folder)])
        first = [entries[number] for number, prefix in prefixes.items() if prefix in chosen]
        probed = read_some(self.root, partial(Trajectory, self.root), first, [*entries.values()])
        fps = _rate(probed)
        for entry in entries.values():
            entry.parts[SHARED].details["fps"] = fps
        if any(videos) and not any(episode.cameras for episode in probed):
            probed[0].cameras = list(probed[0].serials)
        findings = _notes(entries.values(), has_table=bool(tables), has_videos=any(videos))
        listing = surveyed(self.name, fps, entries, probed, findings)
        return replace(listing, video_cameras=listing.cameras)

    def episode(self, entry: Entry) -> Episode:
        return FilmedTrajectory(self.root, entry)

    def _search(self) -> tuple[dict[str, Folder], list[str]]:
        """The recordings by prefix, and the tables of instructions."""
        recordings: dict[str, Folder] = {}
        tables = []
        for folder in walk(self.root, enter=lambda folder: folder.prefix not in recordings):
            tables += [folder.prefix + n for n in folder.files if INSTRUCTIONS.fullmatch(n)]
            if _trajectory(folder) or (_metadata(folder) and "recordings" in folder.folders):
                recordings[folder.prefix] = folder
        return recordings, tables

    def _videos(self, prefix: str) -> list[str]:
        """One for each serial: the left eye's, or failing that the stereo one."""
        names = [n for n in look_in(self.root, prefix + VIDEOS).files if n.lower().endswith(".mp4")]
        best = {serial_of(n): n for n in sorted(names, key=lambda n: (STEREO not in n, n))}
        return sorted(prefix + VIDEOS + name for name in best.values())

    def _texts(self, table: str) -> dict[str, str]:
        path = self.root / table
        try:
            records = read_record(path).items()
            texts = {k: first_text(path, v, TEXT_KEYS) for k, v in records if isinstance(v, dict)}
        except EpisodeError as error:
            raise SourceError(f"{error} Without that file, `current_task` is the text.") from None
        return {uuid: text for uuid, text in texts.items() if text}


def _trajectory(folder: Folder) -> str | None:
    return next((name for name in folder.files if name.lower() == TRAJECTORY), None)


def _metadata(folder: Folder) -> list[str]:
    return sorted(filter(METADATA.fullmatch, folder.files))


def _is_droid(root: Path, folder: Folder) -> bool:
    """Other projects call their files trajectory.h5 too."""
    if not (name := _trajectory(folder)):
        return False
    if _metadata(folder) or "recordings" in folder.folders or TIME.search(folder.prefix):
        return True
    return [*guarded(_has_robot_state, [root / folder.prefix / name])] == [True]


def _has_robot_state(path: Path) -> bool:
    with opened(path) as file:
        return find(file, "observation/robot_state") is not None


def _probed(prefixes: list[str]) -> list[str]:
    return probes(sorted(prefixes), PROBED_EPISODES)


def _numbered(prefixes: Collection[str]) -> dict[int, str]:
    """By the time of recording, so that neither a new one nor a changed outcome moves an id."""
    times = {prefix: TIME.search(prefix) for prefix in prefixes}
    if not any(times.values()):
        names = {prefix.rstrip("/"): prefix for prefix in prefixes}
        return {number: names[name] for number, name in numbered(names).items()}

    def order(prefix: str) -> tuple[list[float], str]:
        if (time := times[prefix]) is None:
            return [float("inf")], prefix
        month, *rest, year = time.groups()
        return [int(year), MONTHS.index(month), *map(int, rest)], prefix

    return dict(enumerate(sorted(prefixes, key=order)))


def _entry(number: int, folder: Folder, videos: list[str], texts: dict[str, str]) -> Entry:
    """Which video is which camera's is not known yet, so they are all shared."""
    prefix, metadata = folder.prefix, _metadata(folder)
    attributes: dict[str, Attribute] = {"path": prefix.rstrip("/")} | folder_split(prefix)
    for name in prefix.lower().split("/"):
        if name in OUTCOMES:
            attributes["success"] = OUTCOMES[name]
    details: dict[str, Any] = {"attributes": attributes}
    for name in metadata:
        if text := texts.get(METADATA.sub(r"\1", name)):
            details["text"] = text
    files = [prefix + name for name in [_trajectory(folder) or TRAJECTORY, *metadata]] + videos
    parts = {SHARED: Part(files=files, details=details)}
    return Entry(id=number, declared_length=None, parts=parts)


def _rate(probed: list[Trajectory]) -> float:
    """A whole number, so that it does not drift with the episodes that happen to be probed."""
    rate = statistics.median([episode.fps for episode in probed if episode.fps] or [NOMINAL_FPS])
    return NOMINAL_FPS if abs(rate / NOMINAL_FPS - 1) <= RATE_TOLERANCE else float(round(rate))


def _notes(entries: Collection[Entry], *, has_table: bool, has_videos: bool) -> list[Finding]:
    notes = {}
    bare = sum("text" not in entry.parts[SHARED].details for entry in entries)
    if has_table and bare:
        notes["no_instruction"] = (
            f"{bare} of {len(entries)} recordings have no instruction in the annotations, so their "
            "text is `current_task`, often a mere category. Their attribute `annotated` is false."
        )
    if not has_videos:
        notes["no_videos"] = (
            f"No recording has videos in {VIDEOS}, so there are no cameras. "
            "DROID's postprocessing makes them from the SVO files."
        )
    return [Finding(code, "warning", message) for code, message in notes.items()]
