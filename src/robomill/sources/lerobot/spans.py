"""Which frames of a video file belong to an episode."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from robomill.config.base import section
from robomill.errors import EpisodeError


@section
class Span:
    """An episode's place in a shared video, told twice: by seconds, and by counting frames."""

    start: float
    stop: float
    frames_before: int = 0
    frames_in_file: int = 0
    overlaps: int | None = None
    """Another episode that claims some of the same seconds."""


def place_spans(
    claims: dict[int, tuple[str, float | None, float | None]], lengths: dict[int, int], fps: float
) -> dict[int, Span]:
    """Spans by episode, from each one's (file, start, stop). Without times, they follow by id."""
    by_file: dict[str, list[int]] = defaultdict(list)
    for episode, (file, _, _) in claims.items():
        by_file[file].append(episode)
    spans: dict[int, Span] = {}
    for episodes in by_file.values():
        total = sum(lengths[episode] for episode in episodes)
        before, furthest = 0, None
        for episode in sorted(episodes, key=lambda episode: (claims[episode][1] or 0, episode)):
            _, start, stop = claims[episode]
            start = before / fps if start is None else start
            stop = start + lengths[episode] / fps if stop is None else stop
            span = Span(start=start, stop=stop, frames_before=before, frames_in_file=total)
            if furthest is not None and start < spans[furthest].stop - 0.5 / fps:
                span = replace(span, overlaps=furthest)
                spans[furthest] = replace(spans[furthest], overlaps=episode)
            spans[episode] = span
            if furthest is None or stop > spans[furthest].stop:
                furthest = episode
            before += lengths[episode]
    return spans


def first_frame(
    seconds: NDArray[np.float64], span: Span | None, rows: int, fps: float
) -> tuple[int, str | None]:
    """Where an episode starts among a file's frames, and a warning if that took judgement.

    `seconds` are the times of the file's frames. With no span, the file is the episode's own.
    """
    if span is None:
        return 0, _check_own_file(seconds, rows, fps)
    if span.overlaps is not None:
        raise EpisodeError(
            "video_overlap", f"episode {span.overlaps} claims some of the same frames"
        )
    counts_add_up = len(seconds) == span.frames_in_file
    if counts_add_up and not _keeps_pace(seconds, fps):
        if round((span.stop - span.start) * fps) != rows:
            raise _miscount(round((span.stop - span.start) * fps), rows)
        if span.frames_before + rows > len(seconds):
            raise _miscount(len(seconds) - span.frames_before, rows)
        return span.frames_before, f"its clock is not a steady {fps:g} fps; frames were counted"
    first, stop = np.searchsorted(seconds, np.array([span.start, span.stop]) - 0.5 / fps).tolist()
    if stop - first != rows:
        raise _miscount(stop - first, rows)
    if not _keeps_pace(seconds[:stop], fps):
        raise EpisodeError(
            "video_clock", "frames were lost before this episode ends, so its place is unsure"
        )
    if len(seconds) < span.frames_in_file:
        return first, (
            f"it has {len(seconds)} of the {span.frames_in_file} frames that its episodes claim; "
            "the lost ones are taken to be its last"
        )
    return first, None


def _check_own_file(seconds: NDArray[np.float64], rows: int, fps: float) -> str | None:
    steady = _keeps_pace(seconds, fps)
    if len(seconds) == rows:
        return None if steady else f"its clock is not a steady {fps:g} fps; row i gets frame i"
    # Recorders often stop the camera a moment after the table.
    if steady and len(seconds) == rows + 1:
        return "it has one frame more than the table has rows; the last is left out"
    raise _miscount(len(seconds), rows)


def _keeps_pace(seconds: NDArray[np.float64], fps: float) -> bool:
    return bool((np.abs(seconds * fps - np.arange(len(seconds))) < 0.5).all())


def _miscount(frames: int, rows: int) -> EpisodeError:
    return EpisodeError("frame_count", f"it has {frames} frames for the episode's {rows} rows")
