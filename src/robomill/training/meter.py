"""Averages the steps between two records, without making the host wait for the GPU at each."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from robomill.training.failures import NotFiniteError
from robomill.training.flops import peak_tflops
from robomill.training.world import World


class Meter:
    def __init__(self, world: World, *, bf16: bool) -> None:
        self._world = world
        has_peak = bf16 and world.device.type == "cuda"
        self._peak = peak_tflops(torch.cuda.get_device_name(world.device)) if has_peak else None
        self.restart()

    def restart(self) -> None:
        self._steps: list[dict[str, Tensor]] = []
        self._waited = 0.0
        self._flops = 0
        self._started = time.perf_counter()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started

    def add(self, figures: dict[str, Tensor], flops: int) -> None:
        self._steps.append(figures)
        self._flops += flops

    def read(self, step: int) -> dict[str, float]:
        """Means over the ranks and the steps up to `step`. All ranks raise if one is not finite."""
        names = list(self._steps[0])
        table = torch.stack(
            [torch.stack([figures[name] for name in names]) for figures in self._steps]
        )
        table = self._world.gather(table).permute(1, 2, 0)  # steps, figures, ranks
        seconds = time.perf_counter() - self._started
        for row, column, rank in (~table.isfinite()).nonzero()[:1].tolist():
            name, value = names[column], table[row, column, rank]
            is_everywhere = self._world.size > 1 and not table[row, column].isfinite().any()
            culprit = None if is_everywhere else rank
            raise NotFiniteError(f"{name} is {value}", step - len(table) + 1 + row, culprit)
        means = dict(zip(names, table.mean((0, 2)).tolist(), strict=True))
        waited, flops = self._world.gather([self._waited, self._flops]).unbind(1)
        tflops = float(flops.mean()) / seconds / 1e12
        means |= {"step_seconds": seconds / len(table), "data_wait": float(waited.max()) / seconds}
        return means | {"tflops": tflops} | ({"mfu": tflops / self._peak} if self._peak else {})
