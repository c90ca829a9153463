"""What a LeRobot dataset says of a whole episode."""

from functools import lru_cache

from robomill.config.attributes import SPLIT
from robomill.sources.episode import Attribute
from robomill.sources.lerobot.catalogue import Listed
from robomill.sources.lerobot.info import Info
from robomill.sources.lerobot.metadata import NOT_UNICODE
from robomill.sources.records import scalars

SUCCESS = "success"
SUCCESS_COLUMNS = (
    SUCCESS,
    "is_episode_successful",
    "episode_success",
    "is_success",
    "next.success",
    "next.is_success",
)
"""In the episode table or in the rows, the surest first."""
BOOKKEEPING = {"episode_index", "length", "tasks", "task", "task_index", "__index_level_0__"}
BOOKKEEPING |= {"dataset_from_index", "dataset_to_index", "data_chunk_index", "data_file_index"}
BOOKKEEPING_PREFIXES = ("data/", "videos/", "meta/", "stats/")


def listed_attributes(info: Info, episode: Listed) -> dict[str, Attribute]:
    stated = {name: episode.record[name] for name in _less_bookkeeping(tuple(episode.record))}
    found = {n: v for n, v in scalars(stated).items() if not NOT_UNICODE.search(f"{n}{v}")}
    if flags := [bool(found[name]) for name in SUCCESS_COLUMNS if found.get(name) in (0, 1)]:
        found.setdefault(SUCCESS, flags[0])
    # LeRobot calls all episodes `train`, which says nothing.
    sides = [name for name, ids in info.splits.items() if ids and episode.id in ids]
    if len(sides) == 1 and sum(map(bool, info.splits.values())) > 1:
        found.setdefault(SPLIT, sides[0])
    return found


@lru_cache(16)
def _less_bookkeeping(names: tuple[str, ...]) -> list[str]:
    return [n for n in names if n not in BOOKKEEPING and not n.startswith(BOOKKEEPING_PREFIXES)]
