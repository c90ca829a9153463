"""A blend of prompts: the conversations that a model is trained on, and how often each."""

import re
from collections.abc import Mapping
from typing import Literal

from pydantic import PositiveFloat

from robomill.config.base import Name, section
from robomill.errors import ConfigError

Role = Literal["user", "assistant", "system", "tool"]
SLOT = re.compile(r"\$\{([^}]*)\}")
TASK = "task"
SUBTASK = "subtask"
"""The style, and the key of the active one at inference, whatever a recipe calls its slot."""


@section
class Resolver:
    """Finds a slot's annotation at a row."""

    kind: Literal["active_at", "emitted_at", "nth_prev", "nth_next"]
    style: Name | None = None
    role: Role | None = None
    camera: Name | None = None
    tool_name: Name | None = None
    offset: int = 1

    @property
    def is_active_subtask(self) -> bool:
        return self == Resolver(kind="active_at", style="subtask", role=self.role)


@section
class Message:
    role: Role
    stream: Literal["high_level", "low_level"]
    content: str = ""
    """Text with `${name}` slots."""
    images: tuple[Name, ...] = ()
    """Cameras that it speaks of."""
    target: bool = False
    if_present: Name | None = None
    tool_calls_from: Name | None = None

    @property
    def low_level(self) -> bool:
        return self.stream == "low_level"

    @property
    def slots(self) -> set[str]:
        """Those that go into its text."""
        calls = [self.tool_calls_from] if self.tool_calls_from else []
        return {*SLOT.findall(self.content), *calls}

    @property
    def mentions(self) -> set[str]:
        return self.slots | ({self.if_present} if self.if_present else set())


@section
class Branch:
    weight: PositiveFloat
    messages: tuple[Message, ...]
    bindings: dict[str, Resolver]
    """For every slot that is mentioned, except the dataset's own task."""
    route: Literal["vqa"] | None = None

    @property
    def subtask_slots(self) -> set[str]:
        return {name for name, found in self.bindings.items() if found.is_active_subtask} - {TASK}

    @property
    def written_subtask(self) -> Resolver | None:
        """What its first target holds, if that is the active subtask, from the task alone."""
        if not (question := self.question({TASK})):
            return None
        *before, target = question
        slot = SLOT.fullmatch(target.content)
        if not slot or slot[1] not in self.subtask_slots or target.tool_calls_from:
            return None
        return self.bindings[slot[1]] if all(m.slots <= {TASK} for m in before) else None

    def kept(self, present: set[str] | Mapping[str, str]) -> list[Message]:
        return [m for m in self.messages if m.if_present is None or m.if_present in present]

    def question(self, present: set[str]) -> list[Message]:
        """The messages up to its first target, as they are in a sample that has the target."""
        target = next((message for message in self.messages if message.target), None)
        if target is None:
            return []
        kept = self.kept(present | target.mentions)
        return kept[: kept.index(target) + 1]

    def acts_from(self, present: set[str]) -> bool:
        kept = self.kept(present)
        return any(m.low_level for m in kept) and all(m.slots <= present for m in kept)


@section
class Recipe:
    branches: dict[Name, Branch]

    def by_weight(self) -> list[tuple[str, Branch]]:
        """Heaviest first. Ties go by name, as a stored recipe does not keep its file's order."""
        return sorted(self.branches.items(), key=lambda item: (-item[1].weight, item[0]))

    def subtask_branch(self) -> str | None:
        return next((name for name, branch in self.by_weight() if branch.written_subtask), None)

    def acting_branch(self) -> tuple[str, bool]:
        """The branch that a policy acts by, and whether it first writes the subtask."""
        can_write = self.subtask_branch() is not None
        for name, branch in self.by_weight():
            subtask = branch.subtask_slots
            if can_write and subtask and branch.acts_from({TASK, *subtask}):
                return name, True
            if branch.acts_from({TASK}):
                return name, False
        for name, branch in self.by_weight():
            if branch.acts_from({TASK, *branch.subtask_slots}):
                raise ConfigError(
                    f"The branch {name} acts on the subtask, but no branch writes that from the "
                    "task alone. Add one with a message ${task}, and then a target that is "
                    "exactly ${subtask}."
                )
        raise ConfigError(
            "No branch can act from the task alone. Add one with a message of `stream: low_level` "
            "that needs only ${task} or ${subtask}, and give its other messages `if_present`."
        )
