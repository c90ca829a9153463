"""Implements `robomill.control`, which runs a policy on a robot for one episode.

With a server, it imports no torch.
"""

import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from robomill.config.base import parse
from robomill.config.data import Flip
from robomill.config.export import TrialFormat
from robomill.config.language import TASK
from robomill.config.limits import DEFAULT_LIMITS, LimitsConfig, RecordedMotion, chosen_limits
from robomill.data.rotations import Values
from robomill.inference.client import PolicyClient, connect, is_url
from robomill.inference.control_chunks import ChunkQueue, PlannedAction, Request, RobotPolicy
from robomill.inference.control_guard import StopGuard
from robomill.inference.limits import ActionLimits, channel_names, checked_action, speedup_of
from robomill.inference.protocol import FLIP, PREVIOUS_ACTION, RATE, read_column
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.history import History

if TYPE_CHECKING:
    from robomill.data.formats.lerobot.recorder import Recorder
    from robomill.inference.export import LoadedModel

Observation = Mapping[str, Any]
START_SECONDS = 60  # for the first observation and the first chunk, while the robot stands still
FROZEN_SECONDS = 1  # for which a camera may repeat an image
FORCE = re.compile("effort|torque|force", re.IGNORECASE)
log = logging.getLogger(__name__)


@dataclass
class ControlReport:
    """Says how an episode went. Its names are public API."""

    rate: float
    steps: int = 0
    """The number of actions that the robot got."""
    late: dict[int, float] = field(default_factory=dict)
    """The steps whose action was sent after the next step was due, with their seconds late."""
    limited_steps: int = 0
    limited: dict[str, Counter[str]] = field(
        default_factory=lambda: {"range": Counter(), "speed": Counter()}
    )
    """Counts the steps that `range` and `speed` each limited, by channel."""
    latencies: list[float] = field(default_factory=list)
    """The seconds that each of the policy's replies took."""
    success: bool | None = None
    episode: int | None = None
    """The episode's id in the recording, if it was saved."""

    def __str__(self) -> str:
        late = f" (by up to {1000 * max(self.late.values()):.0f} ms)" if self.late else ""
        kinds = [
            f"{kind}: {format_list(f'{name} {count}' for name, count in own.most_common())}"
            for kind, own in self.limited.items()
            if own
        ]
        limited = f" ({'; '.join(kinds)})" if kinds else ""
        return (
            f"{self.steps:,} steps at {self.rate:g} Hz, {len(self.late):,} late{late}, "
            f"{self.limited_steps:,} limited{limited}. The policy took up to "
            f"{1000 * max(self.latencies, default=0):.0f} ms."
        )


def control(
    policy: "str | os.PathLike[str] | LoadedModel | PolicyClient",
    observe: Callable[[], Observation],
    act: Callable[[Values], object],
    stop: Callable[[], object],
    *,
    task: str | None = None,
    steps: int | None = None,
    until: Callable[[], bool] | None = None,
    rate: float | None = None,
    execute: int | None = None,
    timeout: float = 0.5,
    limits: bool = True,
    range_margin: float | None = None,
    speed_factor: float | None = None,
    previous_action: ArrayLike | None = None,
    flip: Flip | None = None,
    record: str | os.PathLike[str] | None = None,
    success: Callable[[], bool | None] | None = None,
) -> ControlReport:
    """Runs a policy on a robot at the dataset's rate, for `steps` steps or `until()` is true.

    `policy` is a server's address, what `robomill.load` takes, or what it or `connect` returned.
    At each step, `observe()` gives one image for each camera and the state, and `act(action)` gets
    one row in the robot's units. The next chunk is computed meanwhile, from `execute` steps into
    the last one on. `stop()` is called however the call ends, and no action follows it.
    A failure, or an action that is over `timeout` seconds overdue, is then raised.

    `record` names a LeRobot dataset to add the episode to, with the flag that `success()` gives
    once the robot has stopped. docs/robot.md explains the limits and the other arguments.
    """
    if not callable(stop):
        raise RobomillError(f"stop is {type(stop).__name__}. Give a function that stops the robot.")
    guard = StopGuard(stop)
    with ExitStack() as held:
        try:
            _require_positive(steps=steps, execute=execute, rate=rate, timeout=timeout)
            if record is not None and not success:
                raise RobomillError("record needs success: a function that judges the episode.")
            margins = (limits, range_margin, speed_factor)
            opened, warm_up = _opened(policy, chosen_limits(*margins), held)
            facts = opened.metadata
            rate = _checked_rate(rate, facts["fps"])
            if execute and execute > facts["chunk_steps"]:
                raise RobomillError(f"execute={execute}: a chunk has {facts['chunk_steps']} steps.")
            own_limits = _loop_limits(facts["limits"], *margins)
            extras = {facts["prompt_key"]: task, FLIP: flip, RATE: rate}
            chunks = ChunkQueue(opened, guard, rate, execute or facts["chunk_steps"] // 2, timeout)
            held.callback(chunks.close)
            episode = _Episode(facts, guard, chunks, rate, timeout, own_limits)
            episode.prepare({k: v for k, v in extras.items() if v is not None}, previous_action)
            if warm_up:
                chunks.wait(chunks.submit(warm_up), math.inf)
            if record is not None:
                episode.recorder = held.enter_context(_recorder(record, facts, rate, flip))
            return episode.play(observe, act, steps, until, success)
        finally:
            guard.stop()


class _Episode:
    """Runs the steps of one episode, and keeps its report."""

    def __init__(
        self,
        facts: Mapping[str, Any],
        guard: StopGuard,
        chunks: ChunkQueue,
        rate: float,
        timeout: float,
        limits: LimitsConfig | None,
    ) -> None:
        """`facts` is the policy's metadata."""
        self._facts, self._guard, self._chunks = facts, guard, chunks
        self._period, self._timeout = 1 / rate, timeout
        motion, speedup = parse(RecordedMotion, facts["motion"]), speedup_of(rate, facts["fps"])
        self._limits = ActionLimits(motion, limits, speedup) if limits else None
        self._names = channel_names(facts["action_names"], facts["action_dim"])
        # Without its torque an arm would fall, so a pause leaves forces as they are.
        is_force = np.array([bool(FORCE.search(name)) for name in self._names])
        self._coasts = (np.array(motion.kinds) == "rate") & ~is_force
        self._repeats = Counter[str]()
        self._offsets = {
            key: entry["offsets"]
            for entry in facts["inputs"].values()
            if "offsets" in entry
            for keys in entry.get("ways", [entry["keys"]])
            for key in keys
        }
        self._history = History[Observation]([0, *(min(own) for own in self._offsets.values())])
        self._extras: Request = {}
        self._previous: Values | None = None
        self._report = ControlReport(rate, latencies=chunks.latencies)
        self.recorder: Recorder | None = None

    def prepare(self, extras: Request, previous_action: ArrayLike | None) -> None:
        """Sets the requests' other entries and the robot's present command, and logs warnings."""
        gaps = self._limits.gaps(self._facts["action_names"]) if self._limits else []
        for warning in self._facts["warnings"] + gaps:
            log.warning(warning)
        self._extras = extras
        if previous_action is not None:
            self._previous = checked_action(previous_action, self._facts["action_dim"])

    def play(
        self,
        observe: Callable[[], Observation],
        act: Callable[[Values], object],
        steps: int | None,
        until: Callable[[], bool] | None,
        success: Callable[[], bool | None] | None,
    ) -> ControlReport:
        """Runs the episode, stops the robot, and only then judges and saves the episode."""
        report = self._report
        try:
            with self._guard.armed():
                self._start(observe)
                due, seconds = time.monotonic(), self._period + self._timeout
                while report.steps != steps:
                    if until and self._guard.call("until", until, seconds):
                        break
                    due = self._step(observe, act, due)
                    self._guard.sleep_until(due)
                self._guard.check()
        except BaseException as error:
            error.add_note(f"The loop called stop() after {report}")
            if self.recorder:  # leaving failed trials out would flatter the policy
                try:
                    self.recorder.end_episode(success=False)
                except RobomillError as unsaved:
                    error.add_note(str(unsaved))
            raise
        if report.late or report.limited_steps:
            log.warning("%s", report)
        report.success = success() if success else None
        if self.recorder and report.success is not None:
            report.episode = self.recorder.end_episode(report.success)
        return report

    def _start(self, observe: Callable[[], Observation]) -> None:
        def first_request() -> Request:
            self._history = History[Observation](self._history.offsets)
            self._state(self._observe(observe, START_SECONDS))
            return self._request()

        self._chunks.start(first_request, START_SECONDS)
        if self.recorder:
            texts = {**self._history[0], **self._extras}
            self.recorder.start_episode(texts.get(self._facts["prompt_key"], texts.get(TASK)))

    def _step(
        self, observe: Callable[[], Observation], act: Callable[[Values], object], due: float
    ) -> float:
        """Takes the step that is `due`, and returns when the next one is."""
        seconds, began = self._period + self._timeout, time.monotonic()
        observation = self._observe(observe, seconds)
        observed = time.monotonic()
        planned = self._chunks.next(self._request, observed, lambda: self._pause(act, seconds))
        action = self._limited(planned, observation)
        if (overdue := (sent := time.monotonic()) - planned.due) > self._timeout:
            self._guard.check()
            raise RobomillError(
                f"The next action is {overdue:.3g} s overdue, which is over timeout="
                f"{self._timeout:g}. Make observe() and act() faster, or lower the rate."
            )
        self._guard.command(lambda: act(action.copy()), seconds)
        is_late = sent - due > self._period
        if is_late:
            self._report.late[self._report.steps] = sent - due
        self._previous = action
        self._report.steps += 1
        if self.recorder:
            self.recorder.add(self._in_dataset_keys(observation), action)
        # Lost time is not made up for, since that would move the robot faster.
        return (sent - (observed - began) if is_late else due) + self._period

    def _pause(self, act: Callable[[Values], object], seconds: float) -> None:
        """Sets the velocities to 0, since a robot would keep them while it waits for a chunk."""
        if self._previous is not None and self._previous[self._coasts].any():
            self._previous = at_rest = np.where(self._coasts, 0, self._previous)
            self._guard.command(lambda: act(at_rest.copy()), seconds)

    def _observe(self, observe: Callable[[], Observation], seconds: float) -> Observation:
        """Returns a copy of the robot's observation, since drivers reuse their buffers."""
        given = self._guard.call("observe", observe, seconds)
        if not isinstance(given, Mapping):
            raise RobomillError(f"observe() gave {type(given).__name__}, not a dict.")
        observation = {key: _copied(key, value) for key, value in given.items()}
        if self._report.steps:
            self._note_frozen(observation, self._history[0])
        self._history.add(observation)
        return observation

    def _note_frozen(self, observation: Observation, before: Observation) -> None:
        """Warns of a camera that repeats its image. A simulator's may do so, so it is no error."""
        for entry in self._facts["inputs"].values():
            if entry["dtype"] == "uint8" and (key := entry["keys"][0]) in observation:
                is_same = np.array_equal(observation[key], before.get(key, ()))
                self._repeats[key] = self._repeats[key] + 1 if is_same else 0
                if self._repeats[key] == math.ceil(FROZEN_SECONDS * self._report.rate):
                    log.warning(f"{key} has not changed for {FROZEN_SECONDS} s. Is it frozen?")

    def _request(self) -> Request:
        request = dict(self._history[0])
        for key in self._offsets.keys() & request.keys():
            steps = (self._history[offset][key] for offset in self._offsets[key])
            request[key] = np.stack(list(map(np.atleast_1d, steps)))
        previous = {} if self._previous is None else {PREVIOUS_ACTION: self._previous}
        return request | previous | self._extras

    def _state(self, observation: Observation) -> Values | None:
        """Returns the state that the limits need. The robot must not start without it."""
        if not (self._limits and (channels := self._limits.state_channels)):
            return None
        ways = self._facts["state_keys"]
        state = read_column(observation, ways)
        if state is None and self._previous is None:
            raise RobomillError(
                f"The limits need to know where the robot is. Have observe() give "
                f"{format_list(ways[0])}, or give the robot's present command as previous_action."
            )
        if (
            state is not None
            and not np.isfinite(state[[c for c in channels if c < len(state)]]).all()
        ):
            raise RobomillError(f"{format_list(ways[0])}: not all values are finite.")
        return state

    def _limited(self, planned: PlannedAction, observation: Observation) -> Values:
        """Limits an action anew, since the policy's side knew only the state of an earlier step."""
        action, flags = planned.values, planned.was_limited
        if self._limits:
            found = self._limits(action[None], self._state(observation), self._previous)
            action, flags = found.actions[0], flags | np.concatenate([found.range, found.speed])
        self._report.limited_steps += bool(flags.any())
        for counts, channels in zip(self._report.limited.values(), flags, strict=True):
            counts.update(self._names[channels].tolist())
        return action

    def _in_dataset_keys(self, observation: Observation) -> Observation:
        """Undoes the server's `--key` options."""
        renamed = dict(observation)
        for key, entry in self._facts["inputs"].items():
            if entry["dtype"] == "uint8":
                renamed[key] = observation[entry["keys"][0]]
            else:
                renamed[key] = read_column(observation, entry.get("ways", [entry["keys"]]))
        return renamed


def _copied(key: str, value: Any) -> Any:
    if isinstance(value, str | int | None):
        return value
    if (array := np.array(value)).dtype.hasobject:
        raise RobomillError(f"observe() gave {type(value).__name__} as {key}, not numbers or text.")
    return array


def _opened(
    policy: "str | os.PathLike[str] | LoadedModel | PolicyClient",
    limits: LimitsConfig | None,
    held: ExitStack,
) -> tuple[RobotPolicy, Callable[[], None] | None]:
    """Returns the policy, and the function that warms it up if it is in this process."""
    if is_url(policy):
        policy = held.enter_context(connect(str(policy)))
    if isinstance(policy, PolicyClient):
        if "motion" not in policy.metadata:
            raise RobomillError(f"{policy.url} is no robomill serve, or an older one. Upgrade it.")
        return policy, None
    from robomill.inference.export import LoadedModel, load  # late, since these import torch
    from robomill.inference.local_policy import LocalPolicy

    if not isinstance(policy, LoadedModel | str | os.PathLike):
        raise RobomillError(
            f"The policy is {type(policy).__name__}. Give a server's address, an export, or what "
            "robomill.load or robomill.connect returned."
        )
    local = LocalPolicy(policy if isinstance(policy, LoadedModel) else load(policy), limits)
    return local, local.warm_up


def _loop_limits(
    served: Mapping[str, float] | None,
    are_on: bool,
    range_margin: float | None,
    speed_factor: float | None,
) -> LimitsConfig | None:
    """Returns the loop's limits, which may be narrower than those of the policy's side."""
    usual = parse(LimitsConfig, served) if served else DEFAULT_LIMITS
    chosen = chosen_limits(are_on, range_margin, speed_factor, usual)
    for name, value in vars(chosen).items() if chosen and served else []:
        if value > (theirs := getattr(usual, name)):
            raise RobomillError(
                f"{name}={value:g} would have no effect, since the server's is {theirs:g}. Serve "
                f"with --{name.replace('_', '-')} {value:g}."
            )
    return chosen


def _recorder(
    folder: str | os.PathLike[str], facts: Mapping[str, Any], rate: float, flip: Flip | None
) -> "Recorder":
    from robomill.data.formats.lerobot.recorder import Recorder

    trials = replace(parse(TrialFormat, facts["trials"]), fps=rate)
    return Recorder(folder, trials, flip or facts["flip"])


def _require_positive(**options: float | None) -> None:
    for name, value in options.items():
        is_count = name in ("steps", "execute")
        kind, what = (Integral, "whole number") if is_count else (Real, "number")
        if value is not None and not (isinstance(value, kind) and 0 < value < math.inf):
            raise RobomillError(f"{name}={value!r:.40} must be a {what} above 0.")


def _checked_rate(rate: float | None, fps: float | None) -> float:
    if not (chosen := rate or fps):
        raise RobomillError("The policy's dataset states no frame rate. Give one as rate.")
    if fps and not math.isclose(chosen, fps, rel_tol=0.01):
        log.warning(f"rate={chosen:g}: the policy learned from {fps:g} steps a second.")
    return float(chosen)
