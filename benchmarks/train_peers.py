"""Training steps of diffusers and transformers as they ship, on random weights and inputs.

Each has fp32 weights, bf16 autocast and fused AdamW. None loads data, clips or keeps an average.
"""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robomill.config.samples import ClipConfig

TEXT_TOKENS = 512
PROMPT_TOKENS = 200  # to which LeRobot and openpi pad pi0.5's


class Timing(NamedTuple):
    seconds: float
    gib: float
    how: str


def diffusers_step(backbone: str, samples: int, clip: ClipConfig) -> Timing:
    """It knows no views, so they are further frames, which gives as many tokens."""
    from diffusers import CosmosTransformer3DModel, WanTransformer3DModel

    _, frames, height, width = clip.latent_shape
    frames *= clip.latent_views
    with torch.device("cuda"):
        if backbone == "cosmos":  # its masks are among the channels
            model = CosmosTransformer3DModel(
                18, num_attention_heads=16, extra_pos_embed_type=None, concat_padding_mask=False
            )
            channels, text_channels, levels = 18, 1024, torch.rand(samples, 1, frames, 1, 1)
        else:
            model = WanTransformer3DModel(
                num_attention_heads=12, in_channels=48, ffn_dim=8960, num_layers=30
            )
            channels, text_channels, levels = 48, 4096, 1000 * torch.rand(samples)
        latents = torch.randn(samples, channels, frames, height, width)
        text = torch.randn(samples, TEXT_TOKENS, text_channels)
    model.cuda().enable_gradient_checkpointing()
    seconds = _step(model, lambda: model(latents, levels, text).sample.float().square().mean())
    return Timing(seconds, _peak(), "gradient checkpointing")


def diffusers_encoding(clips: int, clip: ClipConfig) -> float:
    from diffusers import AutoencoderKLWan

    with torch.device("cuda"), torch.no_grad():
        vae = AutoencoderKLWan().bfloat16()
        shape = (clips, 3, clip.window.frames, clip.frames.height, clip.frames.width)
        pixels = torch.rand(shape).bfloat16()
    with torch.no_grad():
        return _timed(lambda: vae.encode(pixels))


def transformers_step(samples: int, clip: ClipConfig) -> Timing:
    """Its gradient checkpointing drops the cache that the actions read. So it takes the largest
    passes that fit."""
    for size in (size for size in range(samples // 4, 0, -1) if samples % size == 0):
        with suppress(torch.OutOfMemoryError):
            return Timing(_pi05_step(size, samples // size, clip), _peak(), f"passes of {size}")
        release()
    raise torch.OutOfMemoryError("Not even one sample fits.")


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _pi05_step(size: int, passes: int, clip: ClipConfig) -> float:
    from transformers import PI05Config, PI05ForConditionalGeneration

    config, views = PI05Config(chunk_size=clip.window.chunk), clip.latent_views
    with torch.device("cuda"):
        model = PI05ForConditionalGeneration(config)
        pictures = torch.full((size, 256 * views), config.vlm_config.image_token_id)
        tokens = torch.cat([pictures, torch.randint(1, 2**17, (size, PROMPT_TOKENS))], dim=1)
        inputs = {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "pixel_values": torch.randn(size, views, 3, 224, 224),
            "pixel_attention_mask": torch.ones(size, views, dtype=torch.bool),
            "actions": torch.randn(size, config.chunk_size, config.max_action_dim),
        }
    for weight in model.parameters():
        if not weight.any():  # a GPU multiplies zeros faster
            nn.init.normal_(weight, std=0.02)
    return _step(model.train(), lambda: model(**inputs).loss, passes)


def _step(model: nn.Module, loss: Callable[[], Tensor], passes: int = 1) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(passes: int) -> None:
        for _ in range(passes):
            with torch.autocast("cuda", torch.bfloat16):
                share = loss() / passes
            share.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(1)  # makes the moments
    return _timed(lambda: step(passes), warm_up=False)


def _timed(work: Callable[[], object], runs: int = 3, *, warm_up: bool = True) -> float:
    """The median."""
    times = []
    for _ in range(warm_up + runs):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return sorted(times[-runs:])[runs // 2]


def _peak() -> float:
    return torch.cuda.max_memory_allocated() / 2**30
