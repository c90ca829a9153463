"""Tells what lies within a window's episode from what pads it."""

import torch
from torch import Tensor

from robomill.config.samples import ClipConfig
from robomill.features.codec import PICTURES
from robomill.models.model import Batch

Within = dict[str, Tensor]
"""By stream, a mask over samples x frames, or steps. It is true of a sample's first ones."""


def within_episodes(batch: Batch, clip: ClipConfig) -> Within:
    window = clip.window
    frames = window.frame_step * torch.arange(window.frames)
    rows = dict.fromkeys(PICTURES, frames) | {
        "actions": torch.arange(window.action_steps),
        "rays": frames[:: clip.codec.time_stride],
    }
    lengths = batch.get("length", torch.full_like(batch["seed"], window.rows))
    return {key: own < lengths[:, None] for key, own in rows.items()}
