"""Finds a model that robomill has trained, or will train first."""

from dataclasses import dataclass

from robomill.config.model import ModelConfig
from robomill.config.samples import SampleConfig


@dataclass(frozen=True)
class Earlier:
    name: str
    """As the config has it, with its key."""
    ids: list[str]
    """Its artifact, as an input."""
    model: ModelConfig
    samples: SampleConfig
