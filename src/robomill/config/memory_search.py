"""Searches for the micro-batch size and the activation checkpointing that fit a GPU.

The trainer runs this search on measurements, and the planner on estimates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

LEVELS = ("full", "attention", "selective", "none")
"""Levels of activation checkpointing. Each keeps more activations than the one before."""
Kept = list[dict[str, float]]
"""The bytes that each block holds after its forward pass, at each checkpointing level."""


def largest_fit(share: int, load_of: Callable[[int], float], fixed: float) -> int:
    """Returns the largest divisor of `share` whose load, measured or extrapolated, is at most 1.

    A load is a fraction of the memory, and `fixed` is the part that is known not to grow. Sizes
    double, so that the line through the last two is never followed far.
    """
    size, load = 1, load_of(1)
    slope = max(load - fixed, 1e-9)
    while size < share:
        larger = min(2 * size, share)
        if load + slope * (larger - size) > 1:
            size += max(int((1 - load) / slope), 0)
            break
        measured = load_of(larger)
        if measured > 1:
            break
        size, load, slope = larger, measured, max((measured - load) / (larger - size), 1e-9)
    return max(divisor for divisor in range(1, size + 1) if share % divisor == 0)


def raised(levels: Sequence[str], kept: Sequence[Mapping[str, float]], room: float) -> list[str]:
    """Returns each block's checkpointing level after spending `room` more bytes on activations.

    `kept` has each block's bytes at each level. All blocks reach a level before any gets the next.
    The last ones go first, since the backward pass frees theirs before the gradients have grown.
    """
    if sum(own["none"] - own[level] for own, level in zip(kept, levels, strict=True)) <= room:
        return ["none"] * len(levels)  # for only some, it would save less than it takes to compile
    found = list(levels)
    for lower, higher in pairwise(LEVELS[:-1]):
        for block in reversed(range(len(found))):
            if found[block] == lower:
                room -= max(kept[block][higher] - kept[block][lower], 0)
                if room < 0:
                    return found
                found[block] = higher
    return found


class MemorySearch(ABC):
    """Resolves `train.micro_batch=auto` and `train.recompute=auto`. All amounts are in bytes."""

    def __init__(self, share: int, recompute: str) -> None:
        """`share` is a rank's part of the batch, and `recompute` the value of `train.recompute`."""
        self._share = share
        self._recompute = recompute

    def micro_batch_size(self) -> int:
        """Returns the largest micro-batch that fits; with `recompute=auto`, redoing no matmul."""

        def load(used: float) -> float:
            return 1 - self._room(used) / self._capacity()

        def load_of(size: int) -> float:
            if self._recompute != "auto":
                return load(self._peak(size, passes=2))
            peak, kept = self._survey(size, passes=2)
            return load(peak + sum(own["selective"] - own["full"] for own in kept))

        return largest_fit(self._share, load_of, load(self._resting()))

    def levels(self, size: int) -> list[str]:
        """Returns each block's checkpointing level, so that micro-batches of `size` fill memory."""
        passes = min(self._share // size, 2)
        peak, kept = self._survey(size, passes)
        levels = raised(["full"] * len(kept), kept, self._room(peak))
        if set(levels) <= {"selective", "none"}:
            return levels
        # That peak came with all gradients. The new one comes before most of them exist.
        peak = self._peak(size, passes, levels)
        return raised(levels, kept, self._room(peak))

    @abstractmethod
    def _resting(self) -> float:
        """Returns what is in use whatever the size of a micro-batch, gradients included."""

    @abstractmethod
    def _survey(self, size: int, passes: int) -> tuple[float, Kept]:
        """Returns the peak with full checkpointing, and what each block keeps at each level."""

    @abstractmethod
    def _peak(self, size: int, passes: int, levels: Sequence[str] = ()) -> float:
        """Returns the peak of `passes` micro-batches, at `levels` or else as configured."""

    @abstractmethod
    def _capacity(self) -> float:
        """Returns the memory that may be filled."""

    def _room(self, used: float) -> float:
        """Returns what is left of the capacity."""
        return self._capacity() - used
