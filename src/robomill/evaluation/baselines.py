"""Computes the baselines that a model should beat, and the bounds that it cannot."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

from robomill.inference.pipeline import InferencePipeline
from robomill.models.base import Batch
from robomill.models.encoders.codec import PICTURES

T = TypeVar("T")


def controls(pipeline: InferencePipeline, batch: Batch, other: Batch | None) -> dict[str, Batch]:
    """Returns the baselines' predictions. `other` has another clip in each row, if there is any.

    repeat_last       the last conditioning frame, which any still scene favors
    shuffled_actions  the same model and noise, with the other clip's actions
    other_clip        the other clip's actions or rays, where those are generated
    codec             the truth, encoded and decoded
    """
    guesses: dict[str, Batch] = {}
    roles = pipeline.roles
    pictures = {
        key: batch[key][:, :, : pipeline.frames].to(pipeline.device)
        for key in pipeline.generates
        if key in PICTURES
    }
    for key, truth in pictures.items():
        counts = roles[key].given.sum(1)
        if counts.all():
            last = truth[:, torch.arange(len(counts)), counts - 1]
            guesses["repeat_last"] = {key: last[:, :, None].expand_as(truth)}
    if other and "actions" in roles and roles["actions"].given:
        guesses["shuffled_actions"] = pipeline(batch | {"actions": other["actions"]})
    if other and (values := {k: other[k] for k in pipeline.generates if k not in PICTURES}):
        guesses["other_clip"] = values
    if pictures:
        guesses["codec"] = {key: pipeline.reconstructed(v) for key, v in pictures.items()}
    return guesses


def deranged(items: Sequence[T]) -> list[T]:
    """Returns a fixed permutation in which no item keeps its place, given at least two."""
    cycle = np.random.default_rng(0).permutation(len(items))
    partner = dict(zip(cycle.tolist(), np.roll(cycle, 1).tolist(), strict=True))
    return [items[partner[place]] for place in range(len(items))]
