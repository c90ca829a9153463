"""Makes sure that a robot's stop function is called, however its control loop ends."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from robomill.utils.errors import RobomillError

T = TypeVar("T")
POLL_SECONDS = 0.02  # how soon a signal or a stall is noticed
SLOW_STOP_SECONDS = 2
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
log = logging.getLogger(__name__)


class StopGuard:
    """Stops the robot at the loop's end, at a signal, and if one of the user's functions hangs.

    Python would raise KeyboardInterrupt at any line, such as halfway through a command to the
    motors, or just before the call of `stop`. So a signal is only noted, and raised by `check`.
    """

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop, self._lock = stop, threading.Lock()
        self._is_stopped = False
        self._failure: BaseException | None = None
        self._signal: int | None = None
        self._deadline, self._stall = math.inf, ""

    def stop(self) -> None:
        """Calls the stop function, unless that was done.

        It waits for a call that the watchdog has under way, and raises what that raised.
        """
        with self._lock:
            self._stop_once()
            failure, self._failure = self._failure, None
        if failure:
            raise failure

    @contextmanager
    def armed(self) -> Iterator[None]:
        """Watches for signals and stalls within the block, and stops the robot at its end."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in SIGNALS if is_main and hasattr(signal, name)]
        usual = (signal.SIG_DFL, signal.default_int_handler)  # a program's own handlers stay
        earlier = {n: signal.signal(n, self._note) for n in numbers if signal.getsignal(n) in usual}
        try:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
            yield
        finally:
            try:
                self.stop()
            finally:
                for number, handler in earlier.items():
                    signal.signal(number, handler)
        self._raise_signal()

    def call(self, name: str, function: Callable[[], T], seconds: float) -> T:
        """Calls a function of the user's, unless the robot is stopped. It may take `seconds`."""
        with self._lock:
            self.check()
            self._stall = f"{name}() did not return within {seconds:.3g} s."
            self._deadline = time.monotonic() + seconds
        try:
            return function()
        finally:
            self._deadline = math.inf

    def command(self, act: Callable[[], object], seconds: float) -> None:
        """Calls `act`. If it hangs, it may undo the watchdog's stop, which is then repeated."""
        was_running = not self._is_stopped
        try:
            self.call("act", act, seconds)
        finally:
            with self._lock:
                if was_running and self._is_stopped:
                    self._call_stop()

    def check(self) -> None:
        """Raises if a signal has come, or if the watchdog has stopped the robot."""
        self._raise_signal()
        if self._is_stopped:
            raise RobomillError(self._stall)

    def sleep_until(self, moment: float) -> None:
        """Waits until a time of `time.monotonic`, and checks meanwhile."""
        while (left := moment - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, POLL_SECONDS))

    def _stop_once(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self._call_stop()

    def _call_stop(self) -> None:
        message = "stop() has not returned within %g s. The robot may still be moving."
        alarm = threading.Timer(SLOW_STOP_SECONDS, log.error, (message, SLOW_STOP_SECONDS))
        alarm.daemon = True
        alarm.start()
        try:
            self._stop()
        except BaseException as error:
            error.add_note("stop() failed, so the robot may still be moving.")
            raise
        finally:
            alarm.cancel()

    def _note(self, number: int, _: Any) -> None:
        is_repeated, self._signal = self._signal is not None, number
        if is_repeated and self._deadline < math.inf:  # a second one interrupts a hanging function
            self._raise_signal()

    def _raise_signal(self) -> None:
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal is not None:
            raise SystemExit(128 + self._signal)

    def _watch(self) -> None:
        while not self._is_stopped:
            time.sleep(POLL_SECONDS)
            with self._lock:
                if time.monotonic() > self._deadline:
                    try:
                        self._stop_once()
                        log.error("%s The loop has called stop().", self._stall)
                    except BaseException as error:
                        self._failure = error
                        log.exception(self._stall)
