"""Asks a policy for the chunks of a batch of episodes, whose steps LeRobot drives."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.base import parse
from robomill.config.limits import LimitsConfig, RecordedMotion
from robomill.envs.vector import noise_seed
from robomill.inference.control_chunks import Request, RobotPolicy
from robomill.inference.lerobot_wiring import RobotStep, Wiring
from robomill.inference.limits import ActionLimits, channel_names, speedup_of
from robomill.inference.protocol import DELAY, PREVIOUS_ACTION, RESET, SEED, UNDER_WAY
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.history import History

log = logging.getLogger(__name__)

Actions = NDArray[np.float32]


class Episodes:
    """Keeps each episode's earlier steps, memory and noise seeds. All start and replan together.

    Actions come and go in the robot's order, as (episodes, steps, channels).
    """

    def __init__(self, connect: Callable[[], RobotPolicy], execute: int | None = None) -> None:
        """`execute` is how many steps of a chunk `next_steps` gives."""
        self._connect, self._connections = connect, [connect()]
        self.metadata = metadata = self._connections[0].metadata
        self.chunk_steps, horizon = metadata["chunk_steps"], metadata["action_horizon"]
        self.execute = horizon if execute is None else execute
        least = 1 if horizon == self.chunk_steps else horizon  # an ensemble counts on all of them
        if not least <= self.execute <= horizon:
            allowed = f"from {least} to {horizon}" if least < horizon else horizon
            raise RobomillError(f"--policy.n_action_steps={execute} must be {allowed}.")
        offsets = [at for own in metadata["inputs"].values() for at in own.get("offsets", [])]
        self.history_steps = 1 - min(offsets, default=0)
        self._wiring: Wiring | None = None
        self._histories: list[History[Request]] = []
        self._finished = self._limited = 0
        self.reset()
        self._limits = _limits(metadata)
        gaps = self._limits and self._limits.gaps(metadata["action_names"])
        for warning in metadata["warnings"] + (["The limits are off."] if gaps is None else gaps):
            log.warning(warning)

    @property
    def wiring(self) -> Wiring:
        """How the robot corresponds to the policy."""
        if not self._wiring:
            raise RobomillError(
                "The policy does not know the robot's cameras and joints. Outside lerobot-rollout "
                "and lerobot-eval, use robomill.control or robomill.load."
            )
        return self._wiring

    def attach(self, wiring: Wiring) -> None:
        """Sets the robot, which must be done before it is observed."""
        self._wiring, self._limits = wiring, _limits(self.metadata, wiring.robot.fps)

    def reset(self) -> None:
        """Ends the episodes under way."""
        self._finished += len(self._histories)
        self._histories, self._replans = [], 0
        self._last_chunk: Actions | None = None

    def observe(self, steps: Sequence[RobotStep]) -> None:
        """Records the present step of each episode."""
        self._histories = self._histories or [History([1 - self.history_steps]) for _ in steps]
        for history, step in zip(self._histories, steps, strict=True):
            history.add(self.wiring.request(step))

    def next_steps(self, previous: Actions | None) -> Actions:
        """Predicts the next `execute` actions. `previous` has each episode's last executed one."""
        rows = range(len(self._histories))
        extras = [{} if previous is None else self._after(previous[row]) for row in rows]
        return self._predict(extras, self.execute)

    def limited(self, planned: Actions, previous: Actions | None) -> Actions:
        """Limits each episode's next action anew, with the state of the present step."""
        if not self._limits:
            return planned
        wiring, actions = self.wiring, []
        for row, history in enumerate(self._histories):
            state = history[0][wiring.state_key] if wiring.state_key else None
            before = None if previous is None else wiring.for_policy(previous[row])
            found = self._limits(wiring.for_policy(planned[row])[None], state, before)
            self._report_limits(found.changed)
            actions.append(wiring.for_robot(found.actions[0]))
        return np.array(actions, np.float32)

    def next_chunks(self, left_over: Actions | None, delay: int) -> Actions:
        """Predicts whole chunks. That of a single robot continues the `left_over` actions."""
        extra: Request = {UNDER_WAY: np.zeros((0, self.metadata["action_dim"]))}
        if left_over is not None:
            if len(self._histories) != 1 or left_over.ndim != 2:
                raise RobomillError("Actions under way are for one robot, as (steps, channels).")
            extra = self._continuing(left_over) | {DELAY: delay}
        chunks = self._predict([extra] * len(self._histories), self.chunk_steps)
        self._last_chunk = chunks[0]
        return chunks

    def _after(self, action: Actions) -> Request:
        return {PREVIOUS_ACTION: self.wiring.for_policy(action)}

    def _continuing(self, left_over: Actions) -> Request:
        """Finds the actions under way in the last chunk, to give all of them and the one before.

        LeRobot cuts them to its `execution_horizon`, or fills that by repeating the last.
        """
        if (last := self._last_chunk) is not None:
            for start in range(len(last)):
                rows = np.arange(start, start + len(left_over)).clip(max=len(last) - 1)
                if np.array_equal(last[rows], left_over):
                    before = self._after(last[start - 1]) if start else {}
                    return before | {UNDER_WAY: self.wiring.for_policy(last[start:])}
        return {UNDER_WAY: self.wiring.for_policy(left_over)}

    def _predict(self, extras: Sequence[Request], steps: int) -> Actions:
        chunks = []
        for row, extra in enumerate(extras):
            reply = self._connection(row).infer(self._request(row) | extra)
            if limited := reply.get("limited"):
                self._report_limits((limited["range"] | limited["speed"])[:steps])
            chunks.append(self.wiring.for_robot(reply["actions"][:steps]))
        self._replans += 1
        return np.array(chunks, np.float32)

    def _connection(self, row: int) -> RobotPolicy:
        """Returns an episode's connection. They share one, unless the policy remembers."""
        if not self.metadata["needs_reset"]:
            return self._connections[0]
        if row == len(self._connections):
            self._connections.append(self._connect())
        return self._connections[row]

    def _request(self, row: int) -> Request:
        history, first_seed = self._histories[row], self.wiring.robot.first_seed
        request = history[0] | {RESET: not self._replans}
        for key, offsets in self.wiring.offsets.items():
            request[key] = np.stack([history[offset][key] for offset in offsets])
        if first_seed is not None:  # the noise of robomill's own rollouts on that seed
            request[SEED] = noise_seed(first_seed + self._finished + row, self._replans)
        return request

    def _report_limits(self, was_limited: NDArray[np.bool_]) -> None:
        """Logs the first time that the limits changed something, the tenth, and so on."""
        channels = np.asarray(was_limited.any(axis=0))
        self._limited += bool(channels.any())
        if channels.any() and str(self._limited).rstrip("0") == "1":
            names = channel_names(self.metadata["action_names"], len(channels))[channels]
            log.warning(f"The limits changed {format_list(names)}. Times so far: {self._limited}.")


def _limits(metadata: Mapping[str, Any], rate: float | None = None) -> ActionLimits | None:
    if not metadata["limits"]:
        return None
    motion, speedup = parse(RecordedMotion, metadata["motion"]), speedup_of(rate, metadata["fps"])
    return ActionLimits(motion, parse(LimitsConfig, metadata["limits"]), speedup)
