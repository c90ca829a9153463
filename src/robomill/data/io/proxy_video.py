"""Encodes a camera's frames as a small video in which a browser can seek to any frame."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from robomill.data.episode import Picture
from robomill.data.io.display import AREA, BT_601

PROXY_SIDE = 240
"""The most pixels on a proxy's short side."""
LONGEST_SIDE = 1920
PROXY_RATE = 20
"""Frame i of every proxy starts at i / PROXY_RATE seconds, whatever the dataset's frame rate."""
POSTER_SIZE = (160, 120)
LIMITED_RANGE = 1  # AVCOL_RANGE_MPEG
# The viewer seeks to every frame that it shows, so keyframes are close and none is out of order.
X264 = {"preset": "superfast", "tune": "zerolatency", "g": "16"}
CRF, FINE_CRF, FINE_SIDE = "27", "18", 128
"""Frames with at most FINE_SIDE pixels on the short side are shown enlarged, and get FINE_CRF."""


@dataclass(frozen=True)
class ProxyVideo:
    """A camera's frames in one episode, as an H.264 MP4 file."""

    content: bytes
    frames: int
    """The number of frames, which is less than the episode's if one could not be read."""
    width: int
    height: int
    poster: bytes
    """A small JPEG of the middle frame, or of the first if the video ends before that."""


class ProxyEncoder:
    """Builds a `ProxyVideo` in memory from up to `count` frames, which may differ in size."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._frames = 0
        self._file = io.BytesIO()

    def add(self, picture: Picture) -> None:
        """Encodes the next frame."""
        import av  # here, so that training from stored frames runs without it

        if self._frames == 0:
            self._start(*picture.shape[:2])
        if self._frames in (0, self._count // 2):
            self._poster = Image.fromarray(picture)
        frame = self._scaler.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24"),
            self._stream.width,
            self._stream.height,
            "yuv420p",
            dst_colorspace=BT_601,
            dst_color_range=LIMITED_RANGE,
            interpolation=AREA,
            threads=1,
        )
        frame.pts = self._frames
        self._container.mux(self._stream.encode(frame))
        self._frames += 1

    def finish(self) -> ProxyVideo | None:
        """Returns the video, or None if no frame was added."""
        if self._frames == 0:
            return None
        width, height = self._stream.width, self._stream.height
        self._container.mux(self._stream.encode())
        self._container.close()
        self._poster.thumbnail(POSTER_SIZE)
        self._poster.save(poster := io.BytesIO(), "JPEG", quality=70)
        return ProxyVideo(self._file.getvalue(), self._frames, width, height, poster.getvalue())

    def _start(self, height: int, width: int) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        scale = min(1, PROXY_SIDE / min(height, width), LONGEST_SIDE / max(height, width))
        self._scaler = VideoReformatter()
        self._container = av.open(self._file, "w", format="mp4")
        quality = {"crf": FINE_CRF if min(height, width) <= FINE_SIDE else CRF}
        self._stream = self._container.add_stream("libx264", PROXY_RATE, X264 | quality)
        # 4:2:0 needs even sides, and some browsers decode nothing under a macroblock.
        sides = (max(16, 2 * round(side * scale / 2)) for side in (height, width))
        self._stream.height, self._stream.width = sides
        codec = self._stream.codec_context
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", BT_601, LIMITED_RANGE
        codec.thread_count = 1  # the audit has a process for each core
