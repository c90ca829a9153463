"""The Wan VAE, which Cosmos-Predict2 shares."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from robomill.config.fetch import MODEL_CONFIG
from robomill.config.wan22_vae import STEM, wan22_config
from robomill.errors import RobomillError, some
from robomill.features.codec import Codec, Compiler
from robomill.features.wan_encoder import WanEncoder
from robomill.files import read_json
from robomill.tensors import read_weights, renamed, require_loadable

# From the original names to diffusers'.
RENAMES = {
    r"^conv1\.": "quant_conv.",
    r"^conv2\.": "post_quant_conv.",
    r"coder\.conv1\.": "coder.conv_in.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.1\.": ".mid_block.attentions.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
}
# Wan2.1's decoder is one list: three blocks, an upsampler, and so on. Wan2.2 has a list a level.
WAN21 = RENAMES | {
    r"\.downsamples\.": ".down_blocks.",
    **{
        rf"\.upsamples\.{4 * level + place}\.": f".up_blocks.{level}.{part}."
        for level in range(4)
        for place, part in enumerate(["resnets.0", "resnets.1", "resnets.2", "upsamplers.0"])
    },
}
WAN22 = RENAMES | {
    r"coder\.(down|up)samples\.": r"coder.\1_blocks.",
    r"\.(down|up)samples\.\d\.(?=resample|time_conv)": r".\1sampler.",
    r"\.(?:down|up)samples\.": ".resnets.",
}
ONLY_IN_WAN22 = "encoder.downsamples.0.downsamples."
WIDTHS = {"base_dim": "encoder.conv1.weight", "decoder_base_dim": "decoder.head.0.gamma"}


class WanVae(Codec):
    """It takes one clip at a time: memory does not grow with a batch, and bits do not vary."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.vae = _load(folder).eval().requires_grad_(False)
        self._encoder = WanEncoder(self.vae)
        self.mean = nn.Buffer(torch.tensor(self.vae.config.latents_mean).view(-1, 1, 1, 1))
        self.std = nn.Buffer(torch.tensor(self.vae.config.latents_std).view(-1, 1, 1, 1))

    def speed_up(self, compiler: Compiler) -> None:
        self._encoder.compile(compiler)

    def encode(self, video: Tensor) -> Tensor:
        return _clip_by_clip(super().encode, video)

    def decode(self, latents: Tensor) -> Tensor:
        return _clip_by_clip(super().decode, latents)

    def _encode(self, pixels: Tensor) -> Tensor:
        return (self._encoder(pixels[0]).movedim(-1, 0)[None] - self.mean) / self.std

    def _decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents * self.std + self.mean).sample.movedim(1, -1)


def _clip_by_clip(convert: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
    each = clips.reshape(-1, *clips.shape[-4:])
    converted = torch.stack([convert(clip.contiguous()) for clip in each])
    return converted.reshape(*clips.shape[:-4], *converted.shape[1:])


def _load(folder: Path) -> Any:
    weights = read_weights(folder)
    is_wan22 = any(name.startswith(ONLY_IN_WAN22) for name in weights)
    if (folder / MODEL_CONFIG).exists():
        config = read_json(folder / MODEL_CONFIG)
        fault = f"does not fit its own {MODEL_CONFIG}."
    elif stated := wan22_config(path.name for path in folder.iterdir()):
        if not is_wan22 or not weights.keys() >= set(WIDTHS.values()):
            raise RobomillError(f"codec.wan_vae is named {STEM}, but is not Wan2.2's original VAE.")
        config = stated | {key: len(weights[name]) for key, name in WIDTHS.items()}
        weights = renamed(weights, WAN22)
        fault = "is not Wan2.2's VAE. Name any other in diffusers' format."
    elif is_wan22:
        raise RobomillError(
            f"codec.wan_vae holds Wan2.2's original VAE, which planning knows only by its file's "
            f"name. Call it {STEM}, with the suffix that it has."
        )
    elif "encoder.conv1.weight" in weights:
        # The class's defaults are Wan2.1's, with its latents' mean and deviation.
        config = {"base_dim": len(weights["encoder.conv1.weight"])}
        weights = renamed(weights, WAN21)
        fault = "is not Wan2.1's VAE. Name any other in diffusers' format."
    else:
        raise RobomillError(
            f"codec.wan_vae holds {some(weights, 3)}. Name Wan2.1's original VAE, "
            f"or one in diffusers' format with its {MODEL_CONFIG}."
        )
    with torch.device("meta"):
        vae = AutoencoderKLWan.from_config(config)
    require_loadable(vae, weights, f"codec.wan_vae {fault}")
    counts = {key: len(vae.config[key]) for key in ("latents_mean", "latents_std")}
    if set(counts.values()) != {vae.config.z_dim}:  # the class fills in Wan2.1's for any that lack
        raise RobomillError(
            f"codec.wan_vae has {vae.config.z_dim} latent channels, and its {MODEL_CONFIG} must "
            f"give {' and '.join(counts)} for each of them."
        )
    vae.load_state_dict({name: tensor.float() for name, tensor in weights.items()}, assign=True)
    return vae
