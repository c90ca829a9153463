"""GR00T's `meta/modality.json`: names for slices of the state and the action."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from robomill.errors import EpisodeError
from robomill.sources.episode import Finding
from robomill.sources.lerobot.metadata import read_json, text_of, whole
from robomill.sources.limits import MOST_COLUMNS, require_at_most
from robomill.sources.reader import Part
from robomill.sources.records import Record

MODALITY_FILE = "meta/modality.json"
SLICED = {"state": "observation.state", "action": "action"}
DESCRIPTIONS = ("task_description", "instruction", "description", "coarse_action")
"""Words in the name of an annotation that holds the task, the surest first."""


class Modality:
    """A dataset without the file has no slices."""

    def __init__(self, root: Path) -> None:
        self.findings: list[Finding] = []
        self._stated: Record = {}
        try:
            if (root / MODALITY_FILE).exists():
                self._stated = read_json(root / MODALITY_FILE)
        except EpisodeError as error:
            self._warn(f"{error} Its slices are left out.")

    def slices(self, columns: dict[str, Part]) -> dict[str, Part]:
        """Further columns, named like `state.left_arm`."""
        parts = {}
        for role, usual in SLICED.items():
            for key, stated in self._section(role).items():
                name = f"{role}.{key}"
                try:
                    if part := _slice(text_of(name), stated, usual, columns):
                        parts[name] = part
                except ValueError as error:
                    self._warn(f"{MODALITY_FILE}: {name!a} is left out, since {error}.")
        return parts

    def description_column(self, names: Collection[str]) -> str | None:
        """The annotation that gives the task, among the columns `names`, if not `task_index`."""
        annotations = {
            f"annotation.{key}": own.get("original_key") if isinstance(own, dict) else None
            for key, own in self._section("annotation").items()
        }
        annotations |= {n: n for n in names if n.startswith("annotation.") and n not in annotations}
        for word in DESCRIPTIONS:
            for key, original in annotations.items():
                if word in key and isinstance(column := original or key, str) and column in names:
                    return None if column == "task_index" else column
        return None

    def _section(self, name: str) -> Record:
        if isinstance(section := self._stated.get(name) or {}, dict):
            require_at_most(f"{MODALITY_FILE}: {name}", len(section), MOST_COLUMNS, "names")
            return section
        self._warn(f"{MODALITY_FILE}: {name} is left out, since it is no JSON object.")
        return {}

    def _warn(self, message: str) -> None:
        self.findings.append(Finding("modality", "warning", message))


def _slice(name: str, stated: Any, usual: str, columns: dict[str, Part]) -> Part | None:
    """None if it is the whole of a column of its own name."""
    if not isinstance(stated, dict):
        raise ValueError("it has no start and end")
    source = text_of(stated.get("original_key")) or usual
    start, end = whole(stated.get("start")), whole(stated.get("end"))
    if source not in columns:
        raise ValueError(f"the dataset has no column {source}")
    width = columns[source].details.get("width")
    if not start < end <= (width or end):
        raise ValueError(f"{start}:{end} is no slice of the {width or 'stored'} values of {source}")
    if name not in columns:
        return Part(details=columns[source].details | {"of": source, "slice": [start, end]})
    if (source, start, end) != (name, 0, width or end):
        raise ValueError("the dataset has another column of that name")
    return None
