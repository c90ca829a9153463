"""Opens the export that a command names."""

from pathlib import Path

import torch

from robomill.config.base import parse
from robomill.errors import RobomillError
from robomill.files import read_json
from robomill.inference.exported import SETTINGS, ExportSettings, load
from robomill.inference.predictor import Predictor


def open_export(export: str, device: str | None, dataset: str) -> tuple[Predictor, float | None]:
    """The model, and its dataset's rows in a second."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise RobomillError(f"--device {device}: {cause}. Name cpu, or a GPU as cuda:0.") from None
    model = load(export, device=device, dataset=dataset)
    return model, parse(ExportSettings, read_json(Path(export) / SETTINGS)).fps
