"""Decodes a video's frames by their exact presentation timestamps, and pairs them with rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from robomill.config.data import Decoder
from robomill.data.episode import SMALL_SIDE, Episode, Frames, Picture
from robomill.data.io import limits
from robomill.data.io.decord import REMEDY, decode_with_decord
from robomill.data.io.display import Display, display_of
from robomill.data.io.ffmpeg import decode_from, lacks_times, opened
from robomill.data.io.probing import guarded
from robomill.utils.errors import EpisodeError
from robomill.utils.worker import progress

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

TWO_WAY_CODED = 3  # FFmpeg's AV_PICTURE_TYPE_B
DECODER_TOLERANCE = 3.0  # mean difference out of 255: FFmpeg versions round colors differently


@dataclass(frozen=True)
class VideoFrames(Frames):
    """The frames of a video file, addressed by timestamp and decoded on demand."""

    path: Path
    stamps: NDArray[np.int64]
    """Each frame's presentation timestamp. They never decrease, and repeat for a held frame."""
    keyframes: NDArray[np.int64]
    """For each frame, the stamp from which decoding has to start."""
    decoder: Decoder = "av"
    tick: float | None = None
    """Seconds per timestamp unit. It is None in older stage artifacts."""

    @property
    def seconds(self) -> NDArray[np.float64]:
        """Each frame's presentation time, in seconds."""
        assert self.tick is not None
        return self.stamps.astype(np.float64) * self.tick

    @property
    def is_video(self) -> bool:
        return True

    def cut(self, first: int, count: int) -> "VideoFrames":
        """Returns the `count` frames from index `first` on, without decoding them."""
        return self.pick(range(first, first + count))

    def pick(self, rows: Sequence[int]) -> "VideoFrames":
        """Returns the frames at the indices `rows`, without decoding them."""
        kept = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)
        return replace(self, stamps=self.stamps[kept], keyframes=self.keyframes[kept])

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        if self.decoder == "av":
            yield from map(np.ascontiguousarray, self._pictures(indices))
            return
        for run in self._runs(indices):
            keyframe, stamps = int(self.keyframes[run[0]]), self.stamps[run].tolist()
            yield from decode_with_decord(self.path, keyframe, stamps)

    def small(self, indices: Sequence[int]) -> Iterator[Picture]:
        """Yields small frames for the audit. decord hides damage, so it is checked against av."""
        if self.decoder == "av":
            yield from self._pictures(indices, SMALL_SIDE)
            return
        usual = replace(self, decoder="av").read(indices)
        both = zip(usual, self.read(indices), self._pictures(indices, SMALL_SIDE), strict=True)
        for index, (expected, found, small) in zip(indices, both, strict=True):
            if found.shape != expected.shape or _distance(found, expected) > DECODER_TOLERANCE:
                raise EpisodeError(
                    "decoder", f"{self.path}: decord gives a wrong frame {index}. {REMEDY}"
                )
            yield small

    def small_and_large(self, indices: Sequence[int], side: int) -> Iterator[tuple[Picture, ...]]:
        """Yields both sizes from av, which is the only decoder that `robomill check` uses."""
        for frame, display in self.decoded(indices):
            yield display.picture(frame, SMALL_SIDE), display.picture(frame, side)

    def _pictures(self, indices: Sequence[int], side: int | None = None) -> Iterator[Picture]:
        return (display.picture(frame, side) for frame, display in self.decoded(indices))

    def _runs(self, indices: Sequence[int]) -> Iterator[list[int]]:
        """Splits the indices into runs that are each decoded after a single seek."""
        run: list[int] = []
        for index in indices:
            if run and index != run[-1] + 1 and self.keyframes[index] > self.stamps[run[-1]]:
                yield run
                run = []
            run.append(index)
        if run:
            yield run

    def decoded(
        self, indices: Sequence[int], *, audited: bool = False
    ) -> Iterator[tuple["VideoFrame", Display]]:
        """Decodes frames with av, and yields each with how it should be shown.

        A frame counts as damaged if one that it may be predicted from is. In an `audited` video,
        frames that the requested ones do not depend on may be skipped.
        """
        with opened(self.path) as (container, stream):
            size, display = None, None
            for run in self._runs(indices):
                keyframe, stamp = int(self.keyframes[run[0]]), int(self.stamps[run[0]])
                wanted = set(self.stamps[run].tolist()) if audited else None
                _, decoded = decode_from(container, stream, keyframe, stamp, wanted)
                if (first := next(decoded, None)) is None:
                    raise self._damaged(run[0])
                display = display or display_of(self.path, stream, first)
                frame, decoded = first, chain([first], decoded)
                for index in run:
                    if index == run[0] or frame.pts != self.stamps[index]:
                        frame = self._frame(decoded, index)
                    size = size or self._checked_size(frame)
                    if size != (frame.width, frame.height):
                        raise EpisodeError(
                            "picture_size",
                            f"{self.path} changes from {size[0]} x {size[1]} to {frame.width} x "
                            f"{frame.height} at frame {index} of the episode.",
                        )
                    yield frame, display
                if display_of(self.path, stream, frame) != display:
                    raise EpisodeError(
                        "video_display",
                        f"{self.path} changes its orientation from frame to frame. Run `ffmpeg "
                        "-noautorotate -i IN OUT.mp4` to give all frames that of the first.",
                    )
                while frame.pict_type == TWO_WAY_CODED and (later := next(decoded, None)):
                    if (frame := later).is_corrupt:
                        raise self._damaged(run[-1])

    def _frame(self, decoded: Iterator["VideoFrame"], index: int) -> "VideoFrame":
        stamp, keyframe = int(self.stamps[index]), int(self.keyframes[index])
        for frame in decoded:
            if frame.pts is None or frame.pts < keyframe:
                continue
            if frame.is_corrupt:
                break
            if frame.pts > stamp:
                self._require_in_order([frame, *islice(decoded, 4)])
                break
            if frame.pts == stamp:
                return frame
        raise self._damaged(index)

    def _require_in_order(self, frames: list["VideoFrame"]) -> None:
        """Raises if timestamps are in decoding order, as when copied from AVI or raw H.264."""
        if (stamps := [frame.pts or 0 for frame in frames]) != sorted(stamps):
            raise EpisodeError(
                "video_clock",
                f"{self.path} has B-frames whose times are out of order. "
                "Run `ffmpeg -r RATE -i IN OUT.mp4`, with its frame rate, to encode it anew.",
            )

    def _checked_size(self, frame: "VideoFrame") -> tuple[int, int]:
        limits.require_sane_picture(self.path, frame.height, frame.width)
        return frame.width, frame.height

    def _damaged(self, index: int) -> EpisodeError:
        message = f"{self.path}: frame {index} of the episode does not decode."
        return EpisodeError("corrupt_video", message)


def _distance(one: Picture, other: Picture) -> float:
    return float((np.maximum(one, other) - np.minimum(one, other)).mean())


def index_video(path: Path) -> tuple[VideoFrames, NDArray[np.float64]]:
    """Indexes all frames of a file, and returns them with their times in seconds.

    Nothing is decoded, except in an AVI file with B-frames.
    """
    with opened(path) as (container, stream):
        if lacks_times(container, stream):
            shown, key_stamps = _stamps_by_decoding(path, container, stream)
        else:
            shown, key_stamps = _stated_stamps(path, container, stream)
        tick = float(stream.time_base or 0)
    stamps, keys = (np.sort(np.array(own, dtype=np.int64)) for own in (shown, key_stamps))
    if not (stamps.size and keys.size and keys[0] <= stamps[0] and np.diff(stamps).all()):
        raise EpisodeError(
            "corrupt_video", f"{path} has no frames, no first keyframe, or two frames at one time."
        )
    keyframes = keys[np.searchsorted(keys, stamps, side="right") - 1]
    video = VideoFrames(path, stamps, keyframes, tick=tick)
    return video, video.seconds


def _stated_stamps(
    path: Path, container: "InputContainer", stream: "VideoStream"
) -> tuple[list[int], list[int]]:
    """Returns the timestamps of the frames that are shown, and those of the keyframes."""
    shown, key_stamps = [], []
    for packet in _packets(path, container, stream):
        if (stamp := packet.pts) is None:
            continue
        if not packet.is_discard:
            shown.append(stamp)
        if packet.is_keyframe:
            key_stamps.append(stamp)
    return shown, key_stamps


def _stamps_by_decoding(
    path: Path, container: "InputContainer", stream: "VideoStream"
) -> tuple[list[int], list[int]]:
    """Replaces `_stated_stamps` if the file `lacks_times`, where only decoding finds keyframes."""
    stamps, seekable, shown = [], set(), []
    for packet in _packets(path, container, stream):
        if packet.dts is not None:
            stamps.append(packet.dts)
            if packet.is_keyframe:
                seekable.add(packet.dts)
        packet.pts = packet.dts  # this traces each frame to its packet
        shown += [frame.pts if frame.key_frame else None for frame in stream.decode(packet)]
    if len(shown) != len(stamps):
        raise EpisodeError(
            "corrupt_video",
            f"{path} lists {len(stamps)} frames, of which {len(shown)} decode.",
        )
    return stamps, [stamp for stamp, own in zip(stamps, shown, strict=True) if own in seekable]


def _packets(
    path: Path, container: "InputContainer", stream: "VideoStream"
) -> Iterator["Packet[VideoStream]"]:
    for count, packet in enumerate(container.demux(stream)):
        progress.advance()
        if count > limits.MOST_ROWS:
            limits.require_at_most(path, count, limits.MOST_ROWS, "frames or more")
        yield packet


def stated_rate(path: Path) -> float | None:
    """Returns the frame rate in the file's header. It is read in a child process, for planning."""
    (rate,) = guarded(_stated_rate, [path], "av")
    if isinstance(rate, EpisodeError):
        raise rate
    return rate


def _stated_rate(path: Path) -> float | None:
    with opened(path) as (_, stream):
        return float(stream.average_rate) if stream.average_rate else None


def own_video(episode: Episode, path: Path, fps: float | None) -> VideoFrames:
    """Returns the frames of a file that holds only this episode, one for each row."""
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
    """Prefixes the video's path to the message of any EpisodeError that is raised inside."""
    try:
        yield
    except EpisodeError as error:
        cause = error.message.removeprefix(f"{video}: ").rstrip(".")
        raise EpisodeError(error.code, f"{video}: {cause}.") from None


def pair(frames: int, rows: int, *, may_trim: bool) -> str | None:
    """Raises unless the counts agree.

    With `may_trim`, one extra frame returns a warning instead.
    """
    if frames == rows:
        return None
    # Recorders often stop the camera a moment after the table.
    if may_trim and frames == rows + 1:
        return "the episode has one frame more than rows; the last is left out"
    raise EpisodeError("frame_count", f"it has {frames} frames for the episode's {rows} rows")


def keeps_pace(seconds: NDArray[np.float64], fps: float) -> bool:
    """Returns whether every frame lies within half a frame of a steady clock at `fps`."""
    return bool((np.abs((seconds - seconds[0]) * fps - np.arange(len(seconds))) < 0.5).all())
