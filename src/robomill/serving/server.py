"""The connections. The model runs on one thread of its own, so that they stay responsive."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from robomill.errors import RobomillError
from robomill.serving.gate import screen
from robomill.serving.policy import ServedPolicy
from robomill.serving.wire import pack, unpack

CLOSE_SECONDS = 2  # that a silent client may hold up the end
log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(
    policy: ServedPolicy, place: socket.socket, *, key: str | None, most_bytes: int
) -> AsyncIterator[None]:
    """`place` is bound. It listens once the model is warm: until then openpi's client retries."""
    with ThreadPoolExecutor(1, "model") as worker:
        await asyncio.get_running_loop().run_in_executor(worker, policy.warm_up)
        greeting = pack(policy.metadata | {"max_request_bytes": most_bytes})
        async with serve(
            partial(_converse, policy, worker, greeting),
            sock=place,
            process_request=partial(screen, key=key),
            compression=None,
            max_size=most_bytes,
            max_queue=2,
            close_timeout=CLOSE_SECONDS,
            server_header=None,
        ):
            yield


async def _converse(
    policy: ServedPolicy, worker: Executor, greeting: bytes, connection: ServerConnection
) -> None:
    client = "{}:{}".format(*connection.remote_address or "??")
    log.info("%s connected.", client)
    try:
        await connection.send(greeting)
        timing: dict[str, float] = {}
        async for message in connection:
            began = time.monotonic()
            work = partial(_reply, policy, message, None if timing else client)
            reply, timing["infer_ms"] = await asyncio.get_running_loop().run_in_executor(
                worker, work
            )
            await connection.send(pack(reply | {"server_timing": timing}))
            timing["prev_total_ms"] = 1000 * (time.monotonic() - began)
        log.info("%s left.", client)
    except ConnectionClosed as error:
        log.warning("%s was cut off: %s", client, error)
    except RobomillError as error:
        log.warning("%s was refused: %s", client, error)
        await _refuse(connection, str(error))
    except Exception as error:
        log.exception("A request of %s failed.", client)
        await _refuse(connection, f"The server failed with {type(error).__name__}. See its log.")


def _reply(
    policy: ServedPolicy, message: bytes | str, newcomer: str | None
) -> tuple[dict[str, Any], float]:
    """With the model's time in ms. The first request of a client is remarked on."""
    request, began = unpack(message), time.monotonic()
    reply = policy.answer(request)
    spent = 1000 * (time.monotonic() - began)
    for remark in policy.remarks(request) if newcomer else []:
        log.warning("%s: %s", newcomer, remark)
    return reply, spent


async def _refuse(connection: ServerConnection, cause: str) -> None:
    """openpi's client raises a text frame as an error."""
    with suppress(ConnectionClosed):
        await connection.send(cause)
        await connection.close(CloseCode.INTERNAL_ERROR, "The frame before has the cause.")
