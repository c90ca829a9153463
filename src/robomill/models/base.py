"""Defines `Model`, the interface that the trainer, evaluation and exports use for every model.

docs/extending.md shows how to add a model.
"""

import operator
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from robomill.config.class_lookup import find_class
from robomill.config.diffusion import SamplingConfig
from robomill.config.finetuning import names_matching
from robomill.config.model import Blueprint
from robomill.models.inherited import Inherited, inherit, is_trained
from robomill.models.weight_files import misfits
from robomill.utils.errors import ConfigError, RobomillError, format_list, suggest

Batch = dict[str, Tensor]
"""For B samples of V views, whichever of these the model needs. Row 0 is the present one.

seed           (B,) int64; all of a sample's randomness must come from it
latents        (B, V, C, T, H, W), of the frames at the model's offsets; tiled cameras are one view
control        like `latents`: a second stream, such as edges
rays           (B, V, 6, T, H, W): the direction and moment of the ray through each latent
actions        (B, steps, channels), normalized; step i leads from row i to row i + 1
past_actions   like `actions`, at the offsets below 0; only in `loss`
state          (B, channels), normalized, at row 0
past_states    (B, T, channels), at the offsets below 0
future_states  (B, T, channels), at the offsets above 0; only in `loss`
length         (B,) int64, where windows are padded: the rows from 0 on that lie within the
               episode; only in `loss`
source         (B,) int64: 0 for the first source, then `dataset.others` in order
camera_mask    (B, V) bool: whether the source has the camera. Other views are black.
action_mask    (B, channels) bool: whether the source has the channel. Other channels are 0.
state_mask     (B, channels) bool: the same for the state
memory         (B, ...): what a `Policy` keeps between the predictions of an episode
prefix         like `actions`: those that run while `predict` does; only with `continues_prefix`
held           (B, steps) bool, beside `prefix`: the leading steps that it holds
text           (B, length, channels)
text_counts    (B, length), where `text` is trimmed: how many tokens each stands for
negative_text  like `text`, where sampling is guided
tokens         (B, L) int64, in place of `text`: the prompt with the state, targets, action codes
kinds          (B, L) int64: each token's `Kind`
acts           (B,) bool, beside tokens: whether the sample's actions are learned

Until the codec has encoded them, frames are `video` and `control_video`: uint8 (B, V, T, H, W, 3).
"""
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Returns a compiled version of a function, as `torch.compile` does."""
Replayer = Callable[[Callable[[Batch], Batch], Batch], Batch]
"""Applies a function to a batch, perhaps by replaying a CUDA graph."""


class Role(NamedTuple):
    """Says which parts of a stream the model is conditioned on, and which it generates.

    Both are boolean masks over views and latent frames. A part that is in neither is unused.
    """

    given: Tensor
    generated: Tensor


class Question(NamedTuple):
    """Describes the inputs and outputs of `Model.predict` under one sampling config."""

    roles: dict[str, Role]
    """Each stream's role, by its batch key. Masks are (cameras, T), or (1, 1) for actions.

    The masks of `latents` may be shorter than the window. `predict` then gets only those frames.
    """
    from_target: list[str]
    """The inputs that are derived from the ground-truth clip: any of `noise`, `control`, `rays`.

    It is usually empty. Otherwise the metrics are flagged, since the model saw part of its target.
    """


class Origin(NamedTuple):
    """Records how one tensor was initialized, as a row of `origin_table`.

    `source` is the tensor that it was taken from, or the reason why it is unused.
    """

    tensor: str
    how: Literal["load", "copy", "zero", "new", "unused"]
    source: str


class Published(NamedTuple):
    """Pretrained weights that were adapted to a model, and where each one came from."""

    tensors: dict[str, Tensor]
    """The weights, by the model's state-dict keys. Missing ones are initialized from scratch."""
    origins: list[Origin]


class Model(nn.Module, ABC):
    """The base class of every trainable model.

    A subclass builds its layers from the blueprint, and implements `loss`, `predict`, `question`,
    `training_roles` and `blocks`. The other members are optional. Parameters may be on the meta
    device during `__init__`, so a buffer that is computed from them must be persistent.
    """

    can_replay: ClassVar[bool] = False
    """Set this if `predict` copies nothing to or from the host, so a CUDA graph can capture it."""
    reads_only_given: ClassVar[bool] = False
    """Set this if `predict` ignores the latents after the last conditioning frame.

    They are then zeros, and no time is spent on encoding blank frames.
    """

    continues_prefix: bool = False
    """Set this if `predict` continues the batch's `prefix`. Otherwise its chunks are blended."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.shard_group: ProcessGroup | None = None
        """The FSDP group, or None if unsharded. Its ranks must run equally many forward passes."""
        self.replay: Replayer = operator.call
        """Runs the parts of `write` between which the host must read a token."""

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the scalar training loss under the key `loss`, and any other scalars to log.

        Each must be a mean over samples, so that a batch can be split over micro-batches and ranks.
        Draw noise from `batch["seed"]` with `normal` or `uniform`, not from torch's generator.
        """

    @abstractmethod
    def predict(self, batch: Batch, sampling: SamplingConfig) -> Batch:
        """Samples the streams that `question` marks as generated, under their batch keys.

        Inputs and outputs are latents and normalized actions, shaped as in `Batch`. The parts of a
        stream that are not given are zeroed first, frames before they are encoded. The exception is
        the video, which is passed whole if `from_target` lists `noise`.
        """

    @abstractmethod
    def question(self, sampling: SamplingConfig) -> Question:
        """Declares what `predict` is conditioned on and what it generates, under `sampling`.

        This decides which inputs an observation needs, what is hidden from the model, and what is
        scored. It may be called while the weights are on the meta device.
        """

    @abstractmethod
    def training_roles(self, seeds: Tensor) -> dict[str, Role]:
        """Returns what `loss` conditions on and generates, for the samples with these seeds.

        The masks are as in `Question.roles`, with a leading batch axis. They label the logged
        videos of training samples.
        """

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """Returns the repeated blocks, which the trainer shards and compiles one by one.

        They are also the units of activation checkpointing.
        """

    @property
    def rate_scales(self) -> dict[str, float]:
        """Returns learning-rate multipliers by parameter name. Any other parameter has 1."""
        return {}

    def with_less_padding(self, batch: Batch, multiple: int) -> Batch:
        """Trims the text's padding to a `multiple` of tokens, without changing the loss.

        The batch is still on the CPU, so reading its values does not wait for the GPU.
        """
        return batch

    def finalize(self) -> None:
        """Prepares for inference alone. The weights are on their device, and will not change."""

    def speed_up(self, compiler: Compiler) -> None:
        """Compiles the parts of `predict` that gain from it. By default, none is compiled."""

    def seconds_saved_by_compiling(self, sampling: SamplingConfig) -> float:
        """Estimates what `speed_up` saves on each predicted sample, on a current GPU."""
        return 0

    def write(self, batch: Batch, end: int, most: int) -> Tensor:
        """Generates up to `most` token ids after each prompt, stopping at the token `end`.

        The result is (B, generated length). Only a model that writes text overrides this.
        """
        raise RobomillError(f"{type(self).__name__} writes no text.")

    def published_weights(self, folder: Path) -> Published:
        """Reads the initial weights that `init` names, and checks them against the model's shapes.

        The default accepts only weights that robomill trained. The model is on the meta device.
        Return memory-mapped tensors, so that each rank reads only its shard.
        """
        if not is_trained(folder):
            raise RobomillError(f"{type(self).__name__} has no published weights. Set init=random.")
        return as_it_is(inherit(folder, self.blueprint), self.state_dict(), folder)

    def split_tokens(self, ranks: ProcessGroup) -> None:
        """Turns on context parallelism: `ranks` get the same batch, and split its tokens."""
        raise RobomillError(
            f"{type(self).__name__} cannot split its tokens: unset parallel.context."
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Calls `loss`, since DDP and FSDP wrap only this method."""
        return self.loss(batch)


class Policy(Model):
    """The base class of a model that generates actions from the frames and states up to row 0."""

    def reset(self) -> Tensor | None:
        """Returns the memory with which an episode starts, or None if the policy keeps none.

        `predict` then gets each episode's as `memory`, and returns the next under the same key.
        A policy must keep nothing on `self`, since one batch holds steps of several episodes.
        """
        return None

    def question(self, sampling: SamplingConfig) -> Question:
        """Asks only for actions. Any frames after row 0 are blank, and keep their places."""
        roles = self._roles(self.blueprint.samples.clip.latent_shape[1])
        if frames := roles.get("latents"):
            roles["latents"] = Role(frames.given, torch.zeros_like(frames.generated))
        return Question(roles, from_target=[])

    def training_roles(self, seeds: Tensor) -> dict[str, Role]:
        return {
            key: Role(*(mask.expand(len(seeds), -1, -1) for mask in role))
            for key, role in self._roles(self.blueprint.samples.clip.latent_shape[1]).items()
        }

    def _roles(self, latent_frames: int) -> dict[str, Role]:
        """Returns the roles in which the actions are generated, and any frames after row 0."""
        clip, always = self.blueprint.samples.clip, torch.ones(1, 1, dtype=torch.bool)
        given = torch.arange(latent_frames) < clip.codec.latent_frames(clip.window.given)
        given = given.expand(len(clip.cameras), -1)
        frames = {"latents": Role(given, ~given)} if clip.cameras else {}
        return frames | {"actions": Role(~always, always)}


def build_model(blueprint: Blueprint) -> Model:
    """Instantiates the class that the model config names. Raises if its version has changed."""
    config = blueprint.model
    if blueprint.model_version != config.version:
        raise RobomillError(
            f"These weights are for version {blueprint.model_version} of model.type={config.type}, "
            f"and the installed one is version {config.version}."
        )
    base = Policy if blueprint.samples.clip.window.named else Model
    return find_class(f"{config.type}.module", config.module, base)(blueprint)


def require_fit(
    wanted: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]], origin: Path
) -> None:
    """Raises unless `shapes` has exactly the names and shapes of `wanted`, naming `origin`."""
    if faults := misfits(wanted, shapes):
        raise RobomillError(f"{origin} does not fit the model: {format_list(faults, 5)}.")


def as_it_is(inherited: Inherited, wanted: Mapping[str, Tensor], origin: Path) -> Published:
    """Returns inherited weights without further changes, after checking that they fit `wanted`."""
    _, tensors, sources = inherited
    require_fit(wanted, {name: tensor.shape for name, tensor in tensors.items()}, origin)
    return Published(tensors, [Origin(name, "load", sources[name]) for name in wanted])


def linear_weights(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    """Returns the parameters of the linear layers in `modules`, which autocast casts to bf16."""
    layers = (
        part for module in modules for part in module.modules() if isinstance(part, nn.Linear)
    )
    return {weight for layer in layers for weight in layer.parameters()}


def weights_matching(model: nn.Module, patterns: Sequence[str], key: str) -> set[nn.Parameter]:
    """Returns the parameters whose name, or an enclosing module's, matches a glob pattern.

    A pattern that matches nothing raises ConfigError, which names the config `key`.
    """
    weights = dict(model.named_parameters(remove_duplicate=False))
    found: set[nn.Parameter] = set()
    for pattern in patterns:
        if not (names := names_matching(weights, [pattern])):
            modules = (name for name, _ in model.named_modules() if name and name.count(".") < 2)
            raise ConfigError(f"{key}: {pattern} names nothing. {suggest(pattern, modules)}")
        found.update(weights[name] for name in names)
    return found


def origin_table(origins: Iterable[Origin]) -> str:
    """Formats a text table with a row for each tensor. Repeated blocks share their rows."""
    repeated = re.compile(r"(blocks|stages|layers?|convs)\.\d+")
    counts = Counter(tuple(repeated.sub(r"\1.*", cell) for cell in each) for each in origins)
    rows = [("tensor", "count", "how", "from")]
    rows += [(name, str(count), how, source) for (name, how, source), count in counts.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
