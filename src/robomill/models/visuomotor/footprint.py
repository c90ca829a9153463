"""Counts the weights and activations of the visuomotor policy."""

import math
from typing import NamedTuple

from robomill.config.footprint import FP32, Footprint, InputSizes, Part
from robomill.models.visuomotor.config import (
    LEVEL_CHANNELS,
    PATCH,
    RESNET_WIDTHS,
    TEXT_WIDTH,
    DinoShape,
    ResNetShape,
    VisuomotorConfig,
    patch_grid,
)

INT64 = 8  # bytes


class _Features(NamedTuple):
    """The shape of one sample's feature maps."""

    images: int
    channels: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.images * self.height * self.width

    @property
    def size(self) -> int:
        return self.pixels * self.channels

    def after(self, channels: int, stride: int = 1) -> "_Features":
        """Returns the shape after a padded convolution."""
        return _Features(self.images, channels, -(-self.height // stride), -(-self.width // stride))


def visuomotor_footprint(config: VisuomotorConfig, sizes: InputSizes) -> Footprint:
    """Mirrors `VisuomotorPolicy`."""
    clip, width, observed = sizes.samples.clip, config.width, 1 + config.history
    chunk = clip.window.action_steps * sizes.action_channels
    footprint = Footprint(sizes)
    first = footprint.layers()
    if config.text:
        first.linear("text.tokens", sizes.text_channels, TEXT_WIDTH, sizes.text_tokens)
        first.keep(sizes.text_tokens * TEXT_WIDTH * sizes.value_bytes)
        first.linear("text.out", TEXT_WIDTH, TEXT_WIDTH, 1)
        first.linear("text_in", TEXT_WIDTH, width, 1)
    if config.views:
        images = _Features(config.views * observed, 3, *clip.canvas)
        match config.backbone:
            case ResNetShape() as shape:
                outputs = _add_resnet(footprint, shape, images, config.text)
            case DinoShape() as shape:
                outputs = _add_dino(footprint, shape, images, config.text)
            case _:
                outputs = _add_conv_encoder(footprint, config.conv.widths, images, config.text)
        if config.text:
            first.linear("film", TEXT_WIDTH, 2 * sum(own.channels for own in outputs), 1)
        grid = outputs[-1]
        pooling = footprint.block("pooling", grid.size * first.value_bytes)
        pooling.layer_norm("norm", grid.channels, grid.pixels)
        pooling.keep(-pooling.block_input)  # only the norm reads it
        pooling.linear("logits", grid.channels, config.keypoints, grid.pixels, bias=False)
        pooling.keep(grid.pixels * config.keypoints * FP32)
        features = grid.images * (2 * config.keypoints + grid.channels)
        footprint.layers().linear("images_in", features, width, 1)

    inputs, rows = footprint.layers(), config.flow.draws if config.head == "flow" else 1
    if config.proprio:
        inputs.linear("state_in", observed * sizes.state_channels, width, 1)
    if config.head == "flow":
        inputs.linear("noisy_in", chunk, width, rows)
        inputs.linear("level_in", LEVEL_CHANNELS, width, rows)
    if config.max_delay:
        inputs.linear("prefix_in", chunk, width, 1, bias=False)
        inputs.linear("held_in", clip.window.action_steps, width, 1, bias=False)
    for layer in range(config.layers):
        block = footprint.block(f"head.blocks.{layer}", rows * width * FP32)
        block.layer_norm("norm", width)  # whose input is the block's
        block.mlp(("fc1", "fc2"), (width, width, width), rows)
    last = footprint.layers("head")
    last.layer_norm("norm", width, rows)
    last.linear("out", width, chunk, rows)
    return footprint


def _convolution(
    part: Part, name: str, before: _Features, after: _Features, kernel: int, vectors: list[str]
) -> None:
    """Adds a convolution's weights and output. `vectors` names its weights for each channel."""
    prefix = f"{name}." if name else ""
    part.weight(f"{prefix}weight", after.channels, before.channels, kernel, kernel)
    for vector in vectors:
        part.weight(prefix + vector, after.channels)
    part.product(after.size)


def _add_conv_encoder(
    footprint: Footprint, widths: list[int], images: _Features, has_film: bool
) -> list[_Features]:
    """Mirrors `ConvEncoder`, and returns the output of each of its layers."""
    stem, before, outputs = footprint.layers("encoder"), images.after(widths[0], 4), []
    value_bytes = stem.value_bytes
    _convolution(stem, "stem", images, before, 7, ["bias"])
    stem.keep(images.size * value_bytes)
    for number, channels in enumerate(widths):
        after = before.after(channels, 2 if number == 1 else 1)
        block = footprint.block(f"encoder.layers.{number}", before.size * value_bytes)
        for place, read in enumerate([before, after], start=1):
            block.layer_norm(f"norm{place}", read.channels)
            _convolution(block, f"conv{place}", read, after, 3, ["bias"])
            # Autocast runs GroupNorm in fp32, so it and SiLU keep fp32 inputs.
            block.keep(read.size * value_bytes, eager=read.size * (2 * FP32 + value_bytes))
        block.keep(after.size * value_bytes, eager=after.size * FP32 * has_film)
        if after != before:
            _convolution(block, "shortcut", before, after, 1, ["bias"])
        else:  # then nothing eager reads the input itself
            block.keep(eager=-block.block_input)
        outputs.append(before := after)
    return outputs


def _add_resnet(
    footprint: Footprint, shape: ResNetShape, images: _Features, has_film: bool
) -> list[_Features]:
    """Mirrors `ResNet`, and returns the output of each of its layers."""
    vectors, outputs = ["scale", "shift"], list[_Features]()
    stem = footprint.block("encoder.stem", images.size * FP32)
    value_bytes, wide = stem.value_bytes, images.after(RESNET_WIDTHS[0], 2)
    _convolution(stem, "", images, wide, 7, vectors)
    before = wide.after(wide.channels, 2)
    # The convolution keeps its input as cast, and the pooling where each maximum came from.
    stem.keep(images.size * (value_bytes - FP32))
    stem.keep(2 * before.size, eager=wide.size * value_bytes + before.size * INT64)
    for stage, (depth, inner) in enumerate(zip(shape.depths, RESNET_WIDTHS, strict=False)):
        for number in range(depth):
            strided = before.after(inner, 2 if stage and not number else 1)
            layers = [(strided, 3), (strided, 3)]
            if shape.bottleneck:
                layers = [(before.after(inner), 1), (strided, 3), (strided.after(4 * inner), 1)]
            block = footprint.block(f"encoder.layers.{len(outputs)}", before.size * value_bytes)
            after = before
            for place, (output, kernel) in enumerate(layers):
                _convolution(block, f"convs.{place}", after, output, kernel, vectors)
                block.keep(after.size * value_bytes if place else 0)
                after = output
            if after != before:
                _convolution(block, "shortcut", before, after, 1, vectors)
            block.keep(after.size, eager=0)  # a compiled ReLU keeps a mask of its output
            block.keep(after.size * value_bytes * has_film)
            outputs.append(before := after)
    return outputs


def _add_dino(
    footprint: Footprint, shape: DinoShape, images: _Features, has_film: bool
) -> list[_Features]:
    """Mirrors `Dinov2`, and returns the output of each of its layers."""
    grid, width = patch_grid(images.height, images.width), shape.width
    features = _Features(images.images, width, *grid)
    rows, first = features.pixels + images.images, footprint.layers("encoder")
    _convolution(first, "patches", images, features, PATCH, ["bias"])
    first.keep(images.size * first.value_bytes)
    first.weight("cls_token", 1, 1, width)
    first.weight("positions", 1, 1 + math.prod(grid), width)
    for layer in range(shape.layers):
        block = footprint.block(f"encoder.layers.{layer}", rows * width * FP32)
        for name in ("query", "key", "value"):
            block.linear(name, width, width, rows, shares_input=name != "query")
        block.attend(rows * width, rows * width)
        block.linear("out", width, width, rows)
        block.mlp(("fc1", "fc2"), (width, 4 * width, width), rows)
        for place in (1, 2):
            block.layer_norm(f"norm{place}", width)
            block.weight(f"scale{place}", width)
            block.keep(rows * width * block.value_bytes)
        block.keep(eager=rows * width * FP32 * (1 + has_film))
    footprint.layers("encoder").layer_norm("norm", width, rows)
    return [features] * shape.layers
