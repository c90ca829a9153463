"""Loads a trained model together with its codec, so that it takes and returns images."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from robomill.artifacts.run import PROGRESS
from robomill.checkpoint.blueprint import read_blueprint
from robomill.checkpoint.format import inference_weights, map_file, read_config
from robomill.config.diffusion import SamplingConfig
from robomill.config.export import WEIGHTS
from robomill.config.language import SUBTASK
from robomill.config.model import Blueprint
from robomill.data.language.prompt_builder import PromptBuilder, PromptFields
from robomill.data.store.prompts import Embeddings
from robomill.data.transforms.sample import TRAINING_ONLY
from robomill.inference.compiling import can_compile_for_gpu, compiled
from robomill.inference.cuda_graphs import CudaGraphCache
from robomill.models.base import Batch, Model, Policy, Role, linear_weights, require_fit
from robomill.models.build import build_on_meta
from robomill.models.encoders.codec import PICTURES, Codec
from robomill.models.encoders.loading import clip_codec
from robomill.utils.errors import RobomillError

if TYPE_CHECKING:
    from robomill.data.inputs import PreparedInputs

log = logging.getLogger(__name__)

T = TypeVar("T")
COMPILE_SECONDS = 30  # what compiling must save, to be worth its own time with an empty cache


class InferencePipeline:
    """Runs a model on batches of raw frames: masks the inputs, encodes, samples and decodes."""

    def __init__(
        self,
        model: Model,
        codec: Codec,
        sampling: SamplingConfig,
        *,
        negative: Path | None,
        device: torch.device,
        bf16: bool,
        tokenizer: Path | None = None,
        replays: bool = False,
    ) -> None:
        """`negative` holds the negative prompt's embedding. Without it, guidance uses zeros.

        With `replays`, a policy on a GPU runs as a CUDA graph, which holds its memory between
        calls.
        """
        self.codec = codec
        self.device = device
        self.sampling = sampling
        self.blueprint = model.blueprint
        question = model.question(sampling)
        self.from_target = question.from_target
        self.roles = in_raw_frames(question.roles, model.blueprint.samples.clip.codec.time_stride)
        self.generates = [key for key, role in self.roles.items() if role.generated.any()]
        self.frames = self.roles["video"].given.shape[1] if "video" in self.roles else 0
        """How many of a window's frames the model reads or generates."""
        self.prompt_builder = (
            PromptBuilder(model.blueprint.samples, tokenizer) if tokenizer else None
        )
        memory = model.reset() if isinstance(model, Policy) else None
        self.first_memory = None if memory is None else memory.detach().to(device)
        """The memory with which a policy starts an episode, if it keeps any."""
        self.continues_prefix = model.continues_prefix
        self._model = model
        self._bf16 = bf16
        self._most_samples: int | None = None
        self._seen = {key: self._encoded_part(key).to(device) for key in self.roles}
        can_replay = model.can_replay and device.type == "cuda" and self.generates == ["actions"]
        self._replays: CudaGraphCache | None = None
        if replays and can_replay:
            self._start_graphs()
        self._negative = torch.zeros(())
        if negative:
            self._negative = torch.from_numpy(Embeddings(negative)[sampling.negative_prompt])

    def sees(self, key: str) -> Tensor:
        """Returns the mask of a stream's views and frames that reach the model."""
        given = self.roles[key].given
        return torch.ones_like(given) if key == "video" and "noise" in self.from_target else given

    def compile(self) -> None:
        """Has the next prediction compile the model, which makes all later ones faster.

        Their results then differ from uncompiled ones by rounding.
        """
        self._model.speed_up(compiled)
        if PICTURES.keys() & self.generates:
            self.codec.speed_up(compiled)
        if self._replays:  # old graphs hold the old kernels, and nothing compiles in a recording
            self._start_graphs()

    def expect(self, samples: int, *, batch_sizes: int = 1) -> None:
        """Compiles if that pays on a GPU over this many samples. One sample is never compiled.

        `batch_sizes` is how many different ones there may be, since each is compiled anew. The
        choice follows from sizes and not from a clock, so that a job's result is reproducible.
        """
        saved = samples * self._model.seconds_saved_by_compiling(self.sampling)
        if samples > 1 and saved > batch_sizes * COMPILE_SECONDS:
            self._compile_if_able()

    def warm_up(self, predict: Callable[[], None]) -> None:
        """Calls `predict`, so that later predictions wait for no compiler and no new CUDA graph.

        On a GPU it compiles, and repeats the call for each length that a prompt may be padded to.
        """
        self._compile_if_able()
        if self._replays and self.prompt_builder:
            self.prompt_builder.at_each_length(predict)
        else:
            predict()

    def reconstructed(self, video: Tensor) -> Tensor:
        """Returns frames after a round trip through the codec, in the precision of predictions."""
        with self._autocast():
            return self.codec.decode(self.codec.encode(video.to(self.device)))

    def __call__(self, batch: Batch, cues: Sequence[PromptFields] = ()) -> Batch:
        """Returns the generated streams. Conditioning frames come back unchanged.

        A model that reads tokens needs `cues`: the prompt fields of each sample. A policy with a
        memory also returns its next `memory`. Without one in the batch, its episodes start here.
        """
        first, *others = self._in_parts(self._predict, batch, cues)
        if not others:
            return first
        return {key: torch.cat([part[key] for part in (first, *others)]) for key in first}

    def _in_parts(
        self,
        function: Callable[[Batch, Sequence[PromptFields]], T],
        batch: Batch,
        cues: Sequence[PromptFields],
    ) -> list[T]:
        """Calls `function` on the batch, or on parts of it once the GPU's memory has run out.

        The ranks of a training never split a batch, since they must all make the same calls.
        """
        size = len(next(iter(batch.values())))
        while True:
            most = min(size, self._most_samples or size)
            try:
                if most == size:
                    return [function(batch, cues)]
                parts = (slice(start, start + most) for start in range(0, size, most))
                return [function({k: v[own] for k, v in batch.items()}, cues[own]) for own in parts]
            except torch.OutOfMemoryError:
                if most == 1 or torch.distributed.is_initialized():
                    raise
            self._most_samples = half = -(-most // 2)
            log.info(f"{most} samples do not fit the GPU at once. Going on with {half} at a time.")
            if self._replays:  # old graphs hold their memory
                self._start_graphs()

    @torch.inference_mode(False)  # in which prefix guidance could take no gradient
    @torch.no_grad()
    def _predict(self, batch: Batch, cues: Sequence[PromptFields]) -> Batch:
        if (first := self.first_memory) is not None and "memory" not in batch:
            batch = batch | {"memory": first.expand(len(batch["seed"]), *first.shape).clone()}
        if self.prompt_builder:
            batch = batch | self.prompt_builder.acting(batch, cues)
        if self.sampling.guidance != 1:
            batch = batch | {"negative_text": self._negative.expand_as(batch["text"])}
        batch = self._on_device(batch)
        replays, found = self._replays, {}
        outputs = replays.call(self._outputs, batch) if replays else self._outputs(batch)
        for key in self.generates:
            values = outputs[PICTURES.get(key, key)]
            if not values.isfinite().all():
                raise RobomillError("The model predicted values that are not finite.")
            if key in PICTURES:
                role, count = self.roles[key], batch[key].shape[2]
                with self._autocast():
                    values = self._only(role.generated, key, self.codec.decode(values))
                values[:, :, :count] += self._only(role.given[:, :count], key, batch[key])
            found[key] = values
        return found | ({} if first is None else {"memory": outputs["memory"]})

    def write(self, batch: Batch, cues: Sequence[PromptFields], branch: str) -> list[str]:
        """Generates, for each sample, the first target text of a branch of the language recipe."""
        parts = self._in_parts(partial(self._write, branch=branch), batch, cues)
        return [text for part in parts for text in part]

    @torch.no_grad()
    def _write(self, batch: Batch, cues: Sequence[PromptFields], branch: str) -> list[str]:
        if not self.prompt_builder:
            raise RobomillError("This model writes no text.")
        words = self.prompt_builder.vocabulary
        batch = self._on_device(batch | self.prompt_builder.asking(batch, cues, branch))
        with self._autocast():
            written = self._model.write(self._inputs(batch), words.eos, self.prompt_builder.length)
        return list(map(words.decode, written.tolist()))

    def with_subtasks(self, batch: Batch, cues: Sequence[PromptFields]) -> Sequence[PromptFields]:
        """Generates the subtasks that `cues` lack, if the model was trained to."""
        branch = self.prompt_builder and self.prompt_builder.subtask_branch
        if not branch or all(SUBTASK in prompt_fields for prompt_fields in cues):
            return cues
        written = self.write(batch, cues, branch)
        return [
            {SUBTASK: text, **prompt_fields}
            for text, prompt_fields in zip(written, cues, strict=True)
        ]

    def _compile_if_able(self) -> None:
        """Compiles on a GPU. Nobody has asked for it, so a missing compiler is no error."""
        if self.device.type == "cuda" and can_compile_for_gpu():
            self.compile()

    def _start_graphs(self) -> None:
        self._replays = CudaGraphCache()
        if self.prompt_builder:
            self._model.replay = CudaGraphCache().call

    def _encoded_part(self, key: str) -> Tensor:
        """Returns `sees(key)` for the frames to encode. A causal codec needs no later ones."""
        seen = self.sees(key)
        if key not in PICTURES or not self._model.reads_only_given:
            return seen
        return seen[:, : max(seen.any(0).nonzero().flatten().tolist(), default=0) + 1]

    def _on_device(self, batch: Batch) -> Batch:
        pictures = PICTURES.keys() & self._seen.keys()
        batch = batch | {key: batch[key][:, :, : self._seen[key].shape[1]] for key in pictures}
        return {k: values.to(self.device) for k, values in batch.items() if k not in TRAINING_ONLY}

    def _outputs(self, batch: Batch) -> Batch:
        with self._autocast():
            return self._model.predict(self._inputs(batch), self.sampling)

    def _inputs(self, batch: Batch) -> Batch:
        """Encodes the inputs with all else zeroed, so no model can see what it is scored on."""
        seen = batch | {key: self._only(mask, key, batch[key]) for key, mask in self._seen.items()}
        inputs, shape = self.codec.encode_batch(seen), self.blueprint.samples.clip.codec
        for key in PICTURES.keys() & self._seen.keys():
            latents, wanted = inputs[PICTURES[key]], self.roles[key].given.shape[1]
            if skipped := shape.latent_frames(wanted) - latents.shape[3]:
                inputs[PICTURES[key]] = F.pad(latents, (0, 0, 0, 0, 0, skipped))
        return inputs

    def _autocast(self) -> torch.autocast:
        """Disables autocast's cache, which would hold a second copy of all weights."""
        return torch.autocast(self.device.type, torch.bfloat16, self._bf16, cache_enabled=False)

    def _only(self, mask: Tensor, key: str, values: Tensor) -> Tensor:
        mask = mask.to(self.device)
        if key in PICTURES:
            mask = mask[:, :, None, None, None]
        elif key == "rays":
            mask = mask[:, None, :, None, None]
        return torch.where(mask, values, 0)


def in_raw_frames(roles: dict[str, Role], stride: int) -> dict[str, Role]:
    """Converts the roles of latent streams to those of their images, with masks by raw frame."""
    keys = {latents: pictures for pictures, latents in PICTURES.items()}
    return {
        keys.get(key, key): (
            Role(*(mask.repeat_interleave(stride, -1)[..., stride - 1 :] for mask in role))
            if key in keys
            else role
        )
        for key, role in roles.items()
    }


def trained_pipeline(
    blueprint: Blueprint,
    weights: Mapping[str, Tensor],
    origin: Path,
    codec: Path | None,
    device: torch.device,
    precision: str,
) -> partial[InferencePipeline]:
    """Loads a model and its codec, and returns a pipeline factory.

    The factory takes the sampling config and the prompts. Training's `precision` applies on a GPU.
    """
    bf16 = precision == "bf16" and device.type == "cuda"
    model = trained_model(blueprint, weights, origin, device, bf16=bf16)
    model.finalize()
    return partial(
        InferencePipeline,
        model,
        clip_codec(blueprint.samples.clip, codec).to(device),
        device=device,
        bf16=bf16,
    )


def folder_pipeline(
    folder: Path, codec: Path | None, device: torch.device, precision: str
) -> partial[InferencePipeline]:
    """Works like `trained_pipeline`, for the model in a checkpoint or an export."""
    is_checkpoint = (folder / PROGRESS).exists()
    origin = folder if is_checkpoint else folder / WEIGHTS
    weights = inference_weights(folder) if is_checkpoint else map_file(origin)
    return trained_pipeline(read_blueprint(folder), weights, origin, codec, device, precision)


def checkpoint_pipeline(
    inputs: "PreparedInputs", checkpoint: Path, device: torch.device, precision: str | None = None
) -> partial[InferencePipeline]:
    """Loads a checkpoint, and returns a pipeline factory that takes the sampling config.

    With training's `precision`, the folder may also be an export's.
    """
    codec = inputs.codec_folder(read_blueprint(checkpoint).samples.clip.codec, checkpoint)
    return partial(
        folder_pipeline(checkpoint, codec, device, precision or read_config(checkpoint).autocast),
        negative=inputs.negative,
        tokenizer=inputs.tokenizer,
    )


def trained_model(
    blueprint: Blueprint,
    weights: Mapping[str, Tensor],
    origin: Path,
    device: torch.device,
    *,
    bf16: bool = False,
) -> Model:
    """Builds a model in eval mode from a copy of `weights`. `origin` names them in errors.

    With `bf16`, the blocks' linear layers are cast once, as autocast would at every call. The model
    must then run under autocast.
    """
    model = build_on_meta(blueprint)
    require_fit(model.state_dict(), {name: t.shape for name, t in weights.items()}, origin)
    linear = linear_weights(model.blocks if bf16 else [])
    rounded = {name for name, weight in model.named_parameters() if weight in linear}
    copies = {  # since a mapped file may be overwritten while the model is in use
        name: tensor.to(device, torch.bfloat16 if name in rounded else None, copy=True)
        for name, tensor in weights.items()
    }
    model.load_state_dict(copies, assign=True)
    return model.to(device).eval()
