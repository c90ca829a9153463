"""What a robot's action channels mean, so that different robots can share one form."""

from typing import Annotated, Literal

from pydantic import Field

from robomill.config.base import section

Rotation = Literal[
    "euler_xyz",
    "euler_zyx",
    "euler_XYZ",
    "euler_ZYX",
    "axis_angle",
    "quaternion_xyzw",
    "quaternion_wxyz",
]


@section
class ActionLayout:
    rotation: Rotation
    """In radians. Euler angles are about the fixed axes in lower case, and about the moving ones in
    upper."""
    arms: Annotated[tuple[Literal["left", "right"], ...], Field(min_length=1)] = ("left",)
    """In the action's order. Each has x, y, z, a rotation and a gripper."""

    def __post_init__(self) -> None:
        if len(set(self.arms)) < len(self.arms):
            raise ValueError(f"layout.arms=[{','.join(self.arms)}] names an arm twice.")

    @property
    def channels(self) -> int:
        """Of the robot's own actions."""
        return len(self.arms) * (8 if self.rotation.startswith("quaternion") else 7)
