"""A tiny model and a batch for each model family. Every family in config/model/ must be here."""

from dataclasses import dataclass, replace

import torch

from robomill.config.data import FrameSize, WindowConfig
from robomill.config.model import Blueprint, ChannelStats
from robomill.config.samples import ClipConfig, CodecShape, SampleConfig
from robomill.config.video_model import VideoModelConfig
from support.odd_model import OddConfig

SAMPLES = 8


@dataclass
class Family:
    blueprint: Blueprint
    batch: dict[str, torch.Tensor]
    unsharded: list[str]


def video_blueprint(channels=4, text_channels=10, given=1, frames=9, size=(32, 48), **keys):
    sizes = {"width": 32, "layers": 2, "heads": 2, "ffn_width": 40}
    clip = ClipConfig(
        cameras=["top"],
        frames=FrameSize(height=size[0], width=size[1]),
        window=WindowConfig(frames=frames, given=given),
        codec=CodecShape(kind="linear", channels=channels, time_stride=4, space_stride=8),
    )
    values = dict.fromkeys(["min", "max", "mean", "std", "q01", "q99", "constant"], (0, 0))
    return Blueprint(
        model=VideoModelConfig(type="robomill.config.video_model.VideoModelConfig", **sizes | keys),
        model_version=VideoModelConfig.version,
        samples=SampleConfig(clip=clip, actions=None),
        action_stats=ChannelStats(**values),
        text_channels=text_channels,
    )


def _video(**keys):
    blueprint = video_blueprint(**keys)
    clip, random = blueprint.samples.clip, torch.Generator().manual_seed(0)
    batch = {
        "seed": torch.arange(SAMPLES),
        "latents": torch.randn(SAMPLES, 1, *clip.latent_shape, generator=random),
        "actions": torch.randn(SAMPLES, clip.window.action_steps, 2, generator=random),
        "text": torch.randn(SAMPLES, 5, 10, generator=random),
    }
    return Family(blueprint, batch, ["transformer.head", "*.time_embedding", "*.blocks.1.ffn"])


# Neither their tokens nor the rows of all their weights divide evenly among the ranks.
FAMILIES = {
    "video, 11 latent frames": _video(frames=41, size=(16, 48), ffn_width=41),
    "video, 1 latent frame": _video(
        frames=5, size=(24, 24), patch=1, given_as="channels", learned_positions=True, ffn_width=3
    ),
}
ODD = Family(
    replace(video_blueprint(), model=OddConfig(type="support.odd_model.OddConfig")),
    {"seed": torch.arange(SAMPLES), "values": torch.linspace(-1, 1, 5 * SAMPLES).view(-1, 5)},
    ["unused", "*.even", "*.odd"],
)
