"""Runs a policy in a world model, with a judge that reads the generated images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from robomill.config.evaluation import DreamConfig
from robomill.data.loader import batched
from robomill.data.transforms.images import resize
from robomill.envs.base import Judge, Judgement, Picture, Values, View
from robomill.envs.episode import EpisodeProgress, Observed, RolloutEpisode
from robomill.envs.vector import EnvSpec, PolicyFunction, noise_seed, planned_chunks
from robomill.evaluation.env_adapter import chosen_task
from robomill.inference.autoregressive import AutoregressiveRollout, Clips
from robomill.inference.input_checks import UnlikeRecordingsError
from robomill.inference.observations import Observation, TrustedObservation
from robomill.inference.predictor import Predictor
from robomill.utils.errors import ConfigError, RobomillError, format_list
from robomill.utils.history import History


class DreamStart(NamedTuple):
    """The conditioning frames with which an episode begins, by the world model's cameras."""

    frames: Clips
    actions: Values
    """The actions that lead from the first frame to the last."""


def require_same_units(world: Predictor, actions: Values) -> None:
    """Raises if the policy's recorded actions are too far from the world's to have their units."""
    config = world.processor.samples.actions
    try:
        world.checks({config.column: actions} if config else {})
    except UnlikeRecordingsError as error:
        raise ConfigError(
            f"dream.world cannot take the policy's recorded actions. {error.cause} Train both on "
            "the same kind of dataset.action."
        ) from None


@dataclass
class _Dream:
    """An episode under way. It keeps as many frames as the world model is conditioned on."""

    seed: int
    frames: Clips
    actions: Values
    states: Values
    """One for each frame."""
    tally: EpisodeProgress
    film: list[Picture] | None
    history: History[View]
    """One view for each action. A frame that spans several actions repeats."""
    chunk: Values = field(default_factory=lambda: np.empty(0))
    """The actions that are yet to be carried out."""

    def remember(self, clips: Clips, states: Values, frame_step: int) -> None:
        """Adds frames to the history that the policy observes."""
        for number, state in enumerate(states):
            view = View({camera: clip[number] for camera, clip in clips.items()}, state)
            for _ in range(frame_step):
                self.history.add(view)

    @property
    def observed(self) -> Observed:
        """What the policy gets now."""
        return Observed(self.seed, {at: self.history[at] for at in self.history.offsets})


class DreamEnv:
    """A world model used as an environment.

    An episode ends at the first success that the judge sees, or at `dream.max_steps`.
    """

    def __init__(
        self, model: Predictor, judge: Judge, config: DreamConfig, starts: Sequence[DreamStart]
    ) -> None:
        """The episode with seed n begins at the nth start."""
        self._autoregressive, self._judge, self._config = (
            AutoregressiveRollout(model),
            judge,
            config,
        )
        blueprint = model.pipeline.blueprint
        samples, self._clip = blueprint.samples, blueprint.samples.clip
        if not ("actions" in model.pipeline.roles and model.pipeline.roles["actions"].given):
            raise ConfigError(
                "dream.world is not given the actions. Export it with sampling.tasks=[world_model]."
            )
        assert samples.actions and blueprint.action_stats
        self._actions = samples.actions
        self._task = chosen_task(config.key, config.task, model.prompts) if model.prompts else ""
        self._starts = starts
        layout = samples.actions.layout
        channels = layout.channels if layout else len(blueprint.action_stats.mean)
        self.facts = EnvSpec(
            channels, config.max_steps, None, self._begin([0], 0, [0])[0].history[0]
        )
        self._require_anchors(len(blueprint.action_stats.mean))
        steps = self._autoregressive.new_frames * self._clip.window.frame_step
        clips = len(starts) * math.ceil((config.max_steps or 1) / steps)
        # A batch shrinks as its episodes succeed.
        model.pipeline.expect(clips, batch_sizes=min(config.batch_size, len(starts)))

    def play(
        self,
        policy: PolicyFunction,
        watch: Callable[[int, list[Picture]], object],
        offsets: Sequence[int] = (0,),
    ) -> list[RolloutEpisode]:
        """Runs an episode from each start, and returns them all.

        `watch` gets the seed and the frames of the first `dream.videos` episodes. `offsets` are
        the steps that the policy observes.
        """
        episodes = []
        for seeds in batched(list(range(len(self._starts))), self._config.batch_size):
            dreams = self._begin(seeds, self._config.videos, offsets)
            self._finish(dreams, policy)
            episodes += [dream.tally.episode(dream.states[-1]) for dream in dreams]
            for dream in dreams:
                if dream.film:
                    watch(dream.seed, dream.film)
        return episodes

    def _begin(self, seeds: Sequence[int], filmed: int, offsets: Sequence[int]) -> list[_Dream]:
        starts, size = [self._starts[seed] for seed in seeds], self._clip.frames
        clips = [
            {
                c: np.stack([resize(frame, size) for frame in s.frames[c]])
                for c in self._clip.cameras
            }
            for s in starts
        ]
        dreams = [
            _Dream(
                seed,
                frames,
                start.actions,
                judged.states,
                EpisodeProgress(seed),
                list(_side_by_side(frames)) if seed < filmed else None,
                History(offsets),
            )
            for seed, start, frames, judged in zip(
                seeds, starts, clips, self._read(clips), strict=True
            )
        ]
        for dream in dreams:
            dream.remember(dream.frames, dream.states, self._clip.window.frame_step)
        return dreams

    def _finish(self, dreams: list[_Dream], policy: PolicyFunction) -> None:
        """Runs the episodes to their end, in lockstep."""
        config, step = self._config, self._clip.window.frame_step
        assert config.max_steps
        replans = 0
        while dreams and (left := config.max_steps - dreams[0].tally.steps):
            if not len(dreams[0].chunk):
                views = {dream.seed: dream.observed for dream in dreams}
                noise = [noise_seed(dream.seed, replans) for dream in dreams]
                chunks = planned_chunks(
                    policy, views, noise, config.execute, self.facts.action_channels
                )
                for dream in dreams:
                    dream.chunk = chunks[dream.seed][:left]
                replans += 1
            steps = min(len(dreams[0].chunk), self._autoregressive.new_frames * step)
            # Below 0, so that the world never has the policy's noise.
            noise = [noise_seed(dream.seed, -1 - dream.tally.steps) for dream in dreams]
            clips = self._autoregressive(
                [self._observation(dream, steps) for dream in dreams], noise
            )
            for dream, own, judged in zip(dreams, clips, self._read(clips), strict=True):
                self._advance(dream, own, judged)
            dreams = [dream for dream in dreams if not dream.tally.success]

    def _observation(self, dream: _Dream, steps: int) -> Observation:
        observation = TrustedObservation({"task": self._task, **dream.frames})
        observation[self._actions.column] = np.concatenate([dream.actions, dream.chunk[:steps]])
        if self._actions.state:
            observation[self._actions.state] = dream.states[0]
        return observation

    def _advance(self, dream: _Dream, clips: Clips, judged: Judgement) -> None:
        given, step = self._clip.window.given, self._clip.window.frame_step
        count = 0
        while count < len(judged.states) and not dream.tally.success:
            measures = {name: values[count] for name, values in judged.measures.items()}
            actions = dream.chunk[count * step : (count + 1) * step]
            dream.tally.add(actions, bool(judged.successes[count]), measures)
            count += 1
        if dream.film:
            dream.film.extend(_side_by_side(clips)[:count])
        dream.remember(clips, judged.states[:count], step)
        done, dream.chunk = np.split(dream.chunk, [count * step])
        dream.actions = np.concatenate([dream.actions, done])[len(done) :]
        dream.states = np.concatenate([dream.states, judged.states[:count]])[-given:]
        dream.frames = {
            camera: np.concatenate([past, clips[camera][:count]])[-given:]
            for camera, past in dream.frames.items()
        }

    def _read(self, clips: Sequence[Clips]) -> list[Judgement]:
        """Judges clips of equal length, in one call."""
        cameras = {c: np.concatenate([own[c] for own in clips]) for c in self._clip.cameras}
        count, judged = len(cameras[self._clip.cameras[0]]), self._judge.read(cameras)
        states, successes = np.asarray(judged.states, np.float64), np.asarray(judged.successes)
        measures = {name: np.asarray(values) for name, values in judged.measures.items()}
        shapes = {"states": states.shape[:-1], "successes": successes.shape}
        shapes |= {name: values.shape for name, values in measures.items()}
        if wrong := [name for name, shape in shapes.items() if shape != (count,)]:
            raise RobomillError(
                f"dream.judge={self._config.judge} read {count} pictures, and its "
                f"{format_list(wrong)} do not have an entry for each. States are N x channels, and "
                "the rest N."
            )
        if self._judge.score not in measures:
            raise RobomillError(
                f"dream.judge={self._config.judge} has the score {self._judge.score}, which is not "
                f"among its measures: {format_list(measures)}."
            )
        return [
            Judgement(states[at], successes[at], {name: own[at] for name, own in measures.items()})
            for at in np.split(np.arange(count), len(clips))
        ]

    def _require_anchors(self, action_channels: int) -> None:
        revealed = np.flatnonzero(np.isfinite(self.facts.view.state)).tolist()
        anchors = [a for a in self._actions.anchors or range(action_channels) if a is not None]
        if self._actions.state and not set(anchors) <= set(revealed):
            raise ConfigError(
                f"The actions of dream.world are relative to the channels {anchors} of "
                f"{self._actions.state}, and dream.judge={self._config.judge} reads only "
                f"{revealed}. Train the world with actions.mode=absolute."
            )


def _side_by_side(clips: Clips) -> Picture:
    return np.concatenate(list(clips.values()), axis=2)
