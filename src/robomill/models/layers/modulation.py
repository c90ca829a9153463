"""What the two kinds of block share.

Shapes: B samples, N tokens, D width. The tokens form G equal groups, such as the frames of all
views, each with its own timestep. Modulation is computed for a group and broadcast, never stored
for each token. It stays in fp32 under autocast, and the tokens in the precision that they came in.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.layers.attention import EPS
from robomill.models.layers.context import TokenSplit
from robomill.models.layers.positions import Rotation


class Time(NamedTuple):
    embedding: Tensor
    """(B, G, D)"""
    modulation: Tensor
    """(B, G, a multiple of D), which all blocks add to their own."""


class Surroundings(NamedTuple):
    """All that a block gets besides its tokens."""

    time: Time
    rotation: Rotation
    text: Tensor | None
    image: Tensor | None
    split: TokenSplit | None
    text_bias: Tensor | None = None


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    groups = F.layer_norm(x.float(), x.shape[-1:], eps=EPS).unflatten(1, (shift.shape[1], -1))
    return torch.addcmul(shift[:, :, None], groups, 1 + scale[:, :, None]).flatten(1, 2)


def add_gated(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    gated = branch.unflatten(1, (gate.shape[1], -1)) * gate[:, :, None]
    return (x + gated.flatten(1, 2)).to(x.dtype)


def mlp(
    inputs: int, hidden: int, outputs: int, activation: nn.Module, *, bias: bool = True
) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden, bias), activation, nn.Linear(hidden, outputs, bias)
    return nn.Sequential(*layers)


def zeroed(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
