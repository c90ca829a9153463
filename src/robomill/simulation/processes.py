"""Starts worker processes, calls them, and ends them."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from robomill.errors import RobomillError

ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
PATIENCE = 2  # seconds


class Worker:
    """A fresh interpreter. A fork would inherit CUDA, and multiprocessing's spawn imports the
    caller's script again, and with it torch."""

    def __init__(self) -> None:
        self._has_ended = False
        self._connection, theirs = Pipe()
        variables = dict.fromkeys(ONE_THREAD, "1") | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "robomill.simulation.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                process_group=0,  # Ctrl-C is for the parent, which then ends its workers
            )

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self._connection.send((method, arguments))
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            # A child of the simulator may hold the pipe open after the worker's death.
            while not self._connection.poll(PATIENCE):
                if self._process.poll() is not None:
                    raise EOFError
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(answer, RobomillError):
            raise answer
        return answer

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def hang_up(self) -> None:
        """It closes its simulators, and exits."""
        self._connection.close()

    def end(self, patience: float) -> None:
        """With all that its simulators started."""
        if self._has_ended:
            return
        self._has_ended = True
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _death(self) -> RobomillError:
        self.end(PATIENCE)
        code = self._process.returncode
        how = f"with exit code {code}" if code >= 0 else f"of: {signal.strsignal(-code)}"
        return RobomillError(
            f"A simulator's process died {how}. What it printed is above. If memory ran out, "
            "lower rollouts.batch_size."
        )
