"""Implements `robomill.connect`, a client of `robomill serve` that imports no torch.

Every name of `PolicyClient` without an underscore is public API, and will not be removed.
"""

import os
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection
from websockets.sync.client import connect as open_websocket

from robomill.inference.protocol import KEY_VARIABLE, pack, unpack_reply
from robomill.utils.errors import RobomillError

RETRY_SECONDS = 0.25
CLOSE_SECONDS = 1  # how long a silent server may delay closing


class PolicyClient:
    """A connection to a policy server. After any error it is closed, so no reply comes late."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url, self._timeout, self._turn = url, timeout, threading.Lock()
        self._connection = _connected(url, api_key, timeout)
        self.metadata = self._exchange(None)
        """The server's first message, which describes the policy."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Sends an observation, and returns the reply with its `actions`. Threads take turns."""
        return self._exchange(pack(dict(request)))

    def close(self) -> None:
        """Closes the connection. A call that waits for a reply then raises."""
        if self._turn.locked():
            self._cut()
        self._connection.close()

    def _cut(self) -> None:
        """Ends any wait. Sending to a stalled server has no timeout, and blocks a clean close."""
        with suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)

    def _exchange(self, message: bytes | None) -> dict[str, Any]:
        with self._turn:
            try:
                return self._reply_to(message)
            except BaseException:
                self.close()
                raise

    def _reply_to(self, message: bytes | None) -> dict[str, Any]:
        deadline, alarm = (
            time.monotonic() + self._timeout,
            threading.Timer(self._timeout, self._cut),
        )
        alarm.daemon = True
        alarm.start()
        try:
            if message is not None:
                self._connection.send(message)
            reply = self._connection.recv()
        except (ConnectionClosed, OSError) as error:
            if time.monotonic() >= deadline:
                raise RobomillError(f"{self.url} gave no reply in {self._timeout:g} s.") from None
            raise RobomillError(f"The connection to {self.url} is closed: {error}") from None
        finally:
            alarm.cancel()
        if isinstance(reply, str):
            raise RobomillError(f"{self.url} refused the request: {reply}")
        return unpack_reply(reply)


def connect(url: str, *, api_key: str | None = None, timeout: float = 60) -> PolicyClient:
    """Connects to `robomill serve` at an address such as ws://127.0.0.1:8000.

    It waits up to `timeout` seconds for the server to listen, and as long for each reply.
    The default `api_key` is ROBOMILL_API_KEY.
    """
    return PolicyClient(url, api_key or os.environ.get(KEY_VARIABLE), timeout)


def is_url(text: object) -> bool:
    """Returns whether `text` is the address of a server."""
    return isinstance(text, str) and text.startswith(("ws://", "wss://"))


def _connected(url: str, api_key: str | None, timeout: float) -> ClientConnection:
    if not is_url(url):
        raise RobomillError(f"{url!r:.80} is no server's address. Write ws://HOST:PORT.")
    deadline = time.monotonic() + timeout
    while True:
        try:
            return open_websocket(
                url,
                additional_headers={"Authorization": f"Api-Key {api_key}"} if api_key else None,
                proxy=None,
                compression=None,
                max_size=None,
                open_timeout=timeout,
                close_timeout=CLOSE_SECONDS,
            ).__enter__()
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise RobomillError(
                    f"Nothing listened at {url} within {timeout:g} s. Start robomill serve there. "
                    "From another computer, it needs --host."
                ) from None
            time.sleep(RETRY_SECONDS)
        except (OSError, ValueError, WebSocketException) as error:
            is_locked = isinstance(error, InvalidStatus) and error.response.status_code == 401
            fix = f" Set {KEY_VARIABLE} to the server's key." if is_locked else ""
            raise RobomillError(f"Cannot connect to {url}: {error}.{fix}") from None
