"""Stores arrays whose items are compressed separately, and read straight from their file.

On disk each is a zarr v3 array with a single shard: the encoded items end to end, then an
(offset, size) pair for each. So zarr opens it, while training skips zarr's cost per call.
Each item and the index end with a CRC-32C, as zarr's codec of that name writes it. Older arrays
have none.
"""

import os
import shutil
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import simplejpeg
from numpy.typing import NDArray

from robomill.artifacts.integrity import DamagedError
from robomill.utils.files import read_json, write_json

ZSTD_LEVEL = 3
_ZSTD = pa.Codec("zstd", ZSTD_LEVEL)
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
_CRC = struct.Struct("<I")
_PAIR = struct.Struct("<QQ")
_VLEN_HEADER = struct.Struct("<II")  # zarr's vlen-bytes: a count of strings, then the length
_BUFFER_BYTES = 2**18


class PackedPart(NamedTuple):
    """A temporary file of encoded items, which `join_parts` merges into an array."""

    path: Path
    sizes: list[int]


def as_exact(item: NDArray[Any]) -> bytes:
    """Compresses an item losslessly, with zstd."""
    return _ZSTD.compress(item.tobytes(), asbytes=True)


def as_jpeg(picture: NDArray[np.uint8], quality: int) -> bytes:
    """Encodes an RGB image as a JPEG without chroma subsampling."""
    pixels = np.ascontiguousarray(picture)
    return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="444", fastdct=False)


def write_packed(
    folder: Path, items: Iterable[NDArray[Any]], shape: tuple[int, ...], dtype: str
) -> None:
    """Writes items of one `shape` and `dtype` as a lossless array."""
    with _new_shard(folder, shape, is_jpeg=False) as file:
        sizes = []
        for item in items:
            if item.shape != shape or item.dtype != dtype:
                raise ValueError(f"{item.dtype}{item.shape} in an array of {dtype}{shape}")
            sizes.append(file.write(_with_crc(as_exact(item))))
        file.write(_index(sizes))
    write_json(folder / "zarr.json", _metadata(len(sizes), shape, dtype, is_jpeg=False))


def write_part(path: Path, items: Iterable[bytes], *, is_jpeg: bool) -> PackedPart:
    """Writes encoded items to a part, one at a time, so that processes can share the encoding."""
    with path.open("wb", buffering=_BUFFER_BYTES) as file:
        framed = (_VLEN_HEADER.pack(1, len(item)) + item for item in items) if is_jpeg else items
        return PackedPart(path, [file.write(_with_crc(item)) for item in framed])


def join_parts(
    folder: Path, parts: Iterable[PackedPart], shape: tuple[int, ...], *, is_jpeg: bool
) -> None:
    """Concatenates parts of uint8 images into one array, and deletes the parts."""
    with _new_shard(folder, shape, is_jpeg) as file:
        sizes = []
        for part in parts:
            with part.path.open("rb") as items:
                shutil.copyfileobj(items, file, _BUFFER_BYTES)
            part.path.unlink()
            sizes += part.sizes
        file.write(_index(sizes))
    write_json(folder / "zarr.json", _metadata(len(sizes), shape, "uint8", is_jpeg))


class PackedArray:
    """Reads a packed array. No file stays open, so it is fork-safe and any number can exist."""

    def __init__(self, folder: Path) -> None:
        metadata = read_json(folder / "zarr.json")
        self._is_jpeg = metadata["attributes"]["coding"] == "jpeg"
        self._has_crc = _CRC32C in metadata["codecs"][0]["configuration"]["codecs"]
        self._path = _shard_file(folder, len(metadata["shape"]))
        self._count: int = metadata["shape"][0]
        self._dtype = np.dtype(metadata["attributes"]["item_dtype"])
        self.item_shape: tuple[int, ...] = tuple(metadata["attributes"]["item_shape"])

    def require_length(self, count: int) -> None:
        """Raises unless there are `count` items. Items are found by position, so it must match."""
        if count != self._count:
            finding = f"{self._path.parent} has {self._count} items, and its shard now has {count}."
            raise DamagedError(finding, self._path)

    def verify(self) -> None:
        """Reads every item, one at a time, and raises a DamagedError at the first damaged one."""
        for index in range(self._count):
            self.read([index])

    def __len__(self) -> int:
        return self._count

    def read(self, indices: Iterable[int]) -> NDArray[Any]:
        """Returns the items at `indices`, stacked."""
        wanted = list(indices)
        items = np.empty((len(wanted), *self.item_shape), self._dtype)
        self.read_into(items, wanted)
        return items

    def prefetch(self, indices: Iterable[int]) -> None:
        """Has the kernel start to read these items, all at once. Their read reports any damage."""
        if hasattr(os, "posix_fadvise"):  # macOS has none
            with suppress(OSError, ValueError, struct.error), self._opened() as (file, end):
                for index in indices:
                    size, offset = self._locate(file, end, index)
                    os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)

    def read_into(self, items: NDArray[Any], indices: Sequence[int]) -> None:
        """Decodes the items at `indices` into `items`, which must be contiguous."""
        with self._opened() as (file, end):
            for place, index in enumerate(indices):
                if place and index == indices[place - 1]:  # as in a padded window
                    items[place] = items[place - 1]
                else:
                    self._read_item(file, end, index, items[place])

    @contextmanager
    def _opened(self) -> Iterator[tuple[int, int]]:
        """Yields the file's descriptor, and where its index ends."""
        file = os.open(self._path, os.O_RDONLY)
        try:
            yield file, os.fstat(file).st_size - self._has_crc * _CRC.size
        finally:
            os.close(file)

    def _read_item(self, file: int, end: int, index: int, item: NDArray[Any]) -> None:
        if not 0 <= index < self._count:
            raise IndexError(f"{self._path} has no item {index}")
        try:
            coded = os.pread(file, *self._locate(file, end, index))
            self._decode(_without_crc(coded) if self._has_crc else memoryview(coded), item)
        except (OSError, ValueError, struct.error) as error:
            finding = f"Item {index} of {self._path} is damaged ({error})."
            raise DamagedError(finding, self._path) from None

    def _locate(self, file: int, end: int, index: int) -> tuple[int, int]:
        """Returns an item's size and offset, without reading the whole index for its checksum.

        An item begins where the one before it ends, so a damaged offset cannot give another item.
        """
        pairs = 2 if index else 1
        start = end - (self._count - index + pairs - 1) * _PAIR.size
        *before, offset, size = struct.unpack(
            f"<{2 * pairs}Q", os.pread(file, pairs * _PAIR.size, start)
        )
        if offset != sum(before) or offset + size > end:
            raise ValueError("its entry in the index is wrong")
        return size, offset

    def _decode(self, coded: memoryview, item: NDArray[Any]) -> None:
        if not self._is_jpeg:
            exact = _ZSTD.decompress(coded, item.nbytes)
            item[...] = np.frombuffer(exact, self._dtype).reshape(item.shape)
            return
        picture = simplejpeg.decode_jpeg(coded[_VLEN_HEADER.size :], buffer=item)
        if picture.shape != item.shape:
            raise ValueError(f"its shape is {picture.shape}")


def _with_crc(content: bytes) -> bytes:
    return content + _CRC.pack(google_crc32c.value(content))


def _without_crc(coded: bytes) -> memoryview:
    content = memoryview(coded)[: -_CRC.size]
    if not content or _CRC.pack(google_crc32c.value(content)) != coded[-_CRC.size :]:
        raise ValueError("it fails its checksum")
    return content


def _new_shard(folder: Path, shape: tuple[int, ...], is_jpeg: bool) -> BinaryIO:
    folder.mkdir(parents=True)
    return _shard_file(folder, 1 if is_jpeg else 1 + len(shape)).open("wb")


def _index(sizes: list[int]) -> bytes:
    lengths = np.array(sizes, np.uint64)
    return _with_crc(np.column_stack([lengths.cumsum() - lengths, lengths]).astype("<u8").tobytes())


def _shard_file(folder: Path, dimensions: int) -> Path:
    return folder / ".".join(["c"] + ["0"] * dimensions)


def _metadata(count: int, shape: tuple[int, ...], dtype: str, is_jpeg: bool) -> dict[str, Any]:
    zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
    axes = [] if is_jpeg else list(shape)
    coding = [{"name": "vlen-bytes", "configuration": {}}] if is_jpeg else [_BYTES, zstd]
    sharding = {
        "chunk_shape": [1, *axes],
        "codecs": [*coding, _CRC32C],
        "index_codecs": [_BYTES, _CRC32C],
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
