"""Writes clips side by side as one video that browsers play."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

PANEL_WIDTH = 256  # px; smaller frames are enlarged by a whole factor, so pixels stay sharp
BORDER = 4  # px
GIVEN_COLOUR = (240, 150, 20)
BACKGROUND = (40, 40, 40)
MIN_SECONDS = 2


def write_comparison(
    path: Path, panels: Sequence[NDArray[np.uint8]], given: int, fps: float | None
) -> None:
    """`panels` are (V, T, H, W, 3). Given frames get a coloured border; short clips are slowed."""
    grid = np.concatenate([_framed(panel, given) for panel in panels], axis=3)
    video = np.concatenate(list(grid), axis=1)
    _, height, width, _ = video.shape
    video = np.pad(video, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)])  # for 4:2:0
    slowest = len(video) / MIN_SECONDS
    rate = Fraction(min(fps or slowest, slowest)).limit_denominator(1000)
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "14"})
        stream.height, stream.width = video.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for picture in video:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def _framed(panel: NDArray[np.uint8], given: int) -> NDArray[np.uint8]:
    factor = max(PANEL_WIDTH // panel.shape[3], 1)
    large = panel.repeat(factor, axis=2).repeat(factor, axis=3)
    views, frames, height, width, _ = large.shape
    framed = np.empty((views, frames, height + 2 * BORDER, width + 2 * BORDER, 3), np.uint8)
    framed[:, :given], framed[:, given:] = GIVEN_COLOUR, BACKGROUND
    framed[:, :, BORDER:-BORDER, BORDER:-BORDER] = large
    return framed
