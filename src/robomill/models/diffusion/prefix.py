"""Implements real-time chunking: a chunk begins with the actions that run while it is computed.

Any flow policy can be steered to that prefix. A world-action model also reads it, as steps without
noise, and `model.max_delay` trains a policy to read it.

Shapes: B samples, and N noisy chunks of S steps and C channels.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from robomill.models.diffusion import draws

PREFIX_SHARE = 0.5  # the other training samples have none, like an episode's first chunk
# A robot's prefix comes from an older observation. A policy that has only seen flawless ones trusts
# them over what it observes, so training lets them drift, by this much a step in normalized units.
DRIFT = 0.12


class Prefix(NamedTuple):
    """The leading actions of each sample's chunk that are already decided.

    Its shapes do not depend on the delay, so one CUDA graph serves every delay.
    """

    actions: Tensor
    """(B, S, C), normalized. Only the steps in `held` count."""
    held: Tensor
    """(B, S) bool"""

    @classmethod
    def given(cls, batch: Mapping[str, Tensor]) -> Self | None:
        """Returns the prefix that a prediction is asked to continue, if there is one."""
        return cls(batch["prefix"], batch["held"]) if "prefix" in batch else None

    @classmethod
    def drawn(cls, batch: Mapping[str, Tensor], max_delay: int) -> Self | None:
        """Takes up to `max_delay` of each training sample's own actions. With 0 there is none."""
        if not max_delay:
            return None
        seeds, actions = batch["seed"], batch["actions"]
        shares = draws.uniform(seeds, "delay", [1]) / PREFIX_SHARE
        delays = (shares * max_delay).ceil() * (shares < 1)
        drift = DRIFT * draws.normal(seeds, "prefix drift", actions.shape[1:]).cumsum(1)
        return cls(actions + drift, torch.arange(actions.shape[1], device=seeds.device) < delays)

    def up_to(self, count: int) -> Self:
        """Returns the prefix, cut to at most `count` steps."""
        steps = torch.arange(self.held.shape[1], device=self.held.device)
        return self._replace(held=self.held & (steps < count))

    def over(self, chunks: Tensor) -> Tensor:
        """Writes the prefix over the leading steps of chunks (B, N, S, C)."""
        return torch.where(self.held[:, None, :, None], self.actions[:, None], chunks)

    def as_clean(self, noisy: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Puts the prefix in `noisy` at noise level 0. `levels` (B, N) come back as (B, N, S)."""
        return self.over(noisy), levels[..., None] * ~self.held[:, None]


def continued(
    denoise: Callable[[Tensor], Tensor],
    noisy: Tensor,
    level: float,
    prefix: Prefix | None,
    guidance: float,
) -> Tensor:
    """Predicts the clean chunks for one solver step, and steers them to begin with any `prefix`.

    With no `guidance` the prefix is inpainted, so the next step shows it to the network, with as
    much noise as the rest has. Otherwise its error moves the whole chunk, through the denoiser's
    Jacobian (pseudoinverse guidance). `noisy` may have further channels, of padding.
    """
    if not prefix:
        return denoise(noisy)
    if not guidance:
        return prefix.over(denoise(noisy))
    with torch.enable_grad():
        tracked = denoise(noisy := noisy.detach().requires_grad_())
    clean = tracked.detach()
    (pull,) = torch.autograd.grad(tracked, noisy, prefix.over(clean) - clean)
    # This weight is exact for standard normal actions. It is infinite for pure noise.
    exact = (level**2 + (1 - level) ** 2) / (level * (1 - level)) if level < 1 else math.inf
    return clean + level * min(exact, guidance) * pull[..., : clean.shape[-1]]
