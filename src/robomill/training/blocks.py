"""Hooks into a model's repeated blocks, for trial calls and for activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from robomill.launch.heartbeat import Heartbeat
from robomill.models.base import Model

Shapes = tuple[torch.Size, ...]
Forward = Callable[..., Any]

_aten = torch.ops.aten
PRODUCTS = {_aten.mm.default, _aten.addmm.default}
CONVOLUTION = _aten.convolution.default
ATTENTIONS = {
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
}


def beat_in_passes(model: Model, heartbeat: Heartbeat) -> None:
    """Sends a heartbeat before each block, and after the forward pass.

    It runs before FSDP's all-gather, so a stuck rank has a lower count than those that wait for it.
    """
    for module in (model, *model.blocks):
        module.register_forward_pre_hook(
            lambda *_: heartbeat.beat("in the forward pass"), prepend=True
        )
    model.register_forward_hook(lambda *_: heartbeat.beat("in the backward pass"))


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns the tensors among the leaves of a pytree."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def shapes_in(tree: Any) -> Shapes:
    """Returns the shapes of a pytree's tensors, as a hashable key."""
    return tuple(tensor.shape for tensor in tensors_in(tree))


def cut_off(tree: Any) -> Any:
    """Detaches a pytree's tensors, keeping each one's `requires_grad`."""
    return tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), tree)


@contextmanager
def buffers_restored(module: nn.Module) -> Iterator[None]:
    """Restores the module's buffers on exit, so that a trial call leaves no trace."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    yield
    for buffer, values in buffers:
        buffer.data.copy_(values)  # unseen by autograd, which may hold it from an earlier call


def recompute(block: nn.Module, level: str, *, in_graph: bool = False) -> None:
    """Applies activation checkpointing to a block, at one of `LEVELS`.

    It replaces `forward` in place: a wrapper would rename the weights, and enclose FSDP's hooks.
    """
    block.forward = recomputed(block.forward, level, in_graph=in_graph)


def recomputed(forward: Forward, level: str, *, in_graph: bool = False) -> Forward:
    """Wraps `forward` in activation checkpointing. `in_graph` is for use in a CUDA graph."""
    if level == "none":
        return forward
    # A CUDA graph cannot read a generator's state. It refuses a step that draws from one.
    again = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=not in_graph)
    if level == "full":
        return again
    keeps = {"attention": _keeps_attention, "selective": _keeps_products}[level]
    return partial(again, context_fn=partial(create_selective_checkpoint_contexts, keeps))


def _keeps_attention(_: Any, operation: Any, *args: Any, **kwargs: Any) -> bool:
    """Keeps attention, and the matmuls that narrow their input: they cost most per byte kept."""
    narrows = operation in PRODUCTS and args[-1].shape[0] > args[-1].shape[1]
    return narrows or operation in ATTENTIONS


def _keeps_products(_: Any, operation: Any, *args: Any, **kwargs: Any) -> bool:
    return operation in PRODUCTS or operation in ATTENTIONS or operation is CONVOLUTION
