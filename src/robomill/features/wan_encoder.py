"""The Wan VAE's encoder on diffusers' weights, arranged for a GPU.

diffusers takes four frames at a time with the channels first, and pads a copy before each
convolution. Here the channels come last, as tensor cores want them, a pass takes as many frames
as it has room for, and the first frame takes only the last tap of each kernel, since all before it
is zero. All tensors are (T, H, W, C).
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from robomill.features.codec import Compiler

PIXELS_AT_ONCE = 2**22  # about 1 GiB for each of the first layers' tensors, in bf16
TIME_STRIDE = 4
TAPS = 3  # of a kernel, in time
EPS = 1e-26  # the published norm divides by no less than 1e-12


class WanEncoder:
    def __init__(self, vae: Any) -> None:
        self.vae = vae
        self.activate, self.add = _activate, _add

    def compile(self, compiler: Compiler) -> None:
        """Only what lies between the convolutions, which is the same for every size of clip.

        cuDNN then times its kernels too, so a latent's last bits may differ between two runs.
        """
        self.activate, self.add = compiler(_activate), compiler(_add)
        torch.backends.cudnn.benchmark = True

    def __call__(self, pixels: Tensor) -> Tensor:
        """The means of the latents. Under autocast it computes in that precision throughout."""
        kind = pixels.device.type
        if torch.is_autocast_enabled(kind):
            pixels = pixels.to(torch.get_autocast_dtype(kind))
        groups = max(PIXELS_AT_ONCE // (TIME_STRIDE * pixels[0, ..., 0].numel()), 1)
        pixels = _last(wan.patchify(_first(pixels), self.vae.config.patch_size or 1))
        later = pixels[1:].split(groups * TIME_STRIDE) if len(pixels) > 1 else ()
        clip = _Clip(self, has_later=bool(later))
        moments = torch.cat([clip.encode(frames) for frames in (pixels[:1], *later)])
        return moments[..., : self.vae.config.z_dim].float()


class _Clip:
    """Takes the first frame, and then whole groups of frames."""

    def __init__(self, encoder: WanEncoder, *, has_later: bool) -> None:
        self._encoder = encoder
        self._has_later = has_later
        self._past: dict[nn.Module, Tensor] = {}  # each convolution's last inputs

    def encode(self, x: Tensor) -> Tensor:
        vae = self._encoder.vae
        layers, middle = vae.encoder, vae.encoder.mid_block
        x = self._entered(layers.conv_in, x)
        for layer in [*layers.down_blocks, middle.resnets[0], *middle.attentions]:
            x = self._through(layer, x)
        x = self._through(middle.resnets[1], x)
        x = _biased(layers.conv_out, self._normed(layers.norm_out, layers.conv_out, x))
        return _pointwise(vae.quant_conv, x)

    def _entered(self, conv: Any, pixels: Tensor) -> Tensor:
        extra = -pixels.shape[-1] % 8  # channels; tensor cores take them in eights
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
                return self._encoder.add(_rows(x), layer.conv2.bias.data, _rows(kept)).view_as(x)
            case wan.WanResample():
                return self._smaller(layer, x)
            case wan.WanResidualDownBlock():
                kept = _last(layer.avg_shortcut(_first(x)))
                for part in filter(None, [*layer.resnets, layer.downsampler]):
                    x = self._through(part, x)
                return x.add_(kept)
        return _last(layer(_first(x))).to(x.dtype)  # attention within each frame

    def _normed(self, norm: Any, conv: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Gives the convolution without its bias, and adds that of the one before."""
        room, gain = self._room(conv, x), norm.gamma.flatten()
        bias = torch.zeros_like(gain) if bias is None else bias.data
        self._encoder.activate(_rows(x), bias, gain, _rows(room[-len(x) :]))
        return self._causal(conv, room, conv.weight)

    def _room(self, conv: nn.Module, x: Tensor) -> Tensor:
        """For a convolution's input: its past, and then a place for frames like `x`."""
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
    rows = x.view(-1, x.shape[-1]).detach()  # the compiler would specialise on a view's base
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return rows


def _first(x: Tensor) -> Tensor:
    """As (1, C, T, H, W), in the same memory."""
    return x[None].movedim(-1, 1)


def _last(x: Tensor) -> Tensor:
    return x[0].movedim(0, -1).contiguous()
