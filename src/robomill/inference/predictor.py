"""Runs a trained model on raw observations, which use the dataset's keys and units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from robomill.config.data import MAIN
from robomill.config.export import RecordedTasks, Recordings
from robomill.config.language import SUBTASK, TASK
from robomill.data.language.prompt_builder import PromptFields
from robomill.data.transforms.actions import ActionTransform, Values
from robomill.inference.continuation import UnderWay, as_prefix, blended, checked_under_way
from robomill.inference.ensemble import ensembled
from robomill.inference.input_checks import InputChecks, recordings_in
from robomill.inference.observations import Observation, ObservationProcessor, TrustedObservation
from robomill.inference.pipeline import InferencePipeline
from robomill.inference.prompts import EmbeddedPrompts, Prompts
from robomill.models.base import Batch
from robomill.utils.errors import RobomillError

SEEDS = 2**63


@dataclass
class EpisodeMemory:
    """Carries a policy's memory from one prediction of an episode to the next."""

    tensor: torch.Tensor | None = None
    """None at the start of an episode, and for a model that keeps no memory."""
    chunks: list[Values] = field(default_factory=list)
    """Holds the steps of earlier chunks that are still to come, for temporal ensembling."""

    def clear(self) -> None:
        """Starts a new episode."""
        self.tensor, self.chunks = None, []


class Predictor:
    """Checks, preprocesses and batches observations, and postprocesses the predictions.

    `LoadedModel` documents `predict`, `predict_many` and `write`.
    """

    def __init__(
        self,
        pipeline: InferencePipeline,
        prompts: Prompts | None,
        source: str = MAIN,
        recordings: Recordings | None = None,
        tasks: RecordedTasks | None = None,
        *,
        strict: bool = True,
    ) -> None:
        self.pipeline = pipeline
        self.prompts = prompts
        self.processor = ObservationProcessor(pipeline, source)
        own = pipeline.blueprint.of(source)
        stats = {"actions": own.action_stats, "state": own.state_stats}
        self.checks = InputChecks(
            self.processor.samples,
            self.processor.inputs,
            recordings_in(own, recordings),
            tasks,
            rotations={kind: column.rotations or [] for kind, column in stats.items() if column},
            strict=strict,
        )

    def predict(
        self,
        observation: Observation,
        *,
        seed: int = 0,
        memory: EpisodeMemory | None = None,
        under_way: UnderWay | None = None,
    ) -> dict[str, Any]:
        """Predicts for one observation, and updates its episode's `memory`."""
        memories, running = [memory] if memory else [], [under_way] if under_way else []
        return self.predict_many([observation], [seed], memories, running)[0]

    def predict_many(
        self,
        observations: Sequence[Observation],
        seeds: Sequence[int],
        memories: Sequence[EpisodeMemory] = (),
        under_way: Sequence[UnderWay] = (),
    ) -> list[dict[str, Any]]:
        """Predicts in one batch. Without `memories`, each observation starts an episode.

        With `under_way`, one for each observation, each chunk continues those actions. That takes
        the place of temporal ensembling, so the answers are whole chunks, even if nothing is
        under way yet.
        """
        _require_paired(observations, seeds)
        observations = list(map(self.checked, observations))
        if not len(observations):
            return []
        under_way = self._checked_under_way(under_way, len(observations))
        pipeline, batch = self.pipeline, self._batch(observations, seeds)
        cues: Sequence[PromptFields] = list(map(self._prompt_fields, observations))
        if pipeline.prompt_builder and pipeline.prompt_builder.needs_subtask:
            cues = pipeline.with_subtasks(batch, cues)
        elif any(SUBTASK in prompt_fields for prompt_fields in cues):
            raise RobomillError("The observation has a subtask, and this model acts without one.")
        if memories and (first := pipeline.first_memory) is not None:
            batch["memory"] = torch.stack(
                [first if m.tensor is None else m.tensor for m in memories]
            )
        if under_way and pipeline.continues_prefix:
            batch |= self._prefixes(observations, under_way)
        outputs = pipeline(batch, cues)
        for memory, tensor in zip(memories, outputs.pop("memory", ()), strict=False):
            memory.tensor = tensor
        generated = {key: values.cpu().numpy() for key, values in outputs.items()}
        if under_way and not pipeline.continues_prefix:
            chunks = map(self._blended, generated["actions"], observations, under_way)
            generated["actions"] = np.stack(list(chunks))
        if under_way:
            for memory in memories:
                memory.chunks = []
        elif pipeline.sampling.ensemble:
            episodes = memories or [EpisodeMemory() for _ in observations]
            steps = map(self._ensembled, generated["actions"], observations, episodes)
            generated["actions"] = np.stack(list(steps))
        answers: list[dict[str, Any]] = [
            self.processor.answer({key: values[at] for key, values in generated.items()}, seen)
            | ({SUBTASK: prompt_fields[SUBTASK]} if SUBTASK in prompt_fields else {})
            for at, (seen, prompt_fields) in enumerate(zip(observations, cues, strict=True))
        ]
        for answer, (actions, delay) in zip(answers, under_way, strict=False):
            answer[self._action_transform.config.column][:delay] = actions[:delay]
        return answers

    def write(self, observation: Observation, branch: str) -> str:
        _require_paired([observation], [0])
        prompt_builder = self.pipeline.prompt_builder
        reads_task = prompt_builder and prompt_builder.reads_task(branch)
        observation = self.checked(observation) if reads_task else self.checks(observation)
        batch = self._batch([observation], [0])
        return self.pipeline.write(batch, [self._prompt_fields(observation)], branch)[0]

    def checked(self, observation: Observation) -> TrustedObservation:
        """Returns the observation as training would have seen it, or refuses it."""
        if isinstance(observation, TrustedObservation):
            return observation
        task = {TASK: self.checks.task(_task(observation))} if self.prompts else {}
        return TrustedObservation(self.checks(observation), **task)

    @property
    def _action_transform(self) -> ActionTransform:
        assert self.processor.action_transform
        return self.processor.action_transform

    def _checked_under_way(self, under_way: Sequence[UnderWay], count: int) -> list[UnderWay]:
        if under_way and "actions" not in self.pipeline.generates:
            raise RobomillError("under_way is for a policy, and this model predicts no actions.")
        if under_way and len(under_way) != count:
            raise RobomillError(
                f"{count} observations need as many under_way, not {len(under_way)}."
            )
        return [checked_under_way(own, *self.processor.actions_shape) for own in under_way]

    def _prefixes(self, observations: Sequence[Observation], under_way: list[UnderWay]) -> Batch:
        steps, states = self.processor.actions_shape[0], map(self.processor.anchor, observations)
        prefixes = [
            as_prefix(own, steps, self._action_transform, state)
            for own, state in zip(under_way, states, strict=True)
        ]
        held = torch.arange(steps) < torch.tensor([own.delay for own in under_way])[:, None]
        return {"prefix": torch.from_numpy(np.stack(prefixes)), "held": held}

    def _blended(
        self, chunk: NDArray[np.float32], observation: Observation, under_way: UnderWay
    ) -> NDArray[np.float32]:
        return blended(chunk, under_way, self._action_transform, self.processor.anchor(observation))

    def _ensembled(
        self, chunk: NDArray[np.float32], observation: Observation, memory: EpisodeMemory
    ) -> NDArray[np.float32]:
        config, transform = self.pipeline.sampling.ensemble, self._action_transform
        assert config
        state = self.processor.anchor(observation)
        steps, memory.chunks = ensembled(chunk, memory.chunks, config, transform, state)
        return steps

    def _batch(self, observations: Sequence[Observation], seeds: Sequence[int]) -> Batch:
        samples = [
            {"seed": np.array(seed, np.int64)} | self.processor.sample(observation)
            for observation, seed in zip(observations, seeds, strict=True)
        ]
        batch = {key: torch.from_numpy(np.stack([s[key] for s in samples])) for key in samples[0]}
        if isinstance(self.prompts, EmbeddedPrompts):
            batch["text"] = self._text(self.prompts, [_task(own) or "" for own in observations])
        return batch

    def _prompt_fields(self, observation: Observation) -> PromptFields:
        if not (self.pipeline.prompt_builder and self.prompts):
            return {}
        prompt_fields = self.pipeline.prompt_builder.prompt_fields(observation)
        return prompt_fields | {"task": self.prompts.prompt_for(prompt_fields.get("task", ""))}

    def _text(self, prompts: EmbeddedPrompts, tasks: list[str]) -> torch.Tensor:
        """Batches the embeddings. Each distinct task is read and sent to the device once."""
        places = {task: place for place, task in enumerate(dict.fromkeys(tasks))}
        distinct = torch.from_numpy(np.stack([prompts[task] for task in places]))
        return distinct.to(self.pipeline.device)[[places[task] for task in tasks]]


def _require_paired(observations: Sequence[Observation], seeds: Sequence[int]) -> None:
    if isinstance(observations, Mapping):
        raise RobomillError("predict_many takes a list of observations. For one, call predict.")
    if len(observations) != len(seeds):
        raise RobomillError(
            f"{len(observations)} observations need as many seeds, not {len(seeds)}."
        )
    for observation, seed in zip(observations, seeds, strict=True):
        if not isinstance(observation, Mapping):
            raise RobomillError(f"The observation is {type(observation).__name__}, not a dict.")
        if not isinstance(seed, int | np.integer) or not -SEEDS <= int(seed) < SEEDS:
            raise RobomillError(f"The seed {seed!r:.40} is no whole number of 64 bits.")


def _task(observation: Observation) -> str | None:
    if not isinstance(task := observation.get("task"), str | None):
        raise RobomillError(f"The observation's task is {type(task).__name__}, not str.")
    return task
