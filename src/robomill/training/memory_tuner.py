"""Finds the micro-batch size and the activation checkpointing that fit the GPU.

It never tries what may not fit: running out of memory inside a collective cannot be undone.
Blocks are measured uncompiled, when they take more memory. That leaves room for the eager
pass that checks the compiler.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from robomill.artifacts.spec import digest
from robomill.config.memory_search import LEVELS, Kept, MemorySearch
from robomill.data.dataset import WindowDataset
from robomill.data.sampler import SampleIndex
from robomill.distributed import DistributedContext, local
from robomill.training.blocks import Forward, buffers_restored, cut_off, recomputed
from robomill.training.compile import node_kind
from robomill.training.state import TrainState
from robomill.utils.files import BrokenJsonError, read_json, write_json


class MemoryTuner(MemorySearch):
    """Measures GPU memory on trial batches. They are fully padded, so no later batch is larger."""

    def __init__(
        self, train_state: TrainState, samples: WindowDataset, world: DistributedContext, share: int
    ) -> None:
        super().__init__(share, train_state.config.recompute)
        self._train_state = train_state
        self._samples = samples
        self._world = world
        self._blocks = list(train_state.model.blocks)
        self._forwards = [block.forward for block in self._blocks]
        learning = [weight for weight in train_state.model.parameters() if weight.requires_grad]
        self._gradients = sum(local(weight).nbytes for weight in learning)
        moments = sum(local(w).numel() * train_state.config.moment_bytes(w.shape) for w in learning)
        self._moments = 0 if train_state.optimizer.state else moments  # the first step makes them

    def _resting(self) -> float:
        return torch.cuda.memory_allocated() + self._gradients

    def _survey(self, size: int, passes: int) -> tuple[float, Kept]:
        kept = torch.zeros(len(self._blocks), len(LEVELS), dtype=torch.float64)

        def surveyed(number: int, *args: Any, **kwargs: Any) -> Any:
            forward = self._forwards[number]
            for column, level in enumerate(LEVELS):
                kept[number, column] += _held(recomputed(forward, level), *cut_off((args, kwargs)))
            return recomputed(forward, "full")(*args, **kwargs)

        peak = self._trial(size, passes, [partial(surveyed, n) for n in range(len(kept))])
        highest = self._world.gather(kept / passes).amax(0).tolist()
        return peak, [dict(zip(LEVELS, row, strict=True)) for row in highest]

    def _peak(self, size: int, passes: int, levels: Sequence[str] = ()) -> float:
        return self._trial(size, passes, list(map(recomputed, self._forwards, levels)))

    def _trial(self, size: int, passes: int, forwards: Sequence[Forward]) -> float:
        """Returns the peak bytes of `passes` micro-batches. The second also holds gradients."""
        batch = self._samples.batch([SampleIndex(0, seed) for seed in range(size)])  # of all tasks
        self._install(forwards or self._forwards)
        torch.cuda.reset_peak_memory_stats()
        with buffers_restored(self._train_state.model):
            self._train_state.accumulate([batch] * passes)
        self._train_state.optimizer.zero_grad()
        self._install(self._forwards)
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_allocated()

    def _install(self, forwards: Sequence[Forward]) -> None:
        for block, forward in zip(self._blocks, forwards, strict=True):
            block.forward = forward

    def _room(self, used: float) -> float:
        """Returns the bytes that the fullest rank has left."""
        return self._capacity() - float(self._world.gather([used + self._moments]).max())

    def _capacity(self) -> float:
        """Returns the usable bytes. They are not cached, since NCCL allocates on first use."""
        return self._train_state.config.gpu_memory * available_bytes(self._world)


class RememberedFit:
    """Hands what the tuner found to a run's next attempt, which then needs no trial passes.

    It is written with each checkpoint, and removed when it is read. So one that no longer fits,
    as after a change of the model's code, fails only once. All ranks must make the same calls.
    """

    def __init__(self, folder: Path, world: DistributedContext, conditions: object) -> None:
        """Names the file after the kind of node and the `conditions`, which must both match."""
        self._file = folder / f"fit-{digest([node_kind(world.device), conditions])}.json"
        self._world = world

    def take(self) -> tuple[int, list[str]] | None:
        """Returns the micro-batch size and the blocks' levels, if the main rank finds them."""
        numbers: list[int] = []
        if self._world.is_main:
            with suppress(OSError, BrokenJsonError, LookupError, TypeError, ValueError):
                found = read_json(self._file)
                self._file.unlink()
                numbers = [int(found["micro_batch"]), *map(LEVELS.index, found["levels"])]
        if not (count := self._world.all_reduce_max(len(numbers))):
            return None
        size, *levels = map(int, self._world.gather(numbers or [0] * count)[0])
        return size, [LEVELS[level] for level in levels]

    def keep(self, size: int, levels: Sequence[str]) -> None:
        """Stores a fit with which steps have run."""
        if self._world.is_main:
            with suppress(OSError):  # a full disk is the checkpoint's to report
                write_json(self._file, {"micro_batch": size, "levels": list(levels)})


def available_bytes(world: DistributedContext) -> float:
    """Returns the GPU memory that torch has or can get, on the rank that has the least."""
    return float(world.gather([torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()]).min())


def _held(forward: Forward, args: Any, kwargs: Any) -> int:
    before = torch.cuda.memory_allocated()
    outputs = forward(*args, **kwargs)
    held = torch.cuda.memory_allocated() - before
    del outputs
    return held
