"""Builds the training state, new or resumed, and runs optimizer steps on it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from robomill.artifacts.integrity import write_checksums
from robomill.artifacts.locks import require_locks
from robomill.artifacts.run import Progress
from robomill.artifacts.spec import Spec
from robomill.checkpoint.blueprint import read_blueprint
from robomill.checkpoint.format import (
    EMA,
    FROZEN,
    MODEL,
    OPTIMIZER,
    read_tensors,
    read_weights,
    tensor_file,
)
from robomill.checkpoint.save import write_metadata
from robomill.config.model import Blueprint
from robomill.config.train_settings import TrainSettings
from robomill.config.training import TrainConfig
from robomill.data.curation.held_out import of_training
from robomill.data.dataset import ResidentFrames, WindowDataset
from robomill.data.inputs import PreparedInputs, new_blueprint
from robomill.data.sampler import StepSampler
from robomill.data.transforms.augment import augment
from robomill.distributed import DistributedContext, Pieces, fill, shape_of, zero_rows
from robomill.models.base import Batch, require_fit
from robomill.models.build import build_on_meta, init_weights
from robomill.models.encoders.codec import Codec
from robomill.models.encoders.loading import clip_codec, load_codec
from robomill.models.lora import first_adapters
from robomill.training.blocks import recompute
from robomill.training.compile import GraphedStep
from robomill.training.finetuning import adapt, hold_frozen_in_bf16, own_parameters
from robomill.training.optim import Ema, OffloadedEma, build_adamw, lr_factor
from robomill.training.parallel import Parallel
from robomill.utils.errors import ConfigError
from robomill.utils.files import (
    follow_umask,
    fresh_draft,
    publish,
    remove_drafts,
    share,
)


class TrainState:
    """The sharded model, its optimizer and its EMA.

    Parameters are uninitialized until `begin()` or `resume()` loads them.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        config: TrainConfig,
        world: DistributedContext,
        unsharded: Sequence[str] = (),
        codec: Codec | None = None,
    ) -> None:
        self.config = config
        self.device = world.device
        self.codec = codec
        in_graph = config.cuda_graph and self.device.type == "cuda"
        self.model = build_on_meta(blueprint)
        rate_scales = adapt(self.model, config)
        if config.frozen_precision == "bf16":
            hold_frozen_in_bf16(self.model)
        if config.precision == "fp8":
            from robomill.training.fp8 import use_fp8  # which needs the extra

            use_fp8(self.model, config.fp8_skip, self.device)
        for block in self.model.blocks if config.recompute != "auto" else []:  # auto is tuned later
            recompute(block, config.recompute, in_graph=in_graph)
        self.parallel = Parallel(self.model, world, unsharded, bf16=config.autocast == "bf16")
        self.optimizer = build_adamw(self.model, config, rate_scales)
        self.ema: Ema | None = None
        self.frames: ResidentFrames | None = None
        """Frames kept on the device, if training batches hold only frame indices."""
        self._graphed: GraphedStep | None = None
        if in_graph:
            self._graphed = GraphedStep(self._optimizer_step, self.optimizer, self.device)
            for group in self.optimizer.param_groups:  # a graph would freeze a Python float
                group["lr"] = torch.zeros((), device=self.device)

    def begin(self, seed: int, published: Path | None = None) -> None:
        """Loads the initial weights: from `published` where it has them, else drawn from `seed`."""
        weights = init_weights(self.model.blueprint, seed, published)
        weights |= first_adapters(self.model, seed)
        self._load_weights(
            {name: [tensor] for name, tensor in weights.items()}, published or Path()
        )

    def resume(self, checkpoint: Path) -> None:
        """Loads the weights, EMA and optimizer state of a checkpoint with any number of shards."""
        kinds = [OPTIMIZER] + [EMA] * (self.config.ema is not None)
        with ThreadPoolExecutor() as pool:  # their checksums take seconds, and release the GIL
            reading = {kind: pool.submit(read_tensors, checkpoint, kind) for kind in kinds}
            self._load_weights(read_weights(checkpoint, MODEL), checkpoint)
        if self.ema:
            averages, stored = self.ema.by_every_name(), reading[EMA].result()
            _fill_all(averages, {n: stored[n] for n in averages if n in stored}, checkpoint)
        weights = dict(self.model.named_parameters())
        for path, pieces in reading[OPTIMIZER].result().items():
            name, key = path.split("/")
            weight = weights[name]
            if key == "step":
                buffer = torch.zeros((), device=self.device)
            elif key.endswith("_scale"):  # of 8-bit moments
                buffer = zero_rows(weight, pieces[0].shape[1:])
            else:
                buffer = torch.zeros_like(weight, dtype=pieces[0].dtype)
            _fill_all({path: buffer}, {path: pieces}, checkpoint)
            self.optimizer.state[weight][key] = buffer

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """Returns a checkpoint's tensors by file. The EMA's file repeats the buffers."""
        moments = {
            f"{name}/{key}": value
            for name, weight in self.model.named_parameters()
            for key, value in self.optimizer.state.get(weight, {}).items()
        }
        live = self.model.state_dict()
        named = self.model.named_parameters(remove_duplicate=False)
        frozen = {name: live.pop(name) for name, weight in named if not weight.requires_grad}
        averaged = {EMA: live | self.ema.by_every_name()} if self.ema else {}
        return {MODEL: live, OPTIMIZER: moments} | averaged | ({FROZEN: frozen} if frozen else {})

    def losses(self, batch: Batch, module: nn.Module | None = None) -> dict[str, Tensor]:
        """Encodes a batch and returns its losses, from `module` if given, else from the model."""
        batch = self._on_device(batch)
        in_bf16 = self.config.autocast == "bf16"
        # Autocast's cache would hold a second copy of all weights.
        with torch.autocast(self.device.type, torch.bfloat16, in_bf16, cache_enabled=False):
            return (module or self.model)(self.codec.encode_batch(batch) if self.codec else batch)

    def training_loss(self, batch: Batch) -> Tensor:
        """Returns the loss of a micro-batch as the loader gives it, without a backward pass."""
        return self.losses(self._for_training(self.trimmed(batch)))["loss"]

    def trimmed(self, batch: Batch) -> Batch:
        """Drops excess padding, in coarser steps if compiling. A CUDA graph keeps all of it."""
        if self._graphed:
            return batch
        return self.model.with_less_padding(batch, 64 if self.config.compile else 32)

    def accumulate(self, micro_batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Adds the gradient of the mean loss over all ranks. Returns this rank's mean losses."""
        metrics: dict[str, Tensor] = {}
        for number, batch in enumerate(micro_batches, start=1):
            with self.parallel.accumulating(is_last=number == len(micro_batches)):
                losses = self.losses(self._for_training(batch), self.parallel.module)
                if not losses["loss"].requires_grad:
                    raise ConfigError(
                        "The loss of a pass depends on no weight that learns. "
                        "See train.freeze and train.lora."
                    )
                (losses["loss"] / len(micro_batches)).backward()
            for name, value in losses.items():
                metrics[name] = metrics.get(name, 0) + value.detach() / len(micro_batches)
        return metrics

    def train_step(self, step: int, micro_batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Updates the weights and the EMA, and returns the losses and the gradient norm."""
        for group in self.optimizer.param_groups:
            lr = self.lr_at(step) * group["rate_scale"]
            group["lr"] = group["lr"].fill_(lr) if self._graphed else lr
        metrics = (self._graphed or self._optimizer_step)(list(map(self.trimmed, micro_batches)))
        if self.ema:
            self.ema.update(step)
        return metrics

    def lr_at(self, step: int) -> float:
        """Returns the learning rate at a step, before per-weight factors."""
        return self.config.lr * lr_factor(self.config.schedule, step)

    def _optimizer_step(self, micro_batches: Sequence[Batch]) -> dict[str, Tensor]:
        metrics = self.accumulate(micro_batches)
        metrics["grad_norm"] = self.parallel.clip(self.config.clip)
        if self.ema:
            self.ema.release_weights()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics

    def _on_device(self, batch: Batch) -> Batch:
        if self.device.type == "cuda":  # a copy from other memory would wait for the GPU
            batch = {k: v if v.is_cuda else v.contiguous().pin_memory() for k, v in batch.items()}
        return {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}

    def _for_training(self, batch: Batch) -> Batch:
        batch = self._on_device(batch)
        if self.frames:
            batch = self.frames.fill(batch)
        return augment(
            batch, self.config.augment, keeps_bars=self.model.blueprint.samples.keeps_bars
        )

    def _load_weights(self, weights: Mapping[str, Pieces], origin: Path) -> None:
        _fill_all(self.model.state_dict(), weights, origin)
        self.parallel.start()
        if self.config.ema is not None:
            offloads = self.config.offload_ema and self.device.type == "cuda"
            self.ema = (OffloadedEma if offloads else Ema)(self.model, self.config)


def _fill_all(tensors: Mapping[str, Tensor], values: Mapping[str, Pieces], origin: Path) -> None:
    require_fit(tensors, {name: shape_of(pieces) for name, pieces in values.items()}, origin)
    for name, tensor in tensors.items():
        fill(tensor, values[name])


def starting_train_state(
    settings: TrainSettings,
    inputs: PreparedInputs,
    checkpoint: Path | None,
    world: DistributedContext,
) -> TrainState:
    """Returns the state resumed from `checkpoint`, or a new one if that is None.

    A checkpoint's statistics and fitted codec are used, not those of a rebuilt cache.
    """
    blueprint = read_blueprint(checkpoint) if checkpoint else new_blueprint(settings, inputs)
    clip, codec = blueprint.samples.clip, None
    if inputs.codec or clip.codec.kind == "pixels":
        codec = clip_codec(clip, inputs.codec_folder(clip.codec, checkpoint)).to(world.device)
    train_state = TrainState(blueprint, settings.train, world, settings.parallel.unsharded, codec)
    if checkpoint:
        train_state.resume(checkpoint)
    else:
        train_state.begin(settings.seed, inputs.weights)
    return train_state


def write_untrained(
    settings: TrainSettings, inputs: PreparedInputs, spec: Spec, checkpoint: Path
) -> None:
    """Writes the initial weights as the checkpoint of step 0, without optimizer state."""
    blueprint, config = new_blueprint(settings, inputs), settings.train
    remove_drafts(checkpoint, require_locks)
    model, draft = build_on_meta(blueprint), fresh_draft(checkpoint)
    first = init_weights(blueprint, settings.seed, inputs.weights)
    weights = {  # copies, since adapting published weights gives one tensor several names
        name: first[name].to(like.dtype, copy=True).contiguous()
        for name, like in model.state_dict().items()
    }
    save_file(weights, draft / tensor_file(MODEL))
    if config.ema is not None:
        follow_umask(draft / tensor_file(MODEL), like=draft)
        share(draft / tensor_file(MODEL), draft / tensor_file(EMA))
    shape = blueprint.samples.clip.codec
    codec = load_codec(shape, inputs.codec) if shape.kind == "linear" else None
    order = StepSampler(WindowDataset(inputs, blueprint, "train").windows.counts, config, 0, 0)
    parameters = own_parameters(model)
    progress = Progress(step=0, steps_per_epoch=order.steps_per_epoch, parameters=parameters)
    write_metadata(draft, blueprint, spec, progress, codec, of_training(inputs.results, spec))
    write_checksums(draft)
    publish(draft, checkpoint, require_locks)
