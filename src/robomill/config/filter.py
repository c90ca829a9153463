"""Keys for keeping, dropping and splitting episodes."""

from dataclasses import field
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from robomill.config.base import Fraction, Name, added, derived, section, unhashed
from robomill.config.data import IdSet, Where

USUAL_VAL_FRACTION = 0.1
TrimsPadding = Annotated[bool, derived("where padding begins (window.pad, filter.trim_idle)")]
"""False in released ids, for which windows read on past a trimmed end."""
RepeatedRow = Annotated[bool, derived("whether a last action that was filled in is left out")]


@section
class FilterConfig:
    """Configures which episodes are kept, and how they are trimmed."""

    include: IdSet | str | None = None
    """The episodes to keep: ids, or the path of a file of ids. By default all."""
    exclude: IdSet | str = field(default_factory=list)
    """The episodes to drop, even if `filter.include` has them: ids, or the path of a file of
    ids."""
    require: Annotated[list[Name], AfterValidator(lambda styles: sorted(set(styles)))] = field(
        default_factory=list
    )
    """Annotation styles that an episode must have, with at least one entry each."""
    drop: Annotated[list[Name], AfterValidator(lambda codes: sorted(set(codes)))] = field(
        default_factory=lambda: ["black_video"]
    )
    """Codes of the warnings for which an episode is dropped, as it is for any error."""
    trim_idle: bool = False
    """Trim idle rows from an episode's start and end, keeping 3 on each side of the motion."""
    max_dropped: Annotated[float, Field(ge=0, le=1)] | None = unhashed(None, hashed_as=0.5)
    """The share of a source's episodes that may be lost to errors, `filter.drop` or shortness.
    Beyond it the run stops. By default it stops if errors drop more than a tenth (and more than one
    episode) or all episodes of a task, or if more than half are lost in all."""
    min_frames: PositiveInt | None = None
    """An episode that is shorter after trimming is dropped."""
    max_frames: PositiveInt | None = None
    """An episode that is longer after trimming is dropped."""
    where: Where = field(default_factory=dict)
    """For each attribute, the value or values of which an episode must have one."""
    balance: Name | None = None
    """An attribute to balance by. Each of its values keeps as many training episodes as the
    rarest."""
    custom: list[Name] = added([])
    """Your own `EpisodeFilter` classes, as MODULE.CLASS. Each may drop an episode."""


@section
class FilterRules(FilterConfig):
    """Holds the filter keys as a job receives them, with the files of ids already read."""

    include: IdSet | None = None
    exclude: IdSet = field(default_factory=list)
    source_where: Annotated[
        dict[str, Where], derived("the sources' conditions (dataset.where, dataset.others)", "rest")
    ] = added({})
    """The `where` of each source that has one, by the source's name."""


@section
class SplitConfig:
    """Configures the split into training and validation episodes."""

    val_fraction: Fraction | None = None
    """The fraction of each source's episodes that is held out. By default the source's own split,
    if it leaves kept episodes on both sides, or else 0.1."""
    seed: NonNegativeInt = 0
    """Seeds the split, and the choice of the episodes that `filter.balance` keeps."""
