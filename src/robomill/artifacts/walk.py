"""Follows a graph's edges, such as those between artifacts and what they read."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """By one edge or more, the nearest first."""
    found: dict[Node, None] = {}
    queue = list(starts)
    for node in queue:  # which grows meanwhile
        new = dict.fromkeys(other for other in neighbours(node) if other not in found)
        found |= new
        queue += new
    return list(found)
