"""Gives the videos of a folder their caption files, and their rows in tables."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from pathlib import Path

from robomill.errors import some
from robomill.sources.caption_table import Row, read_table
from robomill.sources.episode import Finding
from robomill.sources.fingerprint import VIDEO_SUFFIXES
from robomill.sources.folders import composed, split_suffix
from robomill.sources.limits import inside

TABLES = ("metadata.csv", "metadata.jsonl")
LIKE_A_TABLE = re.compile(r"(metadata|caption|prompt)[^/]*\.(csv|tsv|txt|jsonl?|parquet|xlsx)")
ABSOLUTE = re.compile("([A-Za-z]+:)?/")


def is_table(file: str) -> bool:
    return file.rpartition("/")[2].lower() in TABLES


class Captions:
    """Videos go by their stem: the path without its suffix, with composed accents."""

    def __init__(self, root: Path, files: list[str], stems: Collection[str]) -> None:
        self.texts: dict[str, str] = {}
        self.rows: dict[str, list[Row]] = defaultdict(list)
        self.findings: list[Finding] = []
        self._names = VideoNames(stems)
        stray = self._pair_texts(files, stems)
        for table in sorted(filter(is_table, files)):
            stray += self._pair_rows(root, table)
        if stray:
            self._warn(
                "stray_captions",
                f"{len(stray)} caption(s) name no video, or more than one: {some(sorted(stray))}.",
            )
        if twice := self.texts.keys() & self.rows.keys():
            self._warn(
                "two_captions",
                f"{len(twice)} video(s) are in a table and have a text file, which is used.",
            )
        has_any = bool(self.texts) or any(r.caption for own in self.rows.values() for r in own)
        unread = [
            file
            for file in sorted(files)
            if LIKE_A_TABLE.fullmatch(file.rpartition("/")[2].lower()) and not is_table(file)
        ]
        if unread and not has_any:
            self._warn(
                "stray_captions",
                f"No video has a caption, and {some(unread)} is not read. "
                f"Save captions as {' or '.join(TABLES)}.",
            )

    def _pair_texts(self, files: list[str], stems: Collection[str]) -> list[str]:
        """Gives the files that seem to be captions, and are no video's."""
        found = sorted(name for name in files if name.lower().endswith(".txt"))
        named = {_stem(composed(name[:-4])): name for name in found}
        for stem in stems:
            in_metas = f"/{stem}".replace("/videos/", "/metas/", 1)[1:]
            if name := named.get(in_metas) or named.get(stem):
                self.texts[stem] = name
        used = set(self.texts.values())
        return [
            name
            for name in found
            if name not in used and ("/metas/" in f"/{name}" or self._names.alike(name[:-4]))
        ]

    def _pair_rows(self, root: Path, table: str) -> list[str]:
        """Gives the rows that are no video's."""
        prefix = composed(table[: table.rfind("/") + 1])
        rows, findings = read_table(root / table, partial(self._names.find, prefix))
        self.findings += findings
        paths = [_joined(prefix, row.file) for row in rows]
        exact, stray, moved = set(map(_stem, paths)), [], []
        for row, path in zip(rows, paths, strict=True):
            if row.file and not ABSOLUTE.match(path):  # only its end counts, and it is not opened
                inside(root / table, path)
            stem = self._names.find(prefix, row.file)
            is_moved = stem != _stem(path) and "/" in path.removeprefix(prefix)
            if stem is None or (is_moved and stem in exact):
                stray.append(f"{row.file!r:.200} in {table}")
                continue
            self.rows[stem].append(row)
            if is_moved:
                moved.append(f"{row.file!r:.200} for {stem}")
        if moved:
            self._warn(
                "moved_videos",
                f"{len(moved)} row(s) of {table} name a folder outside the dataset or not in it, "
                f"and are taken for the one video of that name: {some(moved, 3)}.",
            )
        return stray

    def _warn(self, code: str, message: str) -> None:
        self.findings.append(Finding(code, "warning", message))


class VideoNames:
    """Finds the video that a table names, also after the videos were moved to another folder."""

    def __init__(self, stems: Collection[str]) -> None:
        self._stems = stems
        self._folders = {stem.rpartition("/")[0] for stem in stems}
        self._by_last = defaultdict(list)
        for stem in stems:
            self._by_last[stem.rpartition("/")[2]].append(stem)

    def find(self, prefix: str, name: str) -> str | None:
        """`prefix` is the table's folder."""
        stem = _stem(_joined(prefix, name))
        if stem in self._stems:
            return stem
        folder = stem.rpartition("/")[0]
        if folder in self._folders and folder != prefix.rstrip("/"):
            return None  # its folder is there, so a namesake elsewhere is another video
        found = [other for other in self.alike(stem) if other.startswith(prefix)]
        if len(found) > 1:
            found = [other for other in found if stem.endswith(f"/{other[len(prefix) :]}")]
        return found[0] if len(found) == 1 else None

    def alike(self, stem: str) -> list[str]:
        return self._by_last.get(composed(stem).rpartition("/")[2], [])


def _joined(prefix: str, name: str) -> str:
    name = composed(name).replace("\\", "/")
    return posixpath.normpath(name if ABSOLUTE.match(name) else prefix + name)


def _stem(path: str) -> str:
    stem, suffix = split_suffix(path)
    return stem if suffix in VIDEO_SUFFIXES else path
