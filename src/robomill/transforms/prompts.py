"""From a dataset's text to the prompt that is encoded."""

from robomill.config.data import CaptionsConfig


def prompt_for(task: str, config: CaptionsConfig) -> str:
    # Converters leave such things as " |  | " where there was no text.
    if not any(character.isalnum() for character in task):
        return config.default
    return config.template.replace("{task}", task.strip())
