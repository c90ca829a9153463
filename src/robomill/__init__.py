"""From raw robot recordings to a trained, evaluated video world model.

The interface is `open_dataset`, `training_dataset`, `load`, `connect`, `control`, `SNAKEFILE` and
`robomill.plugins`. All else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robomill.utils.errors import RobomillError
from robomill.utils.log import silence_torchao

if TYPE_CHECKING:
    from robomill.config.compose import SNAKEFILE
    from robomill.data.source import open_dataset
    from robomill.inference.client import connect
    from robomill.inference.control import control
    from robomill.inference.export import load
    from robomill.pipeline.training_dataset import training_dataset

__all__ = [
    "SNAKEFILE",
    "RobomillError",
    "connect",
    "control",
    "load",
    "open_dataset",
    "training_dataset",
]

silence_torchao()  # here, so that it also holds in a user's program that loads a model

# Imported on first use, since every job imports this package and few need torch or a reader.
_HOMES = {
    "SNAKEFILE": "robomill.config.compose",
    "connect": "robomill.inference.client",
    "control": "robomill.inference.control",
    "load": "robomill.inference.export",
    "open_dataset": "robomill.data.source",
    "training_dataset": "robomill.pipeline.training_dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robomill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
