"""Builds a model from stored weights. Evaluation and exports share it."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from robomill.artifacts.blueprint import read_blueprint
from robomill.artifacts.job import Job
from robomill.config.model import Blueprint
from robomill.features.codecs import clip_codec
from robomill.models.model import Model, linear_weights, require_fit
from robomill.scoring.generator import Generator
from robomill.training.checkpoint import best_weights, codec_folder, read_config
from robomill.training.first_weights import hollow_model


def trained_generator(
    blueprint: Blueprint,
    weights: Mapping[str, Tensor],
    origin: Path,
    codec: Path | None,
    device: torch.device,
    precision: str,
) -> partial[Generator]:
    """It still takes the sampling and the prompts. Training's `precision` is used on a GPU."""
    bf16 = precision == "bf16" and device.type == "cuda"
    return partial(
        Generator,
        trained_model(blueprint, weights, origin, device, bf16=bf16),
        clip_codec(blueprint.samples.clip, codec).to(device),
        device=device,
        bf16=bf16,
    )


def checkpoint_generator(job: Job, checkpoint: Path, device: torch.device) -> partial[Generator]:
    """With the job's prompts. It still takes the sampling."""
    blueprint, precision = read_blueprint(checkpoint), read_config(checkpoint).precision
    codec = codec_folder(job, blueprint.samples.clip.codec, checkpoint)
    return partial(
        trained_generator(
            blueprint, best_weights(checkpoint), checkpoint, codec, device, precision
        ),
        negative=job.optional_input("negative"),
        tokenizer=job.optional_input("tokenizer"),
    )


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
