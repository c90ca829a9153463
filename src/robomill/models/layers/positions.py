"""Codes for places and times."""

import math

import torch
from torch import Tensor

BASE = 10_000.0
Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, each (tokens, 1, head size / 2)."""


def sinusoid(values: Tensor, channels: int) -> Tensor:
    """(...) to (..., channels), cosines first."""
    half = channels // 2
    rates = torch.exp(-math.log(BASE) * torch.arange(half, device=values.device) / half)
    angles = values.float()[..., None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def grid_positions(frames: range, height: int, width: int, device: torch.device) -> Tensor:
    """The (frame, row, column) of each token of a clip, frame by frame: (tokens, 3)."""
    spans = ((frames.start, frames.stop), (0, height), (0, width))
    return torch.cartesian_prod(*(torch.arange(*span, device=device) for span in spans))


def rotation_3d(positions: Tensor, head_size: int) -> Rotation:
    """Rotary angles: a third of each head for rows, a third for columns, the rest for frames."""
    side = head_size // 6
    angles = [
        positions[:, axis, None]
        * BASE ** -(torch.arange(pairs, dtype=torch.float64, device=positions.device) / pairs)
        for axis, pairs in enumerate([head_size // 2 - 2 * side, side, side])
    ]
    joined = torch.cat(angles, dim=-1)[:, None]
    return joined.cos().float(), joined.sin().float()


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn adjacent pairs of channels of (B, tokens, heads, head size)."""
    cos, sin = rotation
    x, y = heads.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1).flatten(-2)
