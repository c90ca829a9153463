"""Counts the matrix work of a training's blocks, for its MFU."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from robomill.training.blocks import Shapes, buffers_restored, cut_off, shapes_in, tensors_in

PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}
"""Dense bf16, from NVIDIA's data sheets. The first that is part of a GPU's name counts."""


def peak_tflops(gpu: str) -> int | None:
    if "MIG" in gpu:  # a slice of one
        return None
    return next((peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"{name}\b", gpu)), None)


class FlopCount:
    """A backward pass counts as two forward ones, and what is recomputed as nothing."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._of_call: dict[tuple[nn.Module, Shapes], int] = {}
        self._running = self._last = 0
        for block in blocks:
            block.register_forward_pre_hook(self._count, with_kwargs=True)

    def of_step(self) -> int:
        """Since the last time. The replay of a CUDA graph calls no block, and repeats its work."""
        self._last, self._running = self._running or self._last, 0
        return self._last

    def _count(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            call = block, shapes_in((args, kwargs))
            if call not in self._of_call:
                self._of_call[call] = _flops(block, *cut_off((args, kwargs)))
            self._running += self._of_call[call]


def _flops(block: nn.Module, args: Any, kwargs: Any) -> int:
    on_cpu = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
        )
    }
    counter = FlopCounterMode(display=False, custom_mapping=on_cpu)
    learns = any(t.requires_grad for t in [*block.parameters(), *tensors_in((args, kwargs))])
    with buffers_restored(block), torch.no_grad(), counter:
        type(block).forward(block, *args, **kwargs)  # neither compiled nor recomputed
    return counter.get_total_flops() * (3 if learns else 1)
