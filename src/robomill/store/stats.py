"""The statistics of the episodes that are kept for training."""

from pathlib import Path

from robomill.artifacts.damage import DamagedError
from robomill.config.base import parse, plain
from robomill.config.data import MAIN
from robomill.config.model import ChannelStats
from robomill.files import read_json, write_json

ABSOLUTE = ".absolute"
"""Ends the name of a state's statistics, where its own holds those of the actions."""


def write_stats(folder: Path, source: str, stats: dict[str, ChannelStats]) -> None:
    write_json(_file(folder, source), plain(stats))


def read_stats(folder: Path, source: str = MAIN) -> dict[str, ChannelStats]:
    """By the name that a column is staged under."""
    return parse(dict[str, ChannelStats], read_json(_file(folder, source)))


def column_stats(folder: Path, source: str, *names: str) -> ChannelStats:
    """Those under the first of the names that has any."""
    stats = read_stats(folder, source)
    if found := [stats[name] for name in names if name in stats]:
        return found[0]
    path = _file(folder, source)
    raise DamagedError(f"{path} has no statistics of {names[-1]}.", path)


def _file(folder: Path, source: str) -> Path:
    return folder / ("stats.json" if source == MAIN else f"stats-{source}.json")
