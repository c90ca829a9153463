"""From raw robot recordings to a trained, evaluated video world model.

`open_dataset`, `load`, `SNAKEFILE` and `robomill.plugins` are the interface. All else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robomill.errors import RobomillError

if TYPE_CHECKING:
    from robomill.inference.public import load
    from robomill.plan.compose import SNAKEFILE
    from robomill.sources.dataset import open_dataset

__all__ = ["SNAKEFILE", "RobomillError", "load", "open_dataset"]

# Imported on first use, since every job imports this package and few need torch or a reader.
_HOMES = {
    "SNAKEFILE": "robomill.plan.compose",
    "load": "robomill.inference.public",
    "open_dataset": "robomill.sources.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robomill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
