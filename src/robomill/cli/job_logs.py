"""Follows the logs of running jobs, here or on a cluster, and tells their lines apart."""

import os
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from robomill.pipeline.snakemake.logger_plugin import StartedJob

TRAINING = re.compile(r"step (\d+)/(\d+)  ")
STOPPED = re.compile(r"Stopped \S+\. |Training stopped: ")
ROUTINE = re.compile(
    r"\w+: (Built \S+ in |Slurm job \d+ on |[\d,]+ of [\d,]+ parameters learn\.$|\s*$)"
    r"|fetch: Recorded \d+ of |(fetch|descriptions): Episode \d+: "
    r"|preflight: (\d+ checks passed;|[\d,]+ linear layers train in FP8)"
    r"|text_embeddings: \d+ prompts, "
)
"""Matches `STEP: LINE` if the line only shows progress. Any other may be a warning."""
CAUSE = re.compile(r"Error: |Traceback \(most recent call last\)|Fatal Python error")
FROM_SLURM = re.compile(r"(slurmstepd\S*:|srun:|\[\S+\]) error: ")
HOLD_SECONDS = 10  # for a job to end after an error, which is then printed only as its cause
TAIL = 10  # lines
TAIL_BYTES = 2**14


class Lines:
    """Splits a stream of bytes into lines. Of a redrawn line, it keeps the last state."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes, *, is_last: bool = False) -> list[str]:
        """Returns the lines that `data` completes."""
        *whole, self._rest = (self._rest + data).split(b"\n")
        self._rest = self._rest[self._rest.rfind(b"\r", 0, -1) + 1 :]
        if is_last and self._rest:
            whole, self._rest = [*whole, self._rest], b""
        return [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in whole]


class JobLog:
    """Reads what a job adds to its log."""

    def __init__(self, job: StartedJob) -> None:
        self.job = job
        self.latest = ""
        """The last line, or until there is one what the job is waiting for."""
        self.training = ""
        """A training's last line of progress, unless it has stopped since."""
        self.fraction = 0.0
        """The share of its steps that a training has taken."""
        self.is_built = False
        self._offset, self._lines = job.offset, Lines()
        self._tail: deque[str] = deque(maxlen=TAIL)
        self._cause: list[str] = []
        self._held: list[str] = []
        self._held_since = 0.0

    def read(self, *, is_last: bool = False) -> list[str]:
        """Returns the new lines to print. An error is held back while the job may be ending."""
        ready: list[str] = []
        for line in self._lines.feed(self._new_bytes(), is_last=is_last):
            self._tail.append(line)
            self.latest = line.strip() or self.latest
            self.is_built |= line.startswith(f"Built {self.job.name} in ")
            self.training = "" if STOPPED.match(line) else self.training
            if training := TRAINING.match(line):  # so it has survived any error before
                self.training, self._cause = line, []
                self.fraction = int(training[1]) / max(int(training[2]), 1)
                ready += [*self.release(), line]
            elif self._cause or CAUSE.match(line):
                self._held_since = self._held_since if self._held else time.monotonic()
                self._cause.append(line)
                self._held.append(line)
            else:
                ready.append(line)
        if time.monotonic() > self._held_since + HOLD_SECONDS:
            ready += self.release()
        return self._news(ready)

    def release(self) -> list[str]:
        """Returns the lines that were held back."""
        held, self._held = self._held, []
        return self._news(held)

    def take_error(self) -> list[str]:
        """Returns the error or traceback with which the job has ended, if it printed one."""
        self._held = []
        return self._cause

    def last_lines(self) -> list[str]:
        """Returns the end of this attempt's log."""
        return list(self._tail) if self.job.all_attempts else tail(self.job.log)

    def _news(self, lines: list[str]) -> list[str]:
        step = self.job.name.partition("/")[0]  # the rule's name may have a module's prefix
        return [line for line in lines if not ROUTINE.match(f"{step}: {line}")]

    def _new_bytes(self) -> bytes:
        if self.job.all_attempts:
            # It may not exist yet. Opening it anew makes NFS fetch what another node has written.
            with suppress(OSError), self.job.all_attempts.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
                self._offset += len(data)
                return data
        return b""


def tail(log: Path | None) -> list[str]:
    """Returns the last lines of a log, or none if it cannot be read."""
    return _last_lines(log)[-TAIL:]


def slurm_errors(log: Path | None) -> list[str]:
    """Returns what Slurm itself says in its log of a job, such as that memory or time ran out."""
    return list(dict.fromkeys(filter(FROM_SLURM.match, _last_lines(log))))


def _last_lines(log: Path | None) -> list[str]:
    if log:
        with suppress(OSError), log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
            return Lines().feed(file.read(), is_last=True)
    return []
