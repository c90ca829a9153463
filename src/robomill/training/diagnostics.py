"""Allocator snapshots and profiler traces, in the run's `diagnostics/`."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from robomill.artifacts.run import Run
from robomill.config.watching import MonitorConfig
from robomill.training.world import World

HISTORY = 100_000  # allocator events that a snapshot reaches back
TORCH = str(Path(torch.__file__).parent)


class Diagnostics:
    """What `monitor` asks for."""

    def __init__(self, config: MonitorConfig, world: World, run: Run) -> None:
        self._run = run
        self._rank = world.rank
        self._gc_every = config.gc_every
        is_chosen, self._on_gpu = world.rank in config.ranks, world.device.type == "cuda"
        self._profile_every = config.profile_every if is_chosen else None
        self._snapshot_every = config.snapshot_every if is_chosen and self._on_gpu else None
        if self._snapshot_every:
            record_allocations()
        elif config.snapshot_every and not self._on_gpu and world.leads:
            print("Warning: monitor.snapshot_every needs a GPU. None are written.", flush=True)

    @property
    def records_allocations(self) -> bool:
        return self._snapshot_every is not None

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        name = f"step-{step}-rank-{self._rank}"
        with self._tracing(name) if _is_due(step, self._profile_every) else nullcontext():
            yield
        if _is_due(step, self._snapshot_every):
            write_snapshot(self._run, f"snapshot-{name}")
        if _is_due(step, self._gc_every):  # on all ranks at once, so that they pause together
            gc.collect()

    @contextmanager
    def _tracing(self, name: str) -> Iterator[None]:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            yield
        self._run.diagnostics.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(self._run.diagnostics / f"trace-{name}.json.gz"))


def record_allocations(enabled: bool = True) -> None:
    torch.cuda.memory._record_memory_history(
        "all" if enabled else None, stacks="python", max_entries=HISTORY
    )


def write_snapshot(run: Run, name: str) -> Path:
    """In the format of PyTorch's memory viewer. robomill never reads it."""
    run.diagnostics.mkdir(exist_ok=True)
    path = run.diagnostics / f"{name}.pickle"
    torch.cuda.memory._dump_snapshot(str(path))
    return path


def live_bytes_by_site() -> Counter[str]:
    """GPU memory in use, by the innermost line outside torch that allocated it while recording."""
    sites: Counter[str] = Counter()
    for segment in torch.cuda.memory._snapshot()["segments"]:
        for block in segment["blocks"]:
            frames = [f for f in block.get("frames", []) if not f["filename"].startswith(TORCH)]
            if block["state"] == "active_allocated" and frames:
                sites["{filename}:{line} in {name}".format(**frames[0])] += block["size"]
    return sites


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
