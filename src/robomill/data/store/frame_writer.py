"""Resizes and stores the frames of a shard, in processes that a crashing decoder cannot harm."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from robomill.config.data import CannyConfig, FrameSize, Reading
from robomill.data.episode import Frames
from robomill.data.episode_view import viewed
from robomill.data.io.video import VideoFrames
from robomill.data.reader import Entry, Reader
from robomill.data.store.frames import camera_array
from robomill.data.store.packed import PackedPart, as_exact, join_parts, write_part
from robomill.data.store.staged import Staged
from robomill.data.transforms.images import edges, resize
from robomill.data.transforms.video_frames import sized_jpegs
from robomill.utils.errors import RobomillError
from robomill.utils.isolation import Failure, isolated
from robomill.utils.worker import progress


class _Take(NamedTuple):
    """One camera in one episode."""

    entry: Entry
    rows: int
    camera: str
    video: VideoFrames | None
    """As staged, which spares a second look at the episode's tables and at its file's packets."""
    jpeg_quality: int | None
    part: Path


@dataclass
class FrameWriter:
    """Writes an array for each camera, with its frames at one size, or with their edges."""

    kind: type[Reader]
    root: Path
    reading: Reading
    size: FrameSize
    canny: CannyConfig | None

    def write(
        self,
        out: Path,
        staged: Staged,
        entries: dict[int, Entry],
        cameras: list[str],
        qualities: list[int | None],
        workers: int,
    ) -> None:
        """Stores the staged ones of `entries`. A camera without a JPEG quality is lossless."""
        videos = staged.videos(0, self.root)
        usable = {n: entry for n, entry in entries.items() if n in staged.places}
        takes = [
            _Take(entry, staged.frames[n], camera, videos.get((n, camera)), quality, part)
            for view, (camera, quality) in enumerate(zip(cameras, qualities, strict=True))
            for n, entry in usable.items()
            for part in [out / f"part-{view}-{n}"]
        ]
        import_module("av" if videos else "pandas")  # once, and not in each child
        with closing(isolated(self, takes, workers)) as outcomes:
            parts, shape = _parts(takes, outcomes), (self.size.height, self.size.width, 3)
            for view, quality in enumerate(qualities):
                own, folder = islice(parts, len(usable)), camera_array(out, view)
                join_parts(folder, own, shape, is_jpeg=quality is not None)

    @cached_property
    def _reader(self) -> Reader:
        """Each process has its own, so that none shares an open file."""
        return self.kind(self.root)

    def __call__(self, take: _Take) -> PackedPart:
        return write_part(take.part, self._items(take), is_jpeg=take.jpeg_quality is not None)

    def _items(self, take: _Take) -> Iterator[bytes]:
        frames, rows = take.video or self._open(take), range(take.rows)
        for item in encoded_frames(frames, rows, self.size, take.jpeg_quality, self.canny):
            progress.advance()
            yield item

    def _open(self, take: _Take) -> Frames:
        return viewed(self._reader.episode(take.entry), self.reading).camera(take.camera)


def encoded_frames(
    frames: Frames,
    rows: Sequence[int],
    size: FrameSize,
    jpeg_quality: int | None,
    canny: CannyConfig | None,
) -> Iterator[bytes]:
    """Yields some of a camera's frames as they are stored."""
    if jpeg_quality is not None:
        return sized_jpegs(frames, rows, size, jpeg_quality)
    # To the bit what an exported model makes of the same pictures.
    pictures = (resize(picture, size) for picture in frames.read(rows))
    return (as_exact(edges(own, canny) if canny else own) for own in pictures)


def _parts(takes: list[_Take], outcomes: Iterable[PackedPart | Failure]) -> Iterator[PackedPart]:
    for take, outcome in zip(takes, outcomes, strict=True):
        if isinstance(outcome, Failure):
            raise RobomillError(
                f"While it read {take.camera} of episode {take.entry.id}, which had passed the "
                f"audit, the reader {outcome.what}. Check the job's memory, and run it again."
            )
        yield outcome
