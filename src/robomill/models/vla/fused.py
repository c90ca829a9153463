"""Runs a trained pi0.5 with few kernels, which is what its latency on a GPU depends on.

It computes what `network.py` does, from the same weights, with these differences:
- The projections that read the same input are one matrix product.
- The modulations of a noise level are computed once, and the masks and RoPE once for each prompt.
- Keys and values are written into one cache of fixed size, so no step copies or grows it.
- All heads share their keys, so attention is two matrix products with the heads as further rows.
  A fused attention kernel would give a chunk's few queries to one GPU core for each head.
- What lies between two products is one small function, which compiles for any number of tokens.

Shapes: B samples, N tokens, M slots of the cache, D width, H heads, d head size, L layers.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.config.language import Kind
from robomill.models.base import Batch, Compiler, Replayer
from robomill.models.layers.attention import attend
from robomill.models.layers.embeddings import Rotation, rotation_1d
from robomill.models.layers.precision import as_autocast
from robomill.models.vla.network import (
    AttentionLayout,
    Block,
    GemmaActionExpert,
    VisionLanguageModel,
    action_attention,
    prefix_attention,
    unit_rms,
    with_pictures,
)

SLOT_STEP = 64  # a cache has a multiple of this many slots, which suits the matrix products
TOKENS = (0, 1)  # the axes B and N


class _Layer(NamedTuple):
    """The weights of a Gemma block's four matrix products."""

    qkv: Tensor
    out: Tensor
    gate_up: Tensor
    down: Tensor

    @classmethod
    def of(cls, block: Block) -> "_Layer":
        qkv = _joined([block.q_proj.weight, block.k_proj.weight, block.v_proj.weight])
        gate_up = _joined([block.gate_proj.weight, block.up_proj.weight])
        return cls(qkv, block.o_proj.weight.data, gate_up, block.down_proj.weight.data)


class _Places(NamedTuple):
    """Says where N new tokens go in the cache, and what they attend to."""

    slots: Tensor
    """(N,)"""
    rotation: Rotation
    sees: Tensor
    """(B, N, M)"""


class FusedPi05:
    """Predicts and writes with pi0.5's weights, which must not change or move from now on."""

    def __init__(self, vlm: VisionLanguageModel, expert: GemmaActionExpert) -> None:
        self._vlm, self._expert = vlm, expert
        self._vlm_layers, self._expert_layers = (
            [_Layer.of(block) for block in _blocks(part)] for part in (vlm, expert)
        )
        self._vision_qkv = []
        for layer in cast(Any, vlm.vision.encoder.layers):
            parts = layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj
            weights, biases = [part.weight for part in parts], [part.bias for part in parts]
            self._vision_qkv.append((_joined(weights), _joined(biases)))
        self._dtype = self._vlm_layers[0].qkv.dtype
        scales = torch.stack([norm.weight.data for norm in _norms(vlm)])
        self._vlm_table = _norm_table(scales, torch.zeros_like(scales), torch.ones_like(scales))
        self._expert_tables: dict[float, Sequence[Tensor]] = {}
        self._add_layer_norm, self._add_rms_norm = _add_layer_norm, _add_rms_norm
        self._rotate, self._softmax, self._gated = _rotate, _softmax, _gated

    def compile(self, compiler: Compiler) -> None:
        """Compiles the work between the matrix products. No prompt's length compiles it again."""
        self._add_layer_norm = _for_any_size(compiler(_add_layer_norm), TOKENS, TOKENS)
        self._add_rms_norm = _for_any_size(compiler(_add_rms_norm), TOKENS, TOKENS)
        self._rotate = _for_any_size(compiler(_rotate), *[TOKENS] * 4, (0,))
        self._softmax = _for_any_size(compiler(_softmax), (*TOKENS, 3), (*TOKENS, 2))
        self._gated = _for_any_size(compiler(_gated), TOKENS)

    def velocity_given(
        self, pictures: Tensor, tokens: Tensor, kinds: Tensor, chunks: int, steps: int
    ) -> Callable[[Tensor, float], Tensor]:
        """Reads the images and the prompt, and returns the expert as a function.

        That maps noisy actions (B, chunks, steps, channels) and their noise level to the velocity.
        """
        kinds, expert = with_pictures(kinds, self._vlm.picture_tokens), self._expert
        cache, _ = self._read(pictures, tokens, kinds, chunks * steps, cache_only=True)
        places = self._places(action_attention(kinds, chunks, steps), kinds.shape[1], cache)

        def velocity(noisy: Tensor, level: float) -> Tensor:
            table = self._expert_table(level)
            in_fp32 = torch.autocast(noisy.device.type, enabled=False)
            with in_fp32:
                x = expert.action_in_proj(noisy.flatten(1, 2))
            x = self._run(self._expert_layers, table, x, places, cache, torch.float32)
            with in_fp32:
                return expert.action_out_proj(x).view_as(noisy)

        return velocity

    def likeliest_tokens(
        self, pictures: Tensor, tokens: Tensor, kinds: Tensor, most: int, replay: Replayer
    ) -> Iterator[Tensor]:
        """Yields `most` tokens (B,) after the prompts. All but the first have the same shapes."""
        room = tokens.new_empty(most, 0)  # its shape tells a replayed graph how many will follow
        asked = {"pictures": pictures, "tokens": tokens, "kinds": kinds, "room": room}
        state = replay(self._first_token, asked)
        yield state["token"]
        for _ in range(most - 1):
            state = replay(self._next_token, state)
            yield state["token"]

    def _first_token(self, asked: Batch) -> Batch:
        kinds = with_pictures(asked["kinds"], self._vlm.picture_tokens)
        cache, hidden = self._read(asked["pictures"], asked["tokens"], kinds, len(asked["room"]))
        is_real, count = kinds != Kind.PADDING, kinds.shape[1]
        last = hidden[torch.arange(len(kinds), device=kinds.device), is_real.sum(1) - 1]
        return {
            "token": F.linear(last, self._head).argmax(-1),
            "slot": kinds.new_full((1,), count, dtype=torch.int64),
            "sees": F.pad(is_real, (0, cache.shape[2] - count)),
            "cache": cache,
        }

    def _next_token(self, state: Batch) -> Batch:
        slot, cache = state["slot"], state["cache"]
        sees = state["sees"] | (torch.arange(cache.shape[2], device=slot.device) == slot)
        places = _Places(slot, self._rotation(sees.sum(1, keepdim=True) - 1), sees[:, None])
        x = self._vlm.embed(state["token"][:, None])
        hidden = self._run(self._vlm_layers, self._vlm_table, x, places, cache, self._dtype)
        token = F.linear(hidden[:, 0], self._head).argmax(-1)
        return {"token": token, "slot": slot + 1, "sees": sees, "cache": cache}

    @cached_property
    def _head(self) -> Tensor:
        """Returns the embedding in the products' dtype. Autocast would cast it for each token."""
        return self._vlm.embedding.weight.data.to(self._dtype)

    def _expert_table(self, level: float) -> Sequence[Tensor]:
        """Returns the modulations of a noise level, which no observation changes."""
        if level not in self._expert_tables:
            *inner, last = _norms(self._expert)
            with torch.no_grad():
                with torch.autocast(last.dense.weight.device.type, enabled=False):
                    time = self._expert.embed_time(last.dense.weight.new_full((1,), level))
                    final = last.dense(time)
                rows = torch.cat([*(norm.dense(time).float() for norm in inner), final])
            self._expert_tables[level] = _norm_table(*rows.chunk(3, dim=-1))
        return self._expert_tables[level]

    def _read(
        self,
        pictures: Tensor,
        tokens: Tensor,
        kinds: Tensor,
        spare: int,
        *,
        cache_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Returns a cache (L, B, M, 2 d) with `spare` free slots, and the last normed tokens."""
        vlm, slots = self._vlm, -(-(kinds.shape[1] + spare) // SLOT_STEP) * SLOT_STEP
        seen = vlm.projector(self._see(pictures.flatten(0, 1)))
        seen = seen.reshape(len(tokens), vlm.picture_tokens, -1).float()
        x = torch.cat([seen, vlm.embed(tokens)], dim=1)
        # Zeros, since a masked slot is still multiplied, by 0.
        cache = x.new_zeros(len(vlm.blocks), len(x), slots, 2 * vlm.head_size, dtype=self._dtype)
        places = self._places(prefix_attention(kinds), 0, cache)
        dtype = None if cache_only else self._dtype
        return cache, self._run(self._vlm_layers, self._vlm_table, x, places, cache, dtype)

    def _see(self, pictures: Tensor) -> Tensor:
        """Runs SigLIP."""
        vision = cast(Any, self._vlm.vision)
        x = vision.embeddings(pictures).contiguous()
        branch = as_autocast(torch.zeros_like(x))

        def add_norm(x: Tensor, branch: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
            return self._add_layer_norm(x, branch, norm.weight, norm.bias, norm.eps)

        for layer, qkv in zip(vision.encoder.layers, self._vision_qkv, strict=True):
            x, normed = add_norm(x, branch, layer.layer_norm1)
            heads = F.linear(normed, *qkv).unflatten(-1, (3, layer.self_attn.num_heads, -1))
            branch = layer.self_attn.out_proj(attend(*heads.unbind(2)).flatten(2))
            x, normed = add_norm(x, branch, layer.layer_norm2)
            branch = layer.mlp(normed)
        return add_norm(x, branch, vision.post_layernorm)[1]

    def _places(self, layout: AttentionLayout, first: int, cache: Tensor) -> _Places:
        positions, sees = layout
        slots = torch.arange(first, first + positions.shape[1], device=cache.device)
        sees = F.pad(sees[:, 0], (0, cache.shape[2] - sees.shape[-1]))
        return _Places(slots, self._rotation(positions), sees)

    def _rotation(self, positions: Tensor) -> Rotation:
        return rotation_1d(positions, self._vlm.head_size, pairs_neighbours=False)

    def _run(
        self,
        layers: Sequence[_Layer],
        table: Sequence[Tensor],
        x: Tensor,
        places: _Places,
        cache: Tensor,
        dtype: torch.dtype | None,
    ) -> Tensor:
        """Runs Gemma on `x` (B, N, D), whose keys and values it writes into `cache`.

        Returns the final norm's output in `dtype`. With None, it stops once the cache is filled.
        """
        branch, (cos, sin, _) = torch.zeros_like(x, dtype=self._dtype), places.rotation
        for depth, (layer, own) in enumerate(zip(layers, cache, strict=True)):
            x, normed = self._add_rms_norm(x, branch, table[2 * depth], self._dtype)
            queries = self._rotate(F.linear(normed, layer.qkv), cos, sin, own, places.slots)
            if dtype is None and layer is layers[-1]:
                return normed
            branch = F.linear(self._attend(queries, own, places.sees), layer.out)
            x, normed = self._add_rms_norm(x, branch, table[2 * depth + 1], self._dtype)
            branch = F.linear(self._gated(F.linear(normed, layer.gate_up)), layer.down)
        return self._add_rms_norm(x, branch, table[-1], dtype or self._dtype)[1]

    def _attend(self, queries: Tensor, cache: Tensor, sees: Tensor) -> Tensor:
        """Attends from `queries` (B, N, H, d) to one layer's cache, and returns (B, N, H d)."""
        keys, values = cache.chunk(2, dim=-1)
        logits = _fp32_product(queries.flatten(1, 2), keys.mT).unflatten(1, queries.shape[1:3])
        shares = self._softmax(logits, sees, keys.shape[-1], self._dtype)
        return torch.bmm(shares.flatten(1, 2), values).view(*queries.shape[:2], -1)


def _add_layer_norm(
    x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x + branch
    return x, F.layer_norm(x, weight.shape, weight, bias, eps).to(branch.dtype)


def _add_rms_norm(
    x: Tensor, branch: Tensor, modulation: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Adds a branch to the residual stream, and returns that with the next branch's input."""
    gate, scale, shift = modulation.unbind()
    x = torch.addcmul(x, gate, branch)
    return x, torch.addcmul(shift, unit_rms(x), scale).to(dtype)


def _rotate(qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    """Applies RoPE, writes keys and values into `cache`, and returns the queries (B, N, H, d)."""
    heads, rotation = qkv.unflatten(-1, (-1, cos.shape[-1])), Rotation(cos, sin, False)
    keys = rotation.turn(heads[:, :, -2:-1])[:, :, 0].to(qkv.dtype)
    cache[:, slots] = torch.cat([keys, heads[:, :, -1]], dim=-1)
    return rotation.turn(heads[:, :, :-2]).to(qkv.dtype)


def _softmax(logits: Tensor, sees: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
    return torch.where(sees[:, :, None], logits * head_size**-0.5, -torch.inf).softmax(-1).to(dtype)


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh").mul_(up)


def _fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies batches of matrices without rounding the result, as a fused attention does."""
    # Before Ampere, cuBLAS has no product of bf16 matrices with a result in fp32.
    can_widen = left.is_cuda and torch.cuda.get_device_capability(left.device) >= (8, 0)
    with torch.autocast(left.device.type, enabled=False):
        if can_widen and left.dtype != torch.float32:
            return torch.bmm(left, right, out_dtype=torch.float32)
        return torch.bmm(left.float(), right.float())


def _norm_table(scales: Tensor, shifts: Tensor, gates: Tensor) -> Sequence[Tensor]:
    """Returns (3, D) for each norm: the gate of the branch before it, its gain and its shift."""
    return torch.stack([gates.roll(1, 0), 1 + scales, shifts], dim=1).unbind()


def _blocks(gemma: VisionLanguageModel | GemmaActionExpert) -> list[Block]:
    return cast(list[Block], list(gemma.blocks))


def _norms(gemma: VisionLanguageModel | GemmaActionExpert) -> list[Any]:
    pairs = ((block.input_layernorm, block.post_attention_layernorm) for block in _blocks(gemma))
    return [*(norm for pair in pairs for norm in pair), gemma.norm]


def _joined(weights: Sequence[Tensor]) -> Tensor:
    """Concatenates weights, and makes each a view of the result, so that none is held twice."""
    joined = torch.cat([weight.data for weight in weights])
    for weight, part in zip(weights, joined.split([len(w) for w in weights]), strict=True):
        weight.data = part
    return joined


def _for_any_size(function: Callable[..., Any], *axes: Sequence[int]) -> Callable[..., Any]:
    """Has a compiled function take any size along the `axes` of each of its first arguments."""

    def call(*args: Any) -> Any:
        # Detached, since the compiler would specialize on a view's base.
        args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
        for tensor, own in zip(args, axes, strict=False):
            torch._dynamo.maybe_mark_dynamic(tensor, list(own))
        return function(*args)

    return call
