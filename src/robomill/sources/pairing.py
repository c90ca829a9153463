"""Pairs a video's frames with an episode's rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from robomill.errors import EpisodeError
from robomill.sources.episode import Episode
from robomill.sources.video import VideoFrames, index_video


def own_video(episode: Episode, path: Path, fps: float | None) -> VideoFrames:
    """The frames of a file that holds just this episode."""
    video, seconds = index_video(path)
    steady = fps is not None and keeps_pace(seconds, fps)
    with naming(path):
        doubt = pair(len(seconds), len(episode), may_trim=steady)
    if fps and not steady:
        doubt = f"its clock is not a steady {fps:g} fps; frames were counted"
    if doubt:
        episode.warn("video_pairing", f"{path}: {doubt}.")
    return video.cut(0, len(episode))


@contextmanager
def naming(video: Path) -> Iterator[None]:
    """Makes a sentence about the video of a cause that `pair`, or its like, raises."""
    try:
        yield
    except EpisodeError as error:
        cause = error.message.removeprefix(f"{video}: ").rstrip(".")
        raise EpisodeError(error.code, f"{video}: {cause}.") from None


def pair(frames: int, rows: int, *, may_trim: bool) -> str | None:
    """Raises unless the counts agree, or gives a warning if that took judgement."""
    if frames == rows:
        return None
    # Recorders often stop the camera a moment after the table.
    if may_trim and frames == rows + 1:
        return "the episode has one frame more than rows; the last is left out"
    raise EpisodeError("frame_count", f"it has {frames} frames for the episode's {rows} rows")


def keeps_pace(seconds: NDArray[np.float64], fps: float) -> bool:
    return bool((np.abs((seconds - seconds[0]) * fps - np.arange(len(seconds))) < 0.5).all())
