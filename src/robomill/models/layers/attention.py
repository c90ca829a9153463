"""Attention with normalised queries and keys, as Wan and as Cosmos have it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.layers.context import TokenSplit
from robomill.models.layers.positions import Rotation

EPS = 1e-6
QUERIES_TO_A_KEY = 8


class Attention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        context_width: int,
        *,
        bias: bool,
        norm_each_head: bool,
        inner: int | None = None,
    ) -> None:
        """`inner` is the width of all heads together, if it is not that of the tokens."""
        super().__init__()
        self.heads, inner = heads, inner or width
        inputs = (width, context_width, context_width)
        self.q, self.k, self.v = (nn.Linear(size, inner, bias) for size in inputs)
        self.o = nn.Linear(inner, width, bias)
        normed = inner // heads if norm_each_head else inner
        self.norm_q, self.norm_k = (nn.RMSNorm(normed, EPS) for _ in range(2))

    def forward(
        self,
        tokens: Tensor,
        context: Tensor,
        rotation: Rotation | None = None,
        split: TokenSplit | None = None,
        offset: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """(B, N, D) attends to (B, M, any). Norms and rotation are in fp32 also under autocast.

        With a `split`, both are this rank's part of the same tokens. `offset` adds to the values,
        and `bias` (B, 1, 1, M) to the logits.
        """
        q, k, v = self.project(tokens, context)
        if rotation is not None:
            q, k = rotation.turn(q), rotation.turn(k)
        if offset is not None:  # before attention, where the tokens are fewer
            v = v + offset.view(self.heads, -1)
        q, k = q.to(v.dtype), k.to(v.dtype)
        if split:
            q, k, v = split.for_attention(torch.cat([q, k, v])).chunk(3)
        heads = _attend_in_parts(q, k, v, None if bias is None else bias.to(v.dtype))
        return self.o((split.from_attention(heads) if split else heads).flatten(2))

    def project(self, tokens: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys, normalised and not yet turned, and values: (B, N or M, heads, size)."""
        q = self._normed(self.q(tokens), self.norm_q)
        k = self._normed(self.k(context), self.norm_k)
        return q, k, self.v(context).unflatten(-1, (self.heads, -1))

    def _normed(self, values: Tensor, norm: nn.RMSNorm) -> Tensor:
        batch, tokens, _ = values.shape
        spans = values.float().unflatten(-1, (-1, *norm.normalized_shape))
        return norm(spans).view(batch, tokens, self.heads, -1)


class OneToken(nn.Module):
    """Attention to a single token, which every query finds whatever it asks."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.v, self.o = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, tokens: Tensor, context: Tensor, **_: None) -> Tensor:
        return self.o(self.v(context))


def attend(q: Tensor, k: Tensor, v: Tensor, sees: Tensor | None = None) -> Tensor:
    """(B, tokens, heads, size), in the values' precision. `sees` is (..., queries, keys):
    a mask, or what adds to the logits."""
    q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, sees).transpose(1, 2)


def _attend_in_parts(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """A GPU shares the backward pass out by keys. With few of them most of it would idle, so the
    queries are cut into several samples."""
    parts = max(q.shape[1] // (QUERIES_TO_A_KEY * k.shape[1]), 1)
    while q.shape[1] % parts:
        parts -= 1
    if parts == 1:
        return attend(q, k, v, bias)
    k, v = k.repeat_interleave(parts, 0), v.repeat_interleave(parts, 0)
    bias = None if bias is None else bias.repeat_interleave(parts, 0)
    return attend(q.reshape(len(k), -1, *q.shape[2:]), k, v, bias).reshape(q.shape)
