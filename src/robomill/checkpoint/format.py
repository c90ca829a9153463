"""Reads a checkpoint's files, which hold no pickles and are usable without the data's caches.

The weights that learn, their EMA, the optimizer's state and the frozen weights are each one
safetensors file, or one for each rank that held a shard. A tensor is then its rows in those files,
joined in order.
"""

from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from robomill.artifacts.integrity import damaged, verify_checksums
from robomill.artifacts.run import SPEC, WITH_FROZEN, read_progress
from robomill.config.base import parse
from robomill.config.training import TrainConfig
from robomill.distributed import Pieces, joined
from robomill.models.lora import merged
from robomill.utils.errors import ConfigError, RobomillError, format_list
from robomill.utils.files import read_json

MODEL, EMA, OPTIMIZER, FROZEN = "model", "ema", "optimizer", "frozen"


def tensor_file(kind: str, shard: int = 0, shards: int = 1) -> str:
    """Returns the file name of one shard, counted from 0, of MODEL, EMA, OPTIMIZER or FROZEN."""
    return kind + (f"-{shard + 1:05d}-of-{shards:05d}" if shards > 1 else "") + ".safetensors"


def read_tensors(checkpoint: Path, kind: str) -> dict[str, Pieces]:
    """Maps the files of one kind, after verifying their checksums.

    In a training, each file is verified by one rank. If it fails, no rank can finish a step.
    """
    shards = read_progress(checkpoint).shards
    files = [tensor_file(kind, shard, shards) for shard in range(shards)]
    own = files[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else files
    verify_checksums(checkpoint, own.__contains__)
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    for file in files:
        for name, rows in map_file(checkpoint / file).items():
            pieces[name].append(rows)
    return dict(pieces)


def read_weights(checkpoint: Path, kind: str) -> dict[str, Pieces]:
    """Maps the MODEL or EMA tensors together with the frozen ones, which complete them."""
    has_frozen = read_progress(checkpoint).format == WITH_FROZEN
    return (read_tensors(checkpoint, FROZEN) if has_frozen else {}) | read_tensors(checkpoint, kind)


def inference_weights(checkpoint: Path) -> dict[str, Tensor]:
    """Returns the EMA weights, or the live ones if the run kept no EMA."""
    return whole_weights(checkpoint, MODEL if read_config(checkpoint).ema is None else EMA)


def whole_weights(checkpoint: Path, kind: str) -> dict[str, Tensor]:
    """Returns the MODEL or EMA weights with shards joined and adapters merged. NaN is an error."""
    weights = {name: joined(pieces) for name, pieces in read_weights(checkpoint, kind).items()}
    if diverged := [name for name, weight in weights.items() if _has_nan(weight)]:
        raise RobomillError(
            f"{checkpoint} is of a training that diverged: {format_list(diverged, 3)} hold NaN. "
            "Train again with a lower train.lr."
        )
    config = read_config(checkpoint)
    weights = merged(weights, config.lora) if config.lora else weights
    if config.frozen_precision == "bf16":
        weights |= {name: w.float() for name, w in weights.items() if w.dtype == torch.bfloat16}
    return weights


def _has_nan(weight: Tensor) -> bool:
    """Finds NaN as the maximum, which is several times as fast as a mask of every value."""
    return weight.is_floating_point() and weight.numel() > 0 and bool(weight.max().isnan())


def read_config(checkpoint: Path) -> TrainConfig:
    """Returns the `train` config that the checkpoint was trained with."""
    try:
        return parse(TrainConfig, read_json(checkpoint / SPEC)["config"]["train"])
    except (OSError, ValueError, ConfigError) as error:
        raise damaged(checkpoint / SPEC, error) from None


def map_file(path: Path) -> dict[str, Tensor]:
    """Memory-maps a safetensors file, so that values are read only as they are used."""
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from None
