"""Compares what a dataset's metadata counts and names with what is there."""

from collections.abc import Iterable, Mapping

from robomill.errors import some
from robomill.sources.episode import Finding
from robomill.sources.lerobot.info import Info
from robomill.sources.reader import SHARED, Entry


def wrong_totals(info: Info, entries: Mapping[int, Entry], tasks: int) -> list[Finding]:
    lengths = [entry.declared_length for entry in entries.values()]
    counted = {
        "episodes": len(entries),
        "frames": None if None in lengths else sum(filter(None, lengths)),
        "tasks": tasks or None,
        "videos": None if info.video_path.is_shared else len(_videos(entries)),
    }
    wrong = [
        f"total_{noun} is {info.totals[noun]}, not {count}"
        for noun, count in counted.items()
        if count is not None and info.totals.get(noun, count) != count
    ]
    end = max(entries) + 1
    wrong += [
        f"the split {name} ends at {ids.stop}, past the last id {end - 1}"
        for name, ids in info.splits.items()
        if ids and ids.stop > end
    ]
    message = f"In meta/info.json, {some(wrong)}. The listed episodes are read."
    return [Finding("total", "warning", message)] if wrong else []


def unmatched_files(
    info: Info, entries: Mapping[int, Entry], data_files: Iterable[str]
) -> list[Finding]:
    """`data_files` include those of episodes whose metadata makes them unusable."""
    findings = []
    parts = [part for entry in entries.values() for part in entry.parts.values()]
    used = {name for part in parts for name in part.files}.union(data_files)
    if any("lost" in part.details for part in parts):
        used |= info.video_path.files  # any of them may hold the episodes whose place was lost
    if stray := sorted((info.data_path.files | info.video_path.files) - used):
        message = f"No listed episode uses these {len(stray)} files: {some(stray)}."
        findings.append(Finding("stray_files", "warning", f"{message} They are not read."))
    data = {number: entry.parts[SHARED].files[:1] for number, entry in entries.items()}
    if absent := [number for number, file in data.items() if not info.data_path.files >= set(file)]:
        message = (
            f"{len(absent)} of the {len(entries)} episodes have no data file: {some(absent)}. "
            "Download the rest, or choose among the others with dataset.episodes."
        )
        findings.append(Finding("absent_episodes", "warning", message))
    return findings


def _videos(entries: Mapping[int, Entry]) -> set[str]:
    parts = (part for entry in entries.values() for part in entry.parts.values())
    return {name for part in parts if part.details.get("camera") == "video" for name in part.files}
