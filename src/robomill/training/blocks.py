"""Recomputes and watches a model's repeated blocks."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from robomill.launch.pulse import Pulse
from robomill.models.model import Model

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


def recompute(block: nn.Module, kind: str, *, in_graph: bool = False) -> None:
    """Replaces `forward` in place: a wrapper would rename the weights, and enclose FSDP's hooks."""
    # A CUDA graph cannot read a generator's state. It refuses a step that draws from one.
    again = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=not in_graph)
    if kind == "full":
        block.forward = again
    elif kind == "selective":
        contexts = partial(create_selective_checkpoint_contexts, DEAR_OPERATIONS)
        block.forward = partial(again, context_fn=contexts)


def beat_in_passes(model: Model, pulse: Pulse) -> None:
    """Ahead of FSDP's hooks, so that ranks that wait there are seen to be further than one that
    hangs."""
    for module in (model, *model.blocks):
        module.register_forward_pre_hook(lambda *_: pulse.beat("in the forward pass"), prepend=True)
    model.register_forward_hook(lambda *_: pulse.beat("in the backward pass"))
