"""Reads the samples of one split into batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robomill.artifacts.job import Job
from robomill.config.model import Blueprint
from robomill.errors import RobomillError, SourceError
from robomill.loading.inputs import open_frames
from robomill.loading.order import Draw
from robomill.loading.windows import Windows
from robomill.store.latents import StoredLatents
from robomill.store.prompts import Captions, Embeddings
from robomill.store.selection import Split, episodes_of
from robomill.store.staged import Staged
from robomill.transforms.actions import ActionTransform, Values


class Samples:
    """A bad read raises: no sample is ever replaced by another."""

    def __init__(self, job: Job, blueprint: Blueprint, split: Split) -> None:
        clip, actions = blueprint.samples.clip, blueprint.samples.actions
        staged = Staged(job.inputs("stage"))
        episodes = episodes_of(job.input("filter"), split)
        self.windows = Windows(staged, episodes, clip.window)
        self._window = clip.window
        self._video = (
            StoredLatents(staged, job.inputs("latents"), clip.window)
            if job.has("latents")
            else open_frames(job, staged, clip)
        )
        self._transform = None
        if actions and blueprint.action_stats:
            self._transform = ActionTransform(actions, blueprint.action_stats)
            self._actions = staged.column(actions.column, episodes)
            self._states = staged.column(actions.state, episodes) if actions.state else None
        self.captions = Captions(job.inputs("captions")) if job.has("captions") else None
        self._embeddings = Embeddings(job.input("text_embeddings")) if self.captions else None

    def batch(self, draws: Sequence[Draw]) -> dict[str, Tensor]:
        """The keys are those of `robomill.models.model.Batch`, with `video` or `latents`."""
        try:
            return self._read(draws)
        except (RobomillError, OSError) as error:
            raise SourceError(str(error)) from None

    def _read(self, draws: Sequence[Draw]) -> dict[str, Tensor]:
        windows = [self.windows[draw.window] for draw in draws]
        batch = {"seed": np.array([draw.seed for draw in draws])}
        if isinstance(self._video, StoredLatents):
            batch["latents"] = np.stack([self._video.read(*window) for window in windows])
        else:
            clips = (self._video.read(e, self._window.frame_rows(start)) for e, start in windows)
            batch["video"] = np.stack(list(clips))
        if self._transform:
            batch["actions"] = np.stack(
                [self._transform(*self._raw_actions(*window)) for window in windows]
            )
        if self.captions and self._embeddings:
            prompts = [
                "" if draw.drops_text else self.captions.at(*window)
                for draw, window in zip(draws, windows, strict=True)
            ]
            embedded = {prompt: self._embeddings[prompt] for prompt in set(prompts)}
            batch["text"] = np.stack([embedded[prompt] for prompt in prompts])
        return {key: torch.from_numpy(values) for key, values in batch.items()}

    def _raw_actions(self, episode: int, start: int) -> tuple[Values, Values | None]:
        actions = self._actions[episode][start : start + self._window.action_steps]
        return actions, self._states[episode][start] if self._states else None
