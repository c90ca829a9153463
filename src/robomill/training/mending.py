"""Rebuilds a checkpoint's damaged frozen weights from the weights that its run started with.

A run's checkpoints share these files, so going back to an earlier checkpoint would not help.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from robomill.artifacts.integrity import file_checksum, read_checksums
from robomill.artifacts.job import Job
from robomill.artifacts.results import Results
from robomill.artifacts.run import SPEC, read_progress
from robomill.checkpoint.blueprint import read_blueprint
from robomill.checkpoint.format import FROZEN, read_config, tensor_file
from robomill.config.parallel import ParallelConfig
from robomill.models.build import build_on_meta, init_weights
from robomill.training.finetuning import adapt, hold_frozen_in_bf16
from robomill.training.parallel import kept_whole
from robomill.utils.errors import RobomillError
from robomill.utils.files import flush, follow_umask, fresh_draft, remove_draft, share


def mend_frozen(results: Results, checkpoint: Path) -> list[Path]:
    """Replaces each damaged file in all checkpoints of the run that list it, and returns those.

    A file is used only if it has the checksum of the one that the training wrote.
    """
    listed = read_checksums(checkpoint)
    broken = {
        name
        for name, checksum in listed.items()
        if name.startswith(FROZEN)
        and not ((checkpoint / name).exists() and file_checksum(checkpoint / name) == checksum)
    }
    if not broken:
        return []
    draft, mended = fresh_draft(checkpoint), []
    try:
        for name, tensors in _first_files(results, checkpoint):
            if name not in broken:
                continue
            save_file(tensors, draft / name)
            if file_checksum(draft / name) != listed[name]:
                raise _lost(checkpoint, "its frozen weights are not those that the run began with.")
            follow_umask(draft / name, like=draft)
            for folder in sorted(checkpoint.parent.glob("step-*")):
                if read_checksums(folder).get(name) == listed[name]:
                    share(draft / name, draft / "link")
                    flush(draft / "link")
                    mended.append((draft / "link").replace(folder / name))
    finally:
        remove_draft(draft)
    return mended


def _first_files(results: Results, checkpoint: Path) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields each shard's file name, with the frozen weights that the shard held at the start."""
    job = replace(Job.read(checkpoint / SPEC), results=results)
    blueprint, config = read_blueprint(checkpoint), read_config(checkpoint)
    try:
        job.require_inputs("weights")
    except RobomillError as error:
        raise _lost(checkpoint, error) from None
    first = init_weights(blueprint, job.config("seed", int), job.optional_input("weights"))
    model, shards = build_on_meta(blueprint), read_progress(checkpoint).shards
    adapt(model, config)
    if config.frozen_precision == "bf16":
        hold_frozen_in_bf16(model)
    unsharded = job.config("parallel", ParallelConfig).unsharded
    whole = kept_whole(model, unsharded) if shards > 1 else set(model.parameters())
    named = model.named_parameters(remove_duplicate=False)
    frozen = {name: weight for name, weight in named if not weight.requires_grad}
    for shard in range(shards):
        tensors = {}
        for name, like in frozen.items():
            values = first[name]
            if like not in whole:
                rows = -(-len(like) // shards)
                values = values[shard * rows :][:rows]
            if like not in whole or shard == 0:  # a copy, since a tied weight has several names
                tensors[name] = values.to(like.dtype, copy=True).contiguous()
        yield tensor_file(FROZEN, shard, shards), tensors


def _lost(checkpoint: Path, reason: object) -> RobomillError:
    return RobomillError(
        f"{checkpoint} cannot be mended: {reason}\nCopy the damaged file from the S3 mirror or a "
        "backup, or remove the checkpoint with `robomill rm`."
    )
