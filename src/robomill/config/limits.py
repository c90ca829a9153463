"""The margins of the limits on a policy's actions, and the statistics that they are added to."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from robomill.config.action_layout import FittedRotation
from robomill.config.base import parse, section
from robomill.utils.errors import ConfigError

ChannelKind = Literal["position", "rate", "switch"]
"""A `rate` is a delta or a velocity, and a `switch` took at most two values."""


@section
class LimitsConfig:
    """Sets how far actions may exceed what the recordings did."""

    range_margin: NonNegativeFloat = 0.1
    """How far an action may lie outside its channel's recorded range, as a share of that range."""
    speed_factor: Annotated[float, Field(gt=0)] = 1.5
    """How fast a position may move, as a multiple of its highest recorded speed."""


DEFAULT_LIMITS = LimitsConfig()


def chosen_limits(
    are_on: bool,
    range_margin: float | None,
    speed_factor: float | None,
    usual: LimitsConfig = DEFAULT_LIMITS,
) -> LimitsConfig | None:
    """Validates a user's options, and returns `usual` with those that are given. None is off."""
    options = {"range_margin": range_margin, "speed_factor": speed_factor}
    given = {name: value for name, value in options.items() if value is not None}
    if given and not are_on:
        raise ConfigError(f"The limits are off, so {' and '.join(given)} would have no effect.")
    return parse(LimitsConfig, vars(usual) | given) if are_on else None


@section
class RecordedMotion:
    """Says what kind each action channel is, and how far and how fast it moved in training.

    Each list up to `lead` has an entry for each of the robot's channels, in its units. None stands
    for what is not known, or does not apply.
    """

    kinds: list[ChannelKind]
    min: list[float | None]
    max: list[float | None]
    """The range, with each rotation written in the way that is nearest to its `center`."""
    peak: list[float | None]
    """The largest distance of a rotation's channel from its `home`, as the robot wrote it."""
    step: list[float | None]
    """The largest change of a position from one row to the next."""
    anchors: list[NonNegativeInt | None]
    """The state channel that a position is the target of."""
    lead: list[float | None]
    """The largest distance of a target from the state. If `step` is not known, it is the largest
    within a whole chunk."""
    rotations: list[FittedRotation]
    matrices: list[list[list[NonNegativeInt]]]
    """Lists the channels of the two or three unit vectors of each 6D rotation or rotation matrix.
    They share one `step` and one `lead`, as a quaternion's channels do: Euclidean distances."""

    def __post_init__(self) -> None:
        lists = (self.min, self.max, self.peak, self.step, self.anchors, self.lead)
        if {len(own) for own in lists} != {len(self.kinds)}:
            raise ValueError("The lists of a recorded motion have different numbers of channels.")

    @property
    def unit_groups(self) -> list[list[list[int]]]:
        """The channels of each quaternion and matrix, as rows that are orthonormal."""
        quaternions = [[own.channels] for own in self.rotations if own.kind == "quaternion"]
        return quaternions + self.matrices
