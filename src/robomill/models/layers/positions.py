"""Codes for places and times."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BASE = 10_000.0


class Rotation(NamedTuple):
    cos: Tensor
    """(tokens, 1, head size)"""
    sin: Tensor
    """With the sign that each channel's partner gets."""
    pairs_neighbours: bool
    """As Wan does; Cosmos and Gemma pair a channel of each half."""

    @classmethod
    def by(cls, angles: Tensor, *, pairs_neighbours: bool) -> "Rotation":
        """(tokens, 1, head size / 2)"""
        cos, sin, axis = angles.cos().float(), angles.sin().float(), -1 if pairs_neighbours else -2
        both = (torch.stack(pair, dim=axis).flatten(-2) for pair in [(cos, cos), (-sin, sin)])
        return cls(next(both), next(both), pairs_neighbours)

    def turn(self, heads: Tensor) -> Tensor:
        """(B, tokens, heads, head size)"""
        # Not a stack of the two turned halves, which torch 2.11 compiles badly for a GPU.
        shape, axis = ((-1, 2), -1) if self.pairs_neighbours else ((2, -1), -2)
        return heads * self.cos + heads.unflatten(-1, shape).flip(axis).flatten(-2) * self.sin


def sinusoid(values: Tensor, channels: int) -> Tensor:
    """(...) to (..., channels), cosines first."""
    half = channels // 2
    rates = torch.exp(-math.log(BASE) * torch.arange(half, device=values.device) / half)
    angles = values.float()[..., None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def grid_positions(frames: range, height: int, width: int, device: torch.device) -> Tensor:
    """The (frame, row, column) of each token of a clip, frame by frame: (tokens, 3)."""
    spans = ((frames.start, frames.stop), (0, height), (0, width))
    return torch.cartesian_prod(*(torch.arange(*span, device=device) for span in spans)).float()


def rotation_1d(positions: Tensor, head_size: int, *, pairs_neighbours: bool) -> Rotation:
    """The whole of each head turns with the position. `positions` are (..., tokens)."""
    pairs = torch.arange(head_size // 2, dtype=torch.float64, device=positions.device)
    angles = positions[..., None, None] * BASE ** -(pairs / len(pairs))
    return Rotation.by(angles, pairs_neighbours=pairs_neighbours)


def rotation_3d(
    positions: Tensor, head_size: int, scales: Sequence[float], *, pairs_neighbours: bool
) -> Rotation:
    """A third of each head turns with the row, a third with the column, the rest with the frame.

    An axis's scale divides its slowest rate, and leaves its fastest.
    """
    side, angles = head_size // 6, []
    for axis, pairs in enumerate([head_size // 2 - 2 * side, side, side]):
        base = BASE * scales[axis] ** (pairs / max(pairs - 1, 1))
        steps = torch.arange(pairs, dtype=torch.float64, device=positions.device)
        angles.append(positions[:, axis, None] * base ** -(steps / pairs))
    return Rotation.by(torch.cat(angles, dim=-1)[:, None], pairs_neighbours=pairs_neighbours)
