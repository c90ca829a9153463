"""The channels of a view, by name. Their ranges follow from the order here."""

from itertools import accumulate
from typing import NamedTuple

from robomill.config.model import Blueprint
from robomill.config.video_model import Backbone, VideoModelConfig

RAY_CHANNELS = 6
BATCH_KEYS = {"video": "latents", "control": "control", "rays": "rays", "actions": "actions"}


class Channels(NamedTuple):
    """How many each stream has, going in and coming out."""

    inputs: dict[str, int]
    outputs: dict[str, int]


def video_config(blueprint: Blueprint) -> VideoModelConfig:
    assert isinstance(blueprint.model, VideoModelConfig)
    return blueprint.model


def channels_of(blueprint: Blueprint) -> Channels:
    """A stream that may be generated has two masks: where it is given, and where generated."""
    config, clip = video_config(blueprint), blueprint.samples.clip
    size, inputs, outputs = clip.codec.channels, {}, {}
    for name, channels, is_there, is_generated in [
        ("video", size, True, True),
        ("reference", size, config.backbone == "wan_control", False),
        ("control", size, config.control, config.tasks.cross_modal),
        ("rays", RAY_CHANNELS, config.needs.rays, config.tasks.pose_est),
    ]:
        if is_there:
            inputs[name] = channels
        if is_generated:
            outputs[name] = channels
        if is_generated and config.given_as == "tokens":
            inputs |= {f"{name}_given": 1, f"{name}_generated": 1}
    if config.backbone == "cosmos" and set(config.tasks.trained) == {"forecast"}:
        # It generates whatever is not given. Without the second mask it is the published network,
        # which has no bias that could stand for it.
        inputs.pop("video_generated", None)
    if config.given_as == "channels":
        inputs["past"] = size * clip.codec.latent_frames(clip.window.given)
    return Channels(inputs, outputs)


def published_channels(backbone: Backbone, size: int) -> Channels:
    """Cosmos's third stream marks padding, and is zero for whole pictures."""
    inputs = {
        "wan": {"video": size},
        "wan_control": {"video": size, "control": size, "reference": size},
        "cosmos": {"video": size, "video_given": 1, "padding": 1},
    }
    return Channels(inputs[backbone], {"video": size})


def ranges(streams: dict[str, int]) -> dict[str, slice]:
    ends = zip(streams.items(), accumulate(streams.values()), strict=True)
    return {name: slice(end - size, end) for (name, size), end in ends}
