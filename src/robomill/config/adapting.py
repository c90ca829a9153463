"""Keys for which weights learn, and how fast. Patterns name a weight, or a module around it."""

from dataclasses import field
from typing import Annotated

from pydantic import Field, PositiveFloat

from robomill.config.base import Name, section

HIGHEST_RANK = 4096


@section
class LoraConfig:
    rank: Annotated[int, Field(ge=1, le=HIGHEST_RANK)]
    alpha: PositiveFloat | None = None
    """An adapter counts alpha / rank times. By default once."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """Where linear layers get adapters. By default in the model's blocks."""
    full: list[Name] | None = None
    """What learns in full. By default all outside the blocks and targets but embedding tables."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


@section
class Adapting:
    """The keys of `train` that a model without weights suffices to check."""

    freeze: list[Name] = field(default_factory=list)
    lr_scales: dict[Name, PositiveFloat] = field(default_factory=dict)
    """Factors of `train.lr`. Those of all patterns that name a weight multiply."""
    lora: LoraConfig | None = None
