"""Counts the weights and activations of pi0.5."""

from robomill.config.footprint import FP32, Footprint, InputSizes, Part
from robomill.models.vla.config import LOGITS_AT_ONCE, VlaConfig

LOGIT_COPIES = 3  # in fp32: the logits, their softmax and their gradient


def vla_footprint(config: VlaConfig, sizes: InputSizes) -> Footprint:
    """Mirrors `VisionLanguageActionModel`."""
    clip, language, footprint = sizes.samples.clip, sizes.samples.language, Footprint(sizes)
    assert language
    speaks = bool(language.recipe or language.codes)
    places = (clip.frames.width // config.vision.patch) ** 2
    _add_siglip(footprint, config, places, clip.latent_views * places)

    prefix = clip.latent_views * places + sizes.text_tokens
    embedding = footprint.layers("vlm")
    embedding.table("embedding", config.vocabulary, config.width)
    for layer in range(config.layers):
        block = footprint.block(f"vlm.blocks.{layer}", prefix * config.width * FP32)
        is_read = speaks or layer < config.layers - 1  # or only its keys and values are
        rows = prefix * is_read
        _gemma_block(block, config, (config.width, config.ffn_width), rows, rows)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            block.weight(f"{norm}.weight", config.width)
        if not is_read:
            used = ("input_layernorm", "k_proj", "v_proj")
            block.frozen = {name for name in block.weights if name.split(".")[-2] not in used}
    last = footprint.layers("vlm")
    last.weight("norm.weight", config.width)
    if speaks:
        last.keep(2 * sizes.text_tokens * config.width * FP32)
        logits = min(LOGITS_AT_ONCE, sizes.text_tokens * config.vocabulary)
        head = config.vocabulary * config.width * (FP32 + sizes.value_bytes)  # and its gradient
        last.scratch = LOGIT_COPIES * logits * FP32 + head
    else:
        for part in footprint.parts if config.insulate else [last]:
            part.frozen = set(part.weights)
    _add_expert(footprint, config, sizes, prefix)
    return footprint


def _add_siglip(footprint: Footprint, config: VlaConfig, places: int, rows: int) -> None:
    vision, width = config.vision, config.vision.width
    first = footprint.layers("vlm.vision.embeddings")
    first.weight("patch_embedding.weight", width, 3, vision.patch, vision.patch)
    first.weight("patch_embedding.bias", width)
    first.table("position_embedding", places, width)
    first.keep(rows * 3 * vision.patch**2 * first.value_bytes)
    for layer in range(vision.layers):
        block = footprint.block(f"vlm.vision.encoder.layers.{layer}", rows * width * FP32)
        block.layer_norm("layer_norm1", width)  # whose input is the block's
        for name in "qkv":
            block.linear(f"self_attn.{name}_proj", width, width, rows, shares_input=name != "q")
        block.attend(rows * width, rows * width)
        block.linear("self_attn.out_proj", width, width, rows)
        block.layer_norm("layer_norm2", width)
        block.keep(rows * width * block.value_bytes, eager=rows * width * FP32)
        block.mlp(("mlp.fc1", "mlp.fc2"), (width, vision.ffn_width, width), rows)
    last = footprint.layers("vlm")
    last.layer_norm("vision.post_layernorm", width, rows)
    last.linear("projector", width, config.width, rows)


def _add_expert(footprint: Footprint, config: VlaConfig, sizes: InputSizes, prefix: int) -> None:
    expert, width = config.expert, config.expert.width
    channels = expert.channels or sizes.action_channels
    rows = expert.draws * sizes.samples.clip.window.action_steps
    first = footprint.layers("expert")
    first.linear("action_in_proj", channels, width, rows)
    first.mlp(("time_mlp_in", "time_mlp_out"), (width, width, width), expert.draws)
    for layer in range(config.layers):
        block = footprint.block(f"expert.blocks.{layer}", rows * width * FP32)
        _gemma_block(block, config, (width, expert.ffn_width), rows, prefix + rows)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            block.linear(f"{norm}.dense", width, 3 * width, expert.draws)
        block.keep(rows * width * block.value_bytes, eager=2 * rows * width * block.value_bytes)
    last = footprint.layers("expert")
    last.linear("norm.dense", width, 3 * width, expert.draws)
    last.linear("action_out_proj", width, channels, rows)


def _gemma_block(
    block: Part, config: VlaConfig, widths: tuple[int, int], rows: int, keys: int
) -> None:
    """Mirrors `Block`, without its norms' weights. Its `rows` attend to `keys` tokens."""
    (width, hidden), inner = widths, config.heads * config.head_size
    block.linear("q_proj", width, inner, rows, bias=False)
    for name in ("k_proj", "v_proj"):
        block.linear(name, width, config.head_size, rows, bias=False, shares_input=True)
    block.attend(rows * inner, keys * config.head_size)
    block.keep(rows * keys * block.value_bytes)  # the mask, as a bias
    block.linear("o_proj", inner, width, rows, bias=False)
    block.keep(rows * width * block.value_bytes, eager=3 * rows * width * FP32)  # for the norms
    block.linear("gate_proj", width, hidden, rows, bias=False)
    block.linear("up_proj", width, hidden, rows, bias=False, shares_input=True)
    each = rows * hidden * block.value_bytes
    block.keep(2 * each, eager=3 * each)
    block.linear("down_proj", hidden, width, rows, bias=False)
