"""Turns positions, timesteps, latents and embedded prompts into a transformer's inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BASE = 10_000.0


class Rotation(NamedTuple):
    """The tables of a rotary position embedding (RoPE)."""

    cos: Tensor
    """(tokens, 1, head size)"""
    sin: Tensor
    """Shaped like `cos`, and already has the sign that each channel's partner gets."""
    pairs_neighbours: bool
    """Whether adjacent channels pair up, as in Wan. Cosmos and Gemma pair one from each half."""

    @classmethod
    def by(cls, angles: Tensor, *, pairs_neighbours: bool) -> "Rotation":
        """Builds the tables from angles of shape (tokens, 1, head size / 2)."""
        cos, sin, axis = angles.cos().float(), angles.sin().float(), -1 if pairs_neighbours else -2
        both = (torch.stack(pair, dim=axis).flatten(-2) for pair in [(cos, cos), (-sin, sin)])
        return cls(next(both), next(both), pairs_neighbours)

    def turn(self, heads: Tensor) -> Tensor:
        """Rotates queries or keys of shape (B, tokens, heads, head size)."""
        # Not a stack of the two rotated halves, which torch 2.11 compiles badly for a GPU.
        shape, axis = ((-1, 2), -1) if self.pairs_neighbours else ((2, -1), -2)
        return heads * self.cos + heads.unflatten(-1, shape).flip(axis).flatten(-2) * self.sin


def sinusoid(values: Tensor, channels: int) -> Tensor:
    """Embeds values (...) as sinusoids (..., channels), cosines first."""
    half = channels // 2
    rates = torch.exp(-math.log(BASE) * torch.arange(half, device=values.device) / half)
    angles = values.float()[..., None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def grid_positions(frames: range, height: int, width: int, device: torch.device) -> Tensor:
    """Returns the (frame, row, column) of each token of a clip, frame by frame: (tokens, 3)."""
    spans = ((frames.start, frames.stop), (0, height), (0, width))
    return torch.cartesian_prod(*(torch.arange(*span, device=device) for span in spans)).float()


def rotation_1d(positions: Tensor, head_size: int, *, pairs_neighbours: bool) -> Rotation:
    """Builds RoPE over all of a head's channels, for `positions` of shape (..., tokens)."""
    pairs = torch.arange(head_size // 2, dtype=torch.float64, device=positions.device)
    angles = positions[..., None, None] * BASE ** -(pairs / len(pairs))
    return Rotation.by(angles, pairs_neighbours=pairs_neighbours)


def rotation_3d(
    positions: Tensor, head_size: int, scales: Sequence[float], *, pairs_neighbours: bool
) -> Rotation:
    """Builds 3D RoPE: a third of each head encodes the row, a third the column, the rest time.

    An axis's scale divides its lowest frequency, and leaves its highest unchanged.
    """
    side, angles = head_size // 6, []
    for axis, pairs in enumerate([head_size // 2 - 2 * side, side, side]):
        base = BASE * scales[axis] ** (pairs / max(pairs - 1, 1))
        steps = torch.arange(pairs, dtype=torch.float64, device=positions.device)
        angles.append(positions[:, axis, None] * base ** -(steps / pairs))
    return Rotation.by(torch.cat(angles, dim=-1)[:, None], pairs_neighbours=pairs_neighbours)


def to_tokens(latents: Tensor, patch: int) -> Tensor:
    """Patchifies (B, V, C, T, H, W) to (B, V, tokens, patch * patch * C), frame by frame."""
    b, v, c, t, h, w = latents.shape
    cells = latents.reshape(b * v, c, t, h // patch, patch, w // patch, patch)
    return cells.permute(0, 2, 3, 5, 4, 6, 1).reshape(b, v, -1, patch * patch * c)


def from_tokens(tokens: Tensor, patch: int, height: int, width: int) -> Tensor:
    """Inverts `to_tokens`, for latents of `height` x `width`."""
    b, v, _, values = tokens.shape
    c = values // patch**2
    cells = tokens.reshape(b * v, -1, height // patch, width // patch, patch, patch, c)
    return cells.permute(0, 6, 1, 2, 4, 3, 5).reshape(b, v, c, -1, height, width)


class Text(NamedTuple):
    """A batch of prompt embeddings, for cross-attention."""

    tokens: Tensor
    """(B, L, channels)"""
    bias: Tensor | None = None
    """(B, 1, 1, L), added to the attention logits to weight the token that stands for padding."""


def without_zeros(text: Tensor, step: int) -> dict[str, Tensor]:
    """Trims `text` to a multiple of `step` tokens that holds every prompt and one zero token.

    Returns the batch entries `text` and `text_counts`, or nothing if no token can be cut.

    The published models attend to all of a prompt's 512 tokens, most of which are zeros. Equal
    tokens have the same key and value, so one can stand for all if it is weighted by their count.
    """
    samples, length, _ = text.shape
    if text.is_cpu:  # through NumPy, since torch is slow at float16 there
        is_used = torch.from_numpy(text.contiguous().view(torch.uint8).numpy().any((0, 2)))
    else:
        is_used = text.any((0, 2)).cpu()
    longest = int((is_used * torch.arange(1, length + 1)).max())
    kept = (longest // step + 1) * step
    if kept >= length:
        return {}
    counts = torch.ones(samples, kept, device=text.device)
    counts[:, -1] += length - kept
    return {"text": text[:, :kept], "text_counts": counts}


def text_of(batch: Mapping[str, Tensor]) -> Text | None:
    """Returns a batch's text, with the attention bias if it was trimmed, or None without text."""
    if "text_counts" not in batch:
        return Text(batch["text"]) if "text" in batch else None
    logs = batch["text_counts"].log()[:, None, None]
    # Softmax ignores the shift, after which bf16 holds the whole numbers and the rest precisely.
    return Text(batch["text"], logs - logs[..., -1:].round())
