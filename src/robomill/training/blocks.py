"""Watches a model's repeated blocks, and makes trial calls of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from robomill.launch.pulse import Pulse
from robomill.models.model import Model

Shapes = tuple[torch.Size, ...]


def beat_in_passes(model: Model, pulse: Pulse) -> None:
    """Ahead of FSDP's hooks, so that ranks that wait there are seen to be further than one that
    hangs."""
    for module in (model, *model.blocks):
        module.register_forward_pre_hook(lambda *_: pulse.beat("in the forward pass"), prepend=True)
    model.register_forward_hook(lambda *_: pulse.beat("in the backward pass"))


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def shapes_in(tree: Any) -> Shapes:
    return tuple(tensor.shape for tensor in tensors_in(tree))


def cut_off(tree: Any) -> Any:
    """The same values, from which no gradient flows further back."""
    return tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), tree)


@contextmanager
def buffers_restored(module: nn.Module) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    yield
    for buffer, values in buffers:
        buffer.data.copy_(values)  # unseen by autograd, which may hold it from an earlier call
