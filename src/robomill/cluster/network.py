"""How the ranks of a job find each other."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the kernel gives to nobody else, yet on which torchrun can listen.

    It can since both sockets allow reuse, and this one never listens.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def interface_towards(host: str) -> str:
    """By itself gloo takes the address of the node's name, which is often that of its loopback."""
    family, *_, address = socket.getaddrinfo(host, 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # which looks up the route, and sends nothing
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, held in interfaces if any(item.address == own for item in held))
