"""An export: a folder that holds a trained model with all that it needs."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import save_file

from robomill.artifacts.manifest import MANIFEST, RECEIPT
from robomill.config.base import parse, plain, section
from robomill.config.captions import PromptConfig
from robomill.config.data import MAIN
from robomill.config.model import BLUEPRINT
from robomill.config.sampling import SamplingConfig
from robomill.errors import RobomillError, suggest
from robomill.features.device import best_device
from robomill.files import read_json, write_json
from robomill.inference.predictor import Predictor
from robomill.inference.prompts import EmbeddedPrompts, Prompts
from robomill.inference.trained import trained_generator
from robomill.training.checkpoint import CODEC, best_weights, map_file, read_blueprint

SETTINGS = "export.json"
WEIGHTS = "model.safetensors"
PROMPTS = "prompts"
NEGATIVE = "negative_prompt"
SET_PROMPTS = "validation_prompts"
TOKENIZER = "tokenizer"


@section
class ExportSettings:
    format: Literal[1] = 1
    sampling: SamplingConfig
    captions: PromptConfig
    has_negative: bool
    fps: float | None
    """Rows of the dataset in a second."""
    precision: Literal["bf16", "fp32"]
    """That of training. It is used on a GPU."""
    prompts: list[str] = field(default_factory=list)
    """The dataset's, where the model reads tokens."""


def write_export(
    out: Path, checkpoint: Path, settings: ExportSettings, folders: Mapping[str, Path]
) -> None:
    """`folders` are those that there are of CODEC, PROMPTS, NEGATIVE, SET_PROMPTS and TOKENIZER."""
    save_file(best_weights(checkpoint), out / WEIGHTS)
    shutil.copyfile(checkpoint / BLUEPRINT, out / BLUEPRINT)
    write_json(out / SETTINGS, plain(settings))
    for name, folder in folders.items():
        shutil.copytree(folder, out / name, ignore=shutil.ignore_patterns(MANIFEST, RECEIPT))


class ExportedModel(Predictor):
    def __init__(self, folder: Path, device: torch.device, source: str) -> None:
        if not (folder / SETTINGS).is_file():
            raise RobomillError(f"{folder} is no export: it has no {SETTINGS}.")
        settings = parse(ExportSettings, read_json(folder / SETTINGS))
        blueprint = read_blueprint(folder)
        if source not in (sources := [MAIN, *blueprint.samples.others]):
            raise RobomillError(f"{folder} knows no dataset {source!r}. {suggest(source, sources)}")
        prompts: Prompts | None = None
        tokenizer = folder / TOKENIZER if blueprint.samples.language else None
        if blueprint.text_channels:
            of_sets = folder / SET_PROMPTS if (folder / SET_PROMPTS).exists() else None
            prompts = EmbeddedPrompts(settings.captions, folder / PROMPTS, of_sets)
        elif tokenizer:
            prompts = Prompts(settings.captions, settings.prompts)
        weights, negative = folder / WEIGHTS, folder / NEGATIVE if settings.has_negative else None
        generator = trained_generator(
            blueprint, map_file(weights), weights, folder / CODEC, device, settings.precision
        )(settings.sampling, negative=negative, tokenizer=tokenizer, replays=True)
        super().__init__(generator, prompts, source)


def load(
    export: str | os.PathLike[str], *, device: str | None = None, dataset: str = MAIN
) -> ExportedModel:
    """The model in an export's folder: on a GPU if there is one, unless `device` names another.

    After training on a mixture, `dataset` names the source whose keys and units it is to use.
    """
    return ExportedModel(Path(export), torch.device(device) if device else best_device(), dataset)
