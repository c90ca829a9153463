"""The Wan VAE, which Cosmos-Predict2 shares, run in a way that is optimized for a GPU.

diffusers converts four frames at a time with the channels first, and pads a copy before each
convolution. Here the channels come last, as tensor cores prefer, and a pass takes as many frames as
fit. The first frame uses only the last tap of each kernel, since everything before it is zero. All
tensors between the layers are (T, H, W, C).
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from robomill.config.encoders import PIXELS_AT_ONCE, STEM, wan22_config
from robomill.config.step_settings import MODEL_CONFIG
from robomill.models.base import Compiler
from robomill.models.encoders.codec import Codec
from robomill.models.layers.precision import as_autocast
from robomill.models.weight_files import read_weights, renamed, require_loadable
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import read_json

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
# Wan2.1's decoder is one list: three blocks, an upsampler, and so on. Wan2.2 has one per level.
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

TIME_STRIDE = 4
TAPS = 3  # a kernel's length in time
EPS = 1e-26  # the published norm divides by no less than 1e-12
ALIGNED = 8  # tensor cores take channels in eights


class WanVae(Codec):
    """Wan2.1's or Wan2.2's VAE as a codec, with latents normalized per channel.

    It runs one clip at a time, so neither its memory nor the result's bits depend on the batch.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.vae = _load(folder).eval().requires_grad_(False)
        self._fast = ChannelsLastVae(self.vae)
        self.mean = nn.Buffer(torch.tensor(self.vae.config.latents_mean).view(-1, 1, 1, 1))
        self.std = nn.Buffer(torch.tensor(self.vae.config.latents_std).view(-1, 1, 1, 1))

    def speed_up(self, compiler: Compiler) -> None:
        self._fast.compile(compiler)

    def encode(self, video: Tensor) -> Tensor:
        return _clip_by_clip(super().encode, video)

    def decode(self, latents: Tensor) -> Tensor:
        return _clip_by_clip(super().decode, latents)

    def _encode(self, pixels: Tensor) -> Tensor:
        return (self._fast.encode(pixels[0]).movedim(-1, 0)[None] - self.mean) / self.std

    def _decode(self, latents: Tensor) -> Tensor:
        return self._fast.decode(_last(latents * self.std + self.mean))[None]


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
            f"codec.wan_vae holds {format_list(weights, 3)}. Name Wan2.1's original VAE, "
            f"or one in diffusers' format with its {MODEL_CONFIG}."
        )
    with torch.device("meta"):
        vae = AutoencoderKLWan.from_config(config)
    require_loadable(vae, weights, f"codec.wan_vae {fault}")
    counts = {key: len(vae.config[key]) for key in ("latents_mean", "latents_std")}
    if set(counts.values()) != {vae.config.z_dim}:  # missing ones default to Wan2.1's
        raise RobomillError(
            f"codec.wan_vae has {vae.config.z_dim} latent channels, and its {MODEL_CONFIG} must "
            f"give {' and '.join(counts)} for each of them."
        )
    vae.load_state_dict({name: tensor.float() for name, tensor in weights.items()}, assign=True)
    return vae


class ChannelsLastVae:
    """Runs the layers of diffusers' `AutoencoderKLWan` channels-last, on one clip.

    Under autocast it computes in that precision throughout.
    """

    def __init__(self, vae: Any) -> None:
        self.vae = vae
        self.activate, self.add = _activate, _add

    def compile(self, compiler: Compiler) -> None:
        """Compiles only the work between convolutions, which is the same for every clip size.

        It also turns on cuDNN's benchmarking, so a latent's last bits may differ between two runs.
        """
        self.activate, self.add = compiler(_activate), compiler(_add)
        torch.backends.cudnn.benchmark = True

    def encode(self, pixels: Tensor) -> Tensor:
        """Returns the posterior means."""
        pixels = as_autocast(pixels)
        groups = max(PIXELS_AT_ONCE // (TIME_STRIDE * pixels[0, ..., 0].numel()), 1)
        pixels = _last(wan.patchify(_first(pixels), self.vae.config.patch_size or 1))
        later = pixels[1:].split(groups * TIME_STRIDE) if len(pixels) > 1 else ()
        clip = _Clip(self, has_later=bool(later))
        moments = torch.cat([clip.encode(frames) for frames in (pixels[:1], *later)])
        return moments[..., : self.vae.config.z_dim].float()

    def decode(self, latents: Tensor) -> Tensor:
        """Returns the pixels, which may lie beyond [-1, 1]."""
        frame = latents[0, ..., 0].numel() * self.vae.spatial_compression_ratio**2
        # The decoder's widest tensor has twice the channels of the encoder's.
        groups = max(PIXELS_AT_ONCE // (2 * TIME_STRIDE * frame), 1)
        first, later = as_autocast(latents).tensor_split([1])
        pieces = later.tensor_split(-(-len(later) // groups)) if len(later) else ()
        clip = _Clip(self, has_later=bool(pieces))
        pixels = torch.cat([clip.decode(piece) for piece in (first, *pieces)])
        return _last(wan.unpatchify(_first(pixels), self.vae.config.patch_size or 1))


class _Clip:
    """Encodes or decodes one clip in pieces: the first frame, and then whole groups of frames."""

    def __init__(self, owner: ChannelsLastVae, *, has_later: bool) -> None:
        self._owner = owner
        self._has_later = has_later
        self._past: dict[nn.Module, Tensor] = {}  # each convolution's last inputs

    def encode(self, x: Tensor) -> Tensor:
        vae = self._owner.vae
        layers, middle = vae.encoder, vae.encoder.mid_block
        x = self._entered(layers.conv_in, x)
        for layer in [*layers.down_blocks, middle.resnets[0], *middle.attentions]:
            x = self._through(layer, x)
        x = self._through(middle.resnets[1], x)
        x = _biased(layers.conv_out, self._normed(layers.norm_out, layers.conv_out, x))
        return _pointwise(vae.quant_conv, x)

    def decode(self, x: Tensor) -> Tensor:
        vae = self._owner.vae
        layers, middle, out = vae.decoder, vae.decoder.mid_block, vae.decoder.conv_out
        x = self._entered(layers.conv_in, _pointwise(vae.post_quant_conv, x))
        for layer in [middle.resnets[0], *middle.attentions, middle.resnets[1], *layers.up_blocks]:
            x = self._through(layer, x)
        weight = F.pad(out.weight.movedim(0, -1), (0, -len(out.weight) % ALIGNED)).movedim(-1, 0)
        x = self._causal(out, self._activated(layers.norm_out, out, x), weight)
        return x[..., : len(out.weight)] + out.bias

    def _entered(self, conv: Any, pixels: Tensor) -> Tensor:
        extra = -pixels.shape[-1] % ALIGNED
        pixels = F.pad(pixels, (0, extra))
        room = self._room(conv, pixels)
        room[-len(pixels) :] = pixels
        weight = F.pad(conv.weight.movedim(1, -1), (0, extra)).movedim(-1, 1)
        return _biased(conv, self._causal(conv, room, weight))

    def _through(self, layer: Any, x: Tensor) -> Tensor:
        match layer:
            case wan.WanResidualBlock():
                shortcut = layer.conv_shortcut
                kept = x if isinstance(shortcut, nn.Identity) else _pointwise(shortcut, x)
                x = self._normed(layer.norm1, layer.conv1, x)
                x = self._normed(layer.norm2, layer.conv2, x, layer.conv1.bias)
                assert layer.conv2.bias is not None
                return self._owner.add(_rows(x), layer.conv2.bias.data, _rows(kept)).view_as(x)
            case wan.WanResample():
                resample = self._larger if layer.mode.startswith("up") else self._smaller
                return resample(layer, x)
            case wan.WanResidualDownBlock():
                kept = _last(layer.avg_shortcut(_first(x)))
                for part in filter(None, [*layer.resnets, layer.downsampler]):
                    x = self._through(part, x)
                return x.add_(kept)
            case wan.WanUpBlock():
                for part in [*layer.resnets, *(layer.upsamplers or [])]:
                    x = self._through(part, x)
                return x
            case wan.WanResidualUpBlock():
                kept, is_first = x, layer.upsampler not in self._past
                for part in filter(None, [*layer.resnets, layer.upsampler]):
                    x = self._through(part, x)
                if layer.avg_shortcut is None:
                    return x
                return x.add_(_last(layer.avg_shortcut(_first(kept), first_chunk=is_first)))
        return _last(layer(_first(x))).to(x.dtype)  # attention within each frame

    def _normed(self, norm: Any, conv: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Adds the previous `bias`, normalizes, activates, and applies `conv` without its bias."""
        return self._causal(conv, self._activated(norm, conv, x, bias), conv.weight)

    def _activated(self, norm: Any, conv: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        room, gain = self._room(conv, x), norm.gamma.flatten()
        bias = torch.zeros_like(gain) if bias is None else bias.data
        self._owner.activate(_rows(x), bias, gain, _rows(room[-len(x) :]))
        return room

    def _room(self, conv: nn.Module, x: Tensor) -> Tensor:
        """Allocates a convolution's input: its cached frames, then space for frames like `x`."""
        past = self._past.get(conv, x[:0])
        room = x.new_empty(len(past) + len(x), *x.shape[1:])
        room[: len(past)] = past
        return room

    def _causal(self, conv: nn.Module, room: Tensor, weight: Tensor) -> Tensor:
        if conv in self._past:
            self._past[conv] = room[1 - TAPS :].clone()
            return _conv3d(room, weight, padding=(0, 1, 1))
        if self._has_later:
            self._past[conv] = torch.cat([torch.zeros_like(room), room])
        return _conv2d(room, weight[:, :, -1], padding=1)

    def _smaller(self, layer: Any, x: Tensor) -> Tensor:
        conv = layer.resample[1]
        x = _biased(conv, _conv2d(F.pad(x, (0, 0, 0, 1, 0, 1)), conv.weight, stride=2))
        if layer.mode == "downsample2d":
            return x
        past, self._past[layer] = self._past.get(layer), x[-1:].clone()
        if past is None:
            return x
        conv = layer.time_conv
        return _biased(conv, _conv3d(torch.cat([past, x]), conv.weight, stride=(2, 1, 1)))

    def _larger(self, layer: Any, x: Tensor) -> Tensor:
        """Doubles the height, the width and, in some layers, all frames but the first."""
        _, height, width, channels = x.shape
        if layer in self._past:
            room, conv = torch.cat([self._past[layer], x]), layer.time_conv
            self._past[layer] = room[1 - TAPS :].clone()
            x = _biased(conv, _conv3d(room, conv.weight))
        elif layer.mode == "upsample3d":
            self._past[layer] = x.new_zeros(TAPS - 1, height, width, channels)
        # One copy both interleaves the new frames and repeats each pixel.
        x = x.view(len(x), height, 1, width, 1, -1, channels).movedim(-2, 1)
        x = x.expand(-1, -1, -1, 2, -1, 2, -1).reshape(-1, 2 * height, 2 * width, channels)
        return _biased(layer.resample[1], _conv2d(x, layer.resample[1].weight, padding=1))


def _activate(x: Tensor, bias: Tensor, gain: Tensor, out: Tensor) -> None:
    normed = F.rms_norm(x + bias.to(x.dtype), gain.shape, gain.to(x.dtype), EPS)
    out.copy_(F.silu(normed, inplace=True))


def _add(x: Tensor, bias: Tensor, kept: Tensor) -> Tensor:
    return (x + bias.to(x.dtype)).add_(kept)


def _conv3d(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    weight = weight.to(x.dtype, memory_format=torch.channels_last_3d)
    return _last(F.conv3d(_first(x), weight, **options))


def _conv2d(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    weight = weight.to(x.dtype, memory_format=torch.channels_last)
    return F.conv2d(x.movedim(-1, 1), weight, **options).movedim(1, -1).contiguous()


def _pointwise(conv: Any, x: Tensor) -> Tensor:
    return F.linear(x, conv.weight.flatten(1), conv.bias)


def _biased(conv: Any, x: Tensor) -> Tensor:
    return x.add_(conv.bias.to(x.dtype))


def _rows(x: Tensor) -> Tensor:
    rows = x.view(-1, x.shape[-1]).detach()  # the compiler would specialize on a view's base
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return rows


def _first(x: Tensor) -> Tensor:
    """Views (T, H, W, C) as (1, C, T, H, W), without a copy."""
    return x[None].movedim(-1, 1)


def _last(x: Tensor) -> Tensor:
    return x[0].movedim(0, -1).contiguous()
