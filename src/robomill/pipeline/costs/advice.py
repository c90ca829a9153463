"""Works out which keys to change so that a training fits its GPUs, or the results their disk."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from robomill.config.base import spelled
from robomill.config.finetuning import LoraConfig
from robomill.launch.gpu_card import GIB, Card
from robomill.pipeline.costs.gpu_memory import MemoryEstimate, Training
from robomill.pipeline.costs.training import TrainingJob

USABLE_SHARE = 0.95  # of a card; the rest goes to CUDA's context, to NCCL and to fragmentation
LORA_RANK = 16
GPUS_PER_NODE, MOST_RANKS = 8, 128
Changes = dict[str, Any]
"""Values by dotted key."""


def fits_card(peak: float, card: Card) -> bool:
    """Returns whether an estimated peak leaves the card enough for what torch does not count."""
    return peak <= USABLE_SHARE * card.bytes


def memory_advice(training: Training, card: Card, *, has_first_weights: bool) -> list[str]:
    """Returns lines with the overrides under which the estimate fits the card."""

    def peak(changes: Changes) -> float:
        return MemoryEstimate(_changed(training, changes)).peak().bytes

    def fits(changes: Changes) -> bool:
        return fits_card(peak(changes), card)

    def fewest(changes: Changes) -> Changes:
        return _allowed(training, _fewest(changes, fits, training))

    def line(changes: Changes) -> str:
        words = " ".join(f"{key}={spelled(value)}" for key, value in changes.items())
        return f"  {words}  ({peak(changes) / GIB:.1f} GiB)"

    savings = _savings(training)
    if fits(savings):
        return ["With these keys it fits, and learns the same:", line(fewest(savings))]
    more_gpus = next((own for own in _more_gpus(training) if fits(savings | own)), None)
    config, compact = training.config, _compact(training)
    can_adapt = has_first_weights and not config.lora and config.precision != "fp8"
    lora: Changes = {"train.lora.rank": LORA_RANK} if can_adapt else {}
    is_offloaded = _changed(training, savings).config.offload_ema
    keeps_ema = config.ema is None or (is_offloaded and fits(savings | compact))
    no_ema: Changes = {} if keeps_ema else {"train.ema": None}
    cuts = [own for own in (no_ema, lora) if own and fits(savings | own | compact)]
    options = [more_gpus, compact, *(own | compact for own in cuts or [no_ema | lora])]
    found: list[Changes] = []
    for changes in (fewest(savings | own) for own in options if own and fits(savings | own)):
        if not any(earlier.items() <= changes.items() for earlier in found):
            found.append(changes)
    if found:
        return ["It fits with any of these:", *map(line, found)]
    return [
        f"With the least micro-batch and train.recompute=full it still needs "
        f"{peak(savings) / GIB:.1f} GiB. Choose a smaller model, smaller frames or a larger GPU."
    ]


def _savings(training: Training) -> Changes:
    """Returns all savings that leave the result and the number of GPUs as they are.

    Those that cost the most time come first.
    """
    config, layout = training.config, training.layout
    changes: Changes = {}
    if config.recompute != "full" and (config.recompute != "auto" or config.cuda_graph):
        changes["train.recompute"] = "full"
    if config.micro_batch != "auto" and (config.micro_batch or training.share) > 1:
        changes["train.micro_batch"] = 1
    if training.resident_bytes:
        changes["train.resident_frames"] = False
    if layout.shard_size < layout.ranks:
        changes["parallel.shard_size"] = layout.ranks
    if config.ema is not None and not config.offload_ema:
        changes["train.offload_ema"] = True
    return changes


def _compact(training: Training) -> Changes:
    """Returns the keys that store the same training in fewer bits. They start a new run."""
    config, changes = training.config, Changes()
    if config.optimizer == "adamw":
        changes["train.optimizer"] = "adamw_8bit"
    if config.frozen_precision == "fp32" and config.autocast == "bf16":
        changes["train.frozen_precision"] = "bf16"
    return changes


def _allowed(training: Training, changes: Changes) -> Changes:
    """Keeps the EMA on the GPU if the changed training is sharded or a CUDA graph."""
    config, key = training.config, "train.offload_ema"
    is_sharded = changes.get("parallel.shard_size", training.layout.shard_size) > 1
    if not (is_sharded or changes.get("train.cuda_graph", config.cuda_graph)):
        return changes
    others = {other: value for other, value in changes.items() if other != key}
    return others | ({key: False} if config.offload_ema else {})


def _more_gpus(training: Training) -> Iterator[Changes]:
    """Yields layouts with more ranks, over all of which the model is sharded."""
    config, layout = training.config, training.layout
    counts = [*range(2, GPUS_PER_NODE), *range(GPUS_PER_NODE, MOST_RANKS + 1, GPUS_PER_NODE)]
    for ranks in counts:
        readers, rest = divmod(ranks, layout.context)
        if ranks > layout.ranks and not rest and config.batch_size % readers == 0:
            nodes = -(-ranks // GPUS_PER_NODE)
            changes: Changes = {"resources.nodes": nodes} if nodes != layout.nodes else {}
            changes |= {"resources.gpus": ranks // nodes, "parallel.shard_size": ranks}
            yield changes | ({"train.cuda_graph": False} if config.cuda_graph else {})


def _fewest(changes: Changes, fits: Callable[[Changes], bool], training: Training) -> Changes:
    """Drops each saving that is not needed, and takes the largest micro-batch that fits."""
    # Rounding the optimizer's state changes the result, and frozen weights in bf16 cost nothing.
    for key in ["train.optimizer", *_savings(training), "train.frozen_precision"]:
        without = {other: value for other, value in changes.items() if other != key}
        is_of_layout = key == "parallel.shard_size" and "resources.gpus" in changes
        changed = _changed(training, without)
        size = changed.config.micro_batch
        divides = not isinstance(size, int) or changed.share % size == 0
        if not is_of_layout and divides and fits(without):
            changes = without
    if "train.micro_batch" in changes:
        share = _changed(training, changes).share
        sizes = (size for size in range(share, 0, -1) if share % size == 0)
        trials = (changes | {"train.micro_batch": size} for size in sizes)
        changes = next(filter(fits, trials))
    return changes


def _changed(training: Training, changes: Changes) -> Training:
    changes = _allowed(training, changes)
    keys = {k.removeprefix("train."): v for k, v in changes.items() if k.startswith("train.")}
    if rank := keys.pop("lora.rank", None):
        keys["lora"] = LoraConfig(rank=rank)
    layout = training.layout
    nodes = changes.get("resources.nodes", layout.nodes)
    layout = replace(
        layout,
        nodes=nodes,
        ranks=nodes * changes.get("resources.gpus", layout.node_ranks),
        shard_size=changes.get("parallel.shard_size", layout.shard_size),
    )
    resident = training.resident_bytes if keys.get("resident_frames", True) else 0
    config = replace(training.config, **keys)
    return replace(training, config=config, layout=layout, resident_bytes=resident)


def least_checkpoint_bytes(jobs: list[TrainingJob]) -> int:
    """Returns the room for two checkpoints of each job: one is written before the last one goes."""
    return 2 * sum(job.weights.checkpoint_bytes for job in jobs if job.weights and job.disk_bytes)


def checkpoint_advice(jobs: list[TrainingJob], room: float) -> str | None:
    """Returns the overrides that keep the most checkpoints within `room` bytes, if any do."""
    least, room = least_checkpoint_bytes(jobs), room - sum(job.frozen_bytes for job in jobs)
    if not 0 < least <= room:
        return None
    most = int(2 * room // least) - 1
    keep_last = min([most, *filter(None, (job.kept.keep_last for job in jobs))])
    has_lasting = any(job.kept.keep_every for job in jobs)
    return f"checkpoints.keep_last={keep_last}" + " checkpoints.keep_every=null" * has_lasting
