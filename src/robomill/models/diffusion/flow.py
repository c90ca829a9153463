"""Implements flow matching and its solvers: Euler steps, and Cosmos's two-step method.

At noise level s in [0, 1], a sample is (1 - s) * clean + s * noise. Cosmos writes the same as clean
+ sigma * noise, scaled by 1 - s, with sigma = s / (1 - s).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from robomill.config.diffusion import FlowConfig, SamplingConfig
from robomill.models.diffusion import draws
from robomill.models.diffusion.prefix import Prefix, continued

Level = TypeVar("Level", float, Tensor)
# Cosmos draws a few sigmas log-uniformly from far above the rest.
HIGH_SHARE, HIGH_SIGMAS = 0.05, (200, 1e5)
BELL_LEVELS = 1000  # noise levels over which the bell weighting is averaged, as in Fast-WAM
Streams = dict[str, Tensor]
Denoiser = Callable[[Streams, float], Streams]
"""Predicts the clean streams from noisy ones and their noise level."""
SIGMA_MAX, SIGMA_MIN, RHO = 80.0, 0.002, 7  # Cosmos spaces its sigmas evenly in their 7th root


def draw_levels(seeds: Tensor, shape: Sequence[int], config: FlowConfig) -> Tensor:
    """Draws (B, *shape) training noise levels, from the shifted uniform or the log-normal."""
    if config.levels == "uniform":
        return shifted(draws.uniform(seeds, "level", shape), config.shift)
    low, high = map(math.log, HIGH_SIGMAS)
    log_sigmas = torch.where(
        draws.uniform(seeds, "is high", shape) < HIGH_SHARE,
        low + (high - low) * draws.uniform(seeds, "high level", shape),
        draws.normal(seeds, "level", shape) + math.log(config.shift),
    )
    return log_sigmas.double().sigmoid().float()  # in float32, the last bit depends on the batch


def flow_errors(
    output: Tensor, clean: Tensor, noise: Tensor, levels: Tensor, config: FlowConfig
) -> Tensor:
    """Returns the weighted squared error of each value. `levels` must broadcast to `output`."""
    is_clean = config.predict == "clean"
    errors = (output - (clean if is_clean else noise - clean)).square()
    if config.weighting == "plain":
        return errors
    if config.weighting == "bell":
        return errors * _bell(levels) / _mean_bell(config.shift)
    # 1 + 1 / sigma² is this over s², and an error in velocity is 1 / s of one in the clean sample.
    weight = levels**2 + (1 - levels) ** 2
    return errors * (weight / levels**2 if is_clean else weight)


def _bell(levels: Tensor) -> Tensor:
    """Weights noise levels by a bell curve that is zero at 0 and 1."""
    return torch.exp(-2 * (levels - 0.5) ** 2) - math.exp(-0.5)


@cache
def _mean_bell(shift: float) -> float:
    shares = torch.arange(1, BELL_LEVELS + 1, dtype=torch.float64, device="cpu") / BELL_LEVELS
    return _bell(shifted(shares, shift)).mean().item()


def denoised(output: Tensor, noisy: Tensor, level: float, config: FlowConfig) -> Tensor:
    """Converts the network's output, a velocity or a clean sample, to the clean sample."""
    return output if config.predict == "clean" else noisy - level * output


def shifted(level: Level, shift: float) -> Level:
    """Applies the timestep shift, which multiplies sigma. Above 1, it moves toward more noise."""
    return shift * level / (1 + (shift - 1) * level)


def mean_within(
    errors: Tensor, lengths: Tensor | None, first_row: int = 0, spacing: int = 1
) -> Tensor:
    """Averages (B, N) errors within each sample and then over samples, leaving out padding.

    Column i is at row `first_row + spacing * i`, and counts if that is below the sample's length.
    """
    if lengths is None:
        return errors.mean()
    rows = first_row + spacing * torch.arange(errors.shape[1], device=errors.device)
    counts = rows < lengths[:, None]
    return ((errors * counts).sum(1) / counts.sum(1).clamp(min=1)).mean()


def sampling_levels(flow: FlowConfig, sampling: SamplingConfig) -> list[float]:
    """Returns the sampler's noise levels, which fall to 0.

    Cosmos's schedule takes one more step than `sampling.steps`, from its lowest sigma.
    """
    shares = [step / sampling.steps for step in range(sampling.steps + 1)]
    if flow.levels == "uniform":
        return [1.0, *(shifted(1 - share, sampling.shift or flow.shift) for share in shares[1:])]
    top, bottom = SIGMA_MAX ** (1 / RHO), SIGMA_MIN ** (1 / RHO)
    sigmas = [(top + share * (bottom - top)) ** RHO for share in shares]
    return [*(sigma / (1 + sigma) for sigma in sigmas), 0.0]


def sample_stream(
    network: Callable[[Tensor, float], Tensor],
    noise: Tensor,
    flow: FlowConfig,
    sampling: SamplingConfig,
    prefix: Prefix | None = None,
) -> Tensor:
    """Samples one tensor from `noise`. `network` takes the noisy tensor and its noise level.

    Action chunks may be given a `prefix` to begin with.
    """

    def guess(noisy: Streams, level: float) -> Streams:
        def denoise(x: Tensor) -> Tensor:
            return denoised(network(x, level), x, level, flow)

        return {"x": continued(denoise, noisy["x"], level, prefix, sampling.prefix_guidance)}

    levels = sampling_levels(flow, sampling)
    return solve(guess, {"x": noise}, levels, two_step=sampling.solver == "two_step")["x"]


def solve(denoise: Denoiser, noise: Streams, levels: list[float], *, two_step: bool) -> Streams:
    """Integrates from `noise` along `levels` to clean streams, calling `denoise` once a step."""
    x = {name: levels[0] * values for name, values in noise.items()}
    guess: Streams = {}
    for step, level in enumerate(levels[:-1]):
        earlier, guess = guess, denoise(x, level)
        x = {name: guess[name].lerp(x[name], levels[step + 1] / level) for name in x}
        if two_step and step and (gain := _trend_gain(*levels[step - 1 : step + 2])):
            x = {name: x[name] + gain * (guess[name] - earlier[name]) for name in x}
    return x


def _trend_gain(before: float, now: float, after: float) -> float:
    """Returns the correction to Euler's step, if the prediction is linear in log sigma."""
    if before == 1 or after == 0:  # log sigma is infinite there
        return 0.0
    logs = [math.log(level / (1 - level)) for level in (before, now, after)]
    last_length, length = logs[0] - logs[1], logs[1] - logs[2]
    return (1 - after) * (length + math.expm1(-length)) / last_length
