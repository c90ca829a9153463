"""Defines the parts that turn observations into one vector, and that vector into actions.

Positions enter and actions leave in fp32, since bf16 resolves only 1 part in 256 of their range.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.layers.blocks import zeroed
from robomill.models.visuomotor.config import TEXT_WIDTH

# A keypoint moves little when an object does. At the scale of the mean feature it would be drowned
# out, and the policy would locate objects less precisely.
KEYPOINT_RANGE = 4


class Fp32Linear(nn.Linear):
    """A linear layer that ignores autocast."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class TextPooling(nn.Module):
    """Reduces a text's embeddings (B, length, channels) to one vector (B, `TEXT_WIDTH`)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.tokens = nn.Linear(channels, TEXT_WIDTH)
        self.out = nn.Linear(TEXT_WIDTH, TEXT_WIDTH)

    def forward(self, text: Tensor) -> Tensor:
        is_token = text.any(-1, keepdim=True)  # the padding is zeros
        # A nonlinearity before the mean lets a single word tell two similar tasks apart.
        tokens = F.silu(self.tokens(F.rms_norm(text.float(), text.shape[-1:], eps=1e-6)))
        mean = (tokens * is_token).sum(1, dtype=torch.float32) / is_token.sum(1).clamp(min=1)
        return F.silu(self.out(F.layer_norm(mean, [TEXT_WIDTH])))


class SpatialPooling(nn.Module):
    """Reduces a grid of features (N, h, w, channels) to keypoints, and to the mean feature.

    A keypoint is the expected image position under a softmax over the grid, in ±`KEYPOINT_RANGE`.
    """

    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.logits = nn.Linear(channels, keypoints, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        """Returns (N, 2 x keypoints + channels)."""
        features = self.norm(grid)
        rows, columns = (
            torch.linspace(-KEYPOINT_RANGE, KEYPOINT_RANGE, size, device=grid.device)
            for size in grid.shape[1:3]
        )
        logits = self.logits(features).float()
        shares = logits.flatten(1, 2).softmax(1).view_as(logits)
        y = (shares.sum(2) * rows[:, None]).sum(1)
        x = (shares.sum(1) * columns[:, None]).sum(1)
        return torch.cat([x, y, features.mean((1, 2), dtype=torch.float32)], dim=1)


class MlpBlock(nn.Module):
    """A pre-norm residual block of two linear layers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.fc2(F.gelu(self.fc1(self.norm(x))))


class ChunkHead(nn.Module):
    """Maps vectors (..., width) to chunks (..., steps, channels), which start at zero."""

    def __init__(self, width: int, layers: int, steps: int, channels: int) -> None:
        super().__init__()
        self.steps = steps
        self.blocks = nn.Sequential(*(MlpBlock(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.out = zeroed(Fp32Linear(width, steps * channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.norm(self.blocks(x))).unflatten(-1, (self.steps, -1))
