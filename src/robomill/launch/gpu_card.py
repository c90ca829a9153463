"""Tells what this machine's GPUs can do and how much memory they have, without loading torch."""

from typing import NamedTuple

GIB = 2**30
FP8_FROM = (8, 9)  # the compute capability of Ada


class Card(NamedTuple):
    """Describes a GPU."""

    name: str
    bytes: float
    capability: tuple[int, int] | None = None
    """Its compute capability, if that is known."""

    def __str__(self) -> str:
        return f"{self.name} ({self.bytes / GIB:.1f} GiB)"


def largest_card() -> Card | None:
    """Returns the GPU with the most memory, or None if NVML knows of none."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        cards = [
            Card(
                pynvml.nvmlDeviceGetName(own),
                pynvml.nvmlDeviceGetMemoryInfo(own).total,
                pynvml.nvmlDeviceGetCudaComputeCapability(own),
            )
            for own in handles
        ]
    except pynvml.NVMLError:
        return None
    largest = max(cards, key=lambda card: card.bytes, default=None)
    is_mixed = len({card.capability for card in cards}) > 1  # and a job may get any of them
    return largest._replace(capability=None) if largest and is_mixed else largest


def fp8_refusal(name: str, capability: tuple[int, int] | None) -> str | None:
    """Returns why a GPU cannot train in FP8, if it is known to lack it."""
    if not capability or capability >= FP8_FROM:
        return None
    found, needed = (".".join(map(str, own)) for own in (capability, FP8_FROM))
    return (
        f"train.precision=fp8 needs a GPU of compute capability {needed} or more, such as an "
        f"RTX 4090, L40S or H100, and {name} has {found}. Set train.precision=bf16."
    )
