"""How a job's processes learn that they are to stop."""

import os
import signal
import threading
import time

from robomill.artifacts.attempts import Cause

CAUSES: dict[int, Cause] = {signal.SIGURG: "time limit", signal.SIGTERM: "cancelled"}


class StopRequest:
    """Notes the signals that ask a training to save and stop, which would otherwise end it."""

    def __init__(self) -> None:
        self.signal: int | None = None
        for number in CAUSES:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        if self.signal != signal.SIGTERM:
            self.signal = number


def die_with(parent: int) -> None:
    """torchrun gives each rank a session of its own, which a kill of the job's group misses."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
