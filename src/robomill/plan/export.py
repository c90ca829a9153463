"""Plans the export, and its upload."""

from robomill.plan.data_steps import DataSteps
from robomill.plan.steps import Inputs


def plan_export(data: DataSteps, label: str, inputs: Inputs) -> list[str]:
    """`inputs` are the trained model's, and the steps that score it."""
    config = data.config
    settings = {
        "sampling": config.sampling,
        "captions": config.captions.prompts,
        "fps": data.source.fps,
    }
    inputs = inputs | {"validation_prompts": data.validation_prompts}
    return data.steps.add("export", label, settings, inputs)


def plan_push(data: DataSteps, label: str, export: list[str]) -> list[str]:
    return []
