"""What a model gives the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name

from torch import Tensor, nn

from robomill.config.model import Blueprint
from robomill.config.training import SamplingConfig
from robomill.errors import RobomillError, some

Batch = dict[str, Tensor]
"""For B samples of V views, whichever of these the model needs:

seed           (B,) int64; all of a sample's randomness must come from it
latents        (B, V, C, T, H, W); in `predict`, only the given frames
actions        (B, steps, channels), normalised; step i leads from row i to row i + 1
text           (B, length, channels)
negative_text  like `text`, where sampling is guided
"""


class Model(nn.Module, ABC):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """`loss`, and any parts to log. Each is a mean over samples, so that batches can split."""

    @abstractmethod
    def predict(self, batch: Batch, sampling: SamplingConfig) -> Batch:
        """What the model generates, under the keys of a batch."""

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The repeated blocks, which the trainer compiles."""

    def load_published(self, folder: Path) -> None:
        """Start from `model.weights`. On the meta device this checks names and shapes only."""
        raise RobomillError(f"{type(self).__name__} has no published weights: unset model.weights.")

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Data-parallel wrappers see only this method."""
        return self.loss(batch)


def build_model(blueprint: Blueprint) -> Model:
    config = blueprint.model
    if blueprint.model_version != config.version:
        raise RobomillError(
            f"These weights are for version {blueprint.model_version} of {config.type}, "
            f"and the installed one is version {config.version}."
        )
    return resolve_name(config.module)(blueprint)


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], origin: Path) -> None:
    wanted = module.state_dict()
    faults = [f"{name} is missing" for name in wanted if name not in tensors]
    for name, tensor in tensors.items():
        if name not in wanted:
            faults.append(f"{name} has no place")
        elif tensor.shape != wanted[name].shape:
            faults.append(f"{name} is {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}")
    if faults:
        raise RobomillError(f"{origin} does not fit the model: {some(faults, 5)}.")
    module.load_state_dict(tensors)
