"""Run by torchrun: saves each family's losses and gradients in each layout."""

import os
import sys
import time
from datetime import timedelta
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity

from robomill.config.finetuning import FinetuningConfig
from robomill.config.parallel import Layout
from robomill.config.training import TrainConfig
from robomill.distributed import DistributedContext, fill, is_sharded
from robomill.launch.network import use_interface
from robomill.models.base import build_model
from robomill.training.blocks import recompute
from robomill.training.compile import compile_block
from robomill.training.fabric import FabricError, all_reduce_bandwidth
from robomill.training.finetuning import adapt
from robomill.training.memory_tuner import MemoryTuner, RememberedFit
from robomill.training.meter import FlopCount
from robomill.training.state import TrainState
from robomill.utils.errors import ConfigError
from robomill.utils.files import write_text
from robomill.utils.startup import collect_garbage_rarely
from support.adapted import KINDS, keys_for, save, take_steps
from support.compact import COMPACT, WIDE
from support.families import FAMILIES, ODD, SAMPLES, SPEAKS

LAYOUTS = {
    "DDP": {},
    "FSDP": {"shard_size": 4},
    "HSDP": {"shard_size": 2},
    "context 2": {"context": 2},
    "FSDP, context 2, full recompute": {"shard_size": 4, "context": 2, "recompute": "full"},
    "HSDP, context 2, selective": {"shard_size": 2, "context": 2, "recompute": "selective"},
    "HSDP, context 2, probed": {"shard_size": 2, "context": 2, "probes": True},
    "HSDP, modules unsharded": {"shard_size": 2, "unsharded": True},
    "FSDP in bf16": {"shard_size": 4, "precision": "bf16"},
}
COMPILED = {"shard_size": 2, "context": 2, "recompute": "selective"}
# Each has a way of `support.adapted` to learn less than all.
ADAPTED = {
    "DDP, LoRA": {"way": "LoRA"},
    "FSDP, only adapters": {"way": "only adapters", "shard_size": 4},
    "HSDP, context 2, LoRA, probed": {"way": "LoRA", "shard_size": 2, "context": 2, "probes": True},
    "HSDP, frozen, full recompute": {"way": "frozen", "shard_size": 2, "recompute": "full"},
    "FSDP in bf16, only adapters": {"way": "only adapters", "shard_size": 4, "precision": "bf16"},
}
ADAPTED["FSDP in bf16, frozen in bf16"] = ADAPTED["FSDP in bf16, only adapters"] | {
    "frozen_precision": "bf16"
}
TIMEOUT = timedelta(minutes=20)  # a rank may wait for another to compile
GROUPS = {}


class ThriftyWorld(DistributedContext):
    """Layouts share their groups. Each has threads, and hundreds of them slow all down."""

    def host_group(self):
        if dist.get_backend() == "gloo":
            return dist.group.WORLD
        if "hosts" not in GROUPS:
            GROUPS["hosts"] = super().host_group()
        return GROUPS["hosts"]

    def group_among(self, rows):
        if (key := str(rows.tolist())) not in GROUPS:
            GROUPS[key] = super().group_among(rows)
        return GROUPS[key]


def device():
    return torch.device("cuda:0" if dist.get_backend() == "nccl" else "cpu")


def nccl_layouts(family):
    names = ["DDP", "FSDP", "HSDP"] + ["HSDP, context 2, selective"] * family.splits_tokens
    return {
        f"{name} in {precision}": LAYOUTS[name] | {"precision": precision, "compiles": compiles}
        for precision, compiles in [("fp32", False), ("bf16", True)]
        for name in names
    }


def random_model(family, **adapting):
    """All weights are random, since a gate that starts at zero hides every mistake behind it."""
    torch.manual_seed(0)
    model = build_model(family.blueprint)
    adapt(model, FinetuningConfig(**adapting))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return model


def begin(family, shard_size=1, context=1, unsharded=False, compiles=False, probes=False, **keys):
    ranks, context = dist.get_world_size(), context if family.splits_tokens else 1
    layout = Layout(
        nodes=1, ranks=ranks, shard_size=shard_size, context=context, cpus=1, memory_gb=1
    )
    world = ThriftyWorld(dist.get_rank(), device(), layout, TIMEOUT)
    config = TrainConfig(batch_size=SAMPLES, steps=1, **{"lr": 1, "precision": "fp32"} | keys)
    train_state = TrainState(family.blueprint, config, world, family.unsharded if unsharded else [])
    train_state.begin(seed=0)
    adapting = {"freeze": config.freeze, "lora": config.lora}
    own = train_state.model.state_dict()
    for name, values in random_model(family, **adapting).state_dict().items():
        fill(own[name], [values])
    if probes:
        probe(train_state, world, family.batch)
    for block in train_state.model.blocks if compiles else []:
        compile_block(block)
    FlopCount(train_state.model.blocks)  # whose trial calls must disturb no layout
    return train_state, world


def probe(train_state, world, batch):
    """On a made-up GPU, whose last rank has room for just one block at `selective`."""
    blocks, gib = train_state.model.blocks, 2**30
    free = gib * (len(blocks) + 1.5 if world.rank == world.size - 1 else 1000)
    with patch.multiple(
        torch.cuda,
        memory_allocated=cycle(gib * held for held in [0, 0, 0, 1, 0, 2, 0, 9]).__next__,
        max_memory_allocated=iter([0, (len(blocks) + 1) * gib]).__next__,
        mem_get_info=lambda: (free / train_state.config.gpu_memory, None),
        memory_reserved=lambda: 0,
        reset_peak_memory_stats=lambda: None,
    ):
        samples = SimpleNamespace(batch=lambda draws: {k: v[:2] for k, v in batch.items()})
        levels = MemoryTuner(train_state, samples, world, share=4).levels(2)
    assert levels == ["attention"] * (len(blocks) - 1) + ["selective"]
    for block, level in zip(blocks, levels, strict=True):
        recompute(block, level)


@torch.no_grad()
def write(model, row):
    """Five tokens of one sample, and then those up to its first or else to a token that is none."""
    batch = {key: values[row, None] for key, values in FAMILIES[SPEAKS].batch.items()}
    whole = model.write(batch, end=-1, most=5)
    return {"whole": whole, "ended": model.write(batch, -1 if row else whole[0, 0].item(), most=5)}


def micro_batches(family, world):
    rows = torch.arange(SAMPLES)[world.reader :: world.layout.readers].chunk(2)
    return [{key: values[lot] for key, values in family.batch.items()} for lot in rows]


def measure(family, way=None, **layout):
    train_state, world = begin(family, **layout, **keys_for(family, way))
    losses = train_state.accumulate(micro_batches(family, world))
    weights = {name: w for name, w in train_state.model.named_parameters() if w.requires_grad}
    return {
        "loss": world.gather(losses["loss"]).mean().float(),
        "norm": train_state.parallel.clip(None),
        "sharded": torch.tensor([is_sharded(weight) for weight in weights.values()]),
        **{
            n: w.grad.full_tensor() if is_sharded(w) else w.grad.clone()
            for n, w in weights.items()
            if w.grad is not None
        },
    }


def train_and_resume(family, folder, keys):
    """Leaves the checkpoints `0`, `2`, and `resumed`, which is that of step 2 by way of `1`."""
    keys = keys | {"shard_size": 2, "unsharded": family is ODD, "lr": 0.01}
    train_state, world = begin(family, **keys)
    batch = {key: values[world.rank :: world.size] for key, values in family.batch.items()}
    save(train_state, world, folder / "0")
    for step in (1, 2):
        take_steps(train_state, batch, [step])
        save(train_state, world, folder / str(step))
    resumed = TrainState(
        family.blueprint, train_state.config, world, ODD.unsharded * (family is ODD)
    )
    resumed.resume(folder / "1")
    take_steps(resumed, batch, [2])
    save(resumed, world, folder / "resumed")
    with torch.no_grad(), resumed.ema.swapped_in():
        save_file(resumed.losses(family.batch), folder / f"losses {world.rank}")


def run_layouts(folder, rank):
    def keep(name, tensors):
        save_file(tensors, folder / f"{name} {rank}")

    for name, family in FAMILIES.items():
        for layout, keys in LAYOUTS.items():
            keep(f"{name} {layout}", measure(family, **keys))
    keep(f"{SPEAKS} writes", write(begin(FAMILIES[SPEAKS], shard_size=2)[0].model, rank))
    if rank == 0:  # whole weights wait for no other rank
        write(random_model(FAMILIES[SPEAKS]), 0)
    for kind, family in KINDS.items():
        train_and_resume(family, folder / kind, keys_for(family, "LoRA"))
        for layout, keys in ADAPTED.items() if family is not ODD else []:
            keep(f"{kind} {layout}", measure(family, **keys))
    for size in (1, 2, 4):
        keep(f"odd shards of {size}", measure(ODD, shard_size=size, unsharded=True))
    count_collectives(folder, rank)
    for size in (4, 2):
        try:
            measure(ODD, shard_size=size)
        except ConfigError as error:
            (folder / f"refusal {size} {rank}").write_text(str(error))


def run_compiled(folder, rank):
    """Ranks that do not split tokens would compile the same graphs, so only the first does. Its
    gradients are half of each rank's."""
    for name, family in FAMILIES.items():
        found = measure(family, **COMPILED, compiles=family.splits_tokens or rank == 0)
        save_file(found | new_graphs(), folder / f"{name} compiled {rank}")


def run_family(folder, rank, name):
    for layout, keys in nccl_layouts(FAMILIES[name]).items():
        torch._dynamo.reset()  # so that each layout counts its own graphs
        found = measure(FAMILIES[name], **keys)
        save_file(found | new_graphs(), folder / f"{name} {layout} {rank}")


def run_compact(folder, rank):
    train_and_resume(WIDE["Wan"], folder, COMPACT)
    fit = RememberedFit(folder / f"only for rank {rank}", begin(WIDE["Wan"])[1], None)
    fit.keep(3, ["full", "none"])
    assert [fit.take(), fit.take()] == [(3, ["full", "none"]), None]


def new_graphs():
    return {"graphs": torch.tensor(torch._dynamo.utils.counters["stats"].pop("unique_graphs", 0))}


def count_collectives(folder, rank):
    """Saves how many each layout makes in a step of one pass, and in one of two."""
    operations = {"all-reduces": "c10d::allreduce", "reduce-scatters": "c10d::_reduce_scatter"}
    for layout in ("DDP", "FSDP", "HSDP"):
        train_state, world = begin(KINDS["video"], **LAYOUTS[layout])
        batches, calls = micro_batches(KINDS["video"], world), []
        for passes in (1, 2):
            with torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
                train_state.train_step(passes, batches[:passes])
            calls.append([event.name for event in profile.events()])
        counts = {
            kind: torch.tensor([sum(name.startswith(start) for name in step) for step in calls])
            for kind, start in operations.items()
        }
        save_file(counts, folder / f"collectives {layout} {rank}")


def run_silence(folder, rank):
    """The second rank never joins the all-reduce, as if the network lost all its packets."""
    try:
        while rank == 1 and not (folder / "refusal").exists():
            time.sleep(0.1)
        if rank == 0:
            all_reduce_bandwidth(device(), timeout_seconds=2)
    except FabricError as error:
        write_text(folder / "refusal", str(error))
    os._exit(not (folder / "refusal").exists())


CASES = {
    "layouts": run_layouts,
    "compiled": run_compiled,
    "family": run_family,
    "compact": run_compact,
    "collectives": count_collectives,
    "silence": run_silence,
}

if __name__ == "__main__":
    folder, backend, cases, *words = sys.argv[1:]
    collect_garbage_rarely()
    use_interface("lo")
    dist.init_process_group(backend)
    CASES[cases](Path(folder), dist.get_rank(), *words)
    dist.destroy_process_group()
