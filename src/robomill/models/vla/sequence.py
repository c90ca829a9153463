"""Who sees whom, and at which positions, in a sequence of pictures, text, codes and actions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robomill.config.language import Kind


class Attending(NamedTuple):
    positions: Tensor
    """(B, queries)"""
    sees: Tensor
    """(B, 1, queries, keys)"""


def with_pictures(kinds: Tensor, picture_tokens: int) -> Tensor:
    """Pictures come first, and are one prompt with the text that follows them."""
    return F.pad(kinds, (picture_tokens, 0), value=Kind.PROMPT)


def prefix_attention(kinds: Tensor) -> Attending:
    """Of all but the actions. A token sees its own block and the earlier ones: a run of prompt
    tokens is one block, and any other token is its own."""
    is_real, is_prompt = kinds != Kind.PADDING, kinds == Kind.PROMPT
    blocks = (~(is_prompt & F.pad(is_prompt[:, :-1], (1, 0)))).cumsum(1)
    sees = (blocks[:, None] <= blocks[:, :, None]) & is_real[:, None]
    return Attending(is_real.cumsum(1) - 1, sees[:, None])


def action_attention(kinds: Tensor, chunks: int, steps: int) -> Attending:
    """Each chunk sees the pictures, the text and itself. It stands right after the text, where it
    does at inference, when there are no codes."""
    is_seen = (kinds == Kind.PROMPT) | (kinds == Kind.TARGET)
    places = torch.arange(chunks * steps, device=kinds.device)
    own = (places // steps)[:, None] == places // steps
    sees = [is_seen[:, None].expand(-1, len(places), -1), own.expand(len(kinds), -1, -1)]
    positions = is_seen.sum(1, keepdim=True) + places % steps
    return Attending(positions, torch.cat(sees, dim=2)[:, None])
