"""Counts the weights and activations of the world-action model."""

from robomill.config.footprint import FP32, Footprint, InputSizes
from robomill.models.video.footprint import (
    Tokens,
    add_transformer,
    text_embedding,
    wan_block,
    wan_time,
)
from robomill.models.wam.config import WamConfig


def wam_footprint(config: WamConfig, sizes: InputSizes) -> Footprint:
    """Mirrors `WorldActionModel`."""
    channels, frames, rows, columns = sizes.samples.clip.latent_shape
    places, values = rows * columns // config.patch**2, channels * config.patch**2
    context_channels = sizes.text_channels or (config.width if config.proprio else 0)
    context = sizes.text_tokens * config.text + config.proprio

    footprint = Footprint(sizes)
    first = footprint.layers()
    if config.proprio:
        first.linear("proprio", sizes.state_channels, context_channels)
    if config.learned_positions:
        first.weight("video.places", frames * places, config.width)
    if hidden := config.stem_width:
        convolutions = [(channels, hidden, 3), (hidden, hidden, 3)]
        convolutions.append((hidden, config.width, config.patch + 2))
        for number, (before, after, kernel) in enumerate(convolutions):
            first.weight(f"video.stem.{2 * number}.weight", after, before, kernel, kernel)
            first.weight(f"video.stem.{2 * number}.bias", after)
        first.keep(rows * columns * (channels + 4 * hidden) * sizes.value_bytes)
    add_transformer(
        footprint,
        "video",
        config.video_expert,
        Tokens(frames * places, context=context),
        (values, values),
        context_channels,
        one_token=not config.text,
    )
    _add_action_expert(footprint, config, sizes, places, (context, context_channels))
    return footprint


def _add_action_expert(
    footprint: Footprint,
    config: WamConfig,
    sizes: InputSizes,
    places: int,
    context_shape: tuple[int, int],
) -> None:
    """Mirrors `ActionExpert`. `places` are the tokens of the first frame."""
    expert, first = config.expert, footprint.layers("expert")
    context, context_channels = context_shape if expert.cross_attention else (0, 0)
    count = expert.draws * sizes.samples.clip.window.action_steps
    first.linear("input", sizes.action_channels, expert.width, count)
    wan_time(first, "time", expert.width)
    if context_channels:
        text_embedding(first, context_channels, expert.width, context)
    if expert.reads == "fused":  # it stacks the keys and values of all video layers
        first.weight("fusion", expert.layers, config.heads, config.layers)
        first.keep(2 * config.layers * places * config.width * sizes.value_bytes)
    tokens = Tokens(count, context=expert.draws * context, earlier=expert.draws * places)
    # With a prefix, each step has its own noise level, and so its own six modulation vectors.
    modulations = 6 * count * expert.width * FP32 * bool(config.max_delay)
    first.keep(modulations)
    for layer in range(expert.layers):
        block = footprint.block(f"expert.blocks.{layer}", count * expert.width * FP32)
        block.keep(eager=modulations)
        wan_block(
            block,
            config.action_expert,
            tokens,
            bool(context_channels),
            config.width,
            one_token=not config.text,
        )
    footprint.layers("expert").linear("head", expert.width, sizes.action_channels, count)
