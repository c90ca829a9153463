"""Attention as Wan has it: with biases, and queries and keys normalised across all heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.layers.context import TokenSplit
from robomill.models.layers.positions import Rotation, rotate

EPS = 1e-6


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(width, EPS) for _ in range(2))

    def forward(
        self,
        tokens: Tensor,
        context: Tensor,
        rotation: Rotation | None = None,
        split: TokenSplit | None = None,
    ) -> Tensor:
        """(B, N, D) attends to (B, M, D). Norms and rotation are in fp32 also under autocast.

        With a `split`, both are this rank's part of the same tokens.
        """
        q = self.norm_q(self.q(tokens).float()).unflatten(-1, (self.heads, -1))
        k = self.norm_k(self.k(context).float()).unflatten(-1, (self.heads, -1))
        v = self.v(context).unflatten(-1, (self.heads, -1))
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        q, k = q.to(v.dtype), k.to(v.dtype)
        if split:
            q, k, v = split.for_attention(torch.cat([q, k, v])).chunk(3)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        heads = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return self.o((split.from_attention(heads) if split else heads).flatten(2))
