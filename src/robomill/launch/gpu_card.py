"""Tells how much memory this machine's GPUs have, without loading torch."""

from typing import NamedTuple

GIB = 2**30


class Card(NamedTuple):
    """Describes a GPU."""

    name: str
    bytes: float

    def __str__(self) -> str:
        return f"{self.name} ({self.bytes / GIB:.1f} GiB)"


def largest_card() -> Card | None:
    """Returns the GPU with the most memory, or None if NVML knows of none."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        cards = [
            Card(pynvml.nvmlDeviceGetName(own), pynvml.nvmlDeviceGetMemoryInfo(own).total)
            for own in handles
        ]
    except pynvml.NVMLError:
        return None
    return max(cards, key=lambda card: card.bytes, default=None)
