"""`robomill serve`: its address, its key and its signals."""

import asyncio
import logging
import os
import signal
import socket
from contextlib import AbstractAsyncContextManager, ExitStack
from ipaddress import ip_address

from robomill.cli.exports import ChosenExport
from robomill.config.data import Flip
from robomill.config.limits import LimitsConfig
from robomill.inference.protocol import KEY_VARIABLE
from robomill.utils.errors import RobomillError
from robomill.utils.log import log_to

log = logging.getLogger(__name__)


def serve_export(
    export: ChosenExport,
    host: str,
    port: int,
    keys: list[str],
    prompt: str | None,
    most_mib: int,
    flip: Flip | None,
    limits: LimitsConfig | None,
) -> None:
    """Loads an export, and serves it over a websocket until SIGINT or SIGTERM."""
    key = api_key()
    log_to("stderr", with_time=True)
    with bound(host, port) as place:
        # Import late, so that a port in use is reported before torch and the weights load.
        from robomill.inference.served_policy import ServedPolicy
        from robomill.inference.server import serving

        model, fps = export.open()
        policy = ServedPolicy(model, keys, prompt, fps, flip, limits)
        server = serving(policy, place, key=key, most_bytes=most_mib * 2**20)
        address, port = place.getsockname()[:2]
        if warning := exposure(address, key):
            log.warning(warning)
        for warning in policy.warnings + policy.limit_gaps:
            log.warning(warning)
        if question := policy.flip_question:
            log.warning("Requests without a flip will be refused. %s", question)
        for name, own in policy.metadata["inputs"].items():
            log.info("%s: %s %s, from %s", name, own["dtype"], own["shape"], ",".join(own["keys"]))
        address = f"[{address}]" if ":" in address else address
        asyncio.run(_until_signalled(server, f"ws://{address}:{port}"))


def api_key() -> str | None:
    """Returns the API key from the environment, if one is set, and raises if it is invalid."""
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise RobomillError(
            f"{KEY_VARIABLE} is empty, or has spaces or characters that are not ASCII. "
            "Set it to a key without them, or unset it to serve with none."
        )
    return key


def exposure(address: str, key: str | None) -> str | None:
    """Returns a warning if the server is reachable from other hosts without a key."""
    if key or ip_address(address).is_loopback:
        return None
    return f"Warning: anyone who can reach {address} can use this model. Set {KEY_VARIABLE}."


def bound(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound but not yet listening, on an IPv4 address if possible."""
    with ExitStack() as on_failure:
        try:
            *kind, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            place = on_failure.enter_context(socket.socket(*kind))
            place.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            place.bind(address)
        except (OSError, UnicodeError) as error:
            raise RobomillError(
                f"Cannot listen on --host {host} --port {port}: {error}. Choose another."
            ) from None
        on_failure.pop_all()
    return place


async def _until_signalled(server: AbstractAsyncContextManager[None], url: str) -> None:
    stop = asyncio.Event()
    async with server:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print(f"Listening on {url}", flush=True)
        await stop.wait()
