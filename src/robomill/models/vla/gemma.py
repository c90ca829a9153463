"""Gemma's block, which both the language model and the action expert are made of."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.config.vla_model import VlaConfig
from robomill.models.layers.attention import EPS, attend
from robomill.models.layers.positions import Rotation


class Memory(NamedTuple):
    """One layer's keys, already turned, and values: (B, tokens, 1, head size)."""

    keys: Tensor
    values: Tensor

    def then(self, later: "Memory") -> "Memory":
        return Memory(*(torch.cat(pair, dim=1) for pair in zip(self, later, strict=True)))


def _unit(tokens: Tensor) -> Tensor:
    return F.rms_norm(tokens.float(), tokens.shape[-1:], eps=EPS)


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor, time: None = None) -> tuple[Tensor, int]:
        """Also gives the gate of the branch that follows."""
        return _unit(tokens) * (1 + self.weight), 1


class AdaptiveNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.dense.weight)
        nn.init.zeros_(self.dense.bias)

    def forward(self, tokens: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, gate = self.dense(time).float().chunk(3, dim=-1)
        return _unit(tokens) * (1 + scale) + shift, gate


class Block(nn.Module):
    """Its tensors have the published names."""

    def __init__(
        self, config: VlaConfig, width: int, ffn_width: int, norm: type[Norm | AdaptiveNorm]
    ) -> None:
        super().__init__()
        self.head_size, inner = config.head_size, config.heads * config.head_size
        self.input_layernorm, self.post_attention_layernorm = norm(width), norm(width)
        self.q_proj = nn.Linear(width, inner, bias=False)
        self.k_proj = nn.Linear(width, self.head_size, bias=False)
        self.v_proj = nn.Linear(width, self.head_size, bias=False)
        self.o_proj = nn.Linear(inner, width, bias=False)
        self.gate_proj = nn.Linear(width, ffn_width, bias=False)
        self.up_proj = nn.Linear(width, ffn_width, bias=False)
        self.down_proj = nn.Linear(ffn_width, width, bias=False)
        self.memory_only = False

    def keep_to_memory(self) -> None:
        """For a last block whose tokens nobody reads. What it then skips does not learn."""
        self.memory_only = True
        for module in self.children():
            if module not in (self.input_layernorm, self.k_proj, self.v_proj):
                module.requires_grad_(False)

    def forward(
        self,
        tokens: Tensor,
        rotation: Rotation,
        sees: Tensor,
        earlier: Memory | None = None,
        time: Tensor | None = None,
    ) -> tuple[Tensor | None, Memory]:
        """Tokens (B, ..., width) attend to the `earlier` ones and their own, where `sees`
        (B, 1, queries, keys). Gives their own memory too."""
        normed, gate = self.input_layernorm(tokens, time)
        normed = normed.flatten(1, -2)
        values = self._heads(self.v_proj(normed))
        own = Memory(rotation.turn(self._heads(self.k_proj(normed))).to(values.dtype), values)
        if self.memory_only:
            return None, own
        queries = rotation.turn(self._heads(self.q_proj(normed)))
        keys, values = (
            part.expand(-1, -1, queries.shape[2], -1)
            for part in (earlier.then(own) if earlier else own)
        )
        found = self.o_proj(attend(queries, keys, values, sees).flatten(2))
        tokens = tokens + gate * found.view_as(tokens)
        normed, gate = self.post_attention_layernorm(tokens, time)
        hidden = F.gelu(self.gate_proj(normed), approximate="tanh") * self.up_proj(normed)
        return tokens + gate * self.down_proj(hidden), own

    def _heads(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self.head_size))
