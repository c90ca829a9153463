"""A model that takes raw observations, under the dataset's own keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from robomill.artifacts.job import Job
from robomill.config.captions import PromptConfig
from robomill.inference.observations import Observation, Sample, Translator
from robomill.scoring.generator import Generator
from robomill.store.prompts import Embeddings
from robomill.transforms.prompts import prompt_for


class Prompts:
    """The embedding for each task that a model can be given."""

    def __init__(self, config: PromptConfig, dataset: Path, of_sets: Path | None = None) -> None:
        self._config = config
        self._dataset = Embeddings(dataset)
        self._of_sets = Embeddings(of_sets) if of_sets else None

    @property
    def tasks(self) -> list[str]:
        """The dataset's texts, without the template."""
        before, _, after = self._config.template.partition("{task}")
        prompts = [p for p in self._dataset.tokens if p not in ("", self._config.default)]
        return [prompt.removeprefix(before).removesuffix(after) for prompt in prompts]

    def __getitem__(self, task: str) -> NDArray[np.float16]:
        if self._of_sets and task in self._of_sets.tokens:
            return self._of_sets[task]
        return self._dataset[prompt_for(task, self._config)]


def open_prompts(job: Job) -> Prompts | None:
    if not job.has("text_embeddings"):
        return None
    return Prompts(job.config("captions", PromptConfig), job.input("text_embeddings"))


class Predictor:
    def __init__(self, generator: Generator, prompts: Prompts | None) -> None:
        self.generator = generator
        self.prompts = prompts
        self._translator = Translator(generator)

    def predict(self, observation: Observation, *, seed: int = 0) -> dict[str, NDArray[Any]]:
        """What the model generates: frames by camera (T x H x W x 3, at training size), actions.

        `observation` holds each camera's given frames (uint8, T x H x W x 3, of any size), the
        action column (steps x channels, in the robot's units) where actions are given, the first
        row of the state column if they are relative, and `task`: one of the dataset's texts, or
        none. docs/models.md has the other streams.
        """
        return self.predict_many([observation], [seed])[0]

    def predict_many(
        self, observations: Sequence[Observation], seeds: Sequence[int]
    ) -> list[Sample]:
        """In one batch. Up to rounding, each answer is that of `predict`."""
        samples = [
            {"seed": np.array(seed)} | self._translator.sample(observation)
            for observation, seed in zip(observations, seeds, strict=True)
        ]
        batch = {key: torch.from_numpy(np.stack([s[key] for s in samples])) for key in samples[0]}
        if self.prompts:
            batch["text"] = self._text(self.prompts, [o.get("task", "") for o in observations])
        generated = {key: values.cpu().numpy() for key, values in self.generator(batch).items()}
        return [
            self._translator.answer({key: values[at] for key, values in generated.items()}, seen)
            for at, seen in enumerate(observations)
        ]

    def _text(self, prompts: Prompts, tasks: list[str]) -> torch.Tensor:
        """Each distinct task is read, and sent to the device, once."""
        places = {task: place for place, task in enumerate(dict.fromkeys(tasks))}
        distinct = torch.from_numpy(np.stack([prompts[task] for task in places]))
        return distinct.to(self.generator.device)[[places[task] for task in tasks]]
