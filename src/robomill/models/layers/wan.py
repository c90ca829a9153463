"""The parts of Wan2.1. Within a block, weights have the names of the original checkpoints."""

from functools import partial

import torch
from torch import Tensor, nn

from robomill.config.video_model import VideoModelConfig, Widths
from robomill.models.layers.attention import EPS, Attention, OneToken
from robomill.models.layers.modulation import Surroundings, Time, add_gated, mlp, modulate, zeroed
from robomill.models.layers.positions import sinusoid

TIME_CHANNELS = 256
MAX_TIMESTEP = 1000
IMAGE_CHANNELS = 1280


class WanTime(nn.Module):
    def __init__(self, config: VideoModelConfig | Widths) -> None:
        super().__init__()
        self.condition_width = width = config.width
        self.embedding = mlp(TIME_CHANNELS, width, width, nn.SiLU())
        self.projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, levels: Tensor, condition: Tensor | None) -> Time:
        time = self.embedding(sinusoid(MAX_TIMESTEP * levels, TIME_CHANNELS)).float()
        time = time if condition is None else time + condition
        return Time(time, self.projection(time).float())


class WanBlock(nn.Module):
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
        """Drop the queries and keys of cross-attention, which then have nothing to choose from."""
        self.norm3 = nn.Identity()
        self.cross_attn = OneToken(self.self_attn.v.in_features, self.self_attn.v.out_features)

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        normed, vectors = self.before_attention(x, around)
        found = self.self_attn(normed, normed, around.rotation, around.split)
        return self.after_attention(x, found, vectors, around)

    def before_attention(self, x: Tensor, around: Surroundings) -> tuple[Tensor, list[Tensor]]:
        """Self-attention's input, and the modulation of all that follows it."""
        vectors = self.modulation + around.time.modulation.unflatten(-1, (6, -1))
        shift, scale, *others = vectors.unbind(2)
        return modulate(x, shift, scale), others

    def after_attention(
        self, x: Tensor, found: Tensor, vectors: list[Tensor], around: Surroundings
    ) -> Tensor:
        gate, ffn_shift, ffn_scale, ffn_gate = vectors
        x = add_gated(x, found, gate)
        if around.text is not None:
            offset = None if around.image is None else self.image_values(around.image)
            x = x + self.cross_attn(
                self.norm3(x.float()), around.text, offset=offset, bias=around.text_bias
            )
        return add_gated(x, self.ffn(modulate(x, ffn_shift, ffn_scale)), ffn_gate)


class WanHead(nn.Module):
    def __init__(self, config: VideoModelConfig, out_channels: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(1, 2, config.width) / config.width**0.5)
        self.linear = zeroed(nn.Linear(config.width, out_channels))

    def forward(self, x: Tensor, time: Time) -> Tensor:
        shift, scale = (self.modulation + time.embedding[:, :, None]).unbind(2)
        return self.linear(modulate(x, shift, scale)).float()


class NoImage(nn.Sequential):
    """Fun-Control's CLIP branch, given zeros for "no image".

    All image tokens are then alike, so attention to them finds the same value whatever the keys
    are. One token does for all, and the blocks need no weights for image keys.
    """

    def __init__(self, width: int) -> None:
        layers = mlp(IMAGE_CHANNELS, IMAGE_CHANNELS, width, nn.GELU())
        super().__init__(nn.LayerNorm(IMAGE_CHANNELS), *layers, nn.LayerNorm(width))

    def forward(self, like: Tensor) -> Tensor:
        return super().forward(like.new_zeros(IMAGE_CHANNELS))
