"""The transformer blocks, timestep embeddings and heads of Wan2.1 and Cosmos-Predict2.

Within a Wan block, weights have the names of the original checkpoints. Cosmos has no biases, and a
low-rank modulation for each branch.

Shapes: B samples, N tokens, D width. The tokens form G equal groups, such as the frames of all
views, each with its own timestep. Modulation is computed for a group and broadcast, never stored
for each token. It stays in fp32 under autocast, and the tokens keep their input dtype.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.models.layers.attention import EPS, Attention, OneToken, TokenSplit
from robomill.models.layers.embeddings import Rotation, sinusoid
from robomill.models.video.config import IMAGE_CHANNELS, TIME_CHANNELS, VideoModelConfig, Widths

MAX_TIMESTEP = 1000


class TimestepEmbedding(NamedTuple):
    """The embedded noise level of each group of tokens."""

    embedding: Tensor
    """(B, G, D)"""
    modulation: Tensor
    """(B, G, a multiple of D), which all blocks add to their own."""


class BlockInputs(NamedTuple):
    """Everything that a block takes besides its tokens."""

    time: TimestepEmbedding
    rotation: Rotation
    text: Tensor | None
    image: Tensor | None
    split: TokenSplit | None
    text_bias: Tensor | None = None


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Applies adaptive layer norm to (B, N, D), with a shift and scale per group (B, G, D)."""
    groups = F.layer_norm(x.float(), x.shape[-1:], eps=EPS).unflatten(1, (shift.shape[1], -1))
    return torch.addcmul(shift[:, :, None], groups, 1 + scale[:, :, None]).flatten(1, 2)


def add_gated(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    """Adds `branch` to the residual stream `x`, scaled by a gate per group (B, G, D)."""
    gated = branch.unflatten(1, (gate.shape[1], -1)) * gate[:, :, None]
    return (x + gated.flatten(1, 2)).to(x.dtype)


def mlp(
    inputs: int, hidden: int, outputs: int, activation: nn.Module, *, bias: bool = True
) -> nn.Sequential:
    """Builds two linear layers with `activation` between them."""
    layers = nn.Linear(inputs, hidden, bias), activation, nn.Linear(hidden, outputs, bias)
    return nn.Sequential(*layers)


def zeroed(layer: nn.Linear) -> nn.Linear:
    """Sets a layer's weight and bias to zero in place, and returns the layer."""
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


class WanTime(nn.Module):
    """Embeds noise levels (B, G) in 0..1 as Wan does, and adds an optional condition."""

    def __init__(self, config: VideoModelConfig | Widths) -> None:
        super().__init__()
        self.condition_width = width = config.width
        self.embedding = mlp(TIME_CHANNELS, width, width, nn.SiLU())
        self.projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, levels: Tensor, condition: Tensor | None) -> TimestepEmbedding:
        time = self.embedding(sinusoid(MAX_TIMESTEP * levels, TIME_CHANNELS)).float()
        time = time if condition is None else time + condition
        return TimestepEmbedding(time, self.projection(time).float())


class WanBlock(nn.Module):
    """Wan's block: modulated self-attention, cross-attention to any text, and a modulated MLP."""

    def __init__(
        self, config: VideoModelConfig | Widths, text_channels: int | None, inner: int | None = None
    ) -> None:
        super().__init__()
        width = config.width
        attention = partial(
            Attention, width, config.heads, width, bias=True, norm_each_head=False, inner=inner
        )
        self.modulation = nn.Parameter(torch.randn(1, 6, width) / width**0.5)
        self.self_attn = attention()
        if text_channels:
            self.norm3: nn.Module = nn.LayerNorm(width, EPS)
            self.cross_attn: nn.Module = attention()
        if config.backbone == "wan_control":
            self.image_values = nn.Linear(width, width)
        self.ffn = mlp(width, config.ffn_width, width, nn.GELU("tanh"))

    def expect_one_token(self) -> None:
        """Drops the queries and keys of cross-attention, for a context of a single token."""
        self.norm3 = nn.Identity()
        self.cross_attn = OneToken(self.self_attn.v.in_features, self.self_attn.v.out_features)

    def forward(self, x: Tensor, around: BlockInputs) -> Tensor:
        normed, vectors = self.before_attention(x, around)
        found = self.self_attn(normed, normed, around.rotation, around.split)
        return self.after_attention(x, found, vectors, around)

    def before_attention(self, x: Tensor, around: BlockInputs) -> tuple[Tensor, list[Tensor]]:
        """Returns self-attention's input, and the modulation vectors for `after_attention`."""
        vectors = self.modulation + around.time.modulation.unflatten(-1, (6, -1))
        shift, scale, *others = vectors.unbind(2)
        return modulate(x, shift, scale), others

    def after_attention(
        self, x: Tensor, found: Tensor, vectors: list[Tensor], around: BlockInputs
    ) -> Tensor:
        """Adds self-attention's output `found` to `x`, then runs cross-attention and the MLP."""
        gate, ffn_shift, ffn_scale, ffn_gate = vectors
        x = add_gated(x, found, gate)
        if around.text is not None:
            offset = None if around.image is None else self.image_values(around.image)
            x = x + self.cross_attn(
                self.norm3(x.float()), around.text, offset=offset, bias=around.text_bias
            )
        return add_gated(x, self.ffn(modulate(x, ffn_shift, ffn_scale)), ffn_gate)


class WanHead(nn.Module):
    """Wan's output layer: adaptive layer norm and a zero-initialized projection."""

    def __init__(self, config: VideoModelConfig, out_channels: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(1, 2, config.width) / config.width**0.5)
        self.linear = zeroed(nn.Linear(config.width, out_channels))

    def forward(self, x: Tensor, time: TimestepEmbedding) -> Tensor:
        shift, scale = (self.modulation + time.embedding[:, :, None]).unbind(2)
        return self.linear(modulate(x, shift, scale)).float()


class NoImage(nn.Sequential):
    """Fun-Control's CLIP branch, given zeros for "no image".

    All image tokens are then equal, so attention to them finds the same value whatever the keys
    are. One token stands for all, and the blocks need no weights for image keys.
    """

    def __init__(self, width: int) -> None:
        layers = mlp(IMAGE_CHANNELS, IMAGE_CHANNELS, width, nn.GELU())
        super().__init__(nn.LayerNorm(IMAGE_CHANNELS), *layers, nn.LayerNorm(width))

    def forward(self, like: Tensor) -> Tensor:
        return super().forward(like.new_zeros(IMAGE_CHANNELS))


class CosmosTime(nn.Module):
    """Embeds noise levels (B, G) in 0..1 as Cosmos does, and adds an optional condition."""

    def __init__(self, config: VideoModelConfig) -> None:
        super().__init__()
        self.width = width = config.width
        self.condition_width = 4 * width  # a part for the embedding, and one for the modulation
        self.norm = nn.RMSNorm(width, EPS)
        self.modulation = mlp(width, width, 3 * width, nn.SiLU(), bias=False)

    def forward(self, levels: Tensor, condition: Tensor | None) -> TimestepEmbedding:
        code = sinusoid(levels, self.width)
        modulation = self.modulation(code).float()
        if condition is not None:
            code = code + condition[..., : self.width]
            modulation = modulation + condition[..., self.width :]
        return TimestepEmbedding(self.norm(code), modulation)


class Modulation(nn.Sequential):
    """Cosmos's low-rank AdaLN, which computes a shift, a scale and, with three `parts`, a gate."""

    def __init__(self, config: VideoModelConfig, parts: int) -> None:
        assert config.adaln_rank
        down = nn.Linear(config.width, config.adaln_rank, bias=False)
        up = zeroed(nn.Linear(config.adaln_rank, parts * config.width, bias=False))
        super().__init__(nn.SiLU(), down, up)

    def forward(self, time: TimestepEmbedding) -> tuple[Tensor, ...]:
        own = super().forward(time.embedding)
        return (own + time.modulation[..., : own.shape[-1]]).split(time.embedding.shape[-1], -1)


class CosmosBlock(nn.Module):
    """Cosmos's block: self-attention, cross-attention to any text, and an MLP, all modulated."""

    def __init__(self, config: VideoModelConfig, text_channels: int | None) -> None:
        super().__init__()
        width = config.width
        attention = partial(Attention, width, config.heads, bias=False, norm_each_head=True)
        self.self_attn_modulation, self.self_attn = Modulation(config, 3), attention(width)
        if text_channels:
            self.cross_attn_modulation = Modulation(config, 3)
            self.cross_attn = attention(text_channels)
        self.mlp_modulation = Modulation(config, 3)
        self.mlp = mlp(width, config.ffn_width, width, nn.GELU(), bias=False)

    def forward(self, x: Tensor, around: BlockInputs) -> Tensor:
        shift, scale, gate = self.self_attn_modulation(around.time)
        normed = modulate(x, shift, scale)
        x = add_gated(x, self.self_attn(normed, normed, around.rotation, around.split), gate)
        if around.text is not None:
            shift, scale, gate = self.cross_attn_modulation(around.time)
            found = self.cross_attn(modulate(x, shift, scale), around.text, bias=around.text_bias)
            x = add_gated(x, found, gate)
        shift, scale, gate = self.mlp_modulation(around.time)
        return add_gated(x, self.mlp(modulate(x, shift, scale)), gate)


class CosmosHead(nn.Module):
    """Cosmos's output layer: adaptive layer norm and a zero-initialized projection."""

    def __init__(self, config: VideoModelConfig, out_channels: int) -> None:
        super().__init__()
        self.modulation = Modulation(config, 2)
        self.linear = zeroed(nn.Linear(config.width, out_channels, bias=False))

    def forward(self, x: Tensor, time: TimestepEmbedding) -> Tensor:
        return self.linear(modulate(x, *self.modulation(time))).float()
