"""Cross-entropy over a vocabulary too large for a batch's logits to be held at once."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = 2**27  # 512 MiB in fp32: 521 tokens of PaliGemma's vocabulary


def token_losses(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy, and the log of the sum that normalises its logits.

    `hidden` is (tokens, width) and `head` (vocabulary, width). With several lots of tokens, each
    one's logits are dropped, and computed again for the backward pass.
    """
    size = max(LOGITS_AT_ONCE // len(head), 1)
    if len(labels) <= size:
        return _of_lot(hidden, head, labels)
    lots = [
        checkpoint(_of_lot, rows, head, own, use_reentrant=False, preserve_rng_state=False)
        for rows, own in zip(hidden.split(size), labels.split(size), strict=True)
    ]
    entropies, log_sums = map(torch.cat, zip(*lots, strict=True))
    return entropies, log_sums


def _of_lot(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, head).float()
    log_sums = logits.logsumexp(1)
    return log_sums - logits.gather(1, labels[:, None])[:, 0], log_sums
