"""What a dataset says in words about an episode's course: subtasks, memory, questions."""

from dataclasses import dataclass

NEAR_SECONDS = 0.1
UNREAD_ANNOTATIONS = "annotations"
"""The code of the warning for an episode whose annotations cannot be read right."""


@dataclass(frozen=True, slots=True)
class Annotation:
    """An episode's are in the order of their `start`. Within that, the persistent ones come first,
    by their time, and what is left follows the source's order."""

    start: int
    """The first row at which it holds. One that starts after the episode has its length here."""
    persistent: bool
    """It holds until the next one like it, which may have no content and so just end it.
    Otherwise it is an event, of its own row alone."""
    near: tuple[int, int]
    """The half-open range of rows at which it counts as just said: an event's own, or those
    within NEAR_SECONDS of a persistent one's time."""
    role: str
    content: str | None
    style: str | None
    camera: str | None = None
    tool_calls: tuple[str, ...] = ()
    """Each as JSON."""
