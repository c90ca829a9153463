"""Keys for keeping, dropping and splitting episodes."""

from dataclasses import field
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from robomill.config.attributes import Where
from robomill.config.base import Fraction, Name, section
from robomill.config.data import IdSet

USUAL_VAL_FRACTION = 0.1


@section
class FilterConfig:
    include: IdSet | str | None = None
    """Ids, or the path of a file of them. By default all."""
    exclude: IdSet | str = field(default_factory=list)
    """The same. It goes before `include`."""
    require: Annotated[list[Name], AfterValidator(lambda styles: sorted(set(styles)))] = field(
        default_factory=list
    )
    """Annotation styles, of each of which an episode must have an entry."""
    drop: Annotated[list[Name], AfterValidator(lambda codes: sorted(set(codes)))] = field(
        default_factory=lambda: ["black_video"]
    )
    """Codes of the warnings for which an episode is dropped, as it is for any error."""
    trim_idle: bool = False
    """Leave out the rows in which the robot rests, at an episode's start and end."""
    max_dropped: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of a source's episodes that may be lost to faults, findings and shortness."""
    min_frames: PositiveInt | None = None
    max_frames: PositiveInt | None = None
    where: Where = field(default_factory=dict)
    balance: Name | None = None
    """An attribute, for each of whose values equally many training episodes are kept."""


@section
class FilterRules(FilterConfig):
    """As a job gets them, with the files read."""

    include: IdSet | None = None
    exclude: IdSet = field(default_factory=list)


@section
class SplitConfig:
    val_fraction: Fraction | None = None
    """By default the source's own split if it has both sides, or else USUAL_VAL_FRACTION."""
    seed: NonNegativeInt = 0
