"""Chooses how each weight is trained: freezing, LoRA, learning rate factors and precision."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from robomill.config.finetuning import FinetuningConfig, LoraConfig, names_matching
from robomill.models.base import Model, Origin, linear_weights, weights_matching
from robomill.models.lora import adapters, attach, linear_layers, own_weight
from robomill.utils.errors import ConfigError, format_list

Weights = set[nn.Parameter]
FP8_MULTIPLE = 16  # of a matrix's sides
FEW_TOKENS = ("*modulation", "*norm.dense", "*.image_values", "expert")
"""Modulation and the action experts see so few tokens that casting them to FP8 cannot pay."""


def adapt(model: Model, config: FinetuningConfig) -> dict[str, float]:
    """Freezes weights and adds LoRA adapters to a model on the meta device, in place.

    Returns the factor on `train.lr` of each trainable weight, by name.
    """
    for weight in weights_matching(model, config.freeze, "train.freeze"):
        weight.requires_grad_(False)
    if not _learning(model):
        raise ConfigError(
            f"train.freeze=[{format_list(config.freeze)}]: no weight of the model is left to "
            "learn. Freeze less, or set train.steps=0 and no train.freeze to only evaluate it."
        )
    if config.lora:
        _add_lora(model, config.lora)
    return _rate_scales(model, config.lr_scales)


def hold_frozen_in_bf16(model: Model) -> None:
    """Makes the blocks' frozen linear layers bf16, as autocast would at every call."""
    for weight in linear_weights(model.blocks) - _learning(model):
        weight.data = weight.data.to(torch.bfloat16)  # in place, so that tied weights stay tied


def fp8_layers(model: Model, skipped: Sequence[str]) -> set[nn.Module]:
    """Returns the blocks' plain linear layers that can run in FP8, and raises if there is none."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    in_bf16 = weights_matching(model, skipped, "train.fp8_skip")
    in_bf16 |= {weights[name] for name in names_matching(weights, FEW_TOKENS)}
    layers: set[nn.Module] = {
        layer
        for block in model.blocks
        for layer in linear_layers(block)
        if type(layer) is nn.Linear
        and layer is not block
        and own_weight(layer) not in in_bf16
        and not any(side % FP8_MULTIPLE for side in layer.weight.shape)
    }
    if not layers:
        raise ConfigError(
            "train.precision=fp8: the model's blocks have no linear layer whose sides are "
            f"multiples of {FP8_MULTIPLE}, other than those that stay in bf16. Set "
            "train.precision=bf16."
        )
    return layers


def summary(model: Model, origins: Iterable[Origin] = ()) -> str:
    """Describes what is trainable after `adapt`. `origins` tell which weights start untrained."""
    halves, learning = adapters(model), _learning(model)
    text = f"{_count(learning - set(halves)):,} of {own_parameters(model):,} parameters learn"
    if adapted := set(halves.values()):
        text += (
            f" in full, and {_count(adapted):,} through {len(adapted):,} adapters, "
            f"which have {_count(halves):,}"
        )
    # An origin may be that of a slice, as in `name[control 4:8]`.
    untrained = {each.tensor.partition("[")[0] for each in origins if each.how in ("new", "zero")}
    weights = model.named_parameters()
    if held := [name for name, weight in weights if name in untrained and weight not in learning]:
        text += (
            f".\nWarning: {format_list(held, 4)} start untrained, and do not learn in full. "
            "See train.freeze and train.lora.full"
        )
    return f"{text}."


def own_parameters(model: Model) -> int:
    """Returns the number of parameters without adapters, which is what an export has."""
    return _count(model.parameters()) - _count(adapters(model))


def _add_lora(model: Model, config: LoraConfig) -> None:
    learning = _learning(model)
    layers: dict[nn.Parameter, list[nn.Linear]] = defaultdict(list)  # several, if they are tied
    for layer in linear_layers(model):
        layers[own_weight(layer)].append(layer)
    full = _named(model, config.full or [], "train.lora.full", learning, "only frozen weights")
    in_blocks, suitable = _weights_of(model.blocks), (learning & set(layers)) - full
    unsuitable = "no linear layer that is neither frozen nor in train.lora.full"
    if config.targets:
        targets = _named(model, config.targets, "train.lora.targets", suitable, unsuitable)
    elif not (targets := suitable & in_blocks):
        raise ConfigError(
            f"train.lora: the model's blocks have {unsuitable}. Name some in train.lora.targets."
        )
    _require_mergeable(model, targets)
    if config.full is None:
        tables = _weights_of(part for part in model.modules() if isinstance(part, nn.Embedding))
        of_targets = _weights_of(layer for weight in targets for layer in layers[weight])
        full = learning - in_blocks - of_targets - tables
    for weight in learning - full:
        weight.requires_grad_(False)
    for weight in targets:
        attach(layers[weight], config)


def _require_mergeable(model: Model, targets: Weights) -> None:
    for name, weight in model.named_parameters(remove_duplicate=False):
        owner, _, role = name.rpartition(".")
        is_linear = role == "weight" and isinstance(model.get_submodule(owner), nn.Linear)
        if weight in targets and not is_linear:
            raise ConfigError(
                f"train.lora: {name} is tied to a linear layer, and merging that layer's adapter "
                "would change it too. Name it in train.freeze or train.lora.full."
            )


def _rate_scales(model: Model, by_pattern: dict[str, float]) -> dict[str, float]:
    """Returns learning rate factors by name. A weight's factor applies to its adapter too."""
    names = {weight: name for name, weight in model.named_parameters()}
    bases = {weight: weight for weight in names if weight.requires_grad} | adapters(model)
    own, reachable = model.rate_scales, {*bases, *bases.values()}
    scales = {weight: own.get(names[base], 1.0) for weight, base in bases.items()}
    for pattern, factor in sorted(by_pattern.items()):  # their order is no part of a run's id
        named = _named(model, [pattern], "train.lr_scales", reachable, "only frozen weights")
        for weight, base in bases.items():
            scales[weight] *= factor if weight in named or base in named else 1
    return {names[weight]: scale for weight, scale in scales.items()}


def _named(model: Model, patterns: list[str], key: str, among: Weights, fault: str) -> Weights:
    """Returns the weights in `among` that match. Each pattern must match at least one."""
    found: Weights = set()
    for pattern in patterns:
        if not (named := weights_matching(model, [pattern], key) & among):
            raise ConfigError(f"{key}: {pattern} names {fault}. Leave it out.")
        found |= named
    return found


def _learning(model: Model) -> Weights:
    return {weight for weight in model.parameters() if weight.requires_grad}


def _weights_of(modules: Iterable[nn.Module]) -> Weights:
    return {weight for module in modules for weight in module.parameters()}


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)
