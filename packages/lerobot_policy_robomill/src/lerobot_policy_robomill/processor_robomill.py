"""LeRobot's processors for a robomill policy, which resizes and normalizes for itself."""

from typing import Any

from lerobot.processor import (
    AddBatchDimensionProcessorStep,
    RenameObservationsProcessorStep,
    make_policy_processor_pipelines,
)

from lerobot_policy_robomill.commands import attach_to_command
from lerobot_policy_robomill.configuration_robomill import RobomillConfig


def make_robomill_pre_post_processors_from_pretrained(
    config: RobomillConfig, preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> Any:
    """Returns pipelines that only apply `--rename_map` and add a batch axis.

    Both commands call this once they know their robot and before it moves, so the policy is
    attached to it here.
    """
    attach_to_command()
    renaming = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    steps = [RenameObservationsProcessorStep(**renaming), AddBatchDimensionProcessorStep()]
    return make_policy_processor_pipelines(steps, [])
