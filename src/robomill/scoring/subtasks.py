"""Scores the subtasks that a model wrote."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from robomill.loading.samples import Samples

COUNTED_FRAMES = 10_000  # of training, for the commonest subtasks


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


def subtask_figures(
    namings: Sequence[Naming], training: Iterable[tuple[str, str]]
) -> dict[str, Any]:
    """`training` has the task and the subtask of some frames, for a guess without pictures."""
    scored = [naming for naming in namings if naming.truth is not None]
    if not scored:
        return {}
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    for task, subtask in training:
        counts[task][subtask] += 1
        counts[None][subtask] += 1
    guesses = {task: own.most_common(1)[0][0] for task, own in counts.items()}
    blind = [n._replace(written=guesses.get(n.task, guesses.get(None, ""))) for n in scored]
    accuracy = {
        maker: sum(naming.is_right for naming in own) / len(own)
        for maker, own in [("model", scored), ("commonest_subtask", blind)]
    }
    return {"subtask_frames": len(scored), "subtask_accuracy": accuracy}


def some_subtasks(samples: Samples) -> Iterator[tuple[str, str]]:
    """With their tasks."""
    assert samples.language
    for window in map(samples.windows.__getitem__, samples.windows.spread(COUNTED_FRAMES)):
        if subtask := samples.language.subtask(*window):
            yield samples.prompt(*window) or "", subtask
