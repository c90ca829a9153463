"""The networks of pi0.5: PaliGemma, the action expert, and their attention mask.

Both are made of Gemma blocks. Each layer of the expert attends to the same layer of the language
model.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import SiglipVisionConfig, SiglipVisionModel

from robomill.config.language import Kind
from robomill.models.layers.attention import EPS, attend
from robomill.models.layers.embeddings import Rotation, rotation_1d
from robomill.models.vla.config import VlaConfig

SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0


class AttentionLayout(NamedTuple):
    """The RoPE position of each query, and the boolean mask of the keys that it attends to."""

    positions: Tensor
    """(B, queries)"""
    sees: Tensor
    """(B, 1, queries, keys)"""


def with_pictures(kinds: Tensor, picture_tokens: int) -> Tensor:
    """Prepends the image tokens to `kinds`. They form one prompt with the text that follows."""
    return F.pad(kinds, (picture_tokens, 0), value=Kind.PROMPT)


def prefix_attention(kinds: Tensor) -> AttentionLayout:
    """Builds the block-causal layout of everything but the actions.

    A token sees its own block and the earlier ones. A run of prompt tokens is one block, and any
    other token is a block by itself.
    """
    is_real, is_prompt = kinds != Kind.PADDING, kinds == Kind.PROMPT
    blocks = (~(is_prompt & F.pad(is_prompt[:, :-1], (1, 0)))).cumsum(1)
    sees = (blocks[:, None] <= blocks[:, :, None]) & is_real[:, None]
    return AttentionLayout(is_real.cumsum(1) - 1, sees[:, None])


def action_attention(kinds: Tensor, chunks: int, steps: int) -> AttentionLayout:
    """Builds the layout in which each action chunk sees the images, the text and itself.

    A chunk's positions follow the text directly, as at inference, when there are no FAST tokens.
    """
    is_seen = (kinds == Kind.PROMPT) | (kinds == Kind.TARGET)
    places = torch.arange(chunks * steps, device=kinds.device)
    own = (places // steps)[:, None] == places // steps
    sees = [is_seen[:, None].expand(-1, len(places), -1), own.expand(len(kinds), -1, -1)]
    positions = is_seen.sum(1, keepdim=True) + places % steps
    return AttentionLayout(positions, torch.cat(sees, dim=2)[:, None])


class KVCache(NamedTuple):
    """One layer's keys (after RoPE) and values, each (B, tokens, 1, head size)."""

    keys: Tensor
    values: Tensor

    def then(self, later: "KVCache") -> "KVCache":
        """Returns a new cache with the tokens of `later` appended."""
        return KVCache(*(torch.cat(pair, dim=1) for pair in zip(self, later, strict=True)))


def unit_rms(tokens: Tensor) -> Tensor:
    """Scales each token to a root mean square of 1, in fp32."""
    return F.rms_norm(tokens.float(), tokens.shape[-1:], eps=EPS)


class Norm(nn.Module):
    """Gemma's RMSNorm. It also returns a gate of 1, to match `AdaptiveNorm`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor, time: None = None) -> tuple[Tensor, int]:
        return unit_rms(tokens) * (1 + self.weight), 1


class AdaptiveNorm(nn.Module):
    """RMSNorm with a scale and shift from the timestep. It also returns the next branch's gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.dense.weight)
        nn.init.zeros_(self.dense.bias)

    def forward(self, tokens: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, gate = self.dense(time).float().chunk(3, dim=-1)
        return unit_rms(tokens) * (1 + scale) + shift, gate


class Block(nn.Module):
    """A Gemma block with multi-query attention. Its tensors have the published names."""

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
        """Computes only keys and values from now on, and freezes the layers that are skipped.

        This is for a last block whose output is not read.
        """
        self.memory_only = True
        for module in self.children():
            if module not in (self.input_layernorm, self.k_proj, self.v_proj):
                module.requires_grad_(False)

    def forward(
        self,
        tokens: Tensor,
        rotation: Rotation,
        sees: Tensor,
        earlier: KVCache | None = None,
        time: Tensor | None = None,
    ) -> tuple[Tensor | None, KVCache]:
        """Returns the new tokens (None after `keep_to_memory`), and their keys and values.

        `tokens` (B, ..., width) attend to the `earlier` ones and to themselves, under the mask
        `sees` (B, 1, queries, keys).
        """
        normed, gate = self.input_layernorm(tokens, time)
        normed = normed.flatten(1, -2)
        values = self._heads(self.v_proj(normed))
        own = KVCache(rotation.turn(self._heads(self.k_proj(normed))).to(values.dtype), values)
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


class VisionLanguageModel(nn.Module):
    """PaliGemma: a SigLIP image encoder and a Gemma language model."""

    def __init__(self, config: VlaConfig, pictures: int, picture_side: int) -> None:
        super().__init__()
        self.head_size, vision = config.head_size, config.vision
        self.picture_tokens = pictures * (picture_side // vision.patch) ** 2
        sizes = {
            "hidden_size": vision.width,
            "intermediate_size": vision.ffn_width,
            "num_hidden_layers": vision.layers,
            "num_attention_heads": vision.heads,
            "image_size": picture_side,
            "patch_size": vision.patch,
            "vision_use_head": False,
        }
        self.vision = SiglipVisionModel(SiglipVisionConfig.from_dict(sizes))
        self.projector = nn.Linear(vision.width, config.width)
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        """Its weight is also the language-model head."""
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        self.blocks = nn.ModuleList(
            Block(config, config.width, config.ffn_width, Norm) for _ in range(config.layers)
        )
        self.norm = Norm(config.width)

    def keep_to_memories(self) -> None:
        """Skips and freezes what only text output needs, if just the KV caches are read."""
        last = self.blocks[-1]
        assert isinstance(last, Block)
        last.keep_to_memory()
        self.norm.requires_grad_(False)

    def forward(
        self, pictures: Tensor, tokens: Tensor, kinds: Tensor
    ) -> tuple[Tensor | None, list[KVCache]]:
        """Returns the final hidden state at each of `tokens` (B, L), and each layer's KV cache.

        `pictures` is (B, V, 3, H, W) in [-1, 1]. The caches cover the images and the tokens. After
        `keep_to_memories`, the hidden state is None.
        """
        seen = self.projector(self.vision(pictures.flatten(0, 1)).last_hidden_state)
        seen = seen.reshape(len(tokens), self.picture_tokens, -1).float()
        attending = prefix_attention(with_pictures(kinds, self.picture_tokens))
        hidden, memories = self._run(torch.cat([seen, self.embed(tokens)], dim=1), attending)
        return None if hidden is None else self.norm(hidden[:, self.picture_tokens :])[0], memories

    def likeliest_tokens(self, pictures: Tensor, tokens: Tensor, kinds: Tensor) -> Iterator[Tensor]:
        """Decodes greedily after each prompt, and yields the tokens (B,) without end."""
        hidden, memories = self(pictures, tokens, kinds)
        lengths = (kinds != Kind.PADDING).sum(1)
        hidden = hidden[torch.arange(len(tokens)), lengths - 1]
        sees = with_pictures(kinds, self.picture_tokens) != Kind.PADDING
        while True:
            yield (token := F.linear(hidden, self.embedding.weight).argmax(-1))
            sees = F.pad(sees, (0, 1), value=True)
            attending = AttentionLayout(sees.sum(1, keepdim=True) - 1, sees[:, None, None])
            hidden, own = self._run(self.embed(token[:, None]), attending, memories)
            hidden = self.norm(hidden)[0][:, 0]
            memories = [memory.then(new) for memory, new in zip(memories, own, strict=True)]

    def embed(self, tokens: Tensor) -> Tensor:
        """Embeds token ids, at the scale that the blocks expect."""
        return self.embedding(tokens) * math.sqrt(self.embedding.embedding_dim)

    def _run(
        self, hidden: Tensor, attending: AttentionLayout, earlier: Sequence[KVCache] = ()
    ) -> tuple[Tensor | None, list[KVCache]]:
        rotation = rotation_1d(attending.positions, self.head_size, pairs_neighbours=False)
        memories = []
        for depth, block in enumerate(self.blocks):
            hidden, own = block(
                hidden, rotation, attending.sees, earlier[depth] if earlier else None
            )
            memories.append(own)
        return hidden, memories


def until_end(
    tokens: Iterable[Tensor], end: int, most: int, ranks: dist.ProcessGroup | None
) -> Tensor:
    """Collects `tokens` (B,) as (B, up to `most`). Each row is padded with `end` after its first.

    All `ranks` keep decoding until every one of them has finished.
    """
    written: list[Tensor] = []
    for token in tokens:
        written.append(token.masked_fill(written[-1] == end, end) if written else token)
        if len(written) == most or _on_all(ranks, (written[-1] == end).all()):
            break
    return torch.stack(written, dim=1)


def _on_all(ranks: dist.ProcessGroup | None, holds: Tensor) -> bool:
    holds = holds.int()
    if ranks:
        dist.all_reduce(holds, dist.ReduceOp.MIN, ranks)
    return bool(holds)


class GemmaActionExpert(nn.Module):
    """A Gemma that denoises action chunks, attending to the language model's KV caches."""

    def __init__(self, config: VlaConfig, channels: int) -> None:
        super().__init__()
        self.head_size, width = config.head_size, config.expert.width
        self.action_in_proj = nn.Linear(channels, width)
        self.time_mlp_in, self.time_mlp_out = nn.Linear(width, width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(
            Block(config, width, config.expert.ffn_width, AdaptiveNorm)
            for _ in range(config.layers)
        )
        self.norm = AdaptiveNorm(width)
        self.action_out_proj = nn.Linear(width, channels)

    def forward(
        self, noisy: Tensor, levels: Tensor, memories: Sequence[KVCache], kinds: Tensor
    ) -> Tensor:
        """Predicts the velocity of N chunks (B, N, steps, channels) at noise `levels` (B, N).

        `kinds` holds the `Kind` of each token in `memories`.
        """
        positions, sees = action_attention(kinds, *noisy.shape[1:3])
        rotation = rotation_1d(positions, self.head_size, pairs_neighbours=False)
        # bf16 would round an action to a 256th of its size.
        in_fp32 = torch.autocast(noisy.device.type, enabled=False)
        with in_fp32:
            tokens, time = self.action_in_proj(noisy), self.embed_time(levels)[:, :, None]
        for block, memory in zip(self.blocks, memories, strict=True):
            tokens, _ = block(tokens, rotation, sees, memory, time)
        with in_fp32:
            return self.action_out_proj(self.norm(tokens, time)[0])

    def embed_time(self, levels: Tensor) -> Tensor:
        """Embeds noise levels (...) as (..., width), for the adaptive norms."""
        count = self.time_mlp_in.in_features // 2
        shares = torch.linspace(0, 1, count, dtype=torch.float64, device=levels.device)
        periods = SHORTEST_PERIOD * (LONGEST_PERIOD / SHORTEST_PERIOD) ** shares
        angles = 2 * math.pi * levels[..., None] / periods
        code = torch.cat([angles.sin(), angles.cos()], dim=-1).float()
        return F.silu(self.time_mlp_out(F.silu(self.time_mlp_in(code))))
