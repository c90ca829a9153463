"""Builds the optimizer, computes the learning rate schedule, and keeps the EMA of the weights.

The learning rate is a function of the step alone, on any number of ranks and across resumes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from robomill.config.training import OFFLOADED_AT_ONCE, ScheduleConfig, TrainConfig
from robomill.distributed import is_sharded, local
from robomill.models.base import Model
from robomill.models.lora import DOWN, UP


def build_adamw(
    model: Model, config: TrainConfig, scales: Mapping[str, float]
) -> torch.optim.AdamW:
    """Builds AdamW, with weight decay only on the matrices of layers.

    Sharded and unsharded weights get separate groups, since a fused step cannot mix them.
    """
    kinds: dict[tuple[bool, float, bool], list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            decays = name.endswith(("weight", DOWN, UP)) and weight.ndim > 1
            kinds[decays, scales[name], is_sharded(weight)].append(weight)
    groups = [
        {
            "params": weights,
            "weight_decay": config.weight_decay if decays else 0,
            "rate_scale": scale,
        }
        for (decays, scale, _), weights in kinds.items()
    ]
    if config.optimizer == "adamw_8bit":
        from robomill.training.adamw_8bit import AdamW8bit  # which needs the extra

        return AdamW8bit(groups, lr=config.lr, betas=config.betas, fused=True)
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, fused=True)


def lr_factor(schedule: ScheduleConfig, step: int) -> float:
    """Returns the factor on `train.lr` at a step, from 1. A finished decay holds its floor."""
    if schedule.kind == "lambda_linear":  # a linear one that counts from 0, as Cosmos does
        step -= 1
    if step < schedule.warmup:
        return schedule.start + (schedule.peak - schedule.start) * step / schedule.warmup
    if schedule.kind == "constant" or schedule.length is None:
        return schedule.peak
    done = min((step - schedule.warmup) / (schedule.length - schedule.warmup), 1)
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.kind == "cosine" else 1 - done
    return schedule.floor + (schedule.peak - schedule.floor) * left


def decay_at(step: int, config: TrainConfig) -> float:
    """Returns the EMA's decay at a step. The first step is 1."""
    assert config.ema is not None
    if config.ema_kind == "power":
        return (1 - 1 / step) ** (_power_of(config.ema) + 1)
    # It starts low, or a short run's EMA would still be mostly its initial weights.
    return min(config.ema, step / (step + 9))


@cache
def _power_of(width: float) -> float:
    """Returns p such that weighting step n by n**p gives an EMA profile of this relative width."""
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


class Ema:
    """An exponential moving average of the trainable weights, sharded as they are."""

    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self._config = config
        self._model = model
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.averages = dict(zip(self._weights, self._copies(), strict=True))

    def _copies(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self._weights.values()]

    @cached_property
    def _parts(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the local shards. It is lazy, since FSDP may move one at the first forward."""
        return list(map(local, self.averages.values())), list(map(local, self._weights.values()))

    def by_every_name(self) -> dict[str, Tensor]:
        """Returns the EMA tensors by name, with a tied weight under each of its names."""
        averages = dict(zip(self._weights.values(), self.averages.values(), strict=True))
        aliases = self._model.named_parameters(remove_duplicate=False)
        return {alias: averages[weight] for alias, weight in aliases if weight.requires_grad}

    def update(self, step: int) -> None:
        """Moves the EMA toward the weights, after the optimizer's step."""
        torch._foreach_lerp_(*self._parts, 1 - decay_at(step, self._config))

    def release_weights(self) -> None:
        """Has the device finish the last update, before anything else changes the weights."""

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Swaps the EMA into the model for the duration, which avoids a second model."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for average, weight in zip(*self._parts, strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)


class OffloadedEma(Ema):
    """An EMA of unsharded weights that lies in pinned host memory.

    An update takes it through the GPU piece by piece, beside the next forward and backward pass,
    which only read the weights. The pieces are large, since the host would wait once too many
    copies are queued. Two streams take turns, so that both directions of the bus are in use.
    """

    def _copies(self) -> list[Tensor]:
        weights = [weight.detach() for weight in self._weights.values()]
        device, sizes = weights[0].device, [weight.numel() for weight in weights]
        self._backend = torch.get_device_module(device)
        host = torch.empty(sum(sizes), pin_memory=device.type == "cuda")
        self._pieces = list(zip(host.split(OFFLOADED_AT_ONCE), _regrouped(weights), strict=True))
        self._streams = [self._backend.Stream() for _ in range(2)]
        self._buffers = weights[0].new_empty(2, min(OFFLOADED_AT_ONCE, len(host)))
        return [
            room.as_strided(weight.shape, weight.stride()).copy_(weight)
            for room, weight in zip(host.split(sizes), weights, strict=True)
        ]

    def update(self, step: int) -> None:
        for stream in self._streams:
            stream.wait_stream(self._backend.current_stream())
        for number, (averages, weights) in enumerate(self._pieces):
            with self._backend.stream(self._streams[number % 2]):
                own = self._buffers[number % 2, : len(averages)].copy_(averages, non_blocking=True)
                parts = own.split([len(weight) for weight in weights])
                torch._foreach_lerp_(parts, weights, 1 - decay_at(step, self._config))
                averages.copy_(own, non_blocking=True)

    def release_weights(self) -> None:
        for stream in self._streams:
            self._backend.current_stream().wait_stream(stream)

    def by_every_name(self) -> dict[str, Tensor]:
        self._backend.synchronize()
        return super().by_every_name()

    def _swap(self) -> None:
        self._backend.synchronize()
        super()._swap()


def _regrouped(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Cuts dense tensors into flat views, in groups of `OFFLOADED_AT_ONCE` values."""
    groups: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        rest = tensor.as_strided([tensor.numel()], [1])
        while len(rest):
            if not room:
                groups.append([])
                room = OFFLOADED_AT_ONCE
            groups[-1].append(rest[:room])
            rest, room = rest[room:], max(room - len(rest), 0)
    return groups
