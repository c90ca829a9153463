"""Losses of the averaged weights on fixed held-out samples."""

import math
from collections import defaultdict
from contextlib import nullcontext

import torch
from torch import Tensor

from robomill.launch.pulse import Pulse
from robomill.loading.order import fixed_draws
from robomill.loading.samples import Samples
from robomill.training.failures import NotFiniteError
from robomill.training.learner import Learner
from robomill.training.world import World


@torch.no_grad()
def validate(
    learner: Learner, samples: Samples, world: World, pulse: Pulse, pass_size: int
) -> dict[str, float]:
    """The samples are shared out over the ranks."""
    draws = fixed_draws(samples.windows.spread(learner.config.validation_samples))
    if not draws:
        return {}
    readers = world.layout.readers
    share = draws[world.reader :: readers]
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=world.device))
    learner.model.eval()
    with learner.ema.swapped_in() if learner.ema else nullcontext():
        # Sharded weights need as many passes on every rank: one with no sample left repeats one.
        for start in range(0, math.ceil(len(draws) / readers), pass_size):
            pulse.beat("validating")
            lot = share[start : start + pass_size]
            for name, value in learner.losses(samples.batch(lot or draws[:1])).items():
                totals[f"val_{name}"] += value * len(lot)
    learner.model.train()
    sums = world.gather(torch.stack(list(totals.values()))).sum(0) / world.layout.context
    means = dict(zip(totals, (sums / len(draws)).tolist(), strict=True))
    if not all(map(math.isfinite, means.values())):
        raise NotFiniteError(f"Validation gave {means}", pulse.step, None)
    return means
