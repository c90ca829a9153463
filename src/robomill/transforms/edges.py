"""The edge map that a model takes as its control."""

import numpy as np

from robomill.config.data import CannyConfig, FrameSize
from robomill.errors import RobomillError
from robomill.sources.episode import Picture
from robomill.transforms.images import placement, resize

EDGES = "{camera}.edges"
"""The key of a camera's edge maps."""
DARK = 64
MOST_EDGES = 0.6  # of a map's pixels; Canny's lines are thin, and stay far below it


def edges(picture: Picture, config: CannyConfig) -> Picture:
    """White edges on black, of a picture that is at training size."""
    import cv2  # slow to import, and few models need it

    found = cv2.Canny(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), config.low, config.high)
    return np.stack([found] * 3, axis=-1, dtype=np.uint8)


def sized_edges(ready: Picture, size: FrameSize, where: object) -> Picture:
    """A map from elsewhere, black and white and at training size as those of `edges` are."""
    grey = ready.max(axis=-1)
    if (share := (grey > DARK).mean()) > MOST_EDGES:
        raise RobomillError(
            f"{where} is no edge map: {share:.0%} of it is bright. Give white edges on black."
        )
    lines = np.stack([grey > 127] * 3, axis=-1) * np.uint8(255)
    # Shrinking dims a thin line by the scale, and the nearest pixel gets at least half of it.
    dimmed = min(1, *(scale for scale, _ in placement(grey.shape[0], grey.shape[1], size)))
    return (resize(lines, size) >= max(int(127 * dimmed), 1)) * np.uint8(255)
