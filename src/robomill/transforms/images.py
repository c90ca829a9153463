"""Brings a picture to training size."""

import numpy as np
from PIL import Image, ImageOps

from robomill.config.data import FrameSize
from robomill.sources.episode import Picture

FILTER = Image.Resampling.BILINEAR  # Pillow widens it when shrinking, so it does not alias


def resize(picture: Picture, config: FrameSize) -> Picture:
    if picture.shape[:2] == (config.height, config.width):
        return picture
    image, size = Image.fromarray(picture), (config.width, config.height)
    match config.fit:
        case "stretch":
            return np.asarray(image.resize(size, FILTER))
        case "crop":
            return np.asarray(ImageOps.fit(image, size, FILTER))
        case "pad":
            return np.asarray(ImageOps.pad(image, size, FILTER, color="black"))
