"""Diffusion Policy's replay buffer: all episodes joined in `data/*`, cut by `meta/episode_ends`."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from robomill.errors import EpisodeError, RobomillError, SourceError
from robomill.sources.episode import Episode, Frames, Picture
from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader

if TYPE_CHECKING:
    import zarr

    Array = zarr.Array[Any]


class ReplayZarrReader(Reader):
    name = "replay_zarr"
    version = 1

    @staticmethod
    def recognises(root: Path) -> bool:
        if root.is_file():
            return zipfile.is_zipfile(root)
        return (root / "meta/episode_ends").is_dir()

    def listing(self) -> Listing:
        try:
            with _reading(f"{self.root}/meta/episode_ends"):
                ends = np.asarray(self._safe(self._group["meta/episode_ends"])[:]).tolist()
            arrays = self.arrays
        except EpisodeError as error:
            raise SourceError(str(error)) from None
        spans = list(pairwise([0, *ends]))
        if not spans or any(not isinstance(stop, int) or stop < start for start, stop in spans):
            raise SourceError(f"{self.root}/meta/episode_ends is not a list of rising row counts.")
        for name, array in arrays.items():
            if array.shape[0] < ends[-1]:
                raise SourceError(
                    f"{self.root}/data/{name} has {array.shape[0]} rows, "
                    f"but meta/episode_ends reaches {ends[-1]}."
                )
        cameras = [name for name, array in arrays.items() if _is_camera(array)]
        return Listing(
            format=self.name,
            fps=None,
            cameras=cameras,
            video_cameras=[],
            columns=[name for name in arrays if name not in cameras],
            entries={number: self._entry(number, *span) for number, span in enumerate(spans)},
            findings=[],
        )

    def episode(self, entry: Entry) -> Episode:
        return ReplayEpisode(self, entry)

    @cached_property
    def arrays(self) -> dict[str, "Array"]:
        with _reading(f"{self.root}/data"):
            found = dict(cast("zarr.Group", self._group["data"]).arrays())
        numeric = (name for name, array in found.items() if array.dtype.kind in "biuf")
        return {name: self._safe(found[name]) for name in sorted(numeric) if found[name].ndim}

    @cached_property
    def _group(self) -> "zarr.Group":
        import zarr  # here, so that jobs that read no zarr source run without it

        store = zarr.storage.ZipStore(self.root, mode="r") if self.root.is_file() else self.root
        return zarr.open_group(store, mode="r", use_consolidated=False)

    def _safe(self, node: Any) -> "Array":
        if '"pickle"' in _layout(node) or '"numcodecs.pickle"' in _layout(node):
            raise SourceError(f"{self.root}/{node.path} is pickled. Pickles are never loaded.")
        return node

    @cached_property
    def _layouts(self) -> dict[str, str]:
        return {name: _layout(array) for name, array in self.arrays.items()}

    def _entry(self, number: int, start: int, stop: int) -> Entry:
        zipped = self.root.is_file()
        parts = {SHARED: Part(files=["."] if zipped else [], details={"rows": [start, stop]})}
        for name, array in self.arrays.items():
            files = [] if zipped else _chunk_files(array, start, stop)
            parts[name] = Part(files=files, details={"layout": self._layouts[name]})
        return Entry(id=number, declared_length=stop - start, parts=parts)


class ReplayEpisode(Episode):
    def __init__(self, reader: ReplayZarrReader, entry: Entry) -> None:
        self._arrays = {name: reader.arrays[name] for name in entry.parts if name != SHARED}
        super().__init__(entry.id, (n for n, array in self._arrays.items() if _is_camera(array)))
        self._root = reader.root
        self._parts = entry.parts
        self._start, self._stop = entry.parts[SHARED].details["rows"]
        if not len(self):
            raise EpisodeError("no_rows", f"{reader.root}: episode {entry.id} has no rows.")

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def columns(self) -> list[str]:
        return [name for name in self._arrays if name not in self.cameras]

    @property
    def row_tasks(self) -> list[str]:
        return [""] * len(self)

    def _read_column(self, name: str) -> NDArray[Any]:
        self._require_chunks(name)
        with _reading(f"{self._root}/data/{name}"):
            return np.asarray(self._arrays[name][self._start : self._stop])

    def _open_camera(self, name: str) -> Frames:
        self._require_chunks(name)
        return ArrayFrames(self._arrays[name], self._start, f"{self._root}/data/{name}")

    def _require_chunks(self, name: str) -> None:
        for file in self._parts[name].files:
            if not (self._root / file).exists():
                raise EpisodeError(
                    "missing_file",
                    f"{self._root / file} is missing, and zarr would read it as zeros. If they "
                    "are zeros, write the array with write_empty_chunks=True.",
                )


@dataclass(frozen=True)
class ArrayFrames(Frames):
    array: "Array"
    start: int
    where: str

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        # A call costs milliseconds, so read a chunk, or 32 small ones, at a time.
        block = max(self.array.chunks[0], 32)
        for _, group in groupby((self.start + i for i in indices), key=lambda row: row // block):
            rows = list(group)
            with _reading(self.where):
                pictures = np.asarray(self.array[rows[0] : rows[-1] + 1])
            for row in rows:
                yield self._as_bytes(pictures[row - rows[0]])

    def _as_bytes(self, picture: NDArray[Any]) -> Picture:
        if picture.dtype == np.uint8:
            return picture
        low, high = picture.min(), picture.max()
        if not (low >= 0 and high <= 255):
            raise EpisodeError(
                "pixel_range", f"{self.where} has pixels from {low} to {high}, outside 0 to 255."
            )
        is_unit_scale = high <= 1 and (picture % 1).any()
        return np.rint(picture * 255 if is_unit_scale else picture).astype(np.uint8)


def _is_camera(array: "Array") -> bool:
    return array.ndim == 4 and array.shape[-1] == 3


def _layout(array: "Array") -> str:
    """How the chunks are coded: the array's metadata without its length, which appending moves."""
    layout = {**array.metadata.to_dict(), "shape": array.shape[1:], "attributes": None}
    return json.dumps(layout, sort_keys=True, default=str)


def _chunk_files(array: "Array", start: int, stop: int) -> list[str]:
    rows, *others = array.shards or array.chunks
    grid = [range(-(-size // chunk)) for size, chunk in zip(array.shape[1:], others, strict=True)]
    cells = product(range(start // rows, -(-stop // rows)), *grid)
    return [f"{array.path}/{array.metadata.encode_chunk_key(cell)}" for cell in cells]


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (RobomillError, MemoryError):
        raise
    except Exception as error:  # each compressor fails in its own way
        raise EpisodeError("corrupt_array", f"{where} cannot be read: {error!r}") from None
