"""Reads an episode whole, so that training never meets one that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robomill.config.samples import Streams
from robomill.errors import EpisodeError
from robomill.sources.episode import Episode, Finding
from robomill.sources.reader import Entry, Reader
from robomill.sources.video import VideoFrames
from robomill.store.staged import AuditedEpisode

POSE_TOLERANCE = 1e-2  # poses are often written with three decimals


def audit(reader: Reader, entry: Entry, streams: Streams) -> AuditedEpisode:
    audited = AuditedEpisode(entry.id)
    with _noting_errors(audited):
        episode = reader.episode(entry)
        audited.frames = len(episode)
        audited.attributes = episode.attributes
        with _noting_errors(audited):
            audited.row_tasks = episode.row_tasks
        audited.annotations = episode.annotations
        for name in streams.columns:
            with _noting_errors(audited):
                audited.columns[name] = _finite_column(episode, name)
        for name in streams.calibrations:
            with _noting_errors(audited):
                audited.columns[name] = _calibration(episode, name)
        for name in streams.all_cameras:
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


def _calibration(episode: Episode, name: str) -> NDArray[np.float64]:
    values = _finite_column(episode, name)
    if values.shape[1] != 27:
        raise EpisodeError("calibration", f"{name} has {values.shape[1]} channels, not 27.")
    intrinsics, poses = values[:, 2:11].reshape(-1, 3, 3), values[:, 11:].reshape(-1, 4, 4)
    rotations = poses[:, :3, :3]
    checks = {
        "the picture has no size": (values[:, :2] >= 1).all(axis=1),
        "the intrinsics are not a camera's, by rows": _near(intrinsics[:, 2], [0, 0, 1])
        & (np.linalg.det(intrinsics) > 0),
        "the pose is not a rotation and a shift, by rows": _near(poses[:, 3], [0, 0, 0, 1])
        & _near(rotations @ rotations.mT, np.eye(3))
        & (np.linalg.det(rotations) > 0),
    }
    for fault, is_right in checks.items():
        if not is_right.all():
            raise EpisodeError("calibration", f"{name} at row {is_right.argmin()}: {fault}.")
    return values


def _near(rows: NDArray[np.float64], expected: ArrayLike) -> NDArray[np.bool_]:
    return np.abs(rows - np.asarray(expected)).reshape(len(rows), -1).max(axis=1) < POSE_TOLERANCE


@contextmanager
def _noting_errors(audited: AuditedEpisode) -> Iterator[None]:
    try:
        yield
    except EpisodeError as error:
        audited.findings.append(Finding(error.code, "error", error.message))
