"""Starts a world-action model from a published Wan transformer, or from an export of our own."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from robomill.config.model import BLUEPRINT, Blueprint
from robomill.config.wam_model import WamConfig
from robomill.models.model import Origin, Published, require_fit
from robomill.models.video.published import as_transformer, export_blueprint
from robomill.tensors import read_weights, renamed

UNSEEN_KEYS = (
    *("heads", "patch", "text", "flow.predict"),
    *("expert.reads", "expert.undo_rope", "expert.flow.predict"),
)
"""What decides the function, and no tensor's shape need give away."""
COUNTERPARTS = {r"^expert\.time\.": "times.0.", r"^expert\.(blocks|text_embedding)\.": r"\1."}
"""From the action expert's names to the video expert's. Its input, head and fusion have none."""


def starting_weights(folder: Path, blueprint: Blueprint, wanted: Mapping[str, Tensor]) -> Published:
    """`wanted` are the model's tensors, which need only their shapes."""
    config, files = blueprint.model, read_weights(folder)
    assert isinstance(config, WamConfig)
    if (folder / BLUEPRINT).exists():
        export_blueprint(folder, blueprint, UNSEEN_KEYS)
        require_fit(wanted, {name: tensor.shape for name, tensor in files.items()}, folder)
        return Published(files, [Origin(name, "load", name) for name in wanted])

    outline = {n.removeprefix("video."): t for n, t in wanted.items() if n.startswith("video.")}
    video, names = as_transformer(files, folder, config.video_expert, outline)
    tensors = {f"video.{name}": video[name] for name in outline}
    origins = [Origin(f"video.{name}", "load", names[name]) for name in outline]
    others = {name: name for name in wanted if name not in tensors}
    for source, name in renamed(others, COUNTERPARTS).items():
        if config.expert.init == "video" and source in video:
            shape = wanted[name].shape
            tensors[name] = resized(video[source], shape)
            note = "" if shape == video[source].shape else ", resized"
            origins.append(Origin(name, "copy", names[source] + note))
        else:
            origins.append(Origin(name, "new", ""))
    return Published(tensors, origins)


def resized(tensor: Tensor, shape: torch.Size) -> Tensor:
    """As in Fast-WAM: linearly along each axis, with a gain for the inputs that a matrix loses."""
    if tensor.shape == shape:
        return tensor
    picture = tensor.float().reshape(1, 1, -1, tensor.shape[-1])
    size = (shape[:-1].numel(), shape[-1])
    values = F.interpolate(picture, size, mode="bilinear", align_corners=True).view(shape)
    return values * math.sqrt(tensor.shape[-1] / shape[-1]) if tensor.ndim > 1 else values
