"""Scores the subtasks that a model wrote."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple


class Naming(NamedTuple):
    episode: int
    start: int
    task: str
    truth: str | None
    """None where the frame has no subtask. Then it does not count."""
    written: str

    @property
    def is_right(self) -> bool:
        """To the letter, but for spacing."""
        return self.truth is not None and self.truth.split() == self.written.split()


def subtask_figures(namings: Sequence[Naming]) -> dict[str, Any]:
    """The control is the best that any model could do on these frames without the pictures."""
    truths: dict[str, Counter[str]] = defaultdict(Counter)
    for naming in namings:
        if naming.truth is not None:
            truths[naming.task][naming.truth] += 1
    count = sum(own.total() for own in truths.values())
    if not count:
        return {}
    blind = sum(max(own.values()) for own in truths.values())
    right = sum(naming.is_right for naming in namings)
    accuracy = {"model": right / count, "commonest_subtask": blind / count}
    return {"subtask_frames": count, "subtask_accuracy": accuracy}
