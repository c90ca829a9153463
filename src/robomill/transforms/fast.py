"""FAST: a chunk's cosine coefficients, rounded, spelt as characters and byte-pair encoded."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from robomill.config.language import ActionCodes
from robomill.errors import RobomillError, some
from robomill.transforms.actions import Values

Chunks = NDArray[np.floating[Any]]
"""Chunks x steps x channels, normalised."""
# No coefficient is spelt in this range. UTF-8 lacks its surrogates, and its U+FFFD is what the
# decoder makes of broken bytes.
_GAP = range(0xD800, 0x10000)
_BROKEN = "\ufffd"
_FIT_ONE = "Set language.fast.published=null to fit a tokenizer that can."


class Fast:
    """Takes one chunk at a time: the library's batch calls use threads, which a fork lacks."""

    def __init__(self, codes: ActionCodes) -> None:
        self.codes = codes
        self._pairs = Tokenizer.from_str(codes.merges)
        self._known = frozenset(self._pairs.get_vocab().values())

    def encode(self, chunks: Chunks) -> list[list[int]]:
        return [self._pair(_spell(chunk, self.codes.scale, self.codes.lowest)) for chunk in chunks]

    def decode(self, codes: Sequence[Sequence[int]], steps: int, channels: int) -> Values:
        """The inverse of `encode`, but for the rounding."""
        rounded = np.array([self._coefficients(own, steps, channels) for own in codes])
        return _cosines(steps).T @ rounded.reshape(-1, steps, channels) / self.codes.scale

    def _pair(self, text: str) -> list[int]:
        codes = self._pairs.encode(text).ids
        if self._pairs.decode(codes) != text:  # it leaves out bytes that it does not know
            raise RobomillError(
                "The FAST tokenizer's alphabet cannot spell all coefficients of a chunk. "
                + _FIT_ONE
            )
        return codes

    def _coefficients(self, codes: Sequence[int], steps: int, channels: int) -> NDArray[np.int64]:
        if unknown := sorted(set(codes) - self._known):
            raise RobomillError(f"The FAST tokenizer has no code {some(unknown)}.")
        text = self._pairs.decode(list(codes))
        if _BROKEN in text:
            raise RobomillError(f"The FAST codes {some(codes)} break off within a coefficient.")
        if len(text) != steps * channels:
            raise RobomillError(
                f"The FAST codes {some(codes)} hold {len(text)} coefficients, but {steps} steps of "
                f"{channels} channels need {steps * channels}."
            )
        points = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)
        numbers = points - len(_GAP) * (points >= _GAP.stop)
        if self.codes.lowest is None:
            return np.where(numbers % 2, -(numbers + 1) // 2, numbers // 2)
        return numbers + self.codes.lowest


def fit_codes(chunks: Chunks, *, scale: float, vocabulary: int) -> ActionCodes:
    """The alphabet is all 256 bytes, so it also spells coefficients that `chunks` do not have."""
    pairs = Tokenizer(models.BPE())
    # The default pattern would keep merges apart wherever "letters" meet "digits".
    pairs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pairs.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pairs.train_from_iterator([_spell(chunk, scale, None) for chunk in chunks], trainer)
    return ActionCodes(
        scale=scale, lowest=None, vocabulary=pairs.get_vocab_size(), merges=pairs.to_str()
    )


def _spell(chunk: Chunks, scale: float, lowest: int | None) -> str:
    """A character for each coefficient: all channels of the lowest frequency come first."""
    rounded = np.rint(_cosines(len(chunk)) @ chunk * scale).ravel()
    if lowest is None:
        numbers = 2 * np.abs(rounded) - (rounded < 0)
    elif (numbers := rounded - lowest).min() < 0:
        raise RobomillError(
            f"A chunk has the coefficient {rounded.min():.0f}, and the FAST tokenizer cannot spell "
            f"any below {lowest}. {_FIT_ONE}"
        )
    points = numbers + len(_GAP) * (numbers >= _GAP.start)
    if not points.max() <= sys.maxunicode:
        raise RobomillError(
            f"A chunk's normalised actions reach {np.abs(chunk).max():g}, which FAST cannot spell "
            f"at language.fast.scale={scale:g}. Lower that, or drop the episode by filter.exclude."
        )
    return points.astype("<u4").tobytes().decode("utf-32-le")


@cache
def _cosines(steps: int) -> Values:
    """Frequencies x steps: the orthonormal DCT-II."""
    waves = np.cos(np.outer(np.arange(steps), np.arange(steps) + 0.5) * np.pi / steps)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)
