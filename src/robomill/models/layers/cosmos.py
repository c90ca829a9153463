"""The parts of Cosmos-Predict2: no biases, and a low-rank modulation for each branch."""

from functools import partial

from torch import Tensor, nn

from robomill.config.video_model import VideoModelConfig
from robomill.models.layers.attention import EPS, Attention
from robomill.models.layers.modulation import Surroundings, Time, add_gated, mlp, modulate, zeroed
from robomill.models.layers.positions import sinusoid


class CosmosTime(nn.Module):
    def __init__(self, config: VideoModelConfig) -> None:
        super().__init__()
        self.width = width = config.width
        self.condition_width = 4 * width  # a part for the embedding, and one for the modulation
        self.norm = nn.RMSNorm(width, EPS)
        self.modulation = mlp(width, width, 3 * width, nn.SiLU(), bias=False)

    def forward(self, levels: Tensor, condition: Tensor | None) -> Time:
        code = sinusoid(levels, self.width)
        modulation = self.modulation(code).float()
        if condition is not None:
            code = code + condition[..., : self.width]
            modulation = modulation + condition[..., self.width :]
        return Time(self.norm(code), modulation)


class Modulation(nn.Sequential):
    """Gives a shift and a scale, and with three `parts` a gate."""

    def __init__(self, config: VideoModelConfig, parts: int) -> None:
        assert config.adaln_rank
        down = nn.Linear(config.width, config.adaln_rank, bias=False)
        up = zeroed(nn.Linear(config.adaln_rank, parts * config.width, bias=False))
        super().__init__(nn.SiLU(), down, up)

    def forward(self, time: Time) -> tuple[Tensor, ...]:
        own = super().forward(time.embedding)
        return (own + time.modulation[..., : own.shape[-1]]).split(time.embedding.shape[-1], -1)


class CosmosBlock(nn.Module):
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

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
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
    def __init__(self, config: VideoModelConfig, out_channels: int) -> None:
        super().__init__()
        self.modulation = Modulation(config, 2)
        self.linear = zeroed(nn.Linear(config.width, out_channels, bias=False))

    def forward(self, x: Tensor, time: Time) -> Tensor:
        return self.linear(modulate(x, *self.modulation(time))).float()
