"""An export: a folder that holds a trained model with all that it needs."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from robomill.artifacts.manifest import MANIFEST, RECEIPT
from robomill.config.base import parse, plain, section
from robomill.config.captions import PromptConfig
from robomill.config.model import BLUEPRINT
from robomill.config.sampling import SamplingConfig
from robomill.errors import RobomillError
from robomill.features.codecs import clip_codec
from robomill.features.device import best_device
from robomill.files import read_json, write_json
from robomill.inference.observations import Observation, Translator
from robomill.inference.trained import trained_model
from robomill.scoring.generator import Generator
from robomill.store.prompts import Embeddings
from robomill.training.checkpoint import CODEC, best_weights, map_file, read_blueprint
from robomill.transforms.prompts import prompt_for

SETTINGS = "export.json"
WEIGHTS = "model.safetensors"
PROMPTS = "prompts"
NEGATIVE = "negative_prompt"
SET_PROMPTS = "validation_prompts"


@section
class ExportSettings:
    format: Literal[1] = 1
    sampling: SamplingConfig
    captions: PromptConfig
    has_negative: bool
    precision: Literal["bf16", "fp32"]
    """That of training. It is used on a GPU."""


def write_export(
    out: Path, checkpoint: Path, settings: ExportSettings, folders: Mapping[str, Path]
) -> None:
    """`folders` are the CODEC, and the PROMPTS, NEGATIVE and SET_PROMPTS that there are."""
    save_file(best_weights(checkpoint), out / WEIGHTS)
    shutil.copyfile(checkpoint / BLUEPRINT, out / BLUEPRINT)
    write_json(out / SETTINGS, plain(settings))
    for name, folder in folders.items():
        shutil.copytree(folder, out / name, ignore=shutil.ignore_patterns(MANIFEST, RECEIPT))


class ExportedModel:
    """Takes raw observations under the dataset's own keys."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        if not (folder / SETTINGS).is_file():
            raise RobomillError(f"{folder} is no export: it has no {SETTINGS}.")
        self._settings = parse(ExportSettings, read_json(folder / SETTINGS))
        blueprint = read_blueprint(folder)
        self._embeddings = Embeddings(folder / PROMPTS) if blueprint.text_channels else None
        self._set_prompts = (
            Embeddings(folder / SET_PROMPTS) if (folder / SET_PROMPTS).exists() else None
        )
        self._generator = Generator(
            trained_model(blueprint, map_file(folder / WEIGHTS), folder / WEIGHTS, device),
            clip_codec(blueprint.samples.clip, folder / CODEC).to(device),
            self._settings.sampling,
            negative=folder / NEGATIVE if self._settings.has_negative else None,
            device=device,
            bf16=self._settings.precision == "bf16" and device.type == "cuda",
        )
        self._translator = Translator(self._generator)

    def predict(self, observation: Observation, *, seed: int = 0) -> dict[str, NDArray[Any]]:
        """What the model generates: frames by camera (T x H x W x 3, at training size), actions.

        `observation` holds each camera's given frames (uint8, T x H x W x 3, of any size), the
        action column (steps x channels, in the robot's units) where actions are given, the first
        row of the state column if they are relative, and `task`: one of the dataset's texts, or
        none. docs/models.md has the other streams.
        """
        sample = {"seed": np.array(seed)} | self._translator.sample(observation)
        task = observation.get("task", "")
        if self._set_prompts and task in self._set_prompts.tokens:
            sample["text"] = self._set_prompts[task]
        elif self._embeddings:
            sample["text"] = self._embeddings[prompt_for(task, self._settings.captions)]
        batch = {key: torch.from_numpy(values)[None] for key, values in sample.items()}
        generated = {key: values[0].cpu().numpy() for key, values in self._generator(batch).items()}
        return self._translator.answer(generated, observation)


def load(export: str | os.PathLike[str], *, device: str | None = None) -> ExportedModel:
    """The model in an export's folder: on a GPU if there is one, unless `device` names another."""
    return ExportedModel(Path(export), torch.device(device) if device else best_device())
