"""Implements `robomill.load`, which opens an export: a folder with a model and all it needs.

Every name of `LoadedModel` without an underscore is public API, and will not be removed.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from safetensors.torch import save_file

from robomill.artifacts.integrity import model_id, verify_checksums, write_checksums
from robomill.artifacts.manifest import MANIFEST, RECEIPT
from robomill.artifacts.results import Results
from robomill.checkpoint.format import inference_weights
from robomill.config.base import plain
from robomill.config.data import MAIN
from robomill.config.experiment import DEFAULT_RESULTS
from robomill.config.export import (
    NEGATIVE,
    PROMPTS,
    SET_PROMPTS,
    SETTINGS,
    TOKENIZER,
    WEIGHTS,
    ExportSettings,
    LimitStatistics,
    TrialFormat,
)
from robomill.config.model import BLUEPRINT, CODEC
from robomill.inference.continuation import UnderWay
from robomill.inference.model_lookup import StoredModel, find_model
from robomill.inference.pipeline import folder_pipeline
from robomill.inference.predictor import EpisodeMemory, Predictor
from robomill.inference.prompts import EmbeddedPrompts, NewPrompts, Prompts
from robomill.launch.device import best_device
from robomill.utils.errors import RobomillError, raise_if_machine_fault, suggest
from robomill.utils.files import read_json, write_json
from robomill.utils.history import History
from robomill.utils.numbers import as_numbers

PLACE_KEYS = {"_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file"}
"""The config keys in which diffusers and transformers record local paths."""


class LoadedModel:
    """A trained model that takes observations and predicts in the dataset's keys and units."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.reset()

    def reset(self) -> None:
        """Starts a new episode: forgets the observed steps, and whatever the policy remembers."""
        self._memory = EpisodeMemory()
        self._history = {
            name: History[Any](entry.offsets)
            for key, entry in self._predictor.processor.inputs.items()
            for name in (key, *self._predictor.processor.samples.joined.get(key, []))
            if entry.offsets
        }

    def observe(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Records one step, and returns it with the earlier steps that the policy reads.

        Call it at every step of the robot, with one image for each camera and one row of the
        state, and pass the result to `predict`. A policy without history gets the step as it is.
        """
        stacked = dict(observation)
        for key in self._history.keys() & observation.keys():
            history = self._history[key]
            history.add(np.array(observation[key], ndmin=1))  # a copy: drivers reuse their buffers
            stacked[key] = np.stack([history[offset] for offset in history.offsets])
        return stacked

    def predict(
        self,
        observation: Mapping[str, Any],
        *,
        seed: int = 0,
        under_way: ArrayLike | None = None,
        delay: int = 0,
    ) -> dict[str, Any]:
        """Returns the predicted actions, and frames by camera (T x H x W x 3, at training size).

        `observation` holds each camera's conditioning frames (uint8 RGB, T x H x W x 3), the action
        column (steps x channels, in the robot's units) if the model is conditioned on actions, the
        first row of the state column if actions are relative, and `task`: any text. docs/exports.md
        lists the other streams.

        Images may have any size in the recordings' aspect ratio, or be padded to another. The task
        may be left out if training had only one. Invalid input raises RobomillError. If pi0.5 acts
        on a `subtask` and the observation has none, it generates one. The result includes it.

        If the robot moves on during the call, give the rest of the last chunk as `under_way`, and
        as `delay` how many of those actions it will execute meanwhile. The new chunk repeats that
        many and then continues them. Row 0 of both is for the step of the observation.
        """
        if under_way is None and delay:
            raise RobomillError(f"delay={delay} needs under_way: the actions that run meanwhile.")
        running = None if under_way is None else UnderWay(as_numbers("under_way", under_way), delay)
        return self._predictor.predict(
            observation, seed=seed, memory=self._memory, under_way=running
        )

    def predict_many(
        self, observations: Sequence[Mapping[str, Any]], seeds: Sequence[int]
    ) -> list[dict[str, Any]]:
        """Predicts for all observations in one batch. Each counts as the start of an episode.

        Results match those of `predict` after `reset`, up to rounding.
        """
        return self._predictor.predict_many(observations, seeds)

    def write(self, observation: Mapping[str, Any], branch: str) -> str:
        """Generates the target text, such as an answer, of a branch of `language.recipe`.

        Besides the images and the state, `observation` needs a text for each slot before the
        target.
        """
        return self._predictor.write(observation, branch)


def load(
    export: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str | None = None,
    dataset: str = MAIN,
    text_encoder: str | os.PathLike[str] | None = None,
    strict: bool = True,
    results: str | os.PathLike[str] = DEFAULT_RESULTS,
    compile: bool = False,
) -> LoadedModel:
    """Loads the model in an export folder, or in a Hub repository (owner/name) at `revision`.

    It also takes a checkpoint's folder, and a run in `results` by its id, tag or experiment.
    The model runs on a GPU if there is one, unless `device` names another device.
    After training on a mixture, `dataset` names the source whose keys and units to use.
    A new prompt needs the text encoder of training. `text_encoder` names a folder that holds it.
    With `strict=False`, images and values that are unlike the recordings are not refused.
    With `compile`, the first prediction compiles a world model or pi0.5, and later ones are faster.
    """
    model = open_export(
        export,
        revision=revision,
        device=device,
        dataset=dataset,
        text_encoder=text_encoder,
        strict=strict,
        results=results,
    )
    if compile:
        model.pipeline.compile()
    return LoadedModel(model)


def write_export(
    out: Path, checkpoint: Path, settings: ExportSettings, folders: Mapping[str, Path]
) -> None:
    """Writes a checkpoint's inference weights, blueprint, settings and checksums to `out`.

    `folders` maps any of CODEC, PROMPTS, NEGATIVE, SET_PROMPTS and TOKENIZER to a folder to copy.
    """
    save_file(inference_weights(checkpoint), out / WEIGHTS)
    shutil.copyfile(checkpoint / BLUEPRINT, out / BLUEPRINT)
    write_json(out / SETTINGS, plain(settings, for_spec=True))
    for name, folder in folders.items():
        copy_placeless(folder, out / name)
    write_checksums(out)


def copy_placeless(artifact: Path, out: Path) -> None:
    """Copies an artifact without the files and config keys that name local machines and paths."""
    shutil.copytree(artifact, out, ignore=shutil.ignore_patterns(MANIFEST, RECEIPT))
    for path in out.glob("*config.json"):
        if (config := read_json(path)).keys() & PLACE_KEYS:
            write_json(path, {key: config[key] for key in config if key not in PLACE_KEYS})


class ExportedModel(Predictor):
    """A `Predictor` built from an export or a checkpoint, after its checksums are verified."""

    def __init__(
        self,
        model: StoredModel,
        device: torch.device,
        source: str,
        text_encoder: Path | None,
        *,
        strict: bool = True,
    ) -> None:
        self.settings = settings = model.settings
        folder, blueprint = model.folder, model.blueprint
        self.id = model_id(folder)
        if not model.train:  # a checkpoint's tensors are verified as they are read
            verify_checksums(folder)
        if source not in (sources := [MAIN, *blueprint.samples.others]):
            raise RobomillError(f"{folder} knows no dataset {source!r}. {suggest(source, sources)}")
        self.fps = settings.fps.get(source)
        self._stored, self._source = model, source
        if text_encoder and not settings.text:
            raise RobomillError(f"text_encoder={text_encoder}: {folder} uses none. Leave it out.")
        prompts: Prompts | None = None
        tokenizer = model.part(TOKENIZER) if blueprint.samples.language else None
        if blueprint.text_channels:
            text, cached = settings.text, model.part(PROMPTS)
            new = NewPrompts(text, cached, text_encoder, device) if text else None
            prompts = EmbeddedPrompts(settings.captions, cached, model.parts.get(SET_PROMPTS), new)
        elif tokenizer:
            prompts = Prompts(settings.captions, settings.prompts)
        codec = None if blueprint.samples.clip.codec.kind == "pixels" else model.part(CODEC)
        negative = model.part(NEGATIVE) if settings.has_negative else None
        pipeline = folder_pipeline(folder, codec, device, settings.precision)(
            settings.sampling, negative=negative, tokenizer=tokenizer, replays=True
        )
        recordings = settings.recordings.get(source)
        super().__init__(pipeline, prompts, source, recordings, settings.tasks, strict=strict)

    def limit_statistics(self) -> LimitStatistics | None:
        """Returns the export's statistics for the limits, or measures those of a checkpoint."""
        model, found = self._stored, self.settings.limits
        if not found and model.rows and model.train:
            from robomill.inference.recordings import measure_limits  # late, as it needs pyarrow

            found = measure_limits(*model.rows, model.blueprint, model.train.augment.mirror)
        return found.get(self._source)

    @property
    def trial_format(self) -> TrialFormat:
        """Tells a `Recorder` the names and the rate of this policy's training data."""
        only_task = self.settings.tasks.only if self.settings.tasks else self.settings.unread_task
        return TrialFormat.of(self.processor.samples, self.id, self.fps, only_task)


def open_export(
    export: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str | None = None,
    dataset: str = MAIN,
    text_encoder: str | os.PathLike[str] | None = None,
    strict: bool = True,
    results: str | os.PathLike[str] = DEFAULT_RESULTS,
) -> ExportedModel:
    """Works like `robomill.load`, but returns the internal model that commands and steps use."""
    copy = None if text_encoder is None else Path(text_encoder).expanduser().absolute()
    if copy and not copy.is_dir():
        raise RobomillError(f"text_encoder={text_encoder} is no folder.")
    place = _working_device(device) if device else best_device()
    model = find_model(export, Results(Path(results).expanduser()), revision)
    try:
        return ExportedModel(model, place, dataset, copy, strict=strict)
    except (OSError, ValueError, SafetensorError) as error:
        raise_if_machine_fault(model.folder)
        raise RobomillError(f"{model.folder} is incomplete or damaged: {error}") from error


def _working_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # varies with the device type
        cause = str(error).partition("\n")[0]
        raise RobomillError(f"device={name}: {cause}. Name cpu, or a GPU as cuda:0.") from None
    return torch.device(name)
