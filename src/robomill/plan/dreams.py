"""Plans the steps in which a world model is fed its own frames."""

from robomill.plan.data_steps import DataSteps
from robomill.plan.earlier import Earlier
from robomill.plan.steps import Inputs


def plan_horizon(data: DataSteps, label: str, inputs: Inputs) -> list[str]:
    """`inputs` are the trained model's."""
    return []


def plan_dream(data: DataSteps, label: str, inputs: Inputs, world: Earlier | None) -> list[str]:
    """`inputs` are the trained policy's, and the `world` is an export."""
    return []
