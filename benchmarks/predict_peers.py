"""Predictions of diffusers and transformers as they ship, in bf16 on random weights.

Each function builds its models, and returns the work to time. That starts from inputs that are
already on the device, and ends with the result on the host.
"""

from collections.abc import Callable
from typing import Any

import torch
from random_exports import TEXT_CHANNELS, TEXT_TOKENS
from torch import nn
from train_peers import PROMPT_TOKENS

from robomill.config.model import Blueprint

Work = Callable[[], object]


def diffusers_clip(
    blueprint: Blueprint, device: torch.device, vae_width: int
) -> Callable[[int], object]:
    """The work takes the number of passes through the transformer.

    It knows no views, so they are further frames. It encodes only the conditioning frames, and
    needs no scheduler, both of which favor it.
    """
    from diffusers import AutoencoderKLWan, CosmosTransformer3DModel

    config, clip = blueprint.model, blueprint.samples.clip
    views, (channels, frames, height, width) = clip.latent_views, clip.latent_shape
    with device:
        model = CosmosTransformer3DModel(
            channels + 2,  # with its masks
            num_attention_heads=config.heads,
            attention_head_dim=config.width // config.heads,
            num_layers=config.layers,
            extra_pos_embed_type=None,
            concat_padding_mask=False,
        )
        model, vae = _ready(model), _ready(AutoencoderKLWan(base_dim=vae_width))
        given = torch.rand(views, 3, clip.window.given, *clip.canvas).bfloat16()
        noisy = torch.randn(1, channels + 2, views * frames, height, width).bfloat16()
        text = torch.randn(1, TEXT_TOKENS, TEXT_CHANNELS).bfloat16()
        levels = torch.rand(1, 1, views * frames, 1, 1).bfloat16()

    @torch.no_grad()
    def work(passes: int) -> object:
        vae.encode(given)
        for _ in range(passes):
            latents = model(noisy, levels, text).sample
        video = vae.decode(torch.cat(latents.chunk(views, dim=2))).sample
        return ((video + 1) * 127.5).byte().cpu()

    return work


def transformers_actions(blueprint: Blueprint, steps: int, device: torch.device) -> Work:
    from transformers import PI05ForConditionalGeneration

    config = _pi05_config(blueprint)
    with device:
        model, inputs = _ready(PI05ForConditionalGeneration(config)), _prompt(blueprint, config)
        inputs["pixel_attention_mask"] = torch.ones(inputs["pixel_values"].shape[:2]).bool()

    @torch.no_grad()
    @torch.autocast(device.type, torch.bfloat16)  # its timesteps are in fp32
    def work() -> object:
        return model.sample_actions(**inputs, num_steps=steps).cpu()

    return work


def transformers_text(blueprint: Blueprint, tokens: int, device: torch.device) -> Work:
    from transformers import PaliGemmaForConditionalGeneration

    config = _pi05_config(blueprint)
    with device:
        model = _ready(PaliGemmaForConditionalGeneration(config.vlm_config))
        inputs = _prompt(blueprint, config)
    inputs["pixel_values"] = inputs["pixel_values"][0]
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return lambda: model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens).cpu()


def _pi05_config(blueprint: Blueprint) -> Any:
    from transformers import PI05Config

    ours, clip = blueprint.model, blueprint.samples.clip

    def sizes(part: Any, **more: Any) -> dict[str, Any]:
        return {"hidden_size": part.width, "intermediate_size": part.ffn_width} | more

    gemma = {"model_type": "gemma", "num_hidden_layers": ours.layers, "head_dim": ours.head_size}
    gemma |= {"num_attention_heads": ours.heads, "num_key_value_heads": 1}
    siglip = {"num_hidden_layers": ours.vision.layers, "num_attention_heads": ours.vision.heads}
    siglip |= {"image_size": clip.frames.width, "patch_size": ours.vision.patch}
    siglip |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    vlm = {
        "model_type": "paligemma",
        "text_config": sizes(ours, vocab_size=ours.vocabulary, **gemma),
        "vision_config": sizes(ours.vision, **siglip),
        "projection_dim": ours.width,
        "image_token_id": ours.vocabulary,
    }
    expert = sizes(ours.expert, **gemma)
    return PI05Config(vlm_config=vlm, dit_config=expert, chunk_size=clip.window.chunk)


def _prompt(blueprint: Blueprint, config: Any) -> dict[str, torch.Tensor]:
    clip = blueprint.samples.clip
    count = clip.latent_views * (clip.frames.width // blueprint.model.vision.patch) ** 2
    pictures = torch.full((1, count), config.vlm_config.image_token_id)
    tokens = torch.cat([pictures, torch.randint(3, 1000, (1, PROMPT_TOKENS))], dim=1)
    return {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "pixel_values": torch.randn(1, clip.latent_views, 3, *clip.canvas).bfloat16(),
    }


def _ready(model: nn.Module) -> Any:
    for weight in model.parameters():
        if not weight.any():  # a GPU multiplies zeros faster
            nn.init.normal_(weight, std=0.02)
    return model.bfloat16().eval()
