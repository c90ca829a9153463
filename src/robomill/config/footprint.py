"""Describes a model's weights and activations without torch, so that planning can size it.

A family lists its layers in the order of the forward pass. Activations are counted in bytes for one
sample, and a `rows` argument is the number of tokens or pixels that a layer sees in one sample.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from robomill.config.samples import SampleConfig

FP32, BF16 = 4, 2  # bytes


@dataclass(frozen=True)
class InputSizes:
    """Holds what a model's size depends on besides its own keys."""

    samples: SampleConfig
    action_channels: int
    state_channels: int
    text_channels: int
    """The width of the text embeddings, or 0 if the model reads none."""
    text_tokens: int
    """The length of a prompt, with its padding."""
    value_bytes: int
    """The size of a matrix product's values: 2 under bf16 autocast, and otherwise 4."""


class Weight(NamedTuple):
    """Describes one parameter. `linear` is a linear layer's matrix, and `table` an embedding."""

    shape: tuple[int, ...]
    kind: Literal["linear", "table", "other"] = "other"

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)


class Part:
    """Counts the weights and activations of one block, or of some layers between the blocks."""

    def __init__(self, prefix: str, value_bytes: int, block_input: int | None) -> None:
        self._prefix = f"{prefix}." if prefix else ""
        self.value_bytes = value_bytes
        self.is_block = block_input is not None
        self.weights: dict[str, Weight] = {}
        """The parameters, by their names in the model."""
        self.frozen: set[str] = set()
        """The names of those that the model itself freezes."""
        self.block_input = block_input or 0
        """What `train.recompute=full` keeps."""
        self.attention = 0
        """What `attention` keeps besides: the outputs of attention and of narrowing products."""
        self.products = 0
        """What `selective` keeps besides the input: the outputs of attention and all products."""
        self.compiled = self.eager = self.block_input
        """What the backward pass needs without checkpointing. Compiling fuses some of it away."""
        self.widest = 0
        """The largest activation, whose gradient the backward pass holds for a moment."""
        self.scratch = 0
        """What the backward pass holds for a moment whatever the number of samples."""

    def weight(self, name: str, *shape: int) -> None:
        """Adds a parameter that is no layer's matrix."""
        self.weights[self._prefix + name] = Weight(shape)

    def table(self, name: str, entries: int, width: int) -> None:
        """Adds an `nn.Embedding`."""
        self.weights[f"{self._prefix}{name}.weight"] = Weight((entries, width), "table")

    def keep(self, size: int = 0, *, eager: int | None = None) -> None:
        """Adds bytes that the backward pass needs. `eager` replaces `size` if not compiling."""
        self.compiled += size
        self.eager += size if eager is None else eager

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        rows: int = 0,
        *,
        bias: bool = True,
        shares_input: bool = False,
    ) -> None:
        """Adds an `nn.Linear`. `shares_input` says that an earlier layer keeps the same input."""
        self.weights[f"{self._prefix}{name}.weight"] = Weight((outputs, inputs), "linear")
        if bias:
            self.weight(f"{name}.bias", outputs)
        read = rows * inputs * self.value_bytes
        if shares_input:  # eager autocast still casts it once for each layer
            self.keep(eager=read if self.value_bytes == BF16 else 0)
        else:
            self.keep(read)
        self.product(rows * outputs, narrows=inputs > outputs)

    def mlp(
        self, names: tuple[str, str], widths: tuple[int, int, int], rows: int, *, bias: bool = True
    ) -> None:
        """Adds two linear layers with an activation function between them."""
        inputs, hidden, outputs = widths
        self.linear(names[0], inputs, hidden, rows, bias=bias)
        self.keep(rows * hidden * self.value_bytes)
        self.linear(names[1], hidden, outputs, rows, bias=bias)

    def layer_norm(self, name: str, width: int, rows: int = 0) -> None:
        """Adds an `nn.LayerNorm`, which keeps its input in fp32."""
        self.weight(f"{name}.weight", width)
        self.weight(f"{name}.bias", width)
        self.keep(rows * width * FP32)

    def attend(self, queries: int, keys: int) -> None:
        """Adds fused attention, given the number of values in its queries and in its keys."""
        self.keep((queries + 2 * keys) * self.value_bytes)  # the next layer keeps its output
        self.product(queries, narrows=True)

    def product(self, values: int, *, narrows: bool = False) -> None:
        """Adds the output of a matrix product, a convolution or attention."""
        size = values * self.value_bytes
        self.products += size
        self.attention += size * narrows
        self.widest = max(self.widest, size)


class Footprint:
    """Lists a model's parts in the order of its forward pass."""

    def __init__(self, sizes: InputSizes) -> None:
        self._value_bytes = sizes.value_bytes
        self.parts: list[Part] = []

    def layers(self, prefix: str = "") -> Part:
        """Adds a part outside the blocks, whose weights' names begin with `prefix`."""
        self.parts.append(Part(prefix, self._value_bytes, None))
        return self.parts[-1]

    def block(self, prefix: str, input_bytes: int) -> Part:
        """Adds one of `Model.blocks`, which are checkpointed, compiled and sharded one by one."""
        self.parts.append(Part(prefix, self._value_bytes, input_bytes))
        return self.parts[-1]

    @property
    def weights(self) -> dict[str, Weight]:
        """All parameters, by name."""
        return {name: weight for part in self.parts for name, weight in part.weights.items()}
