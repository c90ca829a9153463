"""Writes checkpoints in the background while training goes on. Each is complete or invisible."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from robomill.artifacts.integrity import file_checksum, write_checksums
from robomill.artifacts.locks import require_locks
from robomill.artifacts.run import PROGRESS, SPEC, WITH_FROZEN, Progress
from robomill.artifacts.spec import Spec
from robomill.checkpoint.format import FROZEN, tensor_file
from robomill.config.base import plain
from robomill.config.model import BLUEPRINT, CODEC, Blueprint
from robomill.data.curation.held_out import TrainedOn
from robomill.distributed import DistributedContext, is_sharded, local
from robomill.models.encoders.codec import Codec
from robomill.utils.errors import RobomillError
from robomill.utils.files import flush, fresh_draft, publish, share, write_json

if TYPE_CHECKING:
    from robomill.training.state import TrainState

Files = dict[str, dict[str, Tensor]]


class AsyncCheckpointer:
    """Saves checkpoints in a thread. Each rank of the first replica writes its shard.

    All ranks must make the same calls.
    """

    def __init__(
        self,
        train_state: "TrainState",
        world: DistributedContext,
        spec: Spec,
        trained_on: TrainedOn | None = None,
    ) -> None:
        self._trained_on = trained_on
        self._train_state = train_state
        self._world = world
        self._spec = spec
        self._group = world.host_group()  # its own, since it is used beside the steps' collectives
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, folder: Path, progress: Progress) -> None:
        """Waits for the previous save, copies the state to host memory, and starts writing it."""
        self.finish()
        by_kind = self._train_state.tensors()
        if FROZEN in by_kind:
            progress = replace(progress, format=WITH_FROZEN)
        self._writing = self._thread.submit(self._write, folder, progress, self._copy(by_kind))

    def check(self) -> None:
        """Raises if the last save has failed, without waiting for it."""
        if self._writing and self._writing.done():
            self.finish()

    def finish(self) -> None:
        """Waits for the save in progress, and raises if it fails."""
        if self._writing:
            writing, self._writing = self._writing, None
            writing.result()

    def salvage(self, seconds: float) -> None:
        """Waits at most `seconds` for the save in progress, since other ranks may be gone."""
        if self._writing:
            wait([self._writing], seconds)

    def _copy(self, by_kind: Files) -> Files:
        rank, shards = self._world.rank, self._world.layout.shard_size
        if rank >= shards:
            return {}

        @cache  # what two files hold under one name, such as a buffer, is copied once
        def on_host(name: str, tensor: Tensor) -> Tensor:
            return local(tensor).to("cpu", copy=True).contiguous()

        return {
            tensor_file(kind, rank, shards): {
                name: on_host(name, tensor)
                for name, tensor in tensors.items()
                if is_sharded(tensor) or rank == 0
            }
            for kind, tensors in by_kind.items()
        }

    def _write(self, folder: Path, progress: Progress, files: Files) -> None:
        draft, is_main = None, self._world.is_main
        try:
            if is_main:
                draft, state = fresh_draft(folder), self._train_state
                blueprint = state.model.blueprint
                write_metadata(
                    draft, blueprint, self._spec, progress, state.codec, self._trained_on
                )
            draft = self._broadcast_draft(draft)
            checksums = {}
            while files:
                name, tensors = files.popitem()
                draft.mkdir(exist_ok=True)  # NFS may remember that it was not there
                if not (name.startswith(FROZEN) and _link_earlier(tensors, draft / name)):
                    save_file(tensors, draft / name)
                checksums[name] = file_checksum(draft / name)  # while it is in the page cache
                flush(draft / name)
            checksums = self._gather(checksums)  # which a rank that has failed never reaches
            if is_main:
                write_checksums(draft, checksums)
                publish(draft, folder, require_locks)
        except (OSError, SafetensorError) as error:
            if draft:  # on a full disk, the report needs the room
                shutil.rmtree(draft, ignore_errors=True)
            if is_main:
                require_locks()  # if another job took the lock and the draft, report that
            raise RobomillError(f"{folder} could not be saved: {error}") from None

    def _gather(self, checksums: dict[str, str]) -> dict[str, str]:
        """Waits for all ranks, and returns the checksums of all their files."""
        parts = [checksums] * self._world.size
        if self._group:
            dist.all_gather_object(parts, checksums, self._group)
        return {name: value for part in parts for name, value in part.items()}

    def _broadcast_draft(self, draft: Path | None) -> Path:
        """Waits for the main rank, and returns the draft that it has made."""
        drafts = [draft]
        if self._group:
            dist.broadcast_object_list(drafts, 0, self._group)
        assert drafts[0]
        return drafts[0]


def _link_earlier(tensors: dict[str, Tensor], path: Path) -> bool:
    """Hard-links `path` to its namesake in the run's latest checkpoint, if that holds `tensors`.

    So frozen weights are stored once, and yet every checkpoint stands alone. The values are
    compared, since the file may be damaged, and a model may change a weight without a gradient.
    """
    files = path.parents[1].glob(f"step-*/{path.name}")
    # The file is linked first, so that pruning cannot take it away meanwhile.
    with suppress(OSError, SafetensorError, ValueError):  # or there is none
        share(max(files, key=lambda file: file.stat().st_mtime_ns), path)
        stored = load_file(path)
        if stored.keys() == tensors.keys() and all(
            torch.equal(stored[name], tensor) for name, tensor in tensors.items()
        ):
            return True
    path.unlink(missing_ok=True)
    return False


def write_metadata(
    draft: Path,
    blueprint: Blueprint,
    spec: Spec,
    progress: Progress,
    codec: Codec | None,
    trained_on: TrainedOn | None,
) -> None:
    """Writes all of a checkpoint but its tensors.

    Add a new file to `run.CHECKPOINT_FILE`, or pruning takes it for the user's own.
    """
    if codec:  # the weights work only with this fit of the codec, and its cache may be rebuilt
        codec.save(draft / CODEC)
    if trained_on:
        trained_on.save(draft)
    write_json(draft / BLUEPRINT, plain(blueprint))
    write_json(draft / SPEC, plain(spec))
    write_json(draft / PROGRESS, plain(progress))
