"""Distributes a model over the ranks: DDP, FSDP or HSDP, with or without context parallelism."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.nn.parallel import DistributedDataParallel

from robomill.distributed import DistributedContext, is_sharded, local
from robomill.models.base import Model, linear_weights, weights_matching
from robomill.utils.errors import ConfigError, format_list

SMALL = 2**18  # values


class Parallel:
    """Shards or replicates a model, and reduces and clips its gradients across the ranks."""

    def __init__(
        self, model: Model, world: DistributedContext, unsharded: Sequence[str], *, bf16: bool
    ) -> None:
        """Takes a model on the meta device, and allocates this rank's part, uninitialized."""
        self._model = model
        self._world = world
        self._sharded: list[str] = []  # the names of the sharded weights that learn
        self._used: set[str] = set()  # those that got a gradient in this micro-batch
        layout, ranks = world.layout, torch.arange(world.size)
        if layout.context > 1:
            model.split_tokens(world.group_among(ranks.view(-1, layout.context)))
        whole = set(model.parameters())
        if layout.shard_size > 1:
            whole = kept_whole(model, unsharded)
        for weight in whole:  # in place, so that tied weights stay tied
            room = torch.empty_like(weight, device=world.device)
            torch.utils.swap_tensors(weight, nn.Parameter(room, weight.requires_grad))
        if layout.shard_size > 1:
            self._shard(ranks.view(-1, layout.shard_size), whole, bf16)
        model._apply(lambda t: torch.empty_like(t, device=world.device) if t.is_meta else t)
        model.to(world.device)
        self.module: nn.Module = model
        """The module to call in training: the model, or its DDP wrapper."""

    def start(self) -> None:
        """Sets up gradient synchronization. Call it once the weights are loaded."""
        named = self._model.named_parameters()
        self._sharded = [name for name, w in named if is_sharded(w) and w.requires_grad]
        units = {self._model, *self._model.blocks} if self._model.shard_group else set()
        for name, module in self._model.named_modules():
            if module in units:
                self._watch_gradients(name, module)
        if self._world.size > 1 and not self._model.shard_group:
            # Rebuilt buckets would change the order of sums, and so the bits, after a resume.
            self.module = DistributedDataParallel(self._model, find_unused_parameters=True)

    @contextmanager
    def accumulating(self, *, is_last: bool) -> Iterator[None]:
        """Wraps a micro-batch. Replicas average their gradients only in a step's last one.

        Shards still exchange theirs every time. To wait, each rank would have to hold the whole
        model's gradient in fp32, which is memory that sharding is there to save.
        """
        if isinstance(self._model, FSDPModule):
            self._model.set_requires_all_reduce(is_last)
        skips = isinstance(self.module, DistributedDataParallel) and not is_last
        with self.module.no_sync() if skips else nullcontext():  # type: ignore[operator]
            yield
        if self._model.shard_group:
            self._require_all_used()
        if self._model.shard_group and is_last:
            self._average_whole_gradients()

    def clip(self, limit: float | None) -> Tensor:
        """Clips the global gradient norm to `limit`, if any, and returns the unclipped norm."""
        gradients = [w.grad for w in self._model.parameters() if w.grad is not None]
        norm = self._norm([g for g in gradients if not is_sharded(g)])
        if self._model.shard_group:
            squared = self._norm([local(g) for g in gradients if is_sharded(g)]).square()
            dist.all_reduce(squared, group=self._model.shard_group)
            norm = (norm.square() + squared).sqrt()
        if limit:
            torch._foreach_mul_(list(map(local, gradients)), (limit / (norm + 1e-6)).clamp(max=1))
        return norm

    def _norm(self, tensors: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(tensors, foreach=True).to(self._world.device)

    def _shard(self, grid: Tensor, whole: set[nn.Parameter], bf16: bool) -> None:
        """Applies FSDP. Each row of `grid` has the ranks that hold one copy of the model."""
        shards = self._model.shard_group = self._world.group_among(grid)
        kind = self._world.device.type
        if len(grid) == 1:
            mesh = DeviceMesh.from_group(shards, kind, mesh_dim_names=("shard",))
        else:
            groups = [self._world.group_among(grid.T), shards]
            mesh = DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=("replica", "shard"))
        # Gathered in fp32, every block would leave autocast's bf16 copy behind for the backward.
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if bf16 else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        for block in self._model.blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=whole)
        # Else validation, which has no backward pass, would leave stale gathered weights behind.
        fully_shard(self._model, mesh=mesh, ignored_params=whole, reshard_after_forward=True)
        for method in ("predict", "write"):
            register_fsdp_forward_method(self._model, method)

    def _watch_gradients(self, prefix: str, unit: nn.Module) -> None:
        """Notes which of an FSDP unit's weights get a gradient.

        A shard gets its gradient only in a step's last pass if it has replicas. So the hooks go
        on the gathered weights, which exist from the unit's first call on.
        """

        def note(name: str, _: Tensor) -> None:
            self._used.add(name)

        def watch(*_: object) -> None:
            first_call.remove()
            for name, weight in unit.named_parameters(prefix):
                if name in self._sharded and not is_sharded(weight):
                    weight.register_post_accumulate_grad_hook(partial(note, name))

        first_call = unit.register_forward_pre_hook(watch)

    def _require_all_used(self) -> None:
        """Raises if a sharded weight got no gradient.

        FSDP packs the gradients that exist. If ranks differ in those, it sums unrelated ones.
        """
        if unused := [name for name in self._sharded if name not in self._used]:
            raise ConfigError(
                f"A pass did not use {format_list(unused)}. Every pass must use every sharded "
                "weight: name these, and all others that only some passes use, in "
                "parallel.unsharded."
            )
        self._used.clear()

    def _average_whole_gradients(self) -> None:
        """Averages unsharded gradients, which FSDP ignores. One that no rank has stays None."""
        whole = [w for w in self._model.parameters() if w.requires_grad and not is_sharded(w)]
        is_used = self._world.gather([weight.grad is not None for weight in whole]).any(0)
        weights = list(compress(whole, is_used.tolist()))
        if not weights:
            return
        parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        flat = torch.cat([part.flatten() for part in parts]).div_(self._world.size)
        dist.all_reduce(flat)
        for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.grad = part.view_as(weight)


def kept_whole(model: Model, patterns: Sequence[str]) -> set[nn.Parameter]:
    """Returns the weights that are not sharded.

    A block's small weights, such as norms, would be rounded to bf16 when gathered, which autocast
    does only to those of linear layers. FSDP cannot take scalars, or tied weights in blocks.
    """
    blocks = {weight for block in model.blocks for weight in block.parameters()}
    linear = linear_weights([model])
    small = {weight for weight in blocks if weight.numel() <= SMALL and weight not in linear}
    names = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    tied_in_blocks = {weight for weight in blocks if names[weight] > 1}
    scalars = {weight for weight in names if weight.ndim == 0}
    chosen = weights_matching(model, patterns, "parallel.unsharded")
    return small | tied_in_blocks | scalars | chosen
