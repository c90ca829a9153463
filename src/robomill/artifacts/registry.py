"""Finds the steps. Each is a module in `robomill/steps/`, which is imported only when asked for."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from robomill.steps import Step

_DAG_ORDER = [
    *("fetch", "record", "stage", "frames", "descriptions", "captions", "filter", "init"),
    *("normalizer", "action_tokenizer", "text_embeddings", "codec", "latents", "preflight"),
    *("train", "match", "evaluate", "rollouts", "horizon", "dream", "export", "push", "report"),
    "comparison",
]
_MODULES = {path.stem for path in (Path(__file__).parents[1] / "steps").glob("[a-z]*.py")}
STEP_NAMES = (*_DAG_ORDER, *sorted(_MODULES.difference(_DAG_ORDER)))
"""All steps, in the order of the DAG. A step that `_DAG_ORDER` does not place comes last."""


@cache
def find_step(name: str) -> "Step":
    """Returns a step by its name: for `text_embeddings`, that module's `TextEmbeddingsStep`."""
    module = import_module(f"robomill.steps.{name}")
    return getattr(module, f"{name.title().replace('_', '')}Step")()
