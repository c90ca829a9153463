"""Keys for feeding a world model its own frames."""

from dataclasses import field

from robomill.config.base import section


@section
class HorizonConfig:
    pass


@section
class DreamConfig:
    world: str | None = None
    """The world model: an experiment or an export. Without one there is no dream."""
    overrides: list[str] = field(default_factory=list)
    """For that experiment."""
