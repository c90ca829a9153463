"""Commands that run while a test acts on them."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

from support.project import Outcome

DEADLINE = 400  # seconds; only so that a fault cannot hang the suite


@contextmanager
def running(project, command, log="background.log"):
    with (project.folder / log).open("a") as file:
        process = subprocess.Popen(
            command, cwd=project.folder, stdout=file, stderr=file, start_new_session=True
        )
    process.log = project.folder / log
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(process, condition, pause=0.001, *, may_end=False):
    end = time.monotonic() + DEADLINE
    while not (found := condition()):
        if not may_end:
            assert process.poll() is None, f"it ended before its moment:\n{process.log.read_text()}"
        assert time.monotonic() < end, process.log.read_text()
        time.sleep(pause)
    return found


def outcome_of(process, succeeds=True):
    outcome = Outcome(process.wait(DEADLINE), "", process.log.read_text())
    assert (outcome.code == 0) == succeeds, outcome.output
    return outcome
