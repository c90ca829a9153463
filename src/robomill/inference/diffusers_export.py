"""Writes an export's model in diffusers' layout."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import (
    CosmosTransformer3DModel,
    FlowMatchEulerDiscreteScheduler,
    WanTransformer3DModel,
)
from torch import Tensor

from robomill.checkpoint.blueprint import read_blueprint
from robomill.checkpoint.format import map_file
from robomill.config.diffusion import SamplingConfig
from robomill.config.export import DIFFUSERS, WEIGHTS
from robomill.config.model import CODEC, Blueprint
from robomill.inference.diffusers_usage import COSMOS_PIPELINE, stock_pipeline, transformer_channels
from robomill.models.encoders.wan_vae import WanVae
from robomill.models.video.config import IMAGE_CHANNELS, VideoModelConfig
from robomill.models.video.network import channels_of, flow_over, ranges, video_config
from robomill.models.video.state_dict_adapter import COSMOS, WAN
from robomill.models.weight_files import renamed, require_loadable
from robomill.utils.files import write_json

COSMOS_EXTENT, WAN_EXTENT = (128, 240, 240), 1024  # default sizes of diffusers' RoPE tables


def write_diffusers(export: Path, sampling: SamplingConfig) -> None:
    """Adds the transformer to an export, with its Wan VAE and a stock pipeline if it has them.

    The model must have passed `ModelConfig.check_diffusers`.
    """
    blueprint, out = read_blueprint(export), export / DIFFUSERS
    as_diffusers(blueprint, map_file(export / WEIGHTS)).save_pretrained(out / "transformer")
    if blueprint.samples.clip.codec.kind == "wan_vae":
        WanVae(export / CODEC).vae.save_pretrained(out / "vae")
    if not (pipeline := stock_pipeline(blueprint)):
        return
    is_cosmos = pipeline == COSMOS_PIPELINE
    scheduler: Any = FlowMatchEulerDiscreteScheduler(
        shift=1.0 if is_cosmos else _shift(blueprint, sampling), use_karras_sigmas=is_cosmos
    )
    scheduler.save_pretrained(out / "scheduler")
    index = {
        "_class_name": pipeline,
        "_diffusers_version": diffusers.__version__,
        "transformer": ["diffusers", f"{'Cosmos' if is_cosmos else 'Wan'}Transformer3DModel"],
        "vae": ["diffusers", "AutoencoderKLWan"],
        "scheduler": ["diffusers", type(scheduler).__name__],
        # The encoder is several times the model's size, so it is named and not copied.
        "text_encoder": [None, None],
        "tokenizer": [None, None],
    }
    write_json(out / "model_index.json", index)


def as_diffusers(blueprint: Blueprint, weights: Mapping[str, Tensor]) -> Any:
    """Returns the equivalent diffusers transformer, which shares the tensors of `weights`."""
    config = video_config(blueprint)
    with torch.device("meta"):
        transformer = _outline(blueprint, config)
    wanted = transformer.state_dict()
    ours = renamed(dict(weights), {r"^transformer\.": ""})
    ours |= _input_layer(blueprint, config, ours)
    table = COSMOS if config.backbone == "cosmos" else WAN
    names = renamed({name: name for name in wanted}, table)
    for name, theirs in names.items():
        if name == "inputs.0.weight":  # Wan's is a convolution
            ours[name] = ours[name].view(config.width, -1, *wanted[theirs].shape[2:])
        elif ".image_key" in name:  # among equal image tokens, any keys do
            ours[name] = torch.full(wanted[theirs].shape, float("_norm" in name))
    tensors = {names.get(name, name): tensor for name, tensor in ours.items()}
    require_loadable(transformer, tensors, f"The model is no {type(transformer).__name__}.")
    transformer.load_state_dict(tensors, assign=True)
    return transformer


def _outline(blueprint: Blueprint, config: VideoModelConfig) -> Any:
    channels, *extent = blueprint.samples.clip.latent_shape
    shared: dict[str, Any] = {
        "in_channels": sum(transformer_channels(blueprint).values()),
        "out_channels": channels,
        "num_attention_heads": config.heads,
        "attention_head_dim": config.width // config.heads,
        "num_layers": config.layers,
        "patch_size": (1, config.patch, config.patch),
    }
    if config.backbone != "cosmos":
        has_image = config.backbone == "wan_control"
        return WanTransformer3DModel(
            **shared,
            text_dim=blueprint.text_channels,
            ffn_dim=config.ffn_width,
            image_dim=IMAGE_CHANNELS if has_image else None,
            added_kv_proj_dim=config.width if has_image else None,
            rope_max_seq_len=max(WAN_EXTENT, *extent),
        )
    ratio = config.ffn_width / config.width
    is_whole = int(ratio * config.width) == config.ffn_width  # diffusers rounds it down
    return CosmosTransformer3DModel(
        **shared,
        text_embed_dim=blueprint.text_channels,
        mlp_ratio=ratio if is_whole else math.nextafter(ratio, math.inf),
        adaln_lora_dim=config.adaln_rank,
        rope_scale=config.rope_scale,
        max_size=tuple(map(max, COSMOS_EXTENT, extent)),
        concat_padding_mask=False,  # it is zero for whole images, and would need torchvision
        extra_pos_embed_type=None,
    )


def _input_layer(
    blueprint: Blueprint, config: VideoModelConfig, ours: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Reorders the input layer's channels as diffusers expects.

    The "generated" mask equals 1 - "given", so it is folded into that mask's weights and the bias.
    """
    spans, layer = ranges(channels_of(blueprint).inputs), {}
    weight = ours["inputs.0.weight"].unflatten(1, (config.patch**2, -1))  # D, places, channels
    parts = {name: weight[..., span] for name, span in spans.items()}
    if (generated := parts.pop("video_generated", None)) is not None:
        parts["video_given"] = parts["video_given"] - generated
        layer["inputs.0.bias"] = ours["inputs.0.bias"] + generated.sum((1, 2))
    weight = torch.cat([parts[name] for name in transformer_channels(blueprint)], dim=2)
    return layer | {"inputs.0.weight": weight.transpose(1, 2).flatten(1).contiguous()}


def _shift(blueprint: Blueprint, sampling: SamplingConfig) -> float:
    frames = blueprint.samples.clip.latent_shape[1]
    return sampling.shift or flow_over(frames, video_config(blueprint).flow).shift
