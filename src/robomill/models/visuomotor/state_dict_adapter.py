"""Initializes the policy from an image encoder in transformers' layout, or from an earlier run."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from robomill.config.model import Blueprint
from robomill.config.samples import ClipConfig
from robomill.config.step_settings import MODEL_CONFIG
from robomill.models.base import Model, Origin, Published, as_it_is
from robomill.models.inherited import Axis, inherit, is_trained
from robomill.models.visuomotor.config import (
    RESNET_WIDTHS,
    DinoShape,
    ResNetShape,
    VisuomotorConfig,
    patch_grid,
)
from robomill.models.visuomotor.encoders import Dinov2
from robomill.models.weight_files import misfits, read_weights, renamed
from robomill.utils.errors import ConfigError, format_list
from robomill.utils.files import read_json

UNUSED = ("classifier.", "num_batches_tracked", "mask_token")
POSITIONS = "encoder.positions"
RESNET_RENAMES = {
    r"^embedder\.embedder\.": "encoder.stem.",
    r"\.layer\.(\d)\.": r".convs.\1.",
    r"convolution\.weight$": "weight",
    r"normalization\.weight$": "scale",
    r"normalization\.bias$": "shift",
    r"normalization\.running_mean$": "mean",
    r"normalization\.running_var$": "variance",
}
DINO_RENAMES = {
    r"^dinov2\.": "",
    r"^embeddings\.patch_embeddings\.projection\.": "encoder.patches.",
    r"^embeddings\.position_embeddings$": POSITIONS,
    r"^embeddings\.cls_token$": "encoder.cls_token",
    r"^layernorm\.": "encoder.norm.",
    r"^encoder\.layer\.": "encoder.layers.",
    r"\.(attention\.attention|mlp)\.": ".",
    r"\.attention\.output\.dense\.": ".out.",
    r"layer_scale(\d)\.lambda1$": r"scale\1",
}


def starting_weights(folder: Path, model: Model) -> Published:
    """Reads the initial weights. Published ones must give every tensor of the encoder."""
    config, wanted = model.blueprint.model, model.state_dict()
    if is_trained(folder):
        inherited = inherit(folder, model.blueprint, _channel_axes)
        _require_same_layout(model, inherited.blueprint.samples.clip)
        return as_it_is(inherited, wanted, folder)
    assert isinstance(config, VisuomotorConfig) and config.backbone
    files = read_weights(folder)
    cut_off = [f"stages.{stage}." for stage in range(config.resnet_stages, len(RESNET_WIDTHS))]
    unused = [name for name in files if any(word in name for word in (*UNUSED, *cut_off))]
    names = renamed({n: n for n in files if n not in unused}, _renames(config.backbone))
    tensors = {name: files[source] for name, source in names.items()}
    if isinstance(model.encoder, Dinov2) and POSITIONS in tensors:
        tensors[POSITIONS] = _resized(tensors[POSITIONS], model.encoder.grid)
    encoder = {name: tensor for name, tensor in wanted.items() if name.startswith("encoder.")}
    faults = misfits(encoder, {name: tensor.shape for name, tensor in tensors.items()})
    if faults := _unlike_settings(folder, config.backbone) + faults:
        raise ConfigError(
            f"The weights in {folder} are not those of model.encoder={config.encoder} in "
            f"transformers' layout, as {config.backbone.repository} has it: "
            f"{format_list(faults, 3)}. Change model.encoder or model.weights."
        )
    origins = [Origin(n, "load", names[n]) if n in names else Origin(n, "new", "") for n in wanted]
    return Published(tensors, origins + [Origin(name, "unused", "") for name in unused])


def _require_same_layout(model: Model, theirs: ClipConfig) -> None:
    """Raises if an earlier run's weights are laid out otherwise, which their shapes may not show.

    16 steps of 4 channels fill as many rows as 32 of 2, and so do DINOv2's patches when turned.
    """
    ours, encoder = model.blueprint.samples.clip, getattr(model, "encoder", None)
    if (chunk := theirs.window.action_steps) != ours.window.action_steps:
        raise ConfigError(
            f"window.chunk={ours.window.action_steps}, but the policy that init names has {chunk}, "
            f"and its head has weights for each step. Set window.chunk={chunk}."
        )
    if isinstance(encoder, Dinov2) and encoder.grid != patch_grid(*theirs.canvas):
        raise ConfigError(
            f"The frames are {ours.frames.height}x{ours.frames.width}, but the policy that init "
            "names has DINOv2's position embeddings for another size. Set "
            f"frames.height={theirs.frames.height} and frames.width={theirs.frames.width}."
        )


def _renames(shape: ResNetShape | DinoShape) -> dict[str, str]:
    if isinstance(shape, DinoShape):
        return DINO_RENAMES
    places = [(stage, n) for stage, depth in enumerate(shape.depths) for n in range(depth)]
    numbered = {
        rf"^encoder\.stages\.{stage}\.layers\.{n}\.": f"encoder.layers.{number}."
        for number, (stage, n) in enumerate(places)
    }
    return {r"^resnet\.": ""} | numbered | RESNET_RENAMES


def _unlike_settings(folder: Path, shape: ResNetShape | DinoShape) -> list[str]:
    """Lists the settings in `config.json` that change the features, but no tensor's shape."""
    ours: Mapping[str, object] = (
        {"num_attention_heads": shape.heads, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
        if isinstance(shape, DinoShape)
        else {"hidden_act": "relu"}
        | dict.fromkeys(["downsample_in_first_stage", "downsample_in_bottleneck"], False)
    )
    theirs = read_json(folder / MODEL_CONFIG) if (folder / MODEL_CONFIG).exists() else {}
    return [f"{key} is {theirs[key]}" for key in ours if theirs.get(key, ours[key]) != ours[key]]


def _resized(positions: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Interpolates DINOv2's square of position embeddings once, as transformers does each call."""
    first, patches = positions.float().tensor_split([1], dim=1)
    square = patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))
    return torch.cat([first, F.interpolate(square, grid, mode="bicubic").flatten(2).mT], dim=1)


def _channel_axes(blueprint: Blueprint) -> dict[str, Axis]:
    config, steps = blueprint.model, blueprint.samples.clip.window.action_steps
    assert isinstance(config, VisuomotorConfig)
    actions = blueprint.action_channels or 0
    return {
        "state_in.weight": Axis(1, blueprint.state_channels or 0, repeats=1 + config.history),
        "noisy_in.weight": Axis(1, actions, repeats=steps),
        "prefix_in.weight": Axis(1, actions, repeats=steps),
        "head.out.weight": Axis(0, actions, repeats=steps),
        "head.out.bias": Axis(0, actions, repeats=steps),
    }
