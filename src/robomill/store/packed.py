"""Arrays whose items are each coded alone, and read straight from a memory map.

On disk one is a zarr v3 array with a single shard: the coded items end to end, then an
(offset, size) pair for each. So zarr opens it, while training skips zarr's cost per call.
"""

import mmap
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import simplejpeg
from numpy.typing import NDArray

from robomill.errors import RobomillError
from robomill.files import read_json, write_json

ZSTD_LEVEL = 3
_ZSTD = pa.Codec("zstd", ZSTD_LEVEL)
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_PAIR = struct.Struct("<QQ")
_VLEN_HEADER = struct.Struct("<II")  # zarr's vlen-bytes: a count of strings, then the length


def write_packed(
    folder: Path,
    items: Iterable[NDArray[Any]],
    shape: tuple[int, ...],
    dtype: str,
    jpeg_quality: int | None = None,
) -> None:
    """Write items of one `shape`: exactly, or as JPEG pictures."""
    is_jpeg = jpeg_quality is not None
    path = _shard_file(folder, 1 if is_jpeg else 1 + len(shape))
    path.parent.mkdir(parents=True)
    index = bytearray()
    with path.open("wb") as file:
        for item in items:
            if item.shape != shape or item.dtype != dtype:
                raise ValueError(f"{item.dtype}{item.shape} in an array of {dtype}{shape}")
            coded = _encode(np.ascontiguousarray(item), jpeg_quality)
            index += _PAIR.pack(file.tell(), len(coded))
            file.write(coded)
        file.write(index)
    write_json(folder / "zarr.json", _metadata(len(index) // _PAIR.size, shape, dtype, is_jpeg))


class PackedArray:
    """Holds no file open between reads, so it is safe across forks and in any number."""

    def __init__(self, folder: Path) -> None:
        metadata = read_json(folder / "zarr.json")
        self._is_jpeg = metadata["attributes"]["coding"] == "jpeg"
        self._path = _shard_file(folder, len(metadata["shape"]))
        self._count: int = metadata["shape"][0]
        self._dtype = np.dtype(metadata["attributes"]["item_dtype"])
        self.item_shape: tuple[int, ...] = tuple(metadata["attributes"]["item_shape"])

    def require_length(self, count: int) -> None:
        """Items are found by counting, so an array must fit the tables that it was made from."""
        if count != self._count:
            raise RobomillError(
                f"{self._path.parent} has {self._count} items, and its shard now has {count}. "
                f"Delete {self._path.parents[1]} and run the same command again."
            )

    def __len__(self) -> int:
        return self._count

    def read(self, indices: Iterable[int]) -> NDArray[Any]:
        """The items at `indices`, stacked."""
        wanted = list(indices)
        items = np.empty((len(wanted), *self.item_shape), self._dtype)
        with (
            self._path.open("rb", buffering=0) as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            for item, index in zip(items, wanted, strict=True):
                if not 0 <= index < self._count:
                    raise IndexError(f"{self._path} has no item {index}")
                offset, size = _PAIR.unpack_from(data, (index - self._count) * _PAIR.size)
                try:
                    self._decode(data[offset : offset + size], item)
                except (OSError, ValueError) as error:
                    raise RobomillError(
                        f"Item {index} of {self._path} is damaged ({error}). "
                        "Delete its artifact's folder and run the same command again."
                    ) from None
        return items

    def _decode(self, coded: bytes, item: NDArray[Any]) -> None:
        if self._is_jpeg:
            simplejpeg.decode_jpeg(coded[_VLEN_HEADER.size :], buffer=item)
        else:
            exact = _ZSTD.decompress(coded, item.nbytes)
            item[...] = np.frombuffer(exact, self._dtype).reshape(item.shape)


def _encode(item: NDArray[Any], jpeg_quality: int | None) -> bytes:
    if jpeg_quality is None:
        return _ZSTD.compress(item.tobytes(), asbytes=True)
    picture = simplejpeg.encode_jpeg(item, jpeg_quality, colorsubsampling="444", fastdct=False)
    return _VLEN_HEADER.pack(1, len(picture)) + picture


def _shard_file(folder: Path, dimensions: int) -> Path:
    return folder / ".".join(["c"] + ["0"] * dimensions)


def _metadata(count: int, shape: tuple[int, ...], dtype: str, is_jpeg: bool) -> dict[str, Any]:
    zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
    axes = [] if is_jpeg else list(shape)
    sharding = {
        "chunk_shape": [1, *axes],
        "codecs": [{"name": "vlen-bytes", "configuration": {}}] if is_jpeg else [_BYTES, zstd],
        "index_codecs": [_BYTES],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [count, *axes],
        "data_type": "variable_length_bytes" if is_jpeg else dtype,
        "fill_value": "" if is_jpeg else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [count or 1, *axes]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": {
            "coding": "jpeg" if is_jpeg else "exact",
            "item_shape": list(shape),
            "item_dtype": dtype,
        },
    }
