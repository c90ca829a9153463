"""Context parallelism: several ranks share the tokens of one sample.

Each rank takes its part of every group of tokens, such as a frame, so any number of groups works,
and whatever is given for a group needs no splitting. Parts may differ by a token; nothing is
padded. Self-attention trades tokens for heads, and does not mind their order.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor


@dataclass(frozen=True)
class TokenSplit:
    ranks: dist.ProcessGroup
    rank: int
    groups: int
    parts: tuple[int, ...]
    """The tokens that each rank has of one group."""

    @classmethod
    def of(cls, ranks: dist.ProcessGroup, tokens: int, groups: int) -> "TokenSplit":
        least, extra = divmod(tokens // groups, ranks.size())
        parts = tuple(least + (rank < extra) for rank in range(ranks.size()))
        return cls(ranks, ranks.rank(), groups, parts)

    def own(self, tokens: Tensor) -> Tensor:
        """(B, N, ...) to this rank's (B, n, ...)."""
        grouped = tokens.unflatten(1, (self.groups, -1))
        return grouped.split(list(self.parts), dim=2)[self.rank].flatten(1, 2)

    def all(self, tokens: Tensor) -> Tensor:
        """The inverse. Every rank then takes the same loss, so the gradient that comes back is
        their sum, and averaging over ranks makes it right."""
        copies = tokens.transpose(0, 1).expand(len(self.parts), -1, -1, -1)
        parts = self._collect(copies).transpose(0, 1).split(self._counts, dim=1)
        return torch.cat([p.unflatten(1, (self.groups, -1)) for p in parts], dim=2).flatten(1, 2)

    def for_attention(self, heads: Tensor) -> Tensor:
        """Own tokens with all heads (B, n, H, d) to all tokens with own heads (B, N, h, d)."""
        by_rank = heads.unflatten(2, (len(self.parts), -1)).permute(2, 1, 0, 3, 4)
        return self._collect(by_rank).transpose(0, 1)

    def from_attention(self, heads: Tensor) -> Tensor:
        """The inverse."""
        own = [self._counts[self.rank]] * len(self.parts)
        by_rank = self._exchange(heads.transpose(0, 1), self._counts, own)
        return by_rank.unflatten(0, (len(self.parts), -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)

    @property
    def _counts(self) -> list[int]:
        return [self.groups * part for part in self.parts]

    def _collect(self, by_rank: Tensor) -> Tensor:
        """Send (ranks, n, ...), an entry to each rank, and get (N, ...)."""
        return self._exchange(
            by_rank.flatten(0, 1), [by_rank.shape[1]] * len(by_rank), self._counts
        )

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return wait_tensor(
            all_to_all_single_autograd(rows.contiguous(), received, sent, self.ranks)
        )
