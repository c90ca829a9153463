"""An exponential moving average of a model's weights."""

import copy

import torch

from robomill.models.model import Model


class Ema:
    def __init__(self, model: Model, decay: float) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self._decay = decay
        self._averages: list[torch.Tensor] = list(self.model.parameters())
        self._weights: list[torch.Tensor] = list(model.parameters())

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay starts low, or a short run's average would still be mostly its first weights.
        decay = min(self._decay, step / (step + 9))
        torch._foreach_lerp_(self._averages, self._weights, 1 - decay)
