"""Measures each rank's memory, and warns of a leak long before it ends the run."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from robomill.artifacts.run import Run
from robomill.errors import some
from robomill.training.diagnostics import live_bytes_by_site, record_allocations, write_snapshot
from robomill.training.leaks import Floor, Leak
from robomill.training.world import World

MIB = 2**20
READINGS_TO_LOCATE = 3


class MemoryWatch:
    def __init__(self, world: World, run: Run, node_memory: int, is_recording: bool) -> None:
        """`node_memory` is the bytes of host memory that the node's ranks may use."""
        self._is_recording = is_recording
        self._world = world
        self._run = run
        self._host_share = node_memory / world.layout.node_ranks
        self._floors = {"host": Floor(), "gpu": Floor()}
        self._quiet_until = {"host": 0, "gpu": 0}
        self._sites: list[Counter[str]] | None = None  # while a leak is being located

    def read(self, step: int) -> dict[str, float]:
        """Between two steps, on all ranks. Gives the figures of all."""
        own = {"host": host_bytes()}
        self._watch("host", step, own["host"], self._host_share - own["host"])
        if self._world.device.type == "cuda":
            own["gpu"] = torch.cuda.memory_allocated()
            own["gpu_peak"] = torch.cuda.max_memory_allocated()
            own["gpu_reserved"] = torch.cuda.memory_reserved()
            torch.cuda.reset_peak_memory_stats()
            spare = torch.cuda.mem_get_info()[0] + own["gpu_reserved"] - own["gpu_peak"]
            self._watch("gpu", step, own["gpu"], spare)
            self._locate(step)
        table = self._world.gather(list(own.values())).tolist()
        return {
            f"{name}_mib/{rank}": round(value / MIB, 1)
            for rank, values in enumerate(table)
            for name, value in zip(own, values, strict=True)
        }

    def _watch(self, kind: str, step: int, used: float, spare: float) -> None:
        leak = self._floors[kind].add(step, used)
        if not leak or step < self._quiet_until[kind]:
            return
        self._quiet_until[kind] = 2 * step
        self._warn(describe_leak(kind, leak, step, spare))
        if kind == "gpu":
            record_allocations()
            self._sites = []

    def _locate(self, step: int) -> None:
        """Stacks cost time, so they are recorded only from the warning until the site is known."""
        if self._sites is None:
            return
        self._sites.append(live_bytes_by_site())
        if len(self._sites) <= READINGS_TO_LOCATE:
            return
        # Against the second, by which all that each step replaces has a stack too.
        grown, self._sites = self._sites[-1] - self._sites[1], None
        snapshot = write_snapshot(self._run, f"leak-step-{step}-rank-{self._world.rank}")
        sites = some((f"{size / MIB:,.1f} MiB at {site}" for site, size in grown.most_common()), 3)
        self._warn(f"the GPU memory that has stayed since then: {sites}. All is in {snapshot}")
        record_allocations(self._is_recording)

    def _warn(self, message: str) -> None:
        line = f"Warning: on rank {self._world.rank}, {message}"
        print(line, flush=True)
        self._run.diagnostics.mkdir(exist_ok=True)
        with (self._run.diagnostics / f"warnings-rank-{self._world.rank}.txt").open("a") as file:
            print(line, file=file)


def describe_leak(kind: str, leak: Leak, step: int, spare: float) -> str:
    exhausted = step + int(max(spare, 0) / leak.bytes_per_step)
    return (
        f"{kind.replace('gpu', 'GPU')} memory has risen steadily, by {leak.bytes / MIB:,.0f} MiB "
        f"since step {leak.since}. At this rate it runs out near step {exhausted}."
    )


def host_bytes() -> int:
    """Of this process and its workers. Mapped files are left out, as the kernel can drop
    them, and a page that several processes share counts once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(OSError):  # it has just ended
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            counted = (line for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
            total += sum(1024 * int(line.split()[1]) for line in counted)
    return total
