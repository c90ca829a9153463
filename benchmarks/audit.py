"""The audit's CPU time beside that of a plain decode: `python benchmarks/audit.py SOURCE ...`."""

import sys
import time
from collections.abc import Callable
from functools import partial

from robomill.config.samples import Streams
from robomill.curate.audit import audit
from robomill.sources.formats import open_reader
from robomill.sources.reader import Entry, Reader
from robomill.sources.video import VideoFrames

REPEATS = 3


def decode(reader: Reader, cameras: list[str], entry: Entry, *, to_rgb: bool) -> None:
    episode = reader.episode(entry)
    for frames in map(episode.camera, cameras):
        is_bare = isinstance(frames, VideoFrames) and not to_rgb
        for _ in (frames._decode if is_bare else frames.read)(range(len(episode))):
            pass


def seconds(work: Callable[[Entry], object], entries: list[Entry]) -> float:
    start = time.process_time()
    for entry in entries:
        work(entry)
    return time.process_time() - start


def main(source: str) -> None:
    reader = open_reader(source)
    listing = reader.listing()
    action, state = listing.usual_column("action"), listing.usual_column("state")
    streams = Streams(cameras=listing.cameras, action=action, state=state)
    entries = list(listing.entries.values())[:20]
    works = [
        partial(decode, reader, listing.cameras, to_rgb=False),
        partial(decode, reader, listing.cameras, to_rgb=True),
        partial(audit, reader, streams=streams, reading=listing.reading),
    ]
    rounds = [[seconds(work, entries) for work in works] for _ in range(REPEATS)]
    bare, rgb, audited = map(min, zip(*rounds, strict=True))
    print(f"{source}: {audited:.2f} s, {audited / bare:.2f}x bare, {audited / rgb:.2f}x to RGB")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(name)
