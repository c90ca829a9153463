"""Flow matching. At level s in [0, 1] a sample is (1 - s) * clean + s * noise."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from robomill.config.video_model import FlowConfig
from robomill.models.diffusion import draws

Network = Callable[[Tensor, Tensor], Tensor]
"""From noisy samples (B, ...) and their levels (B,) to what `FlowConfig.predict` names."""
Level = TypeVar("Level", float, Tensor)


def flow_loss(network: Network, clean: Tensor, seeds: Tensor, config: FlowConfig) -> Tensor:
    levels = _shifted(draws.uniform(seeds, "level"), config.shift)
    noise = draws.normal(seeds, "noise", clean.shape[1:])
    noisy = clean.lerp(noise, levels.view(-1, *[1] * (clean.ndim - 1)))
    target = clean if config.predict == "clean" else noise - clean
    return F.mse_loss(network(noisy, levels), target)


def flow_sample(
    network: Network, shape: Sequence[int], seeds: Tensor, config: FlowConfig, steps: int
) -> Tensor:
    """Euler steps from noise of (B, *shape) to a clean sample."""
    x = draws.normal(seeds, "noise", shape)
    levels = [_shifted(1 - step / steps, config.shift) for step in range(steps + 1)]
    for level, lower in pairwise(levels):
        output = network(x, torch.full((len(x),), level, device=x.device))
        velocity = (x - output) / level if config.predict == "clean" else output
        x = x + (lower - level) * velocity
    return x


def _shifted(level: Level, shift: float) -> Level:
    return shift * level / (1 + (shift - 1) * level)
