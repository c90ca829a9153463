"""AdamW with torchao's 8-bit moments (https://arxiv.org/abs/2110.02861).

torchao's own `AdamW8bit` lets a block of values with one scale span rows, and keeps fp32 where a
rank's shard does not divide into blocks. Here a block lies within a row. So the state is plain
tensors that are sharded like the weight, and a run resumes from it in any layout.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torchao.optim.adam import single_param_adam
from torchao.optim.quant_utils import (
    create_dynamic_map,
    dequant_with_qmap,
    quantize_8bit_with_qmap,
    scale_tensor,
)

from robomill.config.training import moment_block
from robomill.distributed import local, zero_rows
from robomill.inference.compiling import compiled

IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False}
"""The moments, by their names in the state."""
BLOCKS_AT_ONCE = 2**18  # which bounds the fp32 copies of an embedding table's moments


class AdamW8bit(torch.optim.AdamW):
    """Keeps the moments of large matrices in 8 bits, and leaves the other weights to AdamW."""

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        device = groups[0]["params"][0].device
        self._maps = [
            torch.tensor(create_dynamic_map(signed=signed), device=device)
            for signed in IS_SIGNED.values()
        ]
        self._update = compiled(_update) if device.type == "cuda" else _update

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Updates the weights. Those with 8-bit moments lose their gradients."""
        for group in self.param_groups:
            lr = group["lr"]
            if not isinstance(lr, Tensor):  # a number would be compiled in
                lr = self._maps[0].new_full((), lr)
            for weight in group["params"]:
                block = moment_block(weight.shape)
                if block and weight.grad is not None and weight.is_contiguous():
                    self._step_matrix(weight, block, lr, group)
                    weight.grad = None
        super().step()

    def _step_matrix(self, weight: Tensor, block: int, lr: Tensor, group: dict[str, Any]) -> None:
        assert weight.grad is not None
        if not (state := self.state[weight]):
            state["step"] = torch.zeros((), device=weight.device)
            for name in IS_SIGNED:
                state[name] = zero_rows(weight, weight.shape[1:], torch.uint8)
                state[f"{name}_scale"] = zero_rows(weight, [math.prod(weight.shape[1:]) // block])
        state["step"] += 1
        if not local(weight).numel():  # a weight may have fewer rows than there are shards
            return
        values = [weight, weight.grad, *(state[name] for name in IS_SIGNED)]
        tables = [local(tensor).reshape(-1, block) for tensor in values]
        tables += [local(state[f"{name}_scale"]).view(-1) for name in IS_SIGNED]
        numbers = (*group["betas"], group["weight_decay"], group["eps"])
        for views in zip(*(table.split(BLOCKS_AT_ONCE) for table in tables), strict=True):
            # Dynamo would guard on a view's base. Without it, one graph serves all weights.
            own = [view.data for view in views]
            for part in own:
                torch._dynamo.maybe_mark_dynamic(part, 0)
            self._update(own[0], own[1], own[2:4], own[4:], self._maps, state["step"], lr, numbers)


def _update(
    weight: Tensor,
    gradient: Tensor,
    codes: list[Tensor],
    scales: list[Tensor],
    maps: list[Tensor],
    step: Tensor,
    lr: Tensor,
    numbers: tuple[float, ...],
) -> None:
    """Takes a step in place, on tensors of (blocks, values), with the moments in fp32 meanwhile."""
    stored = list(zip(codes, maps, scales, strict=True))
    moments = [dequant_with_qmap(*moment) for moment in stored]
    single_param_adam(weight, gradient, step, *moments, None, lr, *numbers, True, False)
    for moment, (own_codes, own_map, own_scales) in zip(moments, stored, strict=True):
        scaled, scale = scale_tensor(moment, weight.shape[1])
        own_codes.copy_(quantize_8bit_with_qmap(scaled, own_map))
        own_scales.copy_(scale)
