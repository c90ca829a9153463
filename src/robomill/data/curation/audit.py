"""Reads each episode whole, so that training never meets one that cannot be read.

The audit runs in child processes, where a decoder that hangs or crashes costs only its episode.
"""

import hashlib
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robomill.config.data import Reading
from robomill.config.samples import Streams
from robomill.data.curation.frame_checks import picture_findings
from robomill.data.curation.signal_checks import runs
from robomill.data.curation.thumbnails import CameraSummary
from robomill.data.episode import CALIBRATION_VALUES, Episode, Finding, Place, PlacedFinding
from robomill.data.episode_view import viewed
from robomill.data.finding_codes import in_file
from robomill.data.io.proxy_video import ProxyEncoder
from robomill.data.io.video import VideoFrames
from robomill.data.reader import SHARED, Entry, Reader, require_readable_header
from robomill.data.store.staged import AuditedEpisode
from robomill.utils.errors import EpisodeError, MachineError, format_list
from robomill.utils.isolation import KILLED, Failure, isolated, require_spare_resources

POSE_TOLERANCE = 1e-2  # poses are often written with three decimals


def audit(
    reader: Reader, entry: Entry, streams: Streams, reading: Reading, *, proxies: bool = False
) -> AuditedEpisode:
    """Reads an episode's columns and frames, and records each EpisodeError as a finding.

    With `proxies`, the frames that it decodes are also encoded as small videos.
    """
    audited = AuditedEpisode(entry.id, files=files_to_name(entry, streams))
    with _noting_errors(audited):
        episode = viewed(reader.episode(entry), reading)
        audited.frames = len(episode)
        audited.attributes = episode.attributes
        with _noting_errors(audited):
            audited.row_tasks = episode.row_tasks
        audited.annotations = episode.annotations
        for name in streams.columns:
            with _noting_errors(audited):
                _read_column(episode, name, streams, audited)
        for name in streams.calibrations:
            with _noting_errors(audited):
                audited.columns[name] = _calibration(episode, name)
        cameras = _watch(episode, streams.all_cameras, audited, proxies=proxies)
        audited.findings += episode.findings
        _judge_content(audited, cameras, streams)
    if not audited.usable:
        for name in dict.fromkeys(entry.files):
            require_readable_header(reader.root / name)
    # The artifact serves every copy of the dataset, so it must not name the path of this one.
    audited.findings = [
        replace(finding, message=finding.message.replace(f"{reader.root}/", ""))
        for finding in audited.findings
    ]
    return audited


def files_to_name(entry: Entry, streams: Streams) -> dict[str, str]:
    """Returns the file that findings name for each camera, and under SHARED for the rows."""

    def first(*parts: str) -> str:
        lists = (entry.parts[name].files for name in (*parts, *entry.parts) if name in entry.parts)
        return next((files[0] for files in lists if files), "")

    cameras = {camera: first(camera, SHARED) for camera in streams.all_cameras}
    return {SHARED: first(*streams.columns, SHARED), **cameras}


def _watch(
    episode: Episode, cameras: list[str], audited: AuditedEpisode, *, proxies: bool
) -> dict[str, CameraSummary]:
    """Reads every camera, and returns summaries of the cameras that were read to the end."""
    whole = {}
    for name in cameras:
        with _noting_errors(audited):
            encoder = ProxyEncoder(len(episode)) if proxies else None
            footage = CameraSummary(episode.camera(name), len(episode), encoder)
            try:
                footage.watch()
            except EpisodeError as error:
                if not (unread := range(footage.frames_read, len(episode))):
                    raise
                place = Place([unread], name)
                audited.findings.append(PlacedFinding(error.code, "error", error.message, place))
                continue
            finally:
                audited.thumbnail = audited.thumbnail or footage.thumbnail()
                if encoder and (proxy := encoder.finish()):
                    audited.proxies[name] = proxy
            whole[name] = footage
            if isinstance(footage.frames, VideoFrames):
                audited.videos[name] = footage.frames
    return whole


def _judge_content(
    audited: AuditedEpisode, cameras: dict[str, CameraSummary], streams: Streams
) -> None:
    names = (streams.state, streams.action)
    columns = [audited.columns[name] for name in names if name in audited.columns]
    for camera, finding in picture_findings(cameras, columns):
        message = in_file(audited.files[camera], finding.message)
        audited.findings.append(replace(finding, message=message))
    for camera, footage in cameras.items():
        if signature := footage.signature():
            audited.signatures[camera] = signature
    if any(np.ptp(values, axis=0).any() for values in columns):
        audited.signatures[SHARED] = hashlib.sha256(np.hstack(columns).tobytes()).digest()


def _read_column(episode: Episode, name: str, streams: Streams, audited: AuditedEpisode) -> None:
    """Adds the action or the state to `audited`, or a finding if it is not finite."""
    values = _numbers(episode, name)
    if (message := _non_finite(name, values)) is None:
        audited.columns[name] = values
        return
    is_bad, role = ~np.isfinite(values), "action" if name == streams.action else "state"
    channels = np.flatnonzero(is_bad.any(axis=0)).tolist()
    place = Place(runs(np.any(is_bad, axis=1)), role=role, channels=channels)
    audited.findings.append(PlacedFinding("non_finite", "error", message, place))
    audited.non_finite[name] = values


def _numbers(episode: Episode, name: str) -> NDArray[np.float64]:
    return episode.column(name).astype(np.float64).reshape(len(episode), -1)


def _non_finite(name: str, values: NDArray[np.float64]) -> str | None:
    """Describes the first value that is NaN or infinite, if there is one."""
    rows, channels = np.nonzero(~np.isfinite(values))
    if not rows.size:
        return None
    return f"{name} is {values[rows[0], channels[0]]} at row {rows[0]}, channel {channels[0]}."


def _calibration(episode: Episode, name: str) -> NDArray[np.float64]:
    values = _numbers(episode, name)
    if message := _non_finite(name, values):
        raise EpisodeError("non_finite", message)
    if (channels := values.shape[1]) != CALIBRATION_VALUES:
        message = f"{name} has {channels} channels, not {CALIBRATION_VALUES}."
        raise EpisodeError("calibration", message)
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


def audit_all(
    reader: Reader,
    entries: Sequence[Entry],
    streams: Streams,
    reading: Reading,
    workers: int,
    *,
    proxies: bool = False,
) -> Generator[AuditedEpisode]:
    """Audits the episodes in child processes, and yields them in the order of `entries`."""
    for library in ("av", "pandas"):  # once, and not in each child. pyarrow imports the second.
        import_module(library)
    auditor = _Auditor(type(reader), reader.root, streams, reading, proxies)
    with closing(isolated(auditor, entries, workers)) as outcomes:
        for entry, outcome in zip(entries, outcomes, strict=True):
            yield _lost(reader.root, entry, outcome) if isinstance(outcome, Failure) else outcome


@dataclass
class _Auditor:
    kind: type[Reader]
    root: Path
    streams: Streams
    reading: Reading
    proxies: bool

    @cached_property
    def _reader(self) -> Reader:
        """Each process has its own, so that none shares an open file."""
        return self.kind(self.root)

    def __call__(self, entry: Entry) -> AuditedEpisode:
        audited = audit(self._reader, entry, self.streams, self.reading, proxies=self.proxies)
        if audited.usable:
            return audited
        # A library may have hidden the real cause, so an error must repeat on a healthy machine.
        require_spare_resources(f"Episode {entry.id} of {self.root}")
        del self._reader
        return audit(self._reader, entry, self.streams, self.reading, proxies=self.proxies)


def _lost(root: Path, entry: Entry, failure: Failure) -> AuditedEpisode:
    files = [os.path.relpath(failure.file, root)] if failure.file else dict.fromkeys(entry.files)
    where = format_list(files) if files else f"Episode {entry.id}"
    if failure.code == KILLED:  # not a fault of the data, so it must not go on record as one
        raise MachineError(
            f"While it read episode {entry.id} of {root} ({where}), the reader {failure.what}. "
            "The usual causes are a lack of memory and a file system that hangs, so nothing was "
            "recorded against the episode. Run the same command again, with more memory if need "
            "be. If only this episode keeps failing, leave it out of its source's `episodes`."
        )
    message = f"{where}: the reader {failure.what}, in two tries. Copy or encode the file again."
    return AuditedEpisode(entry.id, findings=[Finding(failure.code, "error", message)])
