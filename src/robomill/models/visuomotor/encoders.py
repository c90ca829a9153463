"""Defines the image encoders: a small convolutional one, ResNet and DINOv2.

The pretrained ones compute what transformers' do. They are defined here because transformers
renames its parameters between releases, and a stored policy must outlast that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.visuomotor.config import (
    PATCH,
    RESNET_WIDTHS,
    DinoShape,
    ResNetShape,
    VisuomotorConfig,
    patch_grid,
)

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Films = Sequence[Tensor | None]
"""Holds FiLM's scales and shifts (N, 2 x width), or None, for each of an encoder's `layers`."""


class ImageEncoder(nn.Module, ABC):
    """Maps images (N, 3, H, W) in [-1, 1] to a grid of features (N, h, w, channels)."""

    layers: nn.ModuleList
    widths: list[int]
    """The output channels of each of the `layers`."""
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        # ImageNet's statistics, which are for [0, 1].
        mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
        self.register_buffer("mean", 2 * mean - 1, persistent=False)
        self.register_buffer("std", 2 * std, persistent=False)

    @property
    def blocks(self) -> list[nn.Module]:
        """The parts that the trainer compiles one by one."""
        return list(self.layers)

    def forward(self, images: Tensor, films: Films | None = None) -> Tensor:
        x = self.embed((images - self.mean) / self.std)
        for layer, film in zip(self.layers, films or [None] * len(self.layers), strict=True):
            x = layer(x, film)
        return self.as_grid(x)

    @abstractmethod
    def embed(self, images: Tensor) -> Tensor:
        """Returns the first layer's input, from standardized images."""

    def as_grid(self, x: Tensor) -> Tensor:
        """Returns the last layer's output as (N, h, w, channels)."""
        return x.movedim(1, -1)


def build_encoder(config: VisuomotorConfig, height: int, width: int) -> ImageEncoder:
    """Builds the encoder that `model.encoder` names, for images of this size."""
    match config.backbone:
        case ResNetShape() as shape:
            return ResNet(shape)
        case DinoShape() as shape:
            return Dinov2(shape, height, width)
    return ConvEncoder(config.conv.widths)


def _modulated(x: Tensor, film: Tensor | None, axis: int) -> Tensor:
    """Applies FiLM to the channels of `x`, which lie along `axis`. Zeros leave it unchanged."""
    if film is None:
        return x
    shape = [len(x)] + [1] * (x.ndim - 1)
    shape[axis] = -1
    scale, shift = (half.reshape(shape) for half in film.to(x.dtype).chunk(2, dim=1))
    return x + x * scale + shift


class ConvEncoder(ImageEncoder):
    """A few residual blocks at stride 8, which keeps small objects visible."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths
        self.stem = nn.Conv2d(3, widths[0], 7, stride=4, padding=3)
        self.layers = nn.ModuleList(
            ConvBlock(before, after, stride=2 if number == 1 else 1)
            for number, (before, after) in enumerate(zip(widths[:1] + widths, widths, strict=False))
        )

    def embed(self, images: Tensor) -> Tensor:
        return self.stem(images)


class ConvBlock(nn.Module):
    """A pre-activation residual block, with GroupNorm and with FiLM between its convolutions."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.GroupNorm(math.gcd(8, n), n) for n in (before, after))
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1)
        keeps_shape = before == after and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else nn.Conv2d(before, after, 1, stride)

    def forward(self, x: Tensor, film: Tensor | None) -> Tensor:
        hidden = self.norm2(self.conv1(F.silu(self.norm1(x))))
        return self.shortcut(x) + self.conv2(F.silu(_modulated(hidden, film, axis=1)))


class ResNet(ImageEncoder):
    """ResNet v1.5 without its pooling and classifier."""

    def __init__(self, shape: ResNetShape) -> None:
        super().__init__()
        self.stem, self.layers, self.widths = ResNetStem(), nn.ModuleList(), []
        before = RESNET_WIDTHS[0]
        for stage, (depth, inner) in enumerate(zip(shape.depths, RESNET_WIDTHS, strict=False)):
            after = 4 * inner if shape.bottleneck else inner
            for number in range(depth):
                stride = 2 if stage and not number else 1
                self.layers.append(ResNetBlock(before, inner, after, stride))
                self.widths.append(before := after)

    @property
    def blocks(self) -> list[nn.Module]:
        return [self.stem, *self.layers]  # the stem has the largest activations

    def embed(self, images: Tensor) -> Tensor:
        return self.stem(images)


class ConvNorm(nn.Module):
    """A convolution and a BatchNorm whose statistics are frozen, computed as one convolution.

    Frozen statistics keep a sample's output independent of its batch, in training as on a robot.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, before: int, after: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.weight = nn.Parameter(torch.empty(after, before, kernel, kernel))
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")
        self.scale, self.shift = nn.Parameter(torch.ones(after)), nn.Parameter(torch.zeros(after))
        self.register_buffer("mean", torch.zeros(after))
        self.register_buffer("variance", torch.ones(after))

    def forward(self, x: Tensor) -> Tensor:
        gain = self.scale * (self.variance + 1e-5).rsqrt()
        weight, bias = self.weight * gain.view(-1, 1, 1, 1), self.shift - self.mean * gain
        return F.conv2d(x, weight, bias, self.stride, padding=weight.shape[-1] // 2)


class ResNetStem(ConvNorm):
    """ResNet's first convolution and its pooling, at stride 4."""

    def __init__(self) -> None:
        super().__init__(3, RESNET_WIDTHS[0], kernel=7, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(super().forward(x), 3, stride=2, padding=1).relu()


class ResNetBlock(nn.Module):
    """A basic block, or a bottleneck block if `inner` is narrower than `after`."""

    def __init__(self, before: int, inner: int, after: int, stride: int) -> None:
        super().__init__()
        if inner == after:
            convs = [ConvNorm(before, after, 3, stride), ConvNorm(after, after, 3)]
        else:
            convs = [ConvNorm(before, inner, 1), ConvNorm(inner, inner, 3, stride)]
            convs.append(ConvNorm(inner, after, 1))
        # Frozen statistics do not normalize, so a random block starts near the identity.
        nn.init.constant_(convs[-1].scale, 0.1)
        self.convs = nn.ModuleList(convs)
        keeps_shape = before == after and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else ConvNorm(before, after, 1, stride)

    def forward(self, x: Tensor, film: Tensor | None) -> Tensor:
        hidden = self.convs[0](x)
        for conv in self.convs[1:]:
            hidden = conv(hidden.relu())
        return (self.shortcut(x) + _modulated(hidden, film, axis=1)).relu()


class Dinov2(ImageEncoder):
    """DINOv2's vision transformer. It resizes images to the nearest whole number of patches."""

    def __init__(self, shape: DinoShape, height: int, width: int) -> None:
        super().__init__()
        self.grid = patch_grid(height, width)
        self.widths = [shape.width] * shape.layers
        self.patches = nn.Conv2d(3, shape.width, PATCH, stride=PATCH)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, shape.width))
        self.positions = nn.Parameter(torch.empty(1, 1 + math.prod(self.grid), shape.width))
        nn.init.normal_(self.positions, std=0.02)
        self.layers = nn.ModuleList(DinoBlock(shape.width, shape.heads) for _ in self.widths)
        self.norm = nn.LayerNorm(shape.width, eps=1e-6)

    def embed(self, images: Tensor) -> Tensor:
        size = tuple(PATCH * patches for patches in self.grid)
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear")
        patches = self.patches(images).flatten(2).mT
        return torch.cat([self.cls_token.expand(len(images), -1, -1), patches], 1) + self.positions

    def as_grid(self, x: Tensor) -> Tensor:
        return self.norm(x[:, 1:]).unflatten(1, self.grid)


class DinoBlock(nn.Module):
    """A pre-norm transformer block with LayerScale."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = (nn.LayerNorm(width, eps=1e-6) for _ in range(2))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.scale1, self.scale2 = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, x: Tensor, film: Tensor | None) -> Tensor:
        normed = self.norm1(x)
        query, key, value = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.scale1 * self.out(attended)
        return x + self.scale2 * self.fc2(F.gelu(self.fc1(_modulated(self.norm2(x), film, -1))))
