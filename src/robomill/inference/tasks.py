"""Summarizes the tasks that a model was trained on. It needs no torch."""

from pathlib import Path

from robomill.config.export import RecordedTasks
from robomill.config.language import PromptConfig
from robomill.data.language.prompts import task_in
from robomill.data.store.prompts import Captions
from robomill.data.store.verdicts import episodes_of


def measure_tasks(config: PromptConfig, captions: Captions, kept: Path) -> RecordedTasks:
    """Counts the prompts of the rows that the filter artifact `kept` gives to training."""
    prompts, episodes = set(), episodes_of(kept, "train")
    for episode, rows in episodes.items():
        prompts.add(captions.at(episode, rows.start))
        prompts.update(prompt for start, prompt in captions.runs(episode) if start in rows)
    only = task_in(min(prompts), config) if len(prompts) == 1 else None
    return RecordedTasks(
        count=len(prompts),
        only=only,
        has_default=config.default in prompts,
        are_described=captions.described.issuperset(episodes),
    )
