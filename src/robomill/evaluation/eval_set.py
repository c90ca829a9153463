"""Runs a model on one validation set, and scores the subtasks that it writes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robomill.config.language import SUBTASK
from robomill.data.dataset import WindowDataset
from robomill.data.sampler import SampleIndex, fixed_draws
from robomill.data.windows import spread
from robomill.evaluation.episode_scores import EpisodeScores
from robomill.evaluation.lpips import Lpips
from robomill.evaluation.metrics import Distance
from robomill.evaluation.videos import Scene, scene_of
from robomill.inference.pipeline import InferencePipeline
from robomill.models.base import Batch

COUNTED_FRAMES = 10_000  # training frames sampled to find the most common subtasks


class SubtaskPrediction(NamedTuple):
    """The subtask that a model wrote for one window, beside the recorded one."""

    episode: int
    start: int
    task: str
    truth: str | None
    """None where the frame has no subtask. Then it does not count."""
    written: str

    @property
    def is_right(self) -> bool:
        """Returns whether the texts match exactly, apart from whitespace."""
        return self.truth is not None and self.truth.split() == self.written.split()


def subtask_figures(
    namings: Sequence[SubtaskPrediction],
    training: Iterable[tuple[str, str]],
    by_episode: EpisodeScores,
) -> dict[str, Any]:
    """Returns the accuracy of the model, and of always naming the task's most common subtask.

    `training` has the task and the subtask of some training frames. Each frame that counts is also
    added to `by_episode`.
    """
    scored = [naming for naming in namings if naming.truth is not None]
    if not scored:
        return {}
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    for task, subtask in training:
        counts[task][subtask] += 1
        counts[None][subtask] += 1
    guesses = {task: own.most_common(1)[0][0] for task, own in counts.items()}
    blind = [n._replace(written=guesses.get(n.task, guesses.get(None, ""))) for n in scored]
    accuracy = {}
    for maker, own in [("model", scored), ("commonest_subtask", blind)]:
        accuracy[maker] = sum(naming.is_right for naming in own) / len(own)
        for naming in own:
            by_episode.add(naming.episode, "subtask_accuracy", maker, naming.is_right)
    return {"subtask_frames": len(scored), "subtask_accuracy": accuracy}


def some_subtasks(samples: WindowDataset) -> Iterator[tuple[str, str]]:
    """Yields (task, subtask) for evenly spread windows that have a subtask."""
    assert samples.language
    for window in map(samples.windows.__getitem__, samples.windows.spread(COUNTED_FRAMES)):
        if subtask := samples.language.subtask(*window):
            yield samples.prompt(*window) or "", subtask


class Prediction(NamedTuple):
    """What a model generated for one batch."""

    streams: Batch
    namings: list[SubtaskPrediction]
    """One for each sample, if the model writes subtasks."""


class EvalSet:
    """The fixed clips of one validation set, and the pipeline that generates from them."""

    def __init__(
        self,
        name: str,
        samples: WindowDataset,
        pipeline: InferencePipeline,
        *,
        clips: int,
        videos: int,
        covers_all: bool = False,
    ) -> None:
        """Chooses the clips. `covers_all` adds one for each episode that would have none."""
        self.name = name
        self.samples = samples
        self.pipeline = pipeline
        windows = samples.windows
        self.draws = fixed_draws(windows.covering(clips) if covers_all else windows.spread(clips))
        self.filmed = {self.draws[place] for place in spread(len(self.draws), videos)}

    @property
    def episodes(self) -> set[int]:
        """The episodes that the clips come from."""
        return {self.samples.windows[draw.window][0] for draw in self.draws}

    def ask(self, draws: Sequence[SampleIndex], batch: Batch) -> Prediction:
        """Runs the model on a batch. If it writes subtasks, it acts on those, as on a robot."""
        samples, pipeline = self.samples, self.pipeline
        if not samples.language:
            return Prediction(pipeline(batch), [])
        windows = [samples.windows[draw.window] for draw in draws]
        tasks = [{"task": samples.prompt(*window) or ""} for window in windows]
        cues = pipeline.with_subtasks(batch, tasks)
        namings = [
            SubtaskPrediction(
                *window,
                prompt_fields["task"],
                samples.language.subtask(*window),
                prompt_fields[SUBTASK],
            )
            for window, prompt_fields in zip(windows, cues, strict=True)
            if SUBTASK in prompt_fields
        ]
        return Prediction(pipeline(batch, cues), namings)

    def scene(
        self,
        draw: SampleIndex,
        clips: dict[str, Batch],
        row: int,
        namings: Sequence[SubtaskPrediction] = (),
    ) -> Scene:
        """Returns what a video of one row shows. `clips` are batches by method."""
        episode, start = self.samples.windows[draw.window]
        scene = scene_of(
            f"{self.name}-episode-{episode}-frame-{start}",
            self.samples.prompt(episode, start),
            self.pipeline.blueprint.of(self.samples.source_of[episode]),
            self.pipeline.roles,
            clips,
            row,
        )
        if not self.samples.language:
            return scene
        words = {"episode": episode, "start": start, "task": scene.prompt}
        return replace(scene, words=words | (namings[row]._asdict() if namings else {}))


def open_lpips(trunk: Path | None, device: torch.device | str = "cpu") -> Distance | None:
    """Loads LPIPS, or returns None if there is no trunk for it."""
    return Lpips(trunk).to(device) if trunk else None
