"""Builds a model from stored weights. Evaluation and exports share it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from robomill.config.model import Blueprint
from robomill.models.model import Model, linear_weights, require_fit
from robomill.training.first_weights import hollow_model


def trained_model(
    blueprint: Blueprint,
    weights: Mapping[str, Tensor],
    origin: Path,
    device: torch.device,
    *,
    bf16: bool = False,
) -> Model:
    """`origin` names the weights. With `bf16` it must run under autocast, and its blocks' linear
    layers are rounded once, as autocast would at every call."""
    model = hollow_model(blueprint)
    require_fit(model.state_dict(), {name: t.shape for name, t in weights.items()}, origin)
    linear = linear_weights(model.blocks if bf16 else [])
    rounded = {name for name, weight in model.named_parameters() if weight in linear}
    copies = {  # since a mapped file may be overwritten while the model is in use
        name: tensor.to(device, torch.bfloat16 if name in rounded else None, copy=True)
        for name, tensor in weights.items()
    }
    model.load_state_dict(copies, assign=True)
    return model.to(device).eval()
