"""Finds the episodes that repeat an earlier one's rows or video, within and across sources."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from robomill.curate.footage import ALIKE_WITHIN, DIGEST_BYTES, SAMPLES, difference, same_footage
from robomill.sources.episode import Finding
from robomill.sources.reader import SHARED
from robomill.store.staged import Staged

DUPLICATE_CODES = ("duplicate_episode", "duplicate_video", "duplicate_rows")
SEARCHED_CELLS = 12
SEARCH_RADIUS = 48  # grey levels
APART = 4  # times as far from a copy as its original, and no nearer, lies another recording
NEIGHBOURS = 8
SCRIPTED_SHARE = 0.75
Stream = tuple[int, str]
"""An episode, and a camera or SHARED for its rows."""


@dataclass
class Duplicates:
    originals: dict[int, int] = field(default_factory=dict)
    """For each episode that repeats something, the first of those that it is tied to."""
    wholes: dict[int, int] = field(default_factory=dict)
    """For each that repeats all of one episode, that episode."""
    findings: list[tuple[int, str, Finding]] = field(default_factory=list)
    """Each with its episode and stream."""


def find_duplicates(staged: Staged) -> Duplicates:
    """An episode points only to lower ids, so one that is appended changes nothing before it."""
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
    """For each stream of each episode, the first one with its content, which may be itself."""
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
    """Each episode's, but not those of a script that nearly all of a source follows."""
    telling: dict[int, Stream] = {}
    for episodes in staged.by_source(staged.places).values():
        rows = {e: firsts[e, SHARED] for e in episodes if (e, SHARED) in firsts}
        counts, most = Counter(rows.values()), max(2, SCRIPTED_SHARE * len(episodes))
        telling |= {episode: own for episode, own in rows.items() if counts[own] <= most}
    return telling


def _encoded_anew(
    signatures: Sequence[bytes], rows: Sequence[Stream | None]
) -> Iterator[tuple[int, int]]:
    """The rising places of those that match an earlier one, each with the place of that.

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
