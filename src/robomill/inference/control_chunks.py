"""Asks a policy for the next chunk of actions while the robot executes the last one."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from robomill.inference.control_guard import POLL_SECONDS, StopGuard
from robomill.inference.protocol import DELAY, RESET, UNDER_WAY
from robomill.utils.errors import RobomillError
from robomill.utils.numbers import as_numbers

Request = dict[str, Any]
REMEMBERED_LATENCIES = 8
LATENCY_MARGIN = 1.2
SPARE_STEPS = 2


class RobotPolicy(Protocol):
    """A policy that speaks the server's protocol: a `PolicyClient` or a `LocalPolicy`."""

    metadata: dict[str, Any]

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]: ...


class PlannedAction(NamedTuple):
    """One row of a chunk."""

    values: NDArray[np.float64]
    was_limited: NDArray[np.bool_]
    """Where the policy's side limited it, as (2, channels): for its range, and for its speed."""
    due: float
    """The time that it is meant for, by `time.monotonic`."""


@dataclass
class _Call:
    reply: "Future[dict[str, Any]]"
    began: float
    executed: int = 0
    """How many actions the robot has got since the call's observation."""


class ChunkQueue:
    """Holds the actions that are still to be executed, and refills itself in the background."""

    def __init__(
        self, policy: RobotPolicy, guard: StopGuard, rate: float, execute: int, timeout: float
    ) -> None:
        self._policy, self._guard, self._period = policy, guard, 1 / rate
        self._execute, self._timeout = execute, timeout
        self._shape = (policy.metadata["chunk_steps"], policy.metadata["action_dim"])
        self._actions: deque[PlannedAction] = deque()
        self._call: _Call | None = None
        self.latencies: list[float] = []
        """The seconds that each reply took."""
        # An executor's thread would keep the program from exiting while a policy hangs.
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="policy", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Lets a call that is under way end, but waits no longer than the timeout."""
        self._work.put(None)
        self._thread.join(self._timeout)

    def submit(self, function: Callable[[], Any]) -> "Future[Any]":
        """Runs a function on the policy's thread."""
        future: Future[Any] = Future()
        self._work.put((function, future))
        return future

    def wait(self, future: "Future[Any]", deadline: float) -> bool:
        """Returns whether a result came by the deadline. A failure or a signal is raised."""
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            self._guard.check()
            wait([future], min(left, POLL_SECONDS))
        if is_done := future.done():
            future.result()
        return is_done

    def start(self, new_request: Callable[[], Request], seconds: float) -> None:
        """Gets the first chunk while the robot stands still, which may take `seconds`.

        A reply that is too old to act on is asked for once more, as a new prompt is slow at first.
        """
        oldest = self._shape[0] * self._period + self._timeout
        for _ in range(2):
            self.latencies.clear()
            call = self._ask(new_request() | {RESET: True})
            if not self.wait(call.reply, call.began + seconds):
                raise RobomillError(f"The policy gave no first chunk within {seconds:g} s.")
            if self.latencies[-1] <= oldest:
                self._take(call.reply.result(), time.monotonic(), 0)
                return
        raise RobomillError(
            f"The policy takes {self.latencies[-1]:.3g} s for a chunk that lasts "
            f"{oldest - self._timeout:.3g} s, so its actions would be stale. Run it on a faster "
            "device, or let the robot wait for it with a larger timeout."
        )

    def next(
        self, new_request: Callable[[], Request], now: float, pause: Callable[[], None]
    ) -> PlannedAction:
        """Returns the action for the step observed at `now`.

        If there is none yet, it waits, and calls `pause` once that has taken a whole step.
        """
        if (call := self._call) and call.reply.done():
            self._take(call.reply.result(), call.began, call.executed)
        if not self._call and self._shape[0] - len(self._actions) >= self._asking_step:
            self._ask(new_request()).began = now
        if not self._actions and (call := self._call):
            deadline = call.began + call.executed * self._period + self._timeout
            if not self.wait(call.reply, min(now + self._period, deadline)):
                pause()
            if not self.wait(call.reply, deadline):
                raise RobomillError(
                    f"The policy gave no chunk within timeout={self._timeout:g} s of the end of "
                    "the last one."
                )
            self._take(call.reply.result(), call.began, call.executed)
        if self._call:
            self._call.executed += 1
        return self._actions.popleft()

    @property
    def _delay(self) -> int:
        """The steps that the next reply is expected to take at most."""
        slowest = max(self.latencies[-REMEMBERED_LATENCIES:], default=0)
        return math.ceil(LATENCY_MARGIN * slowest / self._period)

    @property
    def _asking_step(self) -> int:
        """The row of a chunk at which the next is asked for: earlier, if it would come too late."""
        steps = self._shape[0]
        return max(min(self._execute, max(steps - self._delay - SPARE_STEPS, steps // 2)), 1)

    def _ask(self, request: Request) -> _Call:
        under_way = np.array([own.values for own in self._actions]).reshape(-1, self._shape[1])
        request = request | {UNDER_WAY: under_way, DELAY: min(self._delay, len(under_way))}
        began = time.monotonic()

        def timed() -> dict[str, Any]:
            reply = self._policy.infer(request)
            self.latencies.append(time.monotonic() - began)
            return reply

        self._call = _Call(self.submit(timed), began)
        return self._call

    def _take(self, reply: Mapping[str, Any], began: float, executed: int) -> None:
        """Switches to a reply's chunk, without the rows for steps that have passed."""
        actions = as_numbers("The policy's reply", reply.get("actions"))
        if actions.shape != self._shape:
            raise RobomillError(f"The policy's actions are {actions.shape}, not {self._shape}.")
        if not np.isfinite(actions).all():
            raise RobomillError("The policy's actions: not all values are finite.")
        limited, nowhere = reply.get("limited", {}), np.zeros(self._shape, bool)
        flags = np.stack([limited.get(kind, nowhere) for kind in ("range", "speed")], axis=1)
        self._call = None
        self._actions = deque(
            PlannedAction(actions[row], flags[row], began + row * self._period)
            for row in range(executed, len(actions))
        )

    def _serve(self) -> None:
        while work := self._work.get():
            function, future = work
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
