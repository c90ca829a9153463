"""Writes pictures as an MP4 that browsers play."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from PIL import Image

USUAL_FPS = 10


def video_rate(fps: float | None) -> Fraction:
    return Fraction(fps or USUAL_FPS).limit_denominator(1001)


def write_video(path: Path, pictures: Iterator[Image.Image], rate: Fraction) -> None:
    import av  # here, so that a training that writes no video runs without it

    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "14"})
        stream.codec_context.thread_count = 2  # the loaders need the other cores
        stream.pix_fmt = "yuv420p"
        for number, picture in enumerate(pictures):
            if not number:
                stream.width, stream.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
