"""Cached latents. The codec is causal, so they belong to a window and not to a frame."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from robomill.config.data import WindowConfig
from robomill.store.packed import PackedArray, write_packed
from robomill.store.staged import EPISODE, Staged

DTYPE = "float16"
WINDOWS = pa.schema([EPISODE, ("start", pa.int64())])


def write_latents(
    folder: Path,
    windows: Sequence[tuple[int, int]],
    encode: Callable[[int, int], NDArray[np.float32]],
    shape: tuple[int, ...],
) -> None:
    """`windows` are (episode, start) in order; `encode` gives one's views x C x T x H x W."""
    records = [{"episode": episode, "start": start} for episode, start in windows]
    pq.write_table(pa.Table.from_pylist(records, WINDOWS), folder / "windows.parquet")
    latents = (encode(*window).astype(DTYPE) for window in windows)
    write_packed(folder / "latents.zarr", latents, shape, DTYPE)


class StoredLatents:
    def __init__(self, staged: Staged, shards: Sequence[Path], window: WindowConfig) -> None:
        self._stride = window.stride
        self._arrays = [PackedArray(folder / "latents.zarr") for folder in shards]
        self._first_item: dict[int, tuple[int, int]] = {}
        counts = [0] * len(shards)
        for episode, place in staged.places.items():
            self._first_item[episode] = place.shard, counts[place.shard]
            counts[place.shard] += len(window.starts(place.frames))
        for array, count in zip(self._arrays, counts, strict=True):
            array.require_length(count)

    def read(self, episode: int, start: int) -> NDArray[np.float32]:
        shard, first = self._first_item[episode]
        return self._arrays[shard].read([first + start // self._stride])[0].astype(np.float32)
