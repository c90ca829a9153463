"""Keys for which weights learn, and how fast. Patterns name a weight, or a module around it."""

from dataclasses import field
from typing import Annotated

from pydantic import Field, PositiveFloat

from robomill.config.base import Name, section

HIGHEST_RANK = 4096


@section
class LoraConfig:
    rank: Annotated[int, Field(ge=1, le=HIGHEST_RANK)]
    """Of each adapter."""
    alpha: PositiveFloat | None = None
    """A weight becomes W + alpha / rank * up @ down. By default the rank."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """Patterns for where linear layers get adapters. By default the model's blocks."""
    full: list[Name] | None = None
    """Patterns for what learns in full, and gets no adapter. By default all outside the blocks and
    targets but embedding tables."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


@section
class Adapting:
    """The keys of `train` that a model without weights suffices to check."""

    freeze: list[Name] = field(default_factory=list)
    """Patterns for weights that keep their bits, and get no adapter."""
    lr_scales: dict[Name, PositiveFloat] = field(default_factory=dict)
    """Factors of `train.lr`, by pattern. All that name a weight multiply, as does the model's own,
    and hold for its adapter too."""
    lora: LoraConfig | None = None
    """Giving it a rank turns LoRA on."""
