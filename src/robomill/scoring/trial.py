"""One validation set, put to a model."""

import torch

from robomill.artifacts.job import Job
from robomill.features.lpips import Lpips
from robomill.loading.order import Draw, fixed_draws
from robomill.loading.samples import Samples
from robomill.loading.windows import spread
from robomill.models.model import Batch
from robomill.scoring.board import Distance
from robomill.scoring.generator import Generator
from robomill.scoring.scenes import Scene, scene_of
from robomill.store.selection import Split, episodes_of


class Trial:
    def __init__(
        self, name: str, samples: Samples, generator: Generator, *, clips: int, videos: int
    ) -> None:
        self.name = name
        self.samples = samples
        self.generator = generator
        self.draws = fixed_draws(samples.windows.spread(clips))
        self.filmed = {self.draws[place] for place in spread(len(self.draws), videos)}

    def scene(self, draw: Draw, clips: dict[str, Batch], row: int) -> Scene:
        episode, start = self.samples.windows[draw.window]
        return scene_of(
            f"{self.name}-episode-{episode}-frame-{start}",
            self.samples.prompt(episode, start),
            self.generator.blueprint,
            self.generator.roles,
            clips,
            row,
        )


def scored_split(job: Job) -> Split:
    return "val" if episodes_of(job.input("filter"), "val") else "train"


def open_lpips(job: Job, device: torch.device | str = "cpu") -> Distance | None:
    return Lpips(job.input("lpips_trunk")).to(device) if job.has("lpips_trunk") else None
