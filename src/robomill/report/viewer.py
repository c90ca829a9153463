"""Writes the episode viewer of `robomill check --html`, which templates/viewer.js runs.

The page holds the list of episodes and their findings. Each episode's videos and traces are in a
script of its own, since a page that is opened from file:// may load scripts but cannot fetch.
"""

import json
import os
import zlib
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from robomill.config.samples import Streams
from robomill.data.episode import Finding, Place, PlacedFinding
from robomill.data.finding_codes import HOW_TO_WATCH
from robomill.data.io.frame_rates import measure
from robomill.data.io.proxy_video import PROXY_RATE
from robomill.data.reader import SHARED, Listing
from robomill.data.store.staged import AuditedEpisode
from robomill.report.pages import render
from robomill.report.viewer_files import ViewerFiles

AT_THE_LAST_ROW = ("repeated_row", "trimmed_row")
"""The codes of the readers' findings that are always about an episode's last row."""
Json = dict[str, Any]


class EpisodeViewer:
    """Writes each episode's files as the audit yields it, and the page at the end."""

    def __init__(self, files: ViewerFiles, source: str) -> None:
        self.page, self.folder = files.page, files.folder
        self._files = files
        self._source = source
        self._listed: dict[int, Json] = {}

    def add(self, episode: AuditedEpisode, streams: Streams) -> AuditedEpisode:
        """Writes an episode's files, and returns it without its videos, to free their memory."""
        script = self._files.episodes / f"{episode.id}.js"
        script.write_text(f"episodeLoaded({json.dumps(_content(episode, streams))});\n")
        if proxy := next(iter(episode.proxies.values()), None):
            script.with_suffix(".jpg").write_bytes(proxy.poster)
        timings = (measure(video.seconds) for video in episode.videos.values())
        file = episode.files.get(SHARED, "")
        self._listed[episode.id] = {
            "id": str(episode.id),  # JavaScript's numbers lose digits beyond 2**53
            "frames": episode.frames,
            "fps": next((timing.rate for timing in timings if timing), None),
            "tasks": [text for text in dict.fromkeys(episode.row_tasks) if text.strip()],
            "file": "" if file == "." else file,  # a source may be a single file
            "attributes": [
                f"{key}={own}" for key, own in episode.attributes.items() if own != file
            ],
            "hasPoster": proxy is not None,
            "checksum": _checksum(episode),
        }
        return replace(episode, proxies={})

    def publish(
        self,
        listing: Listing,
        streams: Streams,
        channels: Mapping[str, list[str]],
        source_findings: Iterable[Finding],
        findings: Iterable[tuple[int, Finding]],
    ) -> None:
        """Writes the page. `channels` has the names for `action` and `state`, if there are any."""
        found = defaultdict(list)
        for episode, finding in findings:
            found[episode].append(_finding(finding, self._listed[episode]))
        episodes = [
            own | {"fps": listing.rates.get(n) or listing.fps or own["fps"], "findings": found[n]}
            for n, own in self._listed.items()
        ]
        dataset = {
            "source": self._source,
            "folder": quote(os.fsencode(self._files.episodes.relative_to(self.page.parent))),
            "proxyRate": PROXY_RATE,
            "cameras": streams.cameras,
            "channels": channels,
            "episodes": episodes,
        }
        html = render(
            "viewer.html",
            source=self._source,
            name=Path(self._source).absolute().name,
            listing=listing,
            streams=streams,
            findings=list(source_findings),
            dataset=dataset,
        )
        self._files.publish(html)


@contextmanager
def open_viewer(page: Path, source: str) -> Iterator[EpisodeViewer]:
    """Yields a viewer to fill and publish. If that fails, an earlier page stays as it was."""
    with closing(ViewerFiles(page, source)) as files:
        yield EpisodeViewer(files, source)


def _checksum(episode: AuditedEpisode) -> int:
    """Tells a recording from another that takes its id, by its rows or else by its thumbnail."""
    columns = (episode.columns | episode.non_finite).values()
    return zlib.crc32(b"".join(own.tobytes() for own in columns) or episode.thumbnail or b"")


def _content(episode: AuditedEpisode, streams: Streams) -> Json:
    columns = episode.columns | episode.non_finite
    roles = {"state": streams.state, "action": streams.action}
    return {
        "id": str(episode.id),
        "videos": [
            {
                "camera": camera,
                "frames": proxy.frames,
                "aspect": proxy.width / proxy.height,
                "content": b64encode(proxy.content).decode(),
            }
            for camera, proxy in episode.proxies.items()
        ],
        "columns": [
            {"role": role, **_packed(columns[name])}
            for role, name in roles.items()
            if name in columns
        ],
        "texts": _texts(episode),
    }


def _packed(values: NDArray[np.float64]) -> Json:
    """Packs a column channel by channel, as float32 unless that would round it."""
    with np.errstate(over="ignore"):
        single = values.astype("<f4")
    exact = single if np.array_equal(single, values, equal_nan=True) else values.astype("<f8")
    return {"itemSize": exact.itemsize, "content": b64encode(exact.T.tobytes()).decode()}


def _texts(episode: AuditedEpisode) -> list[Json]:
    """Returns a track for the task if it changes, and one for each kind of annotation."""
    tracks: dict[str, list[list[Any]]] = defaultdict(list)
    if len(set(episode.row_tasks)) > 1:
        for text, group in groupby(range(episode.frames), episode.row_tasks.__getitem__):
            rows = list(group)
            tracks["task"].append([rows[0], rows[-1] + 1, text])
    lasting: dict[tuple[str | None, str, str | None], list[Any]] = {}
    for own in episode.annotations:
        text = own.content or " ".join(own.tool_calls)
        span = [own.start, episode.frames if own.persistent else own.start + 1, text]
        if own.persistent:
            kind = (own.style, own.role, own.camera)
            if kind in lasting:
                lasting[kind][1] = own.start
            lasting[kind] = span
        if text and own.start < episode.frames:
            tracks[own.style or own.role].append(span)
    return [{"name": name, "spans": spans} for name, spans in tracks.items()]


def _finding(finding: Finding, episode: Json) -> Json:
    """Returns a finding with its place, and without the words that the page makes needless."""
    message = finding.message.removeprefix(f"Episode {episode['id']}: ")
    message = message.removeprefix(f"{episode['file']}: ").replace(HOW_TO_WATCH, "")
    shown: Json = finding.as_plain() | {"message": message}
    if isinstance(finding, PlacedFinding):
        place = finding.place
    elif finding.code in AT_THE_LAST_ROW:
        place = Place([range(episode["frames"] - 1, episode["frames"])])
    else:
        return shown
    return shown | vars(place) | {"rows": [[rows.start, rows.stop] for rows in place.rows]}
