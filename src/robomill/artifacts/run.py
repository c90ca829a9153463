"""The folder of a training run, which all of its targets share."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robomill.config.base import parse, section
from robomill.config.training import TrainLength
from robomill.errors import ConfigError, RobomillError, some
from robomill.files import read_json, timestamp, write_json

PROGRESS = "progress.json"
SPEC = "spec.json"
METRICS = "metrics.jsonl"
ORIGIN = "origin.json"
CHECKPOINTS = "checkpoints"
CHECKPOINT = "checkpoint"
"""A target's link to its checkpoint."""


@section
class Progress:
    """Where a checkpoint stands. Samples follow from the step, so this is the data position too."""

    format: Literal[1] = 1
    step: int
    steps_per_epoch: int
    parameters: int
    shards: int = 1
    scheduled: bool = True
    """False for the trial and for a save on being stopped, which the next checkpoint replaces."""


def damaged(path: Path, error: Exception) -> RobomillError:
    """The error for an unreadable file of a checkpoint, or of an export."""
    folder = path.parent.resolve()
    if folder.parent.name != CHECKPOINTS:
        return RobomillError(f"{path} cannot be read: {error}")
    links = folder.parents[1].glob(f"*/{CHECKPOINT}")
    targets = [link.parent for link in links if link.resolve() == folder]
    return RobomillError(
        f"{folder / path.name} cannot be read: {error}\nDelete {some([folder, *targets])}. "
        "The same command then trains on from the checkpoint before it."
    )


def read_progress(checkpoint: Path) -> Progress:
    try:
        return parse(Progress, read_json(checkpoint / PROGRESS))
    except (OSError, ValueError, ConfigError) as error:
        raise damaged(checkpoint / PROGRESS, error) from None


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def metrics(self) -> Path:
        return self.folder / METRICS

    @property
    def checkpoints(self) -> Path:
        return self.folder / CHECKPOINTS

    @property
    def videos(self) -> Path:
        return self.folder / "videos"

    @property
    def tensorboard(self) -> Path:
        return self.folder / "tensorboard"

    @property
    def attempts(self) -> Path:
        return self.folder / "attempts"

    @property
    def diagnostics(self) -> Path:
        return self.folder / "diagnostics"

    @property
    def origin(self) -> str | None:
        """When this training began. It tells a forced run from the one before, in S3 and W&B."""
        path = self.folder / ORIGIN
        return read_json(path)["origin"] if path.exists() else None

    def set_origin(self, origin: str | None = None) -> None:
        write_json(self.folder / ORIGIN, {"format": 1, "origin": origin or timestamp()})

    def target_steps(self, steps_per_epoch: int) -> list[int]:
        """Of all targets that a job has begun, finished or not."""
        matches = (re.fullmatch(r"(steps|epochs)-(\d+)", p.name) for p in self.folder.iterdir())
        names = (match.groups() for match in matches if match)
        return [int(count) * (steps_per_epoch if unit == "epochs" else 1) for unit, count in names]

    def metrics_until(self, step: int) -> str:
        """The lines of `metrics.jsonl` up to a step, without a last one that a kill tore."""
        lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        return "".join(line for line in whole if json.loads(line)["step"] <= step)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        """Checkpoints are renamed into place, so each one that shows is whole."""
        names = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def last_saved_step(self) -> int:
        """0 if there is no checkpoint."""
        return max(self.saved_steps(), default=0)

    def reached(self, train: TrainLength) -> int | None:
        """The step of the target's checkpoint, or None if the run has yet to get there."""
        saved = self.saved_steps()
        if not saved:
            return None
        target = train.last_step(read_progress(self.checkpoint(saved[-1])).steps_per_epoch)
        if target in saved:
            return target
        if target > saved[-1]:
            return None
        raise ConfigError(
            f"train.{train.target.replace('-', '=')}: {self.folder} is already at step "
            f"{saved[-1]} and has no checkpoint at step {target}. Ask for a kept one "
            f"({some(saved, 24)}) or a later step, or train anew with --forcerun train."
        )
