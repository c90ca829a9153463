"""All that a reader, a model, a simulator's adapter or a judge of your own imports of robomill.

Each name is imported on first use, so a module that takes none of the last group loads no torch.
docs/extending.md shows how they are used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_HOMES = {
    "errors": ["ConfigError", "EpisodeError", "SourceError"],
    "sources.reader": ["SHARED", "Entry", "Listing", "Part", "Reader"],
    "sources.episode": ["Episode", "Finding", "Frames"],
    "sources.video": ["index_video"],
    "simulation.environment": ["Environment", "Outcome", "View"],
    "simulation.judge": ["Judge", "Judgement"],
    "config.base": ["section"],
    "config.model": ["ModelConfig", "Needs"],
    # With torch.
    "models.model": ["Model", "Origin", "Published", "Question", "Role"],
    "models.diffusion.draws": ["normal", "uniform"],
}
__all__ = [
    "SHARED",
    "ConfigError",
    "Entry",
    "Environment",
    "Episode",
    "EpisodeError",
    "Finding",
    "Frames",
    "Judge",
    "Judgement",
    "Listing",
    "Model",
    "ModelConfig",
    "Needs",
    "Origin",
    "Outcome",
    "Part",
    "Published",
    "Question",
    "Reader",
    "Role",
    "SourceError",
    "View",
    "index_video",
    "normal",
    "section",
    "uniform",
]

if TYPE_CHECKING:
    from robomill.config.base import section
    from robomill.config.model import ModelConfig, Needs
    from robomill.errors import ConfigError, EpisodeError, SourceError
    from robomill.models.diffusion.draws import normal, uniform
    from robomill.models.model import Model, Origin, Published, Question, Role
    from robomill.simulation.environment import Environment, Outcome, View
    from robomill.simulation.judge import Judge, Judgement
    from robomill.sources.episode import Episode, Finding, Frames
    from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader
    from robomill.sources.video import index_video


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"robomill.{home}"), name)
    raise AttributeError(f"module 'robomill.plugins' has no attribute {name!r}")
