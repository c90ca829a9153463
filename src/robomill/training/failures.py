"""Names the cause of a rank's exception."""

import re
import traceback

import torch
import torch.distributed as dist

from robomill.artifacts.attempts import Cause, Ending
from robomill.artifacts.run import Run
from robomill.errors import RobomillError, SourceError
from robomill.training.diagnostics import write_snapshot

SAVINGS = "A lower train.micro_batch, train.recompute or a higher parallel.shard_size takes less."


class NotFiniteError(RobomillError):
    """It is noticed some steps later, and by all ranks."""

    def __init__(self, what: str, step: int, rank: int | None) -> None:
        super().__init__(f"{what}. No checkpoint was saved after it. A lower train.lr may help.")
        self.step = step
        self.rank = rank


def diagnose(error: Exception, run: Run, rank: int, step: int) -> Ending:
    if isinstance(error, NotFiniteError):
        return Ending(cause="not finite", message=str(error), rank=error.rank, step=error.step)
    cause: Cause = "error"
    message = str(error)
    if isinstance(error, torch.OutOfMemoryError):
        snapshot = write_snapshot(run, f"out-of-memory-step-{step}-rank-{rank}")
        summary = message.partition(" If reserved")[0]
        cause, message = "out of memory", f"{summary} {SAVINGS} The allocator's state: {snapshot}"
    elif isinstance(error, MemoryError) or "can't allocate memory" in message:
        cause, message = "out of memory", f"The host's memory ran out. {message}"
    elif isinstance(error, SourceError):
        cause = "bad data"
    elif isinstance(error, dist.DistError) or re.search(r"gloo/|NCCL", message):
        cause = "lost contact"
    elif not isinstance(error, RobomillError | OSError):
        traceback.print_exception(error)
        message = f"{type(error).__name__}: {message}"
    return Ending(cause=cause, message=message, rank=rank, step=step or None)
