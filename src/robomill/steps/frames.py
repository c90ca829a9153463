"""Stores a shard's frames at training size, or their edges."""

from dataclasses import replace

from robomill.artifacts.job import Job
from robomill.config.base import Place
from robomill.config.data import CannyConfig, FrameSize
from robomill.loading.inputs import staged_shard
from robomill.sources.view import viewed
from robomill.store.frames import camera_array
from robomill.store.packed import write_packed
from robomill.store.staged import Staged
from robomill.transforms.edges import edges
from robomill.transforms.images import resize


def run(job: Job) -> None:
    size, canny = job.config("size", FrameSize), job.optional("canny", CannyConfig)
    cameras = job.config("cameras", list[str])
    qualities = job.config("jpeg_qualities", list[int | None])
    usable = Staged(job.inputs("stage")).places
    shard = replace(staged_shard(job.input("stage")), root=job.config("source", Place).path)
    with shard.opened(job) as (reader, entries):
        for view, (camera, quality) in enumerate(zip(cameras, qualities, strict=True)):
            episodes = (
                viewed(reader.episode(entry), shard.reading)
                for entry in entries
                if shard.first_id + entry.id in usable
            )
            pictures = (
                resize(picture, size)
                for episode in episodes
                for picture in episode.camera(camera).read(range(len(episode)))
            )
            if canny:
                pictures = (edges(picture, canny) for picture in pictures)
            shape = (size.height, size.width, 3)
            write_packed(camera_array(job.out, view), pictures, shape, "uint8", quality)
