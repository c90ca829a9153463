"""Embedded prompts, without the work on their padding.

The published models attend to all of a prompt's 512 tokens, most of which are zeros. Tokens that
are alike have the same key and value, so one of them does for all if it is weighted by their count.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Text(NamedTuple):
    tokens: Tensor
    """(B, L, channels)"""
    bias: Tensor | None = None
    """(B, 1, 1, L), for the logits of attention."""


def without_zeros(text: Tensor, step: int) -> dict[str, Tensor]:
    """The entries of a batch, if a multiple of `step` tokens holds all prompts and one zero."""
    samples, length, _ = text.shape
    # Through NumPy, since torch is slow at float16 on a CPU.
    is_used = torch.from_numpy(text.view(torch.uint8).numpy().any((0, 2)))
    longest = int((is_used * torch.arange(1, length + 1)).max())
    kept = (longest // step + 1) * step
    if kept >= length:
        return {}
    counts = torch.ones(samples, kept)
    counts[:, -1] += length - kept
    return {"text": text[:, :kept], "text_counts": counts}


def text_of(batch: Mapping[str, Tensor]) -> Text | None:
    if "text_counts" not in batch:
        return Text(batch["text"]) if "text" in batch else None
    logs = batch["text_counts"].log()[:, None, None]
    # Softmax ignores the shift, after which bf16 holds the whole numbers and the rest precisely.
    return Text(batch["text"], logs - logs[..., -1:].round())
