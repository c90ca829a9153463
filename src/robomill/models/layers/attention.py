"""Implements attention with normalized queries and keys, and its context parallelism."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.layers.embeddings import Rotation

EPS = 1e-6
QUERIES_TO_A_KEY = 8


@dataclass(frozen=True)
class TokenSplit:
    """Splits a token sequence over ranks, for context parallelism.

    Each rank takes its part of every group of tokens, such as a frame, so any number of groups
    works, and per-group conditions need no splitting. Parts may differ by a token; nothing is
    padded. Self-attention exchanges tokens for heads, and does not depend on their order.
    """

    ranks: dist.ProcessGroup
    rank: int
    groups: int
    parts: tuple[int, ...]
    """How many of one group's tokens each rank has."""

    @classmethod
    def of(cls, ranks: dist.ProcessGroup, tokens: int, groups: int) -> "TokenSplit":
        """Splits `tokens` in `groups` equal groups as evenly as possible over `ranks`."""
        least, extra = divmod(tokens // groups, ranks.size())
        parts = tuple(least + (rank < extra) for rank in range(ranks.size()))
        return cls(ranks, ranks.rank(), groups, parts)

    def own(self, tokens: Tensor) -> Tensor:
        """Selects this rank's tokens (B, n, ...) from all tokens (B, N, ...)."""
        grouped = tokens.unflatten(1, (self.groups, -1))
        return grouped.split(list(self.parts), dim=2)[self.rank].flatten(1, 2)

    def all(self, tokens: Tensor) -> Tensor:
        """Gathers all tokens on every rank, which inverts `own`.

        Every rank then computes the same loss, so the gradient that comes back is their sum, and
        averaging over ranks makes it right.
        """
        copies = tokens.transpose(0, 1).expand(len(self.parts), -1, -1, -1)
        parts = self._collect(copies).transpose(0, 1).split(self._counts, dim=1)
        return torch.cat([p.unflatten(1, (self.groups, -1)) for p in parts], dim=2).flatten(1, 2)

    def for_attention(self, heads: Tensor) -> Tensor:
        """Exchanges local tokens (B, n, H, d) for all tokens of this rank's heads (B, N, h, d)."""
        by_rank = heads.unflatten(2, (len(self.parts), -1)).permute(2, 1, 0, 3, 4)
        return self._collect(by_rank).transpose(0, 1)

    def from_attention(self, heads: Tensor) -> Tensor:
        """Inverts `for_attention`."""
        own = [self._counts[self.rank]] * len(self.parts)
        by_rank = self._exchange(heads.transpose(0, 1), self._counts, own)
        return by_rank.unflatten(0, (len(self.parts), -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)

    @property
    def _counts(self) -> list[int]:
        return [self.groups * part for part in self.parts]

    def _collect(self, by_rank: Tensor) -> Tensor:
        """Sends one entry of (ranks, n, ...) to each rank, and receives (N, ...)."""
        return self._exchange(
            by_rank.flatten(0, 1), [by_rank.shape[1]] * len(by_rank), self._counts
        )

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        from torch.distributed import _functional_collectives as collectives  # slow to import

        return collectives.wait_tensor(
            collectives.all_to_all_single_autograd(rows.contiguous(), received, sent, self.ranks)
        )


class Attention(nn.Module):
    """Multi-head self- or cross-attention, with RMSNorm on the queries and keys."""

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
        """`inner` is the width of all heads together, by default that of the tokens."""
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
        """Attends from `tokens` (B, N, D) to `context` (B, M, context width).

        Norms and RoPE run in fp32 even under autocast. With a `split`, both inputs are this rank's
        part of the same tokens. `offset` is added to the values, and `bias` (B, 1, 1, M) to the
        logits.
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
        """Returns normalized queries and keys before RoPE, and values: (B, N or M, heads, size)."""
        q = self._normed(self.q(tokens), self.norm_q)
        k = self._normed(self.k(context), self.norm_k)
        return q, k, self.v(context).unflatten(-1, (self.heads, -1))

    def _normed(self, values: Tensor, norm: nn.RMSNorm) -> Tensor:
        batch, tokens, _ = values.shape
        spans = values.float().unflatten(-1, (-1, *norm.normalized_shape))
        return norm(spans).view(batch, tokens, self.heads, -1)


class OneToken(nn.Module):
    """Cross-attention to a single token, which needs no queries or keys: its weight is 1."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.v, self.o = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, tokens: Tensor, context: Tensor, **_: None) -> Tensor:
        return self.o(self.v(context))


def attend(q: Tensor, k: Tensor, v: Tensor, sees: Tensor | None = None) -> Tensor:
    """Runs scaled dot-product attention on (B, tokens, heads, size), in the values' dtype.

    `sees` is (..., queries, keys): a boolean mask, or a bias for the logits.
    """
    q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, sees).transpose(1, 2)


def _attend_in_parts(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Splits the queries into several samples if there are few keys.

    A GPU parallelizes the backward pass over keys, so most of it would otherwise idle.
    """
    parts = max(q.shape[1] // (QUERIES_TO_A_KEY * k.shape[1]), 1)
    while q.shape[1] % parts:
        parts -= 1
    if parts == 1 or not torch.is_grad_enabled():
        return attend(q, k, v, bias)
    k, v = k.repeat_interleave(parts, 0), v.repeat_interleave(parts, 0)
    bias = None if bias is None else bias.repeat_interleave(parts, 0)
    return attend(q.reshape(len(k), -1, *q.shape[2:]), k, v, bias).reshape(q.shape)
