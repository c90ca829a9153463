"""A moving average of the weights that learn, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from robomill.config.training import TrainConfig
from robomill.training.shards import local


def decay_at(step: int, config: TrainConfig) -> float:
    """The first step is 1."""
    assert config.ema is not None
    if config.ema_kind == "power":
        return (1 - 1 / step) ** (_power_of(config.ema) + 1)
    # It starts low, or a short run's average would still be mostly its first weights.
    return min(config.ema, step / (step + 9))


@cache
def _power_of(width: float) -> float:
    """Step n counts as n to this power, in an average whose profile has that relative width."""
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


class Ema:
    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self._config = config
        self._model = model
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.averages = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @cached_property
    def _parts(self) -> tuple[list[Tensor], list[Tensor]]:
        """Not before the first pass, at which FSDP may move a shard to pad it."""
        return list(map(local, self.averages.values())), list(map(local, self._weights.values()))

    def by_every_name(self) -> dict[str, Tensor]:
        """A tied weight has several."""
        averages = dict(zip(self._weights.values(), self.averages.values(), strict=True))
        aliases = self._model.named_parameters(remove_duplicate=False)
        return {alias: averages[weight] for alias, weight in aliases if weight.requires_grad}

    def update(self, step: int) -> None:
        torch._foreach_lerp_(*self._parts, 1 - decay_at(step, self._config))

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
