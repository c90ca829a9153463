"""Builds the prompts with which a trained model is asked to act, or to write."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from robomill.config.language import SUBTASK, TASK
from robomill.config.samples import SampleConfig
from robomill.data.language.blend import Blend
from robomill.data.language.tokens import (
    State,
    TextSpan,
    Vocabulary,
    conversation,
    padded,
    plain_prompt,
)
from robomill.models.base import Batch
from robomill.utils.errors import RobomillError

LENGTH_STEP = 32  # tokens; a CUDA graph is recorded for each length of prompt
PromptFields = Mapping[str, str]
"""A sample's texts by slot: its `task`, and any other slots of the recipe."""


class PromptBuilder:
    """Builds tokenized prompts at inference, in the form that the model saw in training."""

    def __init__(self, config: SampleConfig, tokenizer: Path) -> None:
        assert config.language
        recipe = config.language.recipe
        self.vocabulary = Vocabulary(config.language, tokenizer)
        self.length = config.language.length
        self._least_length = 0
        self._blend = Blend(recipe, config.clip.cameras) if recipe else None
        self.subtask_branch = self._blend.subtask_branch if self._blend else None
        self.needs_subtask = bool(self._blend and self._blend.needs_subtask)
        branches = recipe.branches.values() if recipe else []
        self._slots = {TASK, SUBTASK, *(slot for branch in branches for slot in branch.bindings)}
        self._branches_with_task = {
            name
            for name, branch in (recipe.branches if recipe else {}).items()
            if any(TASK in message.slots for message in branch.messages)
        }

    def prompt_fields(self, observation: Mapping[str, Any]) -> dict[str, str]:
        """Returns an observation's texts for the recipe's slots, omitting null and blank ones."""
        texts = {name: observation.get(name) for name in self._slots}
        for name, text in texts.items():
            if not isinstance(text, str | None):
                raise RobomillError(f"The observation's {name} is {type(text).__name__}, not str.")
        prompt_fields = {name: text for name, text in texts.items() if text and text.strip()}
        for name, text in prompt_fields.items():
            self.vocabulary.require_readable(f"The observation's {name}", text)
        return prompt_fields

    def reads_task(self, branch: str) -> bool:
        """Returns whether a branch's prompt contains the task."""
        return branch in self._branches_with_task

    def acting(self, batch: Batch, cues: Sequence[PromptFields]) -> Batch:
        """Returns `tokens` and `kinds` that ask for actions, padded to a LENGTH_STEP multiple."""
        return self._encoded(list(map(self._acting, cues, _states(batch))))

    def asking(self, batch: Batch, cues: Sequence[PromptFields], branch: str) -> Batch:
        """Returns `tokens` and `kinds` that prompt the model to write the target of `branch`."""
        if not self._blend:
            raise RobomillError(
                "This model writes nothing: it was trained with no language.recipe."
            )
        return self._encoded(
            [
                conversation(self._blend.asking(branch, prompt_fields), state)[
                    :1
                ]  # up to the target
                for prompt_fields, state in zip(cues, _states(batch), strict=True)
            ]
        )

    def at_each_length(self, call: Callable[[], None]) -> None:
        """Repeats `call`, and pads its prompts to each length up to training's, longest first."""
        try:
            for length in range(self.length, 0, -LENGTH_STEP):
                self._least_length = length
                call()
        finally:
            self._least_length = 0

    def _acting(self, prompt_fields: PromptFields, state: State) -> list[TextSpan]:
        """Builds one prompt. An empty subtask gets the plain prompt, as it did in training."""
        if not self._blend or (self.needs_subtask and not prompt_fields[SUBTASK]):
            return plain_prompt(prompt_fields[TASK], state)
        return conversation(self._blend.acting(prompt_fields), state)

    def _encoded(self, prompts: list[list[TextSpan]]) -> Batch:
        rows = list(map(self.vocabulary.encode, prompts))
        length = -(-max(self._least_length, *map(len, rows)) // LENGTH_STEP) * LENGTH_STEP
        return {key: torch.from_numpy(values) for key, values in padded(rows, length).items()}


def _states(batch: Batch) -> list[State]:
    return list(batch["state"].cpu().numpy()) if "state" in batch else [None] * len(batch["seed"])
