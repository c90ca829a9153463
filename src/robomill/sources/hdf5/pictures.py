"""Tells pictures and depth maps from other arrays, and reads them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from robomill.errors import EpisodeError
from robomill.sources.episode import DepthFrames, Frames, Picture, measured
from robomill.sources.hdf5.file import Array
from robomill.sources.images import decode_image
from robomill.sources.limits import require_sane_picture

Kind = Literal["column", "pixels", "encoded", "depth", "unread", "other"]
SMALLEST_SIDE = 5  # poses and intrinsics are matrices of up to 4 x 4
SMALLEST_FILE = 64  # bytes
JPEG = b"\xff\xd8"


def kind_of(name: str, array: Array) -> Kind:
    """`unread` looks like pictures, but its unit or range is not known."""
    if not array.shape or 0 in array.shape[1:]:
        return "other"
    row, is_depth = array.shape[1:], "depth" in name.lower()
    if _holds_bytes(array) and re.search("image|rgb|cam|depth", name.lower()):
        return "unread" if is_depth else "encoded"
    if array.dtype.kind not in "biuf":
        return "other"
    sides = [size for size in row if size >= SMALLEST_SIDE]
    if is_depth and len(sides) == 2:
        return "depth" if row[2:] in ((), (1,)) else "unread"
    if len(row) == 3 and array.dtype == np.uint8 and (row[2] in (3, 4) or row[0] == 3):
        return "pixels"
    return "unread" if len(row) == 3 and len(sides) == 2 else "column"


def _holds_bytes(array: Array) -> bool:
    """Rows that are padded to one width, as numbers or as strings, or of any length."""
    if len(array.shape) == 2:
        return array.dtype == np.uint8 and array.shape[1] >= SMALLEST_FILE
    is_padded = array.dtype.kind in "SV" and array.dtype.itemsize >= SMALLEST_FILE
    is_ragged = array.dtype.metadata == {"vlen": np.uint8}
    return len(array.shape) == 1 and (is_ragged or (is_padded and not array.dtype.names))


@dataclass(frozen=True)
class PixelFrames(Frames):
    array: Array

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        row = self.array.shape[1:]
        is_planar = row[2] not in (3, 4)
        require_sane_picture(self.array, *(row[1:] if is_planar else row[:2]))
        for pixels in self.array.rows(indices):
            yield np.ascontiguousarray(pixels.transpose(1, 2, 0) if is_planar else pixels[..., :3])


@dataclass(frozen=True)
class EncodedFrames(Frames):
    array: Array
    swapped: bool
    """Whether the image files have red and blue in each other's place."""

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        for index, row in zip(indices, self.array.rows(indices), strict=True):
            content = row.tobytes()
            if content.startswith(JPEG):  # one that was cut short would decode its padding
                content = content.rstrip(b"\0")
            picture = decode_image(content, f"{self.array}, frame {index}")
            yield np.ascontiguousarray(picture[..., ::-1]) if self.swapped else picture


@dataclass(frozen=True)
class ArrayDepth(DepthFrames):
    array: Array
    unit: float
    """In metres."""

    def metres(self, indices: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        height, width = self.array.shape[1:3]
        require_sane_picture(self.array, height, width)
        for row in self.array.rows(indices):
            yield measured(row.reshape(height, width).astype(np.float32) * np.float32(self.unit))

    def require_distances(self) -> None:
        """A renderer's depth buffer runs to 1, and nearly all of a scene lies close to that."""
        (first,) = self.array.rows([0])
        if first.dtype.kind == "f" and np.median(first) > 0.9 and first.max() <= 1:
            raise EpisodeError(
                "pixel_range",
                f"{self.array} holds a renderer's depth buffer, not metres. "
                "Extract it again with robomimic's dataset_states_to_obs.py --depth.",
            )
