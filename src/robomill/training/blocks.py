"""Recomputes and compiles a model's repeated blocks."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

_aten = torch.ops.aten
DEAR_OPERATIONS = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
]
"""Selective recompute keeps what these give, and redoes the cheap operations between them."""


def recompute(block: nn.Module, kind: str) -> None:
    """Replaces `forward` in place: a wrapper would rename the weights, and enclose FSDP's hooks."""
    if kind == "full":
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    elif kind == "selective":
        contexts = partial(create_selective_checkpoint_contexts, DEAR_OPERATIONS)
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)


def compile_block(block: nn.Module) -> None:
    block.forward = torch.compile(block.forward, dynamic=False)
