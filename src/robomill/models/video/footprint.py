"""Counts the weights and activations of the video model, and of Wan's and Cosmos's blocks."""

from typing import NamedTuple

from robomill.config.footprint import FP32, Footprint, InputSizes, Part
from robomill.models.video.config import IMAGE_CHANNELS, TIME_CHANNELS, VideoModelConfig, Widths

LOSS_COPIES = 8  # fp32 tensors of the latents' size: clean, noise, noisy, masked, the errors


class Tokens(NamedTuple):
    """Describes what one sample gives a block."""

    length: int
    stream_bytes: int = FP32
    context: int = 0
    """The tokens that cross-attention reads."""
    earlier: int = 0
    """Further keys of self-attention, which another network has computed."""


def video_footprint(config: VideoModelConfig, sizes: InputSizes) -> Footprint:
    """Mirrors `VideoNetwork`."""
    clip, width, footprint = sizes.samples.clip, config.width, Footprint(sizes)
    _, frames, rows, columns = clip.latent_shape
    past = clip.codec.latent_frames(clip.window.given) if config.given_as == "channels" else 0
    places, views = rows * columns // config.patch**2, len(clip.cameras)
    steps = clip.codec.time_stride * clip.window.frame_step
    count = views * (frames - past) * places

    first = footprint.layers()
    if config.tasks.world_model:
        channels = config.actions.pad_to or sizes.action_channels
        features = channels * (1 + 2 * config.actions.octaves) + 1
        features *= steps * (frames - 1 if config.actions.span == "chunk" else 1)
        widths = features, 4 * width, 4 * width if config.backbone == "cosmos" else width
        first.mlp(("action_embedding.hidden", "action_embedding.out"), widths, frames)
    if config.tasks.predicts_actions:
        first.linear("action_tokens.input", sizes.action_channels + 2, width)
        first.weight("action_tokens.places", (frames - 1) * steps, width)
        count += -(-(frames - 1) * steps // places) * places  # padded to whole frames
    if config.learned_positions:
        first.weight("place_embedding", places, width)
        if config.tasks.world_model:
            first.weight("place_gain", places, width)

    stream_bytes = FP32 if config.fp32_stream else sizes.value_bytes
    tokens = Tokens(count, stream_bytes, context=sizes.text_tokens if sizes.text_channels else 0)
    inputs, outputs = (sum(own.values()) * config.patch**2 for own in config.stream_channels(clip))
    add_transformer(
        footprint, "transformer", config, tokens, (inputs, outputs), sizes.text_channels, views
    )
    if config.tasks.predicts_actions:
        _head(footprint.layers("transformer"), "extra_head", config, sizes.action_channels, 0)
    return footprint


def add_transformer(
    footprint: Footprint,
    name: str,
    config: VideoModelConfig,
    tokens: Tokens,
    channels: tuple[int, int],
    text_channels: int,
    views: int = 1,
    *,
    one_token: bool = False,
) -> None:
    """Mirrors `Transformer`. `channels` are those of an input token and of an output token."""
    width, is_wan = config.width, config.backbone != "cosmos"
    projections = views if config.view_projections else 1
    first, rows = footprint.layers(name), tokens.length // projections
    for view in range(projections):
        first.linear(f"inputs.{view}", channels[0], width, rows, bias=is_wan)
    for view in range(views if config.view_timesteps else 1):
        (wan_time if is_wan else _cosmos_time)(first, f"times.{view}", width)
    for view in range(views - 1):
        first.weight(f"view_embeddings.{view}", width)
    if text_channels and is_wan:
        text_embedding(first, text_channels, width, tokens.context)
    if config.backbone == "wan_control":
        first.layer_norm("no_image.0", IMAGE_CHANNELS)
        first.mlp(("no_image.1", "no_image.3"), (IMAGE_CHANNELS, IMAGE_CHANNELS, width), 0)
        first.layer_norm("no_image.4", width)

    for layer in range(config.layers):
        size = tokens.length * width * tokens.stream_bytes
        block = footprint.block(f"{name}.blocks.{layer}", size)
        if is_wan:
            wan_block(block, config, tokens, bool(text_channels), one_token=one_token)
        else:
            _cosmos_block(block, config, tokens, text_channels)

    last = footprint.layers(name)
    for view in range(projections):
        _head(last, f"heads.{view}", config, channels[1], rows)
    last.keep(LOSS_COPIES * tokens.length * channels[1] * FP32)


def wan_time(part: Part, name: str, width: int) -> None:
    """Mirrors `WanTime`."""
    part.mlp((f"{name}.embedding.0", f"{name}.embedding.2"), (TIME_CHANNELS, width, width), 0)
    part.linear(f"{name}.projection.1", width, 6 * width)


def text_embedding(part: Part, channels: int, width: int, rows: int) -> None:
    """Mirrors the MLP that brings text embeddings to a Wan transformer's width."""
    part.mlp(("text_embedding.0", "text_embedding.2"), (channels, width, width), rows)


def wan_block(
    block: Part,
    config: VideoModelConfig | Widths,
    tokens: Tokens,
    has_text: bool,
    inner: int | None = None,
    *,
    one_token: bool = False,
) -> None:
    """Mirrors `WanBlock`. With `one_token`, cross-attention has no queries or keys."""
    width, inner = config.width, inner or config.width
    block.weight("modulation", 1, 6, width)
    _modulated(block, width, tokens, is_first=True)
    _attention(block, "self_attn", (width, width, inner), tokens, norm=inner, bias=True)
    if has_text and one_token:
        block.linear("cross_attn.v", width, inner, 1)
        block.linear("cross_attn.o", inner, width, 1)
    elif has_text:
        block.layer_norm("norm3", width)
        block.keep(eager=tokens.length * width * FP32)
        _attention(block, "cross_attn", (width, width, inner), tokens, norm=inner, bias=True)
        block.keep(tokens.length * width * block.value_bytes, eager=0)
    if config.backbone == "wan_control":
        block.linear("image_values", width, width)
    _modulated(block, width, tokens)
    block.mlp(("ffn.0", "ffn.2"), (width, config.ffn_width, width), tokens.length)


def _cosmos_time(part: Part, name: str, width: int) -> None:
    part.weight(f"{name}.norm.weight", width)
    names = f"{name}.modulation.0", f"{name}.modulation.2"
    part.mlp(names, (width, width, 3 * width), 0, bias=False)


def _cosmos_modulation(part: Part, name: str, config: VideoModelConfig, parts: int) -> None:
    assert config.adaln_rank
    widths = config.width, config.adaln_rank, parts * config.width
    part.mlp((f"{name}.1", f"{name}.2"), widths, 0, bias=False)


def _cosmos_block(
    block: Part, config: VideoModelConfig, tokens: Tokens, text_channels: int
) -> None:
    width, head_size = config.width, config.width // config.heads
    contexts = {"self_attn": width} | ({"cross_attn": text_channels} if text_channels else {})
    for name in [*contexts, "mlp"]:
        _cosmos_modulation(block, f"{name}_modulation", config, 3)
        _modulated(block, width, tokens, is_first=name == "self_attn")
    for name, context in contexts.items():
        _attention(block, name, (width, context, width), tokens, norm=head_size, bias=False)
    block.mlp(("mlp.0", "mlp.2"), (width, config.ffn_width, width), tokens.length, bias=False)


def _modulated(block: Part, width: int, tokens: Tokens, *, is_first: bool = False) -> None:
    """Adds a branch's `modulate` and `add_gated`.

    The gate needs the branch's output, from which a compiled block also recomputes the stream. An
    eager one keeps the stream in fp32, before and after the norm.
    """
    values = tokens.length * width
    block.keep(values * block.value_bytes)
    block.keep(eager=values * (2 * FP32 - tokens.stream_bytes * is_first))


def _attention(
    block: Part, name: str, widths: tuple[int, int, int], tokens: Tokens, *, norm: int, bias: bool
) -> None:
    """Mirrors `Attention`. `widths` are those of the tokens, the context and all heads together."""
    (width, context, inner), is_self = widths, name == "self_attn"
    keys = tokens.length if is_self else tokens.context
    block.linear(f"{name}.q", width, inner, tokens.length, bias=bias)
    for layer in "kv":
        block.linear(f"{name}.{layer}", context, inner, keys, bias=bias, shares_input=True)
    block.weight(f"{name}.norm_q.weight", norm)
    block.weight(f"{name}.norm_k.weight", norm)
    normed = (tokens.length + keys) * inner
    block.keep(normed * block.value_bytes, eager=normed * FP32)
    block.attend(tokens.length * inner, (keys + tokens.earlier * is_self) * inner)
    block.linear(f"{name}.o", inner, width, tokens.length, bias=bias)


def _head(part: Part, name: str, config: VideoModelConfig, channels: int, rows: int) -> None:
    is_wan = config.backbone != "cosmos"
    if is_wan:
        part.weight(f"{name}.modulation", 1, 2, config.width)
    else:
        _cosmos_modulation(part, f"{name}.modulation", config, 2)
    part.keep(2 * rows * config.width * FP32)
    part.linear(f"{name}.linear", config.width, channels, rows, bias=is_wan)
