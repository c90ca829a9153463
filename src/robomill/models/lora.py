"""Adds LoRA adapters to linear layers. No parameter is renamed: a layer just gains two more."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.artifacts.spec import digest
from robomill.config.finetuning import LoraConfig
from robomill.distributed import is_sharded

DOWN, UP = "lora_down", "lora_up"


class Adapted(nn.Linear):
    """A linear layer with a LoRA adapter. Reading `weight` gives the merged one, as in exports."""

    lora_down: nn.Parameter
    """(rank, inputs)"""
    lora_up: nn.Parameter
    """(outputs, rank)"""
    lora_scale: float

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        base = own_weight(self)
        if is_sharded(base):  # as between passes, when FSDP looks its weights up by name
            return base
        return base + (self.lora_up * self.lora_scale) @ self.lora_down


class AdaptedLinear(Adapted):
    """An adapted layer that applies the base weight and the adapter separately.

    With the merged weight, the backward pass would compute the gradient of the whole matrix.
    """

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(x, self.lora_down) * self.lora_scale
        return F.linear(x, own_weight(self), self.bias) + F.linear(narrow, self.lora_up)


def own_weight(layer: nn.Linear) -> nn.Parameter:
    """Returns a layer's base weight, without its adapter."""
    return cast(nn.Parameter, layer._parameters["weight"])


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Lists the linear layers, except any that compute their weight, as under `weight_norm`."""
    return [m for m in model.modules() if isinstance(m, nn.Linear) and "weight" in m._parameters]


def attach(layers: Sequence[nn.Linear], config: LoraConfig) -> None:
    """Gives layers that share a weight one shared adapter, whose values are uninitialized."""
    base = own_weight(layers[0])
    down = nn.Parameter(base.new_empty(config.rank, base.shape[1]))
    up = nn.Parameter(base.new_empty(base.shape[0], config.rank))
    for layer in layers:
        layer.__class__ = _adapted(layer.__class__)  # type: ignore[arg-type]
        assert isinstance(layer, Adapted)
        layer.lora_down, layer.lora_up, layer.lora_scale = down, up, config.scale


def adapted_layers(model: nn.Module) -> Iterator[tuple[str, Adapted]]:
    """Yields the adapted layers with their names. A shared layer comes once for each name."""
    modules = model.named_modules(remove_duplicate=False)
    return ((name, layer) for name, layer in modules if isinstance(layer, Adapted))


def adapters(model: nn.Module) -> dict[nn.Parameter, nn.Parameter]:
    """Maps both matrices of each adapter to the base weight that they adapt."""
    layers = (layer for _, layer in adapted_layers(model))
    return {half: own_weight(one) for one in layers for half in (one.lora_down, one.lora_up)}


def first_adapters(model: nn.Module, seed: int) -> dict[str, Tensor]:
    """Returns the adapters' initial values, which leave the model's output unchanged.

    Each depends only on the seed and the layer's name.
    """
    values: dict[str, Tensor] = {}
    first_names: dict[nn.Parameter, str] = {}
    for name, layer in adapted_layers(model):
        own_seed = digest([seed, first_names.setdefault(layer.lora_down, name)])
        random, bound = torch.Generator().manual_seed(int(own_seed, 16)), layer.in_features**-0.5
        down = torch.empty(layer.lora_down.shape).uniform_(-bound, bound, generator=random)
        values |= {f"{name}.{DOWN}": down, f"{name}.{UP}": torch.zeros(layer.lora_up.shape)}
    return values


def merged(weights: Mapping[str, Tensor], config: LoraConfig) -> dict[str, Tensor]:
    """Folds the adapters into the base weights, and returns a state dict without them."""
    plain = dict(weights)
    for layer in [name.removesuffix(UP) for name in weights if name.endswith(f".{UP}")]:
        base, up, down = plain[f"{layer}weight"], plain.pop(layer + UP), plain.pop(layer + DOWN)
        # In fp32, the order of the sums would show, and machines would differ in the last bits.
        exact = torch.addmm(base.double(), up.double(), down.double(), alpha=config.scale)
        plain[f"{layer}weight"] = exact.to(up.dtype)  # a bf16 base would lose small changes
    return plain


@cache
def _adapted(kind: type[nn.Linear]) -> type[Adapted]:
    """Returns the adapted class. A subclass's custom `forward` stays, and reads merged weights."""
    if kind is nn.Linear:
        return AdaptedLinear
    mixin = AdaptedLinear if kind.forward is nn.Linear.forward else Adapted
    return type(kind.__name__, (mixin, kind), {})
