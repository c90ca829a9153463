"""Diffusion Policy's replay buffer: all episodes joined in `data/*`, cut by `meta/episode_ends`."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from robomill.errors import EpisodeError, RobomillError, SourceError
from robomill.sources.episode import Episode, Finding, Frames, Picture
from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader

if TYPE_CHECKING:
    import zarr

    Array = zarr.Array[Any]

ROUNDING = 1e-3  # how far, as a share of white, a float pixel may stray outside its range


class ReplayZarrReader(Reader):
    name = "replay_zarr"
    version = 1

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._arrays: dict[str, Array] = {}

    @staticmethod
    def recognises(root: Path) -> bool:
        if root.is_file():
            return zipfile.is_zipfile(root)
        return (root / "meta/episode_ends").is_dir()

    def listing(self) -> Listing:
        try:
            with _reading(f"{self.root}/meta/episode_ends"):
                ends = np.asarray(self.array("meta/episode_ends")[:]).tolist()
        except EpisodeError as error:
            raise SourceError(str(error)) from None
        spans = list(pairwise([0, *ends]))
        if not spans or any(not isinstance(stop, int) or stop < start for start, stop in spans):
            raise SourceError(f"{self.root}/meta/episode_ends is not a list of rising row counts.")
        arrays, findings = {}, []
        for name in sorted(
            path.name for path in self._top.joinpath("data").iterdir() if path.is_dir()
        ):
            try:
                array = self.array(f"data/{name}")
                if array.shape[0] < ends[-1]:
                    message = f"{self.root}/data/{name} has {array.shape[0]} of {ends[-1]} rows."
                    raise EpisodeError("no_rows", message)
                arrays[name] = array
            except EpisodeError as error:
                findings.append(Finding("unread_array", "warning", f"{error} It is left out."))
        layouts = {name: _layout(array) for name, array in arrays.items()}
        cameras = [name for name, array in arrays.items() if _is_camera(array)]
        return Listing(
            format=self.name,
            fps=None,
            cameras=cameras,
            video_cameras=[],
            columns=[name for name in arrays if name not in cameras],
            entries={n: self._entry(n, *span, layouts) for n, span in enumerate(spans)},
            findings=findings,
        )

    def episode(self, entry: Entry) -> Episode:
        return ReplayEpisode(self, entry)

    def array(self, path: str) -> "Array":
        import zarr  # here, so that jobs that read no zarr source run without it

        if path not in self._arrays:
            with _reading(f"{self.root}/{path}"):
                if isinstance(self._top, zipfile.Path):
                    store = zarr.storage.ZipStore(self.root, mode="r")
                    array = zarr.open_array(store, path=self._top.at + path, mode="r")
                else:
                    array = zarr.open_array(self.root, path=path, mode="r")
                if array.dtype.kind not in "biuf" or not array.ndim or "pickle" in _layout(array):
                    raise ValueError("it is no plain array of numbers")
            self._arrays[path] = array
        return self._arrays[path]

    @cached_property
    def _top(self) -> Path | zipfile.Path:
        """A zip may hold the replay buffer's folder, or only what is in it."""
        if not self.root.is_file():
            return self.root
        top = zipfile.Path(self.root)
        folders = [top, *(path for path in top.iterdir() if path.is_dir())]
        return next((path for path in folders if (path / "meta/episode_ends").exists()), top)

    def _entry(self, number: int, start: int, stop: int, layouts: dict[str, str]) -> Entry:
        zipped = self.root.is_file()
        parts = {SHARED: Part(files=["."] if zipped else [], details={"rows": [start, stop]})}
        for name, layout in layouts.items():
            files = [] if zipped else _chunk_files(self.array(f"data/{name}"), start, stop)
            parts[name] = Part(files=files, details={"layout": layout})
        return Entry(id=number, declared_length=stop - start, parts=parts)


class ReplayEpisode(Episode):
    def __init__(self, reader: ReplayZarrReader, entry: Entry) -> None:
        self._arrays = {n: reader.array(f"data/{n}") for n in entry.parts if n != SHARED}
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
        rows = range(self._start, self._stop)
        return ArrayFrames(self._arrays[name], rows, f"{self._root}/data/{name}")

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
    rows: range
    where: str

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        # A call costs milliseconds, so read a chunk, or 32 small ones, at a time.
        block = max(self.array.chunks[0], 32)
        for _, group in groupby((self.rows[i] for i in indices), key=lambda row: row // block):
            rows = list(group)
            with _reading(self.where):
                pictures = np.asarray(self.array[rows[0] : rows[-1] + 1])
            for row in rows:
                yield self._as_bytes(pictures[row - rows[0]])

    @cached_property
    def _white(self) -> int:
        """Floats run to 1 or to 255. The episode's first picture that is not black tells which."""
        with _reading(self.where):
            peaks = (float(np.asarray(self.array[row]).max()) for row in self.rows)
            peak = next((peak for peak in peaks if peak > 0), 0.0)
        return 1 if self.array.dtype.kind == "f" and peak <= 1 + ROUNDING else 255

    def _as_bytes(self, picture: NDArray[Any]) -> Picture:
        if picture.dtype == np.uint8:
            return picture
        low, high, white = picture.min(), picture.max(), self._white
        if not (low >= -ROUNDING * white and high <= (1 + ROUNDING) * white):
            raise EpisodeError(
                "pixel_range", f"{self.where} has pixels of {low} to {high}, not of 0 to {white}."
            )
        return np.rint(picture if white == 255 else picture * 255).astype(np.uint8)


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
        raise EpisodeError("corrupt_array", f"{where} cannot be read: {error}.") from None
