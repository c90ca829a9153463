"""Random weights under the names of Wan's own files, and what Wan's UMT5 makes of them."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F


class _VaeShapes(dict):
    """At first, what both generations have around their levels."""

    def __init__(self, width, decoder_width, pixels, channels):
        for half, top, into, first, last, out in [
            ("encoder", 4 * width, pixels, width, 4 * width, 2 * channels),
            ("decoder", 4 * decoder_width, channels, 4 * decoder_width, decoder_width, pixels),
        ]:
            self.conv(f"{half}.conv1", first, into, 3, 3, 3)
            self.block(f"{half}.middle.0", top, top)
            self[f"{half}.middle.1.norm.gamma"] = (top, 1, 1)
            self.conv(f"{half}.middle.1.to_qkv", 3 * top, top, 1, 1)
            self.conv(f"{half}.middle.1.proj", top, top, 1, 1)
            self.block(f"{half}.middle.2", top, top)
            self[f"{half}.head.0.gamma"] = (last, 1, 1, 1)
            self.conv(f"{half}.head.2", out, last, 3, 3, 3)
        self.conv("conv1", 2 * channels, 2 * channels, 1, 1, 1)
        self.conv("conv2", channels, channels, 1, 1, 1)

    def conv(self, name, out, into, *kernel):
        self[f"{name}.weight"], self[f"{name}.bias"] = (out, into, *kernel), (out,)

    def block(self, name, into, out):
        self[f"{name}.residual.0.gamma"] = (into, 1, 1, 1)
        self.conv(f"{name}.residual.2", out, into, 3, 3, 3)
        self[f"{name}.residual.3.gamma"] = (out, 1, 1, 1)
        self.conv(f"{name}.residual.6", out, out, 3, 3, 3)
        if into != out:
            self.conv(f"{name}.shortcut", out, into, 1, 1, 1)


def wan_vae(width=4, channels=16):
    """The tensors of `Wan2.1_VAE.pth`, whose width is 96."""
    shapes = _VaeShapes(width, width, 3, channels)
    conv, block = shapes.conv, shapes.block
    for level, (into, out) in enumerate(width * torch.tensor([[1, 1], [1, 2], [2, 4], [4, 4]])):
        names = [f"encoder.downsamples.{3 * level + place}" for place in range(3)]
        block(names[0], into, out)
        block(names[1], out, out)
        if level < 3:
            conv(f"{names[2]}.resample.1", out, out, 3, 3)
        if level in (1, 2):
            conv(f"{names[2]}.time_conv", out, out, 3, 1, 1)
    for level, (into, out) in enumerate(width * torch.tensor([[4, 4], [2, 4], [2, 2], [1, 1]])):
        names = [f"decoder.upsamples.{4 * level + place}" for place in range(4)]
        for name, given in zip(names, [into, out, out], strict=False):
            block(name, given, out)
        if level < 3:
            conv(f"{names[3]}.resample.1", out // 2, out, 3, 3)
        if level < 2:
            conv(f"{names[3]}.time_conv", 2 * out, out, 3, 1, 1)
    return _random(shapes, std=0.2)


def wan22_vae(width=4, decoder_width=6):
    """The tensors of `Wan2.2_VAE.pth`, whose widths are 160 and 256."""
    shapes = _VaeShapes(width, decoder_width, 12, 48)
    for half, part, base, factors, blocks, growth_in_time in [
        ("encoder", "downsamples", width, [1, 1, 2, 4, 4], 2, {1: 1, 2: 1}),
        ("decoder", "upsamples", decoder_width, [4, 4, 4, 2, 1], 3, {0: 2, 1: 2}),
    ]:
        for level, (into, out) in enumerate(pairwise(base * factor for factor in factors)):
            name = f"{half}.{part}.{level}.{part}"
            for place in range(blocks):
                shapes.block(f"{name}.{place}", out if place else into, out)
            if level < 3:
                shapes.conv(f"{name}.{blocks}.resample.1", out, out, 3, 3)
            if level in growth_in_time:
                shapes.conv(f"{name}.{blocks}.time_conv", growth_in_time[level] * out, out, 3, 1, 1)
    return _random(shapes, std=0.2)


def wan_umt5(tokens=32128, width=12, heads=2, inner=8, ffn=20, layers=2):
    """The tensors of `models_t5_umt5-xxl-enc-bf16.pth`. `tokens` suits t5-small's tokenizer."""
    block = {
        **dict.fromkeys(["norm1", "norm2"], (width,)),
        **dict.fromkeys(["attn.q", "attn.k", "attn.v"], (inner, width)),
        "attn.o": (width, inner),
        **dict.fromkeys(["ffn.gate.0", "ffn.fc1"], (ffn, width)),
        "ffn.fc2": (width, ffn),
        "pos_embedding.embedding": (32, heads),
    }
    shapes = {f"blocks.{n}.{name}.weight": block[name] for n in range(layers) for name in block}
    shapes |= {"token_embedding.weight": (tokens, width), "norm.weight": (width,)}
    return {name: tensor.bfloat16() for name, tensor in _random(shapes, std=0.6).items()}


def umt5_states(weights, ids):
    """The encoder's output from its formulas, with no help from transformers."""
    w = {name.removesuffix(".weight"): tensor.float() for name, tensor in weights.items()}

    def bucket(offset):
        far = abs(offset)
        return 16 * (offset > 0) + (far if far < 8 else min(15, 8 + int(2 * math.log2(far / 8))))

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], w[name], eps=1e-6)

    places = range(len(ids))
    buckets = torch.tensor([[bucket(key - query) for key in places] for query in places])
    x = w["token_embedding"][ids]
    for at in [name.removesuffix("norm1") for name in w if name.endswith("norm1")]:
        bias, h = w[f"{at}pos_embedding.embedding"][buckets].movedim(-1, 0), norm(x, f"{at}norm1")
        q, k, v = (
            (h @ w[f"{at}attn.{n}"].T).unflatten(1, (len(bias), -1)).transpose(0, 1) for n in "qkv"
        )
        x = x + ((q @ k.mT + bias).softmax(-1) @ v).transpose(0, 1).flatten(1) @ w[f"{at}attn.o"].T
        h = norm(x, f"{at}norm2")
        gate = F.gelu(h @ w[f"{at}ffn.gate.0"].T, approximate="tanh")
        x = x + (gate * (h @ w[f"{at}ffn.fc1"].T)) @ w[f"{at}ffn.fc2"].T
    return norm(x, "norm")


def save(weights, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(weights, path)
    return path


def _random(shapes, std):
    generator = torch.Generator().manual_seed(0)
    return {name: std * torch.randn(*shape, generator=generator) for name, shape in shapes.items()}
