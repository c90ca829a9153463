"""A robot's side of openpi's protocol, which shares no code with the server."""

import msgpack
import numpy as np
from websockets.sync.client import connect


def packed(value):
    if isinstance(value, np.ndarray):
        form = {b"dtype": value.dtype.str, b"shape": value.shape}
        return {b"__ndarray__": True, b"data": value.tobytes()} | form
    return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}


def unpacked(entries):
    if b"__ndarray__" not in entries:
        return entries
    return np.frombuffer(entries[b"data"], entries[b"dtype"]).reshape(entries[b"shape"])


class RefusalError(Exception):
    pass


class Robot:
    def __init__(self, port, **options):
        url = f"ws://127.0.0.1:{port}"
        self._opening = connect(url, proxy=None, compression=None, max_size=None, **options)

    def __enter__(self):
        self.socket = self._opening.__enter__()
        self.metadata = self.receive()
        return self

    def __exit__(self, *ending):
        self._opening.__exit__(*ending)

    def send(self, request):
        is_raw = isinstance(request, bytes | str)
        self.socket.send(request if is_raw else msgpack.packb(request, default=packed))

    def receive(self):
        if isinstance(message := self.socket.recv(timeout=60), str):
            raise RefusalError(message)
        return msgpack.unpackb(message, object_hook=unpacked)

    def infer(self, request):
        self.send(request)
        return self.receive()
