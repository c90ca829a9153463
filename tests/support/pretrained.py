"""Random models in the folders that their published counterparts come in."""

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel


def randomise(module):
    """All weights, since zero gates and unit norms would hide mistakes."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in module.parameters():
            weight.normal_(std=0.2)
    return module


def wan_transformer(channels=4, text_channels=10):
    return randomise(
        WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=16,
            in_channels=channels,
            out_channels=channels,
            text_dim=text_channels,
            ffn_dim=40,
            num_layers=2,
        )
    )


def save_wan_vae(folder):
    torch.manual_seed(0)
    AutoencoderKLWan(base_dim=4, num_res_blocks=1).save_pretrained(folder)
    return folder
