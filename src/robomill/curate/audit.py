"""Reads an episode whole, so that training never meets one that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from robomill.config.samples import Streams
from robomill.errors import EpisodeError
from robomill.sources.episode import Episode, Finding
from robomill.sources.reader import Entry, Reader
from robomill.sources.video import VideoFrames
from robomill.store.staged import AuditedEpisode


def audit(reader: Reader, entry: Entry, streams: Streams) -> AuditedEpisode:
    audited = AuditedEpisode(entry.id)
    with _noting_errors(audited):
        episode = reader.episode(entry)
        audited.frames = len(episode)
        with _noting_errors(audited):
            audited.row_tasks = episode.row_tasks
        for name in streams.columns:
            with _noting_errors(audited):
                audited.columns[name] = _finite_column(episode, name)
        for name in streams.cameras:
            with _noting_errors(audited):
                frames = episode.camera(name)
                frames.verify(len(episode))
                if isinstance(frames, VideoFrames):
                    audited.videos[name] = frames
        audited.findings += episode.findings
    # The artifact serves every copy of the dataset, so it must not name the place of this one.
    audited.findings = [
        replace(finding, message=finding.message.replace(f"{reader.root}/", ""))
        for finding in audited.findings
    ]
    return audited


def _finite_column(episode: Episode, name: str) -> NDArray[np.float64]:
    values = episode.column(name).astype(np.float64).reshape(len(episode), -1)
    rows, channels = np.nonzero(~np.isfinite(values))
    if rows.size:
        raise EpisodeError(
            "non_finite",
            f"{name} is {values[rows[0], channels[0]]} at row {rows[0]}, channel {channels[0]}.",
        )
    return values


@contextmanager
def _noting_errors(audited: AuditedEpisode) -> Iterator[None]:
    try:
        yield
    except EpisodeError as error:
        audited.findings.append(Finding(error.code, "error", error.message))
