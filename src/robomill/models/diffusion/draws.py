"""Random numbers that belong to a sample, whatever batch, rank or device it is in.

Each number is a hash (SplitMix64) of the sample's seed, a purpose and a counter. Unlike one
generator for each sample, that is a few tensor operations for the whole batch, and has no state.
"""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

_GAMMA, _MIX_1, _MIX_2 = (
    constant - 2**64  # as int64, whose products wrap around like uint64's
    for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_BITS = 23  # with half a step added, these are still exact in float32


def uniform(seeds: Tensor, purpose: str, shape: Sequence[int] = ()) -> Tensor:
    """(B, *shape), strictly between 0 and 1."""
    streams = _mix(seeds + zlib.crc32(purpose.encode()))
    counters = torch.arange(1, math.prod(shape) + 1, device=seeds.device) * _GAMMA
    bits = _shift_right(_mix(streams[:, None] + counters), 64 - _BITS)
    return ((bits.float() + 0.5) / 2**_BITS).view(len(seeds), *shape)


def normal(seeds: Tensor, purpose: str, shape: Sequence[int]) -> Tensor:
    return torch.erfinv(2 * uniform(seeds, purpose, shape) - 1) * math.sqrt(2)


def power_law(seeds: Tensor, purpose: str, shape: Sequence[int], power: float) -> Tensor:
    """Beta(power, 1)."""
    # In float32, the last bit of a power depends on where in the batch the CPU's vectors end.
    return (uniform(seeds, purpose, shape).double() ** (1 / power)).float()


def _mix(values: Tensor) -> Tensor:
    values = (values ^ _shift_right(values, 30)) * _MIX_1
    values = (values ^ _shift_right(values, 27)) * _MIX_2
    return values ^ _shift_right(values, 31)


def _shift_right(values: Tensor, bits: int) -> Tensor:
    """Fills with zeros, where `>>` copies the sign."""
    return (values >> bits) & (2 ** (64 - bits) - 1)
