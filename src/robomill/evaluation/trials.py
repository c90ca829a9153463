"""Gathers the episodes that the simulators' workers have saved into a LeRobot dataset."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from robomill.config.evaluation import RolloutsConfig
from robomill.config.export import (
    ENVIRONMENT,
    POLICY,
    SEED,
    SUCCESS,
    TASK_NAME,
    TRIAL_MARK,
    TrialFormat,
)
from robomill.data.episode_view import FLIPPED_AXES
from robomill.data.formats.lerobot.trial_writer import SUCCESS_ROW, trial_features
from robomill.data.formats.lerobot.writer import ColumnSpec, LabeledEpisode, Pngs, write_dataset
from robomill.envs.episode import RolloutEpisode
from robomill.envs.tape import TapedEpisode, Taping, require_recordable, revealed_channels
from robomill.envs.vector import VectorEnv
from robomill.evaluation.env_adapter import EnvObservationAdapter

REWARD_ROW = "next.reward"


class RolloutRecorder:
    """Records the episodes that are played within its block, as their policy saw them."""

    def __init__(
        self,
        folder: Path,
        trials: TrialFormat,
        config: RolloutsConfig,
        simulators: VectorEnv,
        adapter: EnvObservationAdapter,
    ) -> None:
        if trials.state:
            require_recordable(config.name, trials.state, revealed_channels(simulators.facts.view))
        self._folder, self._trials, self._config = folder, trials, config
        self._simulators, self._cameras = simulators, adapter.cameras
        stated = {task.name: task.text for task in simulators.facts.tasks}
        self._texts = {
            name: prompt or stated.get(name or "") or trials.only_task or ""
            for name, prompt in adapter.texts.items()
        }

    def __enter__(self) -> Self:
        self._tapes = TemporaryDirectory(dir=self._folder.parent, ignore_cleanup_errors=True)
        axes = FLIPPED_AXES[self._config.flip or "none"]
        self._taping = Taping(self._tapes.name, list(self._cameras.values()), axes)
        self._simulators.tape(self._taping)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._tapes.cleanup()
        if not error:
            self._simulators.tape(None)

    def write(self, episodes: Sequence[RolloutEpisode]) -> None:
        """Writes the dataset. Tasks take turns, as in Meta-World's demonstrations."""
        trials, facts = self._trials, self._simulators.facts
        assert trials.fps
        shapes = {own: facts.view.cameras[theirs].shape for own, theirs in self._cameras.items()}
        shapes |= {trials.state: facts.view.state.shape} if trials.state else {}
        shapes[trials.action] = (facts.action_channels,)
        write_dataset(
            self._folder,
            self._labeled(sorted(episodes, key=lambda episode: episode.seed)),
            features=trial_features(trials, shapes) | {REWARD_ROW: ColumnSpec("float32")},
            fps=trials.fps,
            robot_type=None,
        )

    def _labeled(self, episodes: Sequence[RolloutEpisode]) -> Iterator[LabeledEpisode]:
        trials = self._trials
        for number, episode in enumerate(episodes):
            tape = TapedEpisode.load(path := self._taping.path(episode.key))
            path.unlink()
            images = {
                own: Pngs(tape.pngs[theirs], np.array(tape.histograms[theirs]))
                for own, theirs in self._cameras.items()
            }
            numbers = {trials.state: tape.states} if trials.state else {}
            numbers |= {trials.action: tape.actions}
            columns = {name: np.array(rows, np.float32) for name, rows in numbers.items()}
            columns[REWARD_ROW] = np.array(tape.rewards, np.float32)
            attributes: dict[str, bool | int | str] = {
                TRIAL_MARK: True,
                POLICY: trials.policy,
                SUCCESS: episode.success,
                ENVIRONMENT: str(self._config.environment),
                SEED: episode.seed,
                TASK_NAME: episode.task or "",
            }
            rows = images | columns | {SUCCESS_ROW: np.array(tape.successes)}
            yield LabeledEpisode(number, self._texts[episode.task], rows, attributes)
