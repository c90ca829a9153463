"""Serves a policy by websocket. The model has its own thread, so connections stay responsive."""

import asyncio
import hmac
import logging
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio.server import ServerConnection, serve
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from robomill.inference.predictor import EpisodeMemory
from robomill.inference.protocol import pack, unpack
from robomill.inference.served_policy import ServedPolicy
from robomill.utils.errors import RobomillError

CLOSE_SECONDS = 2  # how long a silent client may delay shutdown
log = logging.getLogger(__name__)
HEALTH = "/healthz"


@asynccontextmanager
async def serving(
    policy: ServedPolicy, place: socket.socket, *, key: str | None, most_bytes: int
) -> AsyncIterator[None]:
    """Serves the policy on the bound socket `place` while the context is open.

    It listens only once the model is warmed up. Until then, a connection is refused.
    """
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
        memory = EpisodeMemory()
        async for message in connection:
            began = time.monotonic()
            work = partial(_reply, policy, memory, message, None if timing else client)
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
    policy: ServedPolicy, memory: EpisodeMemory, message: bytes | str, newcomer: str | None
) -> tuple[dict[str, Any], float]:
    """Returns the reply and the model's time in ms. Logs warnings on a client's first request."""
    request, began = unpack(message), time.monotonic()
    reply = policy.answer(request, memory)
    spent = 1000 * (time.monotonic() - began)
    for remark in policy.remarks(request) if newcomer else []:
        log.warning("%s: %s", newcomer, remark)
    return reply, spent


async def _refuse(connection: ServerConnection, cause: str) -> None:
    """Sends the cause as a text frame, which openpi's client raises as an error, and closes."""
    with suppress(ConnectionClosed):
        await connection.send(cause)
        await connection.close(CloseCode.INTERNAL_ERROR, "The frame before has the cause.")


def screen(connection: ServerConnection, request: Request, key: str | None) -> Response | None:
    """Answers health checks and refuses unauthorized clients. None lets the handshake go on."""
    if request.path.partition("?")[0] == HEALTH:
        return connection.respond(HTTPStatus.OK, "OK\n")
    if key and not _has_key(request.headers, key):  # a web page cannot send this header
        refusal = connection.respond(
            HTTPStatus.UNAUTHORIZED, "Send the server's key, as Authorization: Api-Key KEY.\n"
        )
        refusal.headers["WWW-Authenticate"] = "Api-Key"
        return refusal
    if not key and _may_be_a_page(request.headers):
        return connection.respond(
            HTTPStatus.FORBIDDEN, "Web pages may not connect. Send no Origin, or use an API key.\n"
        )
    return None


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, sent = ",".join(headers.get_all("Authorization")).partition(" ")
    is_equal = hmac.compare_digest(sent.encode(errors="backslashreplace"), key.encode())
    return is_equal and scheme.lower() == "api-key"


def _may_be_a_page(headers: Headers) -> bool:
    """Returns whether the request may come from a web page.

    A browser always sends the page's Origin. `websockets` sends none, and `websocket-client` sends
    the server's own address, which serves no pages. That proves nothing if the host is a domain
    name, since a site can point its own name at this server (DNS rebinding).
    """
    origins, hosts = headers.get_all("Origin"), headers.get_all("Host")
    if not origins:
        return False
    if len(origins) > 1 or origins != [f"http://{host}" for host in hosts]:
        return True
    try:
        if (name := urlsplit(origins[0]).hostname) != "localhost":
            ip_address(name or "")
    except ValueError:
        return True
    return False
