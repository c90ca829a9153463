"""Recipes as real models without weights, beside their estimates."""

from dataclasses import replace

from robomill.config.compose import compose_experiment
from robomill.config.encoders import CONFIG as WAN_22_CONFIG
from robomill.config.footprint import BF16, FP32, InputSizes
from robomill.config.language import Recipe
from robomill.config.model import Blueprint, ChannelStats
from robomill.config.samples import CodesInput, LanguageInput, Streams
from robomill.pipeline.costs.gpu_memory import Training
from robomill.pipeline.samples import derive_samples

CHANNELS = 7


def sizes_of(blueprint, text_tokens, value_bytes=FP32):
    return InputSizes(
        samples=blueprint.samples,
        action_channels=blueprint.action_channels or 0,
        state_channels=blueprint.state_channels or 0,
        text_channels=blueprint.text_channels or 0 if blueprint.model.needs.embeddings else 0,
        text_tokens=text_tokens,
        value_bytes=value_bytes,
    )


def recipe(words):
    """Returns a recipe's config and blueprint, with the shapes of its published encoders."""
    config = compose_experiment(["dataset.source=data", *f"experiment={words}".split()]).experiment
    model, language = config.model, None
    if own := config.language:
        codes = own.fast and CodesInput(length=own.fast.length, first=model.vocabulary - 1)
        said = own.recipe and Recipe(branches={})
        language = LanguageInput(
            vocabulary=model.vocabulary, length=own.length, bos="", eos="", recipe=said, codes=codes
        )
    cameras = [f"camera {view}" for view in range(model.needs.cameras)]
    streams = Streams(cameras=cameras, action="action", state="state")
    samples = derive_samples(
        config, streams, WAN_22_CONFIG if model.type == "wam" else None, language
    )
    stats = ChannelStats(**{key: [0] * CHANNELS for key in ChannelStats.__dataclass_fields__})
    text_channels = 1024 if "cosmos" in model.label else 4096
    if "t5-small" in config.text.encoder.source:
        text_channels = 512
    blueprint = Blueprint(
        model=model,
        model_version=model.version,
        samples=samples,
        action_stats=replace(stats, rotations=None),
        state_stats=replace(stats, rotations=None),
        text_channels=text_channels if model.needs.embeddings else None,
    )
    return config, blueprint


def training_of(words, text_tokens=None):
    config, blueprint = recipe(words)
    language = blueprint.samples.language
    tokens = text_tokens or (language.tokens if language else config.text.length)
    sizes = sizes_of(blueprint, tokens, BF16 if config.train.autocast == "bf16" else FP32)
    return Training(
        config.model.footprint(sizes),
        sizes,
        config.train,
        config.layout,
        config.parallel.unsharded,
        encodes=not config.codec.cache_latents,
    )
