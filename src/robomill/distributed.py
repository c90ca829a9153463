"""Sets up the ranks and their collectives, and reads and fills each rank's shard of a tensor.

FSDP shards along the first dimension, so a shard is a range of rows.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from robomill.config.parallel import Layout
from robomill.utils.errors import ConfigError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

T = TypeVar("T")
MARGIN = 60  # seconds for the launcher's watchdog to act first, since it can name the rank
Pieces = Sequence[Tensor]
"""A whole tensor as consecutive ranges of rows, each mapped from a file and read on use."""


class DistributedContext:
    """This process's rank, device and collectives. All ranks must call them in the same order."""

    def __init__(self, rank: int, device: torch.device, layout: Layout, timeout: timedelta) -> None:
        self.rank = rank
        self.size = layout.ranks
        self.device = device
        self.layout = layout
        self._timeout = timeout
        self._hosts = self.host_group()

    @property
    def is_main(self) -> bool:
        """Returns whether this is rank 0, which logs metrics and prints."""
        return self.rank == 0

    @property
    def reader(self) -> int:
        """Returns the data-parallel rank. Ranks that split one sample's tokens share it."""
        return self.rank // self.layout.context

    def host_group(self) -> dist.ProcessGroup | None:
        """Returns a new gloo group of all ranks, which waits for no GPU; None for one rank."""
        return dist.new_group(backend="gloo", timeout=self._timeout) if self.size > 1 else None

    def group_among(self, rows: Tensor) -> dist.ProcessGroup:
        """Makes a process group of each row of ranks, and returns this rank's."""
        return dist.new_subgroups_by_enumeration(rows.tolist(), timeout=self._timeout)[0]

    def gather(self, values: Tensor | Sequence[float]) -> Tensor:
        """Returns every rank's values on every rank, as (ranks, ...) float64 on the CPU."""
        own = torch.as_tensor(values, dtype=torch.float64).cpu()
        if self.size == 1:
            return own[None]
        everyones = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyones, own, self._hosts)
        return torch.stack(everyones)

    def collect(self, own: T) -> list[T]:
        """Returns every rank's object on the main rank, and an empty list on the others."""
        if self.size == 1:
            return [own]
        everyones = [own] * self.size if self.is_main else None
        dist.gather_object(own, everyones, dst=0, group=self._hosts)
        return everyones or []

    def all_reduce_max(self, value: int) -> int:
        """Returns the largest of the ranks' values, without waiting for the GPU."""
        if self.size == 1:
            return value
        values = torch.tensor(value)
        dist.all_reduce(values, dist.ReduceOp.MAX, self._hosts)
        return int(values)

    def barrier(self) -> None:
        """Waits until all ranks get here, but not for their GPUs."""
        self.all_reduce_max(0)


@contextmanager
def join_world(kind: str, layout: Layout, timeout_seconds: int) -> Iterator[DistributedContext]:
    """Selects this rank's device and joins the process group. `kind` is `train.device`."""
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if kind == "cuda" or (kind == "auto" and gpus):
        if gpus < (neighbours := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            raise ConfigError(
                f"train.device={kind} needs a GPU for each of this machine's {neighbours} "
                f"ranks, and it shows {gpus}. train.device=cpu needs none."
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=1.1 * timeout_seconds + MARGIN)
    if layout.ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    yield DistributedContext(int(os.environ["RANK"]), device, layout, timeout)
    if layout.ranks > 1:
        dist.destroy_process_group()


def is_sharded(tensor: Tensor) -> "TypeGuard[DTensor]":
    """Returns whether FSDP has split this tensor among the ranks.

    It does not import DTensor, which brings SymPy with it and would slow down every `load`.
    """
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's rows, detached and sharing their memory."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.to_local() if is_sharded(tensor) else tensor


def zero_rows(like: Tensor, row: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns zeros with as many rows as `like`, sharded as its are, each of the shape `row`."""
    own = local(like).new_zeros(len(local(like)), *row, dtype=dtype)
    if not is_sharded(like):
        return own
    whole = torch.empty(len(like), *row, device="meta")
    return like.from_local(
        own, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
    )


def shape_of(pieces: Pieces) -> tuple[int, ...]:
    """Returns the shape of the whole tensor, without reading its values."""
    first = pieces[0]
    return (sum(map(len, pieces)), *first.shape[1:]) if first.ndim else ()


def joined(pieces: Pieces) -> Tensor:
    """Returns the whole tensor. A single piece is not copied."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


def fill(tensor: Tensor, pieces: Pieces) -> None:
    """Copies this rank's rows of `pieces` into `tensor`, and reads no others."""
    own, start = local(tensor), 0
    if own.ndim == 0:
        own.copy_(pieces[0])
        return
    if is_sharded(tensor):
        mesh = tensor.device_mesh
        start = mesh.get_local_rank("shard") * -(-len(tensor) // mesh.shape[-1])
    for piece in pieces:
        rows = piece[max(start, 0) : max(start + len(own), 0)]
        own[max(-start, 0) :][: len(rows)].copy_(rows)
        start -= len(piece)
