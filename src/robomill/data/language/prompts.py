"""Turns an episode's text into the prompt that is encoded."""

import html

from robomill.config.language import PromptConfig, has_words

TASK = "{task}"


def prompt_for(task: str, config: PromptConfig) -> str:
    """Puts the text into the template, without repeating a start or end that the text has."""
    if not has_words(task):
        return config.default
    text = task.strip()
    before, _, after = config.template.partition(TASK)
    if has_words(before):
        text = text.removeprefix(before)
    if has_words(after):
        text = text.removesuffix(after)
    return config.template.replace(TASK, text)


def holds_template(task: str, config: PromptConfig) -> bool:
    """Says whether the text already starts or ends with the template's words."""
    whole = config.template.replace(TASK, task.strip())
    return has_words(task) and prompt_for(task, config) != whole


def cleaned_for_wan(prompt: str) -> str:
    """Cleans a prompt as Wan does before UMT5: mojibake, HTML entities and runs of whitespace."""
    if "&" in prompt or not (prompt.isascii() and prompt.isprintable()):
        import ftfy  # slow to import, and most prompts are plain

        prompt = html.unescape(html.unescape(ftfy.fix_text(prompt)))
    return " ".join(prompt.split())


def task_in(prompt: str, config: PromptConfig) -> str:
    """Returns the task for which `prompt_for` gives this prompt."""
    before, _, after = config.template.partition(TASK)
    return "" if prompt == config.default else prompt.removeprefix(before).removesuffix(after)
