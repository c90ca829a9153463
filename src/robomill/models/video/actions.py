"""Embeds, for each latent frame, the actions that lead to it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.layers.wan import zeroed


class ActionEmbedding(nn.Module):
    """It starts at zero, so published weights first compute what they did without it."""

    def __init__(self, channels: int, steps_per_frame: int, octaves: int, width: int) -> None:
        super().__init__()
        self.steps_per_frame = steps_per_frame
        self.octaves = octaves
        self.hidden = nn.Linear(steps_per_frame * channels * (1 + 2 * octaves), 4 * width)
        self.out = zeroed(nn.Linear(4 * width, width))

    def forward(self, actions: Tensor) -> Tensor:
        """(B, steps, channels) to (B, latent frames, width). No action leads to frame 0."""
        groups = actions.unflatten(1, (-1, self.steps_per_frame)).flatten(2)
        # Waves let a small network tell nearby positions apart.
        rates = math.pi * 2.0 ** torch.arange(self.octaves, device=actions.device)
        angles = (groups[..., None] * rates).flatten(2)
        features = torch.cat([groups, angles.sin(), angles.cos()], dim=-1)
        return F.pad(self.out(F.silu(self.hidden(features))).float(), (0, 0, 1, 0))
