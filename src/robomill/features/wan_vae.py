"""The Wan VAE, which Cosmos-Predict2 shares."""

from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from robomill.errors import RobomillError, some
from robomill.features.codec import Codec


class WanVae(Codec):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.vae, report = AutoencoderKLWan.from_pretrained(
            folder, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
        if strays := [*report["missing_keys"], *report["unexpected_keys"]]:
            raise RobomillError(f"{folder} does not fit its own config.json: {some(strays)}.")
        self.vae.eval().requires_grad_(False)
        self.mean = nn.Buffer(torch.tensor(self.vae.config.latents_mean).view(-1, 1, 1, 1))
        self.std = nn.Buffer(torch.tensor(self.vae.config.latents_std).view(-1, 1, 1, 1))

    def _encode(self, pixels: Tensor) -> Tensor:
        return (self.vae.encode(pixels.movedim(-1, 1)).latent_dist.mode() - self.mean) / self.std

    def _decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents * self.std + self.mean).sample.movedim(1, -1)
