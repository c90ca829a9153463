"""Estimates the peak of a rank's GPU memory, by following a training step through the model.

All amounts are the bytes of live tensors, as `torch.cuda.max_memory_allocated` counts them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from robomill.config.encoders import PIXELS_AT_ONCE, WAN_VAES
from robomill.config.finetuning import names_matching
from robomill.config.footprint import BF16, FP32, Footprint, InputSizes, Part
from robomill.config.memory_search import LEVELS, Kept, MemorySearch
from robomill.config.parallel import Layout
from robomill.config.training import OFFLOADED_AT_ONCE, TrainConfig
from robomill.pipeline.costs.weights import Weights

WORKSPACES = 2 * 32 * 2**20  # cuBLAS's, for the forward and the backward thread
VAE_TENSORS = 4  # a residual block's input, and a convolution's padded input and outputs
JITTER_COPIES = 4  # of the frames in fp32, while train.augment.random changes them


@dataclass(frozen=True)
class Training:
    """Holds all that a training's GPU memory depends on."""

    footprint: Footprint
    sizes: InputSizes
    config: TrainConfig
    layout: Layout
    unsharded: Sequence[str] = ()
    resident_bytes: int = 0
    """The frames that `train.resident_frames` holds on the GPU."""
    encodes: bool = True
    """Whether a step gets frames, and not cached latents."""

    @property
    def share(self) -> int:
        """A rank's part of the batch."""
        return self.config.batch_size // self.layout.readers


class Peak(NamedTuple):
    """An estimated peak, with the micro-batch size and the blocks' levels that give it."""

    bytes: float
    micro_batch: int
    levels: Sequence[str]


class _Stage(NamedTuple):
    """What one part of the model costs a rank."""

    part: Part
    stored: float
    gradients: float
    moments: float
    gathered: float
    """The whole size of its sharded weights, in fp32."""
    casts: float
    """The bf16 copies of its weights that the backward pass needs."""
    has_backward: bool
    has_adapters: bool


class MemoryEstimate(MemorySearch):
    """Estimates a training's peak. The `auto` keys are resolved by the trainer's own search."""

    def __init__(self, training: Training, available: float | None = None) -> None:
        """`available` is the GPU memory that torch can get. Without it, `auto` takes the least."""
        super().__init__(training.share, training.config.recompute)
        self._training, self._available = training, available or 0
        self._config, self._layout = training.config, training.layout
        self._stages = _stages(training)
        self._blocks = [stage for stage in self._stages if stage.part.is_block]
        self._gradients = sum(stage.gradients for stage in self._stages)
        self._moments = sum(stage.moments for stage in self._stages)
        self._compiled = self._config.compile

    def peak(self) -> Peak:
        """Returns the estimate for the training as it is configured."""
        config, is_tuned = self._config, bool(self._available) and not self._config.cuda_graph
        size, levels = self._least_size, self._configured_levels
        self._compiled = False  # the trainer searches before it compiles
        if is_tuned and config.micro_batch == "auto":
            size = self.micro_batch_size()
        if is_tuned and config.recompute == "auto":
            levels = self.levels(size)
        self._compiled = config.compile
        return Peak(self._peak(size, self._share // size, levels), size, levels)

    def lower_bound(self) -> float:
        """Returns what no compiler or allocator can do without.

        That is the state at the optimizer's step, or else the activations at the end of a forward
        pass. Those are counted at a level below the configured one, since a compiler may drop some.
        """
        level = "attention" if self._recompute in ("selective", "none") else "full"
        kept = sum(self._kept(block, level, self._least_size) for block in self._blocks)
        if self._config.steps == 1:  # AdamW makes its moments after the first backward pass
            kept -= self._moments
        return self.state + max(kept - self._gradients, 0)

    @property
    def state(self) -> float:
        """The weights, their gradients, AdamW's moments and what is on the GPU of the EMA."""
        ema = 0 if self._config.ema is None else self._gradients
        if self._config.offload_ema:  # two pieces at a time
            ema = min(2 * ema, 2 * FP32 * OFFLOADED_AT_ONCE)
        return sum(stage.stored for stage in self._stages) + self._gradients + self._moments + ema

    @property
    def _least_size(self) -> int:
        size = self._config.micro_batch
        return 1 if size == "auto" else size or self._share

    @property
    def _configured_levels(self) -> list[str]:
        level = self._recompute
        if level == "auto":  # a CUDA graph is not tuned
            level = "none" if self._config.cuda_graph else "full"
        return [level] * len(self._blocks)

    def _capacity(self) -> float:
        return self._config.gpu_memory * self._available

    def _resting(self) -> float:
        layout, codec = self._layout, self._training.sizes.samples.clip.codec
        vae = WAN_VAES.get(codec.channels) if codec.kind == "wan_vae" else None
        is_ddp = layout.ranks > 1 and layout.shard_size == 1  # whose buckets copy the gradients
        others = self._training.resident_bytes + (FP32 * vae.parameters if vae else 0)
        return self.state + is_ddp * self._gradients + others + WORKSPACES

    def _survey(self, size: int, passes: int) -> tuple[float, Kept]:
        kept = [{own: self._kept(block, own, size) for own in LEVELS} for block in self._blocks]
        return self._peak(size, passes, ["full"] * len(kept)), kept

    def _peak(self, size: int, passes: int, levels: Sequence[str] = ()) -> float:
        """Follows the backward pass, which frees each part's activations and adds its gradients."""
        of_blocks = iter(levels or self._configured_levels)
        levels = [next(of_blocks) if own.part.is_block else "none" for own in self._stages]
        kept = [self._kept(*pair, size) for pair in zip(self._stages, levels, strict=True)]
        used = self._resting() - (self._gradients if passes == 1 else 0)
        peak = used + self._while_encoding(size)
        used += sum(kept) + self._gathered()
        peak = max(peak, used + self._pixels(size) * (1 + FP32))  # at the end of the forward pass
        for stage, own in reversed(list(zip(self._stages, kept, strict=True))):
            peak = max(peak, used - own + self._while_working(stage, size))
            used += (stage.gradients if passes == 1 else 0) - own
        return max(peak, used)

    def _kept(self, stage: _Stage, level: str, size: int) -> float:
        """Returns what a part holds from its forward pass until its backward pass."""
        if not stage.has_backward:
            return 0
        part = stage.part
        by_level = {
            "full": part.block_input,
            "attention": part.block_input + part.attention,
            # An adapter's second product is as large as the layer's own.
            "selective": part.block_input + part.products * (1 + stage.has_adapters),
            "none": part.compiled if self._compiled and part.is_block else part.eager,
        }
        return by_level[level] * self._samples(part, size) + stage.casts * (level == "none")

    def _while_working(self, stage: _Stage, size: int) -> float:
        """Returns what a part holds during its own backward pass, or forward pass if it has none.

        That is all its activations, and the gradients on both sides of its widest one.
        """
        part = stage.part
        moving = (2 * part.widest + part.block_input) * self._samples(part, size)
        return self._kept(stage, "none", size) + moving + part.scratch

    def _samples(self, part: Part, size: int) -> float:
        """Returns the samples' worth of tokens that a rank has in a part."""
        return size / self._layout.context if part.is_block else size

    def _gathered(self) -> float:
        """Returns FSDP's buffers.

        It gathers the weights outside the blocks in fp32, where they get whole gradients. It holds
        two blocks at a time and one's gradients, and reduces another's in fp32.
        """
        outside = sum(stage.gathered for stage in self._stages if not stage.part.is_block)
        block = max((stage.gathered for stage in self._blocks), default=0)
        return 2 * outside + block * (3 * self._training.sizes.value_bytes / FP32 + 1)

    def _pixels(self, size: int) -> int:
        """Returns the number of color values in a micro-batch's frames."""
        samples = self._training.sizes.samples
        clip, streams = samples.clip, 1 + bool(samples.control)
        frames = size * streams * len(clip.cameras) * clip.window.frames
        return self._training.encodes * frames * clip.frames.height * clip.frames.width * 3

    def _while_encoding(self, size: int) -> float:
        """Returns what augmentation and the codec hold, before the model has any activations."""
        sizes, copies = self._training.sizes, JITTER_COPIES if self._config.augment.random else 1
        clip, used = sizes.samples.clip, self._pixels(size) * (1 + copies * FP32)
        if used and clip.codec.kind == "wan_vae" and (vae := WAN_VAES.get(clip.codec.channels)):
            frame = math.prod(clip.canvas)
            at_once = max(PIXELS_AT_ONCE, clip.codec.time_stride * frame)
            values = min(at_once, clip.window.frames * frame) * vae.values_per_pixel
            used += VAE_TENSORS * values * sizes.value_bytes
        return used


def _stages(training: Training) -> list[_Stage]:
    weights, shards = Weights(training.footprint, training.config), training.layout.shard_size
    whole = names_matching(training.footprint.weights, training.unsharded)
    stages, has_backward = [], False
    for part in training.footprint.parts:
        sharded = set(part.weights) - whole if shards > 1 else set()
        shares = {name: 1 / (shards if name in sharded else 1) for name in part.weights}
        gradients = sum(FP32 * weights.trained(name) * share for name, share in shares.items())
        has_backward = has_backward or gradients > 0
        # FSDP gathers a block's weights in bf16 already.
        is_cast = training.sizes.value_bytes == BF16 and not (part.is_block and sharded)
        in_fp32 = (weight for name, weight in part.weights.items() if name not in weights.in_bf16)
        cast = (w.size for w in in_fp32 if len(w.shape) > 1 and w.kind != "table")
        stages.append(
            _Stage(
                part,
                stored=sum(weights.stored_bytes(name) * share for name, share in shares.items()),
                gradients=gradients,
                moments=sum(weights.moment_bytes(name) * share for name, share in shares.items()),
                gathered=FP32 * sum(map(weights.stored, sharded)),
                casts=BF16 * sum(cast) * is_cast,
                has_backward=has_backward,
                has_adapters=not weights.adapters.keys().isdisjoint(part.weights),
            )
        )
    return stages
