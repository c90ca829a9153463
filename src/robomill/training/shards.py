"""A rank's part of a tensor. FSDP cuts along the first dimension, so a part is a range of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

Pieces = Sequence[Tensor]
"""A whole tensor as consecutive ranges of rows, each mapped from a file and read on use."""


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, sharing their memory."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shape_of(pieces: Pieces) -> tuple[int, ...]:
    first = pieces[0]
    return (sum(map(len, pieces)), *first.shape[1:]) if first.ndim else ()


def joined(pieces: Pieces) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


def fill(tensor: Tensor, pieces: Pieces) -> None:
    """Copy in this rank's rows, and touch no others."""
    own, start = local(tensor), 0
    if own.ndim == 0:
        own.copy_(pieces[0])
        return
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        start = mesh.get_local_rank("shard") * -(-len(tensor) // mesh.shape[-1])
    for piece in pieces:
        rows = piece[max(start, 0) : max(start + len(own), 0)]
        own[max(-start, 0) :][: len(rows)].copy_(rows)
        start -= len(piece)
