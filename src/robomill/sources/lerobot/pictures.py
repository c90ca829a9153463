"""Pictures that are whole image files in a column, or that a column names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from robomill.errors import EpisodeError
from robomill.sources.episode import Frames, Picture
from robomill.sources.images import decode_image, image_content
from robomill.sources.lerobot.tables import DataFile


@dataclass(frozen=True)
class ImageFrames(Frames):
    file: DataFile
    name: str
    rows: NDArray[np.intp]
    loose: Mapping[str, Path]
    """The episode's own image files, by `tail`. No other path that a row names is opened."""

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        return (decode_image(content, where) for content, where in self.contents(indices))

    def contents(self, indices: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        """Each image file, and its place for a message."""
        for row in self.rows[list(indices)].tolist():
            image, where = self.file.image(self.name, row), f"{self.file.path}: row {row}"
            if isinstance(image, bytes):
                yield image, f"{where} of {self.name}"
            elif image and (path := self.loose.get(tail(image))):
                yield image_content(path), str(path)
            else:
                named = f", and {image!r:.200} is not in the episode's folder under images/"
                lack = f"{where} of {self.name} has no image{named if image else ''}."
                raise EpisodeError("missing_image", lack)


def tail(path: str) -> str:
    """The episode's folder and the file. What comes before may be the recorder's own place."""
    return "/".join(path.replace("\\", "/").split("/")[-2:])
