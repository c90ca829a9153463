"""Works out which of a model's weights learn, and how large its checkpoints are."""

import math
from collections.abc import Iterable

from robomill.config.finetuning import LoraConfig, names_matching
from robomill.config.footprint import BF16, FP32, Footprint, InputSizes
from robomill.config.model import ModelConfig
from robomill.config.training import TrainConfig


def footprint_of(model: ModelConfig, sizes: InputSizes) -> Footprint | None:
    """Returns the model's footprint. One that a plug-in inherits describes another network."""
    author = next(kind for kind in type(model).__mro__ if "footprint" in vars(kind))
    return model.footprint(sizes) if getattr(author, "module", None) == model.module else None


class Weights:
    """Applies `train.freeze` and `train.lora` to a footprint, as `adapt` does to the model."""

    def __init__(self, footprint: Footprint, train: TrainConfig) -> None:
        self._train = train
        self._weights = weights = footprint.weights
        self.learning = set(weights) - names_matching(weights, train.freeze)
        """The names of the weights that learn in full."""
        self.learning -= {name for part in footprint.parts for name in part.frozen}
        self.adapters: dict[str, int] = {}
        """The number of values in each adapter, by the name of the weight that it adapts."""
        if train.lora:
            self._add_lora(footprint, train.lora)
        self.in_bf16: set[str] = set()
        """The names of the frozen matrices that `train.frozen_precision` halves."""
        if train.frozen_precision == "bf16":
            frozen = _in_blocks(footprint) - self.learning
            self.in_bf16 = {name for name in frozen if weights[name].kind == "linear"}

    def stored(self, name: str) -> int:
        """Returns the number of values in a weight and its adapter."""
        return self._weights[name].size + self.adapters.get(name, 0)

    def trained(self, name: str) -> int:
        """Returns how many of those have a gradient."""
        return self._weights[name].size if name in self.learning else self.adapters.get(name, 0)

    def stored_bytes(self, name: str) -> int:
        """Returns the size of a weight and its adapter."""
        return FP32 * self.stored(name) - BF16 * self._weights[name].size * (name in self.in_bf16)

    def moment_bytes(self, name: str) -> float:
        """Returns the size of AdamW's moments for a weight, or for its adapter."""
        shapes = [self._weights[name].shape] if name in self.learning else []
        if self._train.lora and name in self.adapters:
            (outputs, inputs), rank = self._weights[name].shape, self._train.lora.rank
            shapes = [(rank, inputs), (outputs, rank)]
        return sum(math.prod(shape) * self._train.moment_bytes(shape) for shape in shapes)

    @property
    def model_bytes(self) -> int:
        """The size of the weights without adapters, as an export holds them."""
        return FP32 * sum(weight.size for weight in self._weights.values())

    @property
    def checkpoint_bytes(self) -> int:
        """What each checkpoint adds: the weights that learn, their EMA and AdamW's moments."""
        each = FP32 * (1 + (self._train.ema is not None))
        return round(sum(each * self.trained(n) + self.moment_bytes(n) for n in self._weights))

    @property
    def frozen_bytes(self) -> int:
        """The size of the frozen weights, which all checkpoints of a run share."""
        return sum(self.stored_bytes(name) - FP32 * self.trained(name) for name in self._weights)

    def _add_lora(self, footprint: Footprint, lora: LoraConfig) -> None:
        weights = self._weights

        def of_kind(kind: str, names: Iterable[str]) -> set[str]:
            return {name for name in names if weights[name].kind == kind}

        in_blocks = _in_blocks(footprint)
        full = names_matching(self.learning, lora.full or [])
        suitable = of_kind("linear", self.learning - full)
        targets = names_matching(suitable, lora.targets) if lora.targets else suitable & in_blocks
        if lora.full is None:
            biases = {name.removesuffix("weight") + "bias" for name in targets}
            full = self.learning - in_blocks - targets - biases - of_kind("table", weights)
        self.learning = full
        self.adapters = {name: lora.rank * sum(weights[name].shape) for name in targets}


def _in_blocks(footprint: Footprint) -> set[str]:
    return {name for part in footprint.parts if part.is_block for name in part.weights}
