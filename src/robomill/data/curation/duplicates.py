"""Finds episodes that repeat all or part of another, within and across sources.

An episode's sketch is the lowest hashes of its runs of consecutive actions. All runs of an excerpt
are runs of the whole too, so each of its hashes is in the whole's sketch or above its largest hash.
"""

import hashlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from robomill.data.curation.thumbnails import (
    ALIKE_WITHIN,
    DIGEST_BYTES,
    SAMPLES,
    difference,
    same_footage,
)
from robomill.data.episode import Finding
from robomill.data.reader import SHARED
from robomill.data.store.staged import Staged

DUPLICATE_CODES = ("duplicate_episode", "duplicate_video", "duplicate_rows", "duplicate_actions")
SEARCHED_CELLS = 12
SEARCH_RADIUS = 48  # gray levels
APART = 4  # any other recording must be this many times farther from a copy than its original
NEIGHBOURS = 8
REPLAY_TOLERANCE = 0.05
"""How far a replay's state is from its original's, on average, as a share of their motion."""
Stream = tuple[int, str]
"""An episode, and a camera or SHARED for its rows."""
RUN_ROWS = 12
FEWEST_CHANGES = 4
"""Actions that change less often, such as a gripper's alone, can be equal by chance."""
SKETCH_SIZE = 32
FEWEST_MATCHES = 6
SCRIPTED_SHARE = 0.75
"""Content that a larger share of the episodes have in common is a script, not a copy."""
MOST_OWNERS = 8
"""A run that more episodes than this share is a routine, such as the move to a home pose."""


@dataclass
class Duplicates:
    """The copies and replays that were found among the staged episodes."""

    originals: dict[int, int] = field(default_factory=dict)
    """Maps each episode that repeats a stream to the first episode of its group."""
    wholes: dict[int, int] = field(default_factory=dict)
    """Maps each complete copy to the episode that it copies."""
    findings: list[tuple[int, str, Finding]] = field(default_factory=list)
    """The warnings, as (episode, stream, finding)."""
    replays: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of an episode and an earlier one whose actions it repeats."""
    keys: dict[int, list[int]] = field(default_factory=dict)
    """The hashes of each episode's actions, by which replays were found."""
    sketches: dict[int, list[int]] = field(default_factory=dict)
    """The sketch of each episode that has keys, by which excerpts were found."""


def find_duplicates(staged: Staged, action: str | None, state: str | None) -> Duplicates:
    """Finds copies and replays. An episode points only to lower ids."""
    found = _find_copies(staged)
    copies = {episode for episode, stream, _ in found.findings if stream == SHARED}
    firsts: dict[int, int] = {}
    found.keys = action_keys(staged, action, state)
    found.sketches = action_sketches(staged, action, found.keys)
    overlapping = _overlapping(found.sketches)
    for episode, keys in sorted(found.keys.items()):
        same = {firsts.setdefault(key, episode) for key in keys} - {episode}
        originals = sorted(same) + sorted(overlapping[episode] - same)
        found.replays += [(episode, original) for original in originals]
        if originals and episode not in copies:
            extent = "" if same else " in all of the shorter one"
            message = f"It replays episode {originals[0]}: their actions are the same{extent}."
            finding = Finding("duplicate_actions", "warning", message)
            found.findings.append((episode, SHARED, finding))
    return found


def with_replays(
    originals: Mapping[int, int], replays: Iterable[tuple[int, int]]
) -> dict[int, int]:
    """Merges the groups that a replay connects. Returns the first episode of each one's group."""
    earlier = dict(originals)

    def first(episode: int) -> int:
        while earlier.get(episode, episode) != episode:
            episode = earlier[episode]
        return episode

    for pair in replays:
        low, high = sorted(map(first, pair))
        earlier[high] = low
    return {episode: first(episode) for episode in earlier}


def content_key(*parts: bytes) -> int:
    """Hashes bytes to a number that fits an int64."""
    return int.from_bytes(hashlib.sha256(b"\0".join(parts)).digest()[:8], signed=True)


def action_keys(staged: Staged, action: str | None, state: str | None) -> dict[int, list[int]]:
    """Hashes each episode's actions, so that an episode shares a key with its replays.

    A replay may be stored as float32, and may lack the first or the last row. Where nearly all of a
    source follows one script from different states, those episodes get no keys.
    """
    keys: dict[int, list[int]] = {}
    for episode, values in staged.each_column(action, staged.places) if action else ():
        rows = values.astype(np.float32) + np.float32(0)  # which turns -0.0 into 0.0
        changes = (rows[1:] != rows[:-1]).any(axis=1)
        parts = [(rows, changes), (rows[:-1], changes[:-1]), (rows[1:], changes[1:])]
        if own := [content_key(p.tobytes()) for p, c in parts if c.sum() >= FEWEST_CHANGES]:
            keys[episode] = own
    for episodes in staged.by_source(staged.places).values():
        counts = Counter(keys[episode][0] for episode in episodes if episode in keys)
        for key, count in counts.most_common(1):
            if count > max(2, SCRIPTED_SHARE * len(episodes)):
                takes = [e for e in episodes if e in keys and keys[e][0] == key]
                if not (state and _move_alike(staged.each_column(state, takes))):
                    for episode in takes:
                        del keys[episode]
    return keys


def action_sketches(
    staged: Staged, action: str | None, episodes: Iterable[int]
) -> dict[int, list[int]]:
    """Returns the sketch of each episode's actions, by which an excerpt of them is known."""
    columns = staged.each_column(action, episodes) if action else ()
    return {episode: sketch(values) for episode, values in columns}


def _overlapping(sketches: Mapping[int, list[int]]) -> defaultdict[int, set[int]]:
    """Returns, for each episode, earlier ones that contain it or that it contains."""
    episodes, earlier = sorted(sketches), defaultdict[int, set[int]](set)
    for parts, wholes in excerpt_pairs([sketches[episode] for episode in episodes], len(episodes)):
        first, *later = sorted({episodes[place] for place in parts + wholes})
        for episode in later:
            earlier[episode].add(first)
    return earlier


def _move_alike(states: Iterator[tuple[int, NDArray[np.float64]]]) -> bool:
    _, first = next(states)
    limit = REPLAY_TOLERANCE * np.ptp(first, axis=0).mean()
    return all(own.shape == first.shape and abs(own - first).mean() <= limit for _, own in states)


def copied_videos(originals: Sequence[bytes], others: Sequence[bytes]) -> set[bytes]:
    """Returns the signatures of `others` whose video is one of `originals`, encoded again."""
    known, signatures = set(originals), list(dict.fromkeys([*originals, *others]))
    copies = known.intersection(others)
    for later, earlier in _encoded_anew(signatures, [None] * len(signatures)):
        if signatures[earlier] in known or signatures[earlier] in copies:
            copies.add(signatures[later])
    return copies


def _find_copies(staged: Staged) -> Duplicates:
    found, wholes = Duplicates(), dict[frozenset[Stream], int]()
    for episode, firsts in sorted(_first_showings(staged).items()):
        whole = wholes.setdefault(frozenset(firsts.values()), episode)
        repeated = {stream: first for stream, first in firsts.items() if first[0] < episode}
        if not repeated:
            continue
        found.originals[episode] = min(found.originals.get(e, e) for e, _ in repeated.values())
        if whole < episode:
            found.wholes[episode] = whole
            finding = Finding("duplicate_episode", "warning", f"It is a copy of episode {whole}.")
            found.findings.append((episode, SHARED, finding))
            continue
        for stream, (other, camera) in repeated.items():
            if stream == SHARED:
                finding = Finding("duplicate_rows", "warning", f"Its rows are episode {other}'s.")
            else:
                whose = f"episode {other}" if camera == stream else f"{camera} in episode {other}"
                message = f"{stream} shows the same video as {whose}."
                finding = Finding("duplicate_video", "warning", message)
            found.findings.append((episode, stream, finding))
    return found


def _first_showings(staged: Staged) -> dict[int, dict[str, Stream]]:
    """Maps each episode's streams to the first stream with that content, which may be itself."""
    exact: dict[tuple[int, bytes], Stream] = {}
    firsts: dict[Stream, Stream] = {}
    videos: dict[int, list[tuple[Stream, bytes]]] = defaultdict(list)
    for episode, name, signature in sorted(staged.signatures()):
        stream, length = (episode, name), staged.frames[episode]
        firsts[stream] = exact.setdefault((length, signature), stream)
        if name != SHARED and firsts[stream] == stream:
            videos[length].append((stream, signature))
    telling = _telling_rows(staged, firsts)
    for alike in videos.values():
        rows = [telling.get(episode) for (episode, _), _ in alike]
        for later, earlier in _encoded_anew([signature for _, signature in alike], rows):
            firsts[alike[later][0]] = firsts[alike[earlier][0]]
    by_episode: dict[int, dict[str, Stream]] = defaultdict(dict)
    for (episode, name), first in firsts.items():
        by_episode[episode][name] = firsts[first]
    return by_episode


def _telling_rows(staged: Staged, firsts: Mapping[Stream, Stream]) -> dict[int, Stream]:
    """Maps each episode to the first with its rows, unless most of its source has those rows."""
    telling: dict[int, Stream] = {}
    for episodes in staged.by_source(staged.places).values():
        rows = {e: firsts[e, SHARED] for e in episodes if (e, SHARED) in firsts}
        counts, most = Counter(rows.values()), max(2, SCRIPTED_SHARE * len(episodes))
        telling |= {episode: own for episode, own in rows.items() if counts[own] <= most}
    return telling


def _encoded_anew(
    signatures: Sequence[bytes], rows: Sequence[Stream | None]
) -> Iterator[tuple[int, int]]:
    """Yields (index, earlier index) for each video that re-encodes an earlier one, in order.

    The cells miss small differences, so a match counts only if the rows match too, or the pair
    stands apart from all videos with other rows. Takes of one scripted motion do not.
    """
    if len(signatures) < 2:
        return
    from scipy.spatial import KDTree

    cells = np.frombuffer(b"".join(signatures), np.uint8).reshape(len(signatures), -1)
    cells = cells[:, DIGEST_BYTES:]
    spread = cells[:: max(1, len(cells) // 1000)].std(axis=0)
    points = cells[:, np.argsort(spread)[-SEARCHED_CELLS:]]
    search = partial(KDTree(points).query, p=np.inf)
    # A wide search visits much of the tree, so it is made only where a narrow one finds another.
    gaps, _ = search(points, 2, distance_upper_bound=ALIKE_WITHIN)
    suspects = np.flatnonzero(np.isfinite(gaps[:, 1]))
    _, nearest = search(points[suspects], NEIGHBOURS, distance_upper_bound=SEARCH_RADIUS)
    videos = cells.reshape(len(cells), SAMPLES, -1)

    def is_copy(place: int, original: int, neighbours: list[int]) -> bool:
        if not same_footage(videos[original], videos[place]):
            return False
        if rows[place] and rows[place] == rows[original]:
            return True
        limit = APART * (int(difference(videos[original], videos[place]).max()) + 2)
        own = {rows[place], rows[original]} - {None}
        others = (i for i in neighbours if i not in (place, original) and rows[i] not in own)
        return all(difference(videos[i], videos[place]).max() > limit for i in others)

    for place, found in zip(suspects.tolist(), np.sort(nearest).tolist(), strict=True):
        neighbours = [i for i in found if i < len(videos)]
        neighbours.sort(key=lambda i: rows[i] != rows[place])
        matches = (i for i in neighbours if i < place and is_copy(place, i, neighbours))
        if (earlier := next(matches, None)) is not None:
            yield place, earlier


def sketch(actions: NDArray[np.float64]) -> list[int]:
    """Returns the lowest hashes of an episode's runs, sorted. Checkpoints store them."""
    if len(actions) < RUN_ROWS:
        return []
    rows = _hashed((actions.astype(np.float32) + np.float32(0)).view(np.uint32))  # with no -0.0
    runs = sliding_window_view(rows, RUN_ROWS)
    moving = runs[(runs[:, 1:] != runs[:, :-1]).sum(axis=1) >= FEWEST_CHANGES]
    return list(map(int, np.unique(_hashed(moving) >> np.uint64(32))[:SKETCH_SIZE]))


def excerpt_pairs(
    sketches: Sequence[Sequence[int]], episodes: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the indices of an excerpt's sketches, with those of an episode that contains it.

    Equal sketches come in one list, which is also paired with itself. `episodes` is how many
    there are in all, since the caller may leave out those that cannot match.
    """
    places: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for place, own in enumerate(sketches):
        if len(own) >= FEWEST_MATCHES:
            places[tuple(own)].append(place)
    distinct, owners = list(places), defaultdict(list)
    for number, hashes in enumerate(distinct):
        for value in hashes:
            owners[value].append(number)
    most = min(MOST_OWNERS, max(2, SCRIPTED_SHARE * episodes))
    for part in distinct:
        rare = [value for value in part if len(owners[value]) <= most]
        if len(rare) < max(FEWEST_MATCHES, len(part) / 2):
            continue
        for whole in (distinct[number] for number in owners[rare[0]]):
            comparable = rare[: bisect_right(rare, whole[-1])]
            if len(comparable) >= FEWEST_MATCHES and set(comparable).issubset(whole):
                yield places[part], places[whole]


def _hashed(rows: NDArray[np.uint32] | NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hashes each row of numbers. It is the same on every machine and in every release."""
    places = _mixed(np.arange(1, rows.shape[1] + 1, dtype=np.uint64))
    return _mixed(_mixed(rows.astype(np.uint64) + places).sum(axis=1, dtype=np.uint64))


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Applies the finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
