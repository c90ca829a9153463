"""Implements openpi's wire format: msgpack, with numpy arrays and scalars as bytes-keyed maps."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from robomill.utils.errors import RobomillError
from robomill.utils.numbers import as_numbers

PROMPT, SEED, FLIP, RESET = "prompt", "seed", "flip", "reset"
UNDER_WAY, DELAY, PREVIOUS_ACTION, RATE = "under_way", "delay", "previous_action", "rate"
RESERVED = {SEED, FLIP, RESET, UNDER_WAY, DELAY, PREVIOUS_ACTION, RATE}
"""The keys of a request that are no part of the observation."""
KEY_VARIABLE = "ROBOMILL_API_KEY"
ARRAY, SCALAR = b"__ndarray__", b"__npgeneric__"
# A byte of msgpack can become a Python object, so the size limit alone does not bound the work.
MOST_VALUES = 2**16
"""The limit on values in all of a request's lists and maps. An array's data counts as one."""
MOST_KEY_LENGTH = 256
MOST_AXES = 8
ONE_DTYPE = re.compile(r"[<>|=]?[A-Za-z]{1,10}\d{0,8}(\[\w{1,8}\])?")


def pack(message: dict[str, Any]) -> bytes:
    """Serializes a message, which may hold numpy arrays."""
    return msgpack.packb(message, default=_packed_array)


def unpack(message: bytes | str) -> dict[str, Any]:
    """Validates a request and returns its entries. Keys of nested maps are joined with a slash."""
    if isinstance(message, str):
        raise RobomillError("The request is a text frame. Send msgpack in a binary one.")
    values = 0

    def counted(container: Any) -> Any:
        nonlocal values
        if (values := values + len(container)) > MOST_VALUES:
            raise RobomillError(
                f"The request's lists and maps hold more than {MOST_VALUES:,} values. "
                "Send pictures as numpy arrays."
            )
        return container

    try:
        request = msgpack.unpackb(
            message,
            list_hook=counted,
            object_hook=counted,
            max_array_len=MOST_VALUES,
            max_map_len=MOST_VALUES,
        )
    except ValueError as error:
        cause = str(error) or type(error).__name__
        raise RobomillError(f"The request is no valid msgpack: {cause:.200}") from None
    if not isinstance(request, dict) or request.keys() & {ARRAY, SCALAR}:
        raise RobomillError("The request is no map. Send the observation's entries by name.")
    entries = {}
    for key, value in _flattened(request, ""):
        if key in entries:
            raise RobomillError(f"The request has {key!r} twice, once in a nested map.")
        entries[key] = value
    return entries


def unpack_reply(message: bytes) -> dict[str, Any]:
    """Returns the entries of a server's message. Its arrays are writable copies."""

    def decoded(entries: dict[Any, Any]) -> Any:
        return _array("An array", entries).copy() if ARRAY in entries else entries

    try:
        reply = msgpack.unpackb(message, object_hook=decoded)
    except ValueError as error:
        raise RobomillError(f"The server's message is no valid msgpack: {error!s:.200}") from None
    if not isinstance(reply, dict):
        raise RobomillError("The server's message is no map.")
    return reply


def read_column(
    request: Mapping[str, Any], ways: Sequence[Sequence[str]], *, has_past: bool = False
) -> NDArray[np.float64] | None:
    """Returns a column's present row, from the first list of keys that the request has all of."""
    for keys in ways:
        if all(key in request for key in keys):
            parts = (as_numbers(key, request[key]) for key in keys)
            return np.hstack([(part[-1] if has_past else part).ravel() for part in parts])
    return None


def _flattened(entries: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in entries.items():
        key = prefix + (name.decode(errors="replace") if isinstance(name, bytes) else name)
        if len(key) > MOST_KEY_LENGTH or not key.isprintable():
            raise RobomillError(
                f"The key {key[:40]!r} is not printable, or longer than {MOST_KEY_LENGTH}."
            )
        if not isinstance(value, dict):
            yield key, value
        elif ARRAY in value:
            yield key, _array(key, value)
        elif SCALAR in value:
            if (dtype := _dtype(key, value)).kind in "mM":  # its data would pass for a number
                yield key, np.zeros((), dtype)
            else:
                yield key, value.get(b"data")
        else:
            yield from _flattened(value, f"{key}/")


def _array(key: str, packed: dict[Any, Any]) -> NDArray[Any]:
    dtype, shape, data = _dtype(key, packed), packed.get(b"shape"), packed.get(b"data")
    if not (
        isinstance(shape, list)
        and len(shape) <= MOST_AXES
        and all(type(side) is int and side >= 0 for side in shape)
    ):
        raise RobomillError(f"{key}: its shape is no list of up to {MOST_AXES} sizes.")
    if not isinstance(data, bytes):
        raise RobomillError(f"{key}: its data is {type(data).__name__}, not bytes.")
    if (needed := math.prod(shape) * dtype.itemsize) != len(data):
        raise RobomillError(
            f"{key}: {dtype} {tuple(shape)} takes {needed:,} bytes, and its data has {len(data):,}."
        )
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:  # for example, an empty array whose shape is too large to address
        raise RobomillError(f"{key} is no array: {error}") from None


def _dtype(key: str, packed: dict[Any, Any]) -> np.dtype[Any]:
    name = packed.get(b"dtype")
    if not isinstance(name, str):
        raise RobomillError(f"{key}: its dtype is {type(name).__name__}, not text such as '<f4'.")
    with suppress(TypeError, ValueError):
        if ONE_DTYPE.fullmatch(name) and (dtype := np.dtype(name)).kind in "biufSUmM":
            return dtype
    raise RobomillError(f"{key} has the dtype {name[:40]!r}. Send real numbers or text.")


def _packed_array(value: Any) -> dict[bytes, Any]:
    if (array := np.asarray(value)).dtype.hasobject:
        raise RobomillError(f"A {type(value).__name__} cannot be sent. Send numbers or text.")
    return {ARRAY: True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}
