"""Scores a world model's forecasts, always beside controls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robomill.evaluation.metrics import Score
from robomill.inference.predictor import Predictor
from robomill.loading.batches import in_lots
from robomill.loading.order import Draw
from robomill.loading.samples import Samples


@dataclass(frozen=True)
class Forecast:
    """One clip. Videos are uint8 (V, T, H, W, 3)."""

    window: int
    given: Tensor
    truth: Tensor
    guesses: dict[str, Tensor]
    """By who made them: the `model`, and its controls."""


def forecast(
    predictor: Predictor, samples: Samples, draws: Sequence[Draw], given: int, batch_size: int
) -> Iterator[Forecast]:
    """The controls are `repeat_last`, which any still scene favours; `shuffled_actions`, the same
    model and noise with another clip's actions; and `codec`, the truth coded and decoded."""
    lots = zip(in_lots(draws, batch_size), in_lots(deranged(draws), batch_size), strict=True)
    for own, others in lots:
        batch = samples.batch(own)
        video = batch["video"].to(predictor.device)
        seen, truth = video[:, :, :given], video[:, :, given:]
        guesses = {
            "model": predictor.future(batch),
            "repeat_last": seen[:, :, -1:].expand_as(truth),
        }
        if "actions" in batch and len(draws) > 1:
            shuffled = batch | {"actions": samples.batch(others)["actions"]}
            guesses["shuffled_actions"] = predictor.future(shuffled)
        guesses["codec"] = predictor.codec.decode(predictor.codec.encode(video))[:, :, given:]
        for row, draw in enumerate(own):
            clips = {name: guess[row] for name, guess in guesses.items()}
            yield Forecast(draw.window, seen[row], truth[row], clips)


def deranged(draws: Sequence[Draw]) -> list[Draw]:
    """The same draws, with none in its own place."""
    cycle = np.random.default_rng(0).permutation(len(draws))
    partner = dict(zip(cycle.tolist(), np.roll(cycle, 1).tolist(), strict=True))
    return [draws[partner[place]] for place in range(len(draws))]


class Scoreboard:
    def __init__(self) -> None:
        self._scores: dict[str, Score] = defaultdict(Score)

    def add(self, clip: Forecast) -> None:
        for name, guess in clip.guesses.items():
            self._scores[name].add(guess, clip.truth)

    def figures(self) -> dict[str, Any]:
        return {
            "psnr": {name: score.psnr for name, score in self._scores.items()},
            "ssim": {name: score.ssim for name, score in self._scores.items()},
        }


def panels(clip: Forecast) -> dict[str, Tensor]:
    """Whole clips to show side by side, each beginning with the given frames."""
    shown = {"truth": clip.truth} | {
        name: clip.guesses[name] for name in ("model", "shuffled_actions") if name in clip.guesses
    }
    return {name: torch.cat([clip.given, future], dim=1).cpu() for name, future in shown.items()}
