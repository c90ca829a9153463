"""ALOHA and its forks: a file for each episode, with `action` and `observations/`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from robomill.errors import EpisodeError, SourceError, some
from robomill.sources.episode import Episode, Finding
from robomill.sources.folders import numbered, own_numbers, probes, split_suffix
from robomill.sources.hdf5.episode import ArrayEpisode, stated_attributes, stated_rate, stated_text
from robomill.sources.hdf5.file import Array, arrays_in, attributes_of, opened
from robomill.sources.hdf5.survey import (
    ITSELF,
    hdf5_among,
    hdf5_files,
    layout_of,
    stray_files,
    surveyed,
    usual_layout,
)
from robomill.sources.probing import guarded, read_some
from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader
from robomill.sources.splits import folder_split

PROBED_FILES = 3  # each may take gigabytes to download
RATE_KEYS = ("fps", "frame_rate")


class AlohaReader(Reader):
    name = "aloha"
    version = 1
    swapped: ClassVar[bool] = True
    """The recorder hands RGB to OpenCV's encoder, which takes it for BGR."""

    @staticmethod
    def recognises(root: Path) -> bool:
        return usual_layout(root) == "aloha"

    @classmethod
    def listing_files(cls, names: Sequence[str]) -> list[str]:
        """Files whose names end in no number are looked at apart, as they may be no episodes."""
        files = hdf5_among(names)
        odd = [name for name in files if not _ends_in_number(name)]
        usual = [name for name in files if _ends_in_number(name)]
        return probes(usual, PROBED_FILES) + probes(odd, PROBED_FILES)

    def listing(self) -> Listing:
        files = hdf5_files(self.root)
        looked_at = self.listing_files(files)
        odd = [name for name in looked_at if not _ends_in_number(name)]
        layouts = guarded(layout_of, [self.root / name for name in odd])
        strays = [n for n, own in zip(odd, layouts, strict=True) if own in (None, "robomimic")]
        files = [name for name in files if name not in strays]
        if not files:
            raise SourceError(f"{self.root} has no HDF5 file with `action` and `observations`.")
        entries, findings = self._entries(files)
        first = [entry for entry in entries.values() if entry.files[0] in looked_at]
        probed = read_some(self.root, self._episode, first, list(entries.values()))
        findings += stray_files(strays, "ALOHA") + self._notes(probed)
        rates = {episode.id: episode.fps for episode in probed if episode.fps}
        fps = max(rates.values()) if len(set(rates.values())) == 1 else None
        if fps:  # so that a file that was not probed can tell if it differs
            for entry in entries.values():
                entry.parts[SHARED].details["fps"] = fps
        return replace(surveyed(AlohaReader.name, fps, entries, probed, findings), rates=rates)

    def episode(self, entry: Entry) -> Episode:
        return self._episode(entry)

    def _episode(self, entry: Entry) -> "AlohaEpisode":
        return AlohaEpisode(self.root, entry, swapped=self.swapped)

    def _entries(self, files: list[str]) -> tuple[dict[int, Entry], list[Finding]]:
        by_stem = {split_suffix(self.root.name if f == ITSELF else f)[0]: f for f in files}
        if len(by_stem) < len(files):  # both suffixes occur for one name
            by_stem = {f"{name}.": name for name in files}
        named = {number: by_stem[stem] for number, stem in numbered(by_stem).items()}
        entries = {
            number: Entry(id=number, declared_length=None, parts={SHARED: Part(files=[file])})
            for number, file in named.items()
        }
        if len(files) == 1 or own_numbers(by_stem):
            return entries, []
        message = (
            "The files have no unique numbers, so ids were derived: "
            f"{named[max(named)]} is episode {max(named)}."
        )
        return entries, [Finding("derived_ids", "warning", message)]

    def _notes(self, probed: list["AlohaEpisode"]) -> list[Finding]:
        notes = {}
        if self.swapped and (encoded := sorted({name for e in probed for name in e.encoded})):
            notes["channel_order"] = (
                f"Red and blue are exchanged in the compressed pictures of {some(encoded)}, "
                "which undoes what ALOHA's recorder does. If colours look wrong in the report, "
                f"set dataset.format={PlainAlohaReader.name}."
            )
        if depths := sorted({name for episode in probed for name in episode.depths}):
            notes["depth_unit"] = f"Taken to be in millimetres, as ROS has them: {some(depths)}."
        if any("base_action" in episode.columns for episode in probed):
            notes["base_action"] = (
                "`action` moves the arms alone. dataset.action=[action,base_action] adds the base."
            )
        return [Finding(code, "warning", message) for code, message in notes.items()]


class PlainAlohaReader(AlohaReader):
    """For forks whose compressed pictures look right in any viewer. No file tells which it is."""

    name = "aloha_plain_jpeg"
    swapped = False

    @staticmethod
    def recognises(root: Path) -> bool:
        return False


class AlohaEpisode(ArrayEpisode):
    joins: ClassVar[Mapping[str, Sequence[tuple[str, ...]]]] = {"state": [("observations/qpos",)]}

    def __init__(self, root: Path, entry: Entry, *, swapped: bool) -> None:
        self.swapped = swapped
        name = entry.files[0]
        with opened(root / name) as file:
            arrays, stated = arrays_in(file), attributes_of(file)
        # Its rows are cameras in an order that is not stored, and a JPEG marks its own end.
        arrays.pop("compress_len", None)
        if not any(key.startswith("observations/") for key in arrays):
            raise EpisodeError("no_rows", f"{root / name} has no `observations`, as ALOHA's have.")
        super().__init__(entry.id, str(root / name), arrays, stated_text(stated))
        self.attributes = stated_attributes(stated) | folder_split(name)
        if name != ITSELF:
            self.attributes["path"] = name
        self.fps = next(filter(None, (stated_rate(stated.get(key)) for key in RATE_KEYS)), None)
        usual = entry.parts[SHARED].details.get("fps")
        if usual and self.fps and self.fps != usual:
            self.warn("timestamps", f"{root / name} states {self.fps:g} fps, not {usual:g}.")

    def _depth_unit(self, name: str, array: Array) -> float | None:
        """Recorders that keep this group fill it with ROS's depth images."""
        is_ros = name.startswith("observations/images_depth/") and array.dtype == np.uint16
        return 1e-3 if is_ros else None


def _ends_in_number(name: str) -> bool:
    return split_suffix(name)[0][-1].isdigit()
