"""What a video model can be asked: which of its streams are given, and which it generates."""

from dataclasses import asdict
from typing import Annotated, Literal

from pydantic import Field

from robomill.config.base import section

Task = Literal[
    "forecast", "world_model", "policy", "inv_dyn", "dyn_view_synth", "cross_modal", "pose_est"
]
Probability = Annotated[float, Field(ge=0, le=1)]


@section
class TasksConfig:
    forecast: Probability = 1.0
    """From each view's first frames, the rest."""
    world_model: Probability = 0.0
    """From the first frames and the actions, the rest."""
    policy: Probability = 0.0
    """From the first frames, the actions."""
    inv_dyn: Probability = 0.0
    """From all video, the actions."""
    dyn_view_synth: Probability = 0.0
    """From some views, the others. It needs two or more."""
    cross_modal: Probability = 0.0
    """From the control the video, or half the time the reverse. It needs `model.control`."""
    pose_est: Probability = 0.0
    """From all video, the rays. It needs calibrated cameras."""

    def __post_init__(self) -> None:
        if not self.trained:
            raise ValueError("model.tasks are all 0. Give one a probability.")

    @property
    def trained(self) -> dict[str, float]:
        return {task: chance for task, chance in asdict(self).items() if chance}

    @property
    def always(self) -> list[str]:
        return [task for task, chance in self.trained.items() if chance == 1]

    @property
    def likeliest(self) -> str:
        return max(self.trained, key=self.trained.__getitem__)

    @property
    def predicts_actions(self) -> bool:
        return bool(self.policy or self.inv_dyn)
