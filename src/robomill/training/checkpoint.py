"""Checkpoints: whole or invisible, free of pickles, and usable without the data's caches."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from robomill.artifacts.job import Job
from robomill.artifacts.run import PROGRESS, Progress, damaged
from robomill.artifacts.spec import Spec
from robomill.config.base import parse, plain
from robomill.config.model import Blueprint
from robomill.config.samples import CodecShape
from robomill.errors import ConfigError
from robomill.features.codec import Codec
from robomill.features.linear_codec import LinearCodec
from robomill.files import fresh_draft, publish, read_json, write_json
from robomill.models.model import Model, load_strictly
from robomill.training.ema import Ema

BLUEPRINT = "blueprint.json"
WEIGHTS = "model.safetensors"
EMA_WEIGHTS = "ema.safetensors"
OPTIMIZER = "optimizer.safetensors"
CODEC = "codec"


@dataclass(frozen=True)
class TrainingState:
    model: Model
    ema: Ema | None
    optimizer: torch.optim.Optimizer
    codec: Codec | None

    def save(self, folder: Path, progress: Progress, spec: Spec) -> None:
        draft = fresh_draft(folder)
        save_file(self.model.state_dict(), draft / WEIGHTS)
        if self.ema:
            save_file(self.ema.model.state_dict(), draft / EMA_WEIGHTS)
        moments = {
            f"{name}/{key}": value
            for name, weight in self.model.named_parameters()
            for key, value in self.optimizer.state[weight].items()
        }
        save_file(moments, draft / OPTIMIZER)
        # The weights mean nothing beside another fit, and the cache may be deleted and refitted.
        if isinstance(self.codec, LinearCodec):
            (draft / CODEC).mkdir()
            self.codec.save(draft / CODEC)
        write_json(draft / BLUEPRINT, plain(self.model.blueprint))
        write_json(draft / "spec.json", plain(spec))
        write_json(draft / PROGRESS, plain(progress))
        publish(draft, folder)

    def load(self, folder: Path) -> None:
        load_weights(self.model, folder / WEIGHTS)
        if self.ema:
            load_weights(self.ema.model, folder / EMA_WEIGHTS)
        moments: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for path, value in _read_tensors(folder / OPTIMIZER).items():
            name, key = path.split("/")
            moments[name][key] = value
        state = self.optimizer.state_dict()
        for group in state["param_groups"]:
            for number, name in zip(group["params"], group["param_names"], strict=True):
                state["state"][number] = moments[name]
        self.optimizer.load_state_dict(state)


def read_blueprint(folder: Path) -> Blueprint:
    try:
        return parse(Blueprint, read_json(folder / BLUEPRINT))
    except (OSError, ValueError, ConfigError) as error:
        raise damaged(folder / BLUEPRINT, error) from None


def codec_folder(job: Job, shape: CodecShape, checkpoint: Path) -> Path:
    """A fitted codec comes with the checkpoint; a published one is an input of the job."""
    return checkpoint / CODEC if shape.kind == "linear" else job.input("codec")


def best_weights(folder: Path) -> Path:
    """The averaged weights of a checkpoint, or the live ones where the run kept no average."""
    has_ema = read_json(folder / "spec.json")["config"]["train"]["ema"] is not None
    return folder / (EMA_WEIGHTS if has_ema else WEIGHTS)


def load_weights(model: Model, path: Path) -> None:
    load_strictly(model, _read_tensors(path), path)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from None
