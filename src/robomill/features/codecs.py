"""Loads whichever codec an experiment names."""

from pathlib import Path

from robomill.config.samples import CodecShape
from robomill.features.codec import Codec
from robomill.features.linear_codec import LinearCodec


def load_codec(shape: CodecShape, folder: Path) -> Codec:
    if shape.kind == "linear":
        return LinearCodec.load(shape, folder)
    from robomill.features.wan_vae import WanVae  # only this one needs diffusers

    return WanVae(folder)
