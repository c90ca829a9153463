"""From an episode's text to the prompt that is encoded."""

from robomill.config.captions import PromptConfig
from robomill.sources.episode import has_words


def prompt_for(task: str, config: PromptConfig) -> str:
    return config.template.replace("{task}", task.strip()) if has_words(task) else config.default
