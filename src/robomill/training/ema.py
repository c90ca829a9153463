"""An exponential moving average of a model's weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from robomill.training.shards import local


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._weights = dict(model.named_parameters())
        self.averages = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @cached_property
    def _parts(self) -> tuple[list[Tensor], list[Tensor]]:
        """Not before the first pass, at which FSDP may move a shard to pad it."""
        return list(map(local, self.averages.values())), list(map(local, self._weights.values()))

    def update(self, step: int) -> None:
        # The decay starts low, or a short run's average would still be mostly its first weights.
        decay = min(self._decay, step / (step + 9))
        torch._foreach_lerp_(*self._parts, 1 - decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model computes with the averages meanwhile, which spares a second model."""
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
