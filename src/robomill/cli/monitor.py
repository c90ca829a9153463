"""Decides what `robomill run` shows of Snakemake's events and of the jobs' logs."""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby, takewhile
from pathlib import Path

from robomill.artifacts.spec import HASH
from robomill.cli.job_logs import STOPPED, TAIL, TRAINING, JobLog, Lines, slurm_errors, tail
from robomill.cli.screen import (
    Bar,
    Captured,
    Screen,
    State,
    capturing_output,
    duration,
    flush_streams,
)
from robomill.pipeline.snakemake.logger_plugin import SUMMARY, StartedJob

Key = int | str
TICK = 0.25  # seconds between two looks at the logs
TICK_PER_JOB = 0.01  # seconds; more jobs are looked at less often, to spare a shared disk
TRAINING_LINES = 10  # for each training, if there are no bars
MOST_ALIKE = 3  # messages of a step that differ only in their numbers
NOTE = re.compile("(Note|Warning): ")
NEVER_OMITTED = "Dropped episode "  # the filter itself prints only the first of these


@dataclass
class _Step:
    """Counts the jobs of one rule."""

    total: int = 0
    done: int = 0
    failed: int = 0
    seconds: float | None = None
    """How long it has had a job running, until `since`."""
    since: float | None = None

    def clock(self, *, is_running: bool) -> None:
        now = time.monotonic()
        self.seconds = (self.seconds or 0) + now - (self.since or now)
        self.since = now if is_running else None


@dataclass
class _Alike:
    """Collects a step's messages that differ only in their numbers."""

    count: int = 0
    omitted: int = 0
    last: str = ""
    log: Path | None = None


@dataclass
class _Failure:
    """Holds what is printed at the end about a failed job, or about an error of Snakemake's."""

    cause: list[str]
    job: StartedJob | None = None
    logs: list[Path | None] = field(default_factory=list)


class Monitor:
    """Observes a run. Its output does not grow with the number of shards or of training steps."""

    def __init__(self, screen: Screen, captured: Captured) -> None:
        self._screen = screen
        self._captured, self._captured_lines = captured, Lines()
        self._lock = threading.RLock()
        self._steps: dict[str, _Step] = {}
        self._running: dict[Key, JobLog] = {}
        self._ended: list[JobLog] = []
        self._failures: dict[Key, _Failure] = {}
        self._said: set[str] = set()
        self._alike: dict[tuple[str, str], _Alike] = {}
        self._omitted_headings: dict[str, str] = {}
        """Each job's last unindented line, if it was omitted."""
        self._indented: set[tuple[str, str]] = set()
        """The rule and the shape of each indented line that was printed."""
        self._tenths: dict[str, int] = {}
        self._direct: deque[tuple[float, str]] = deque(maxlen=TAIL)
        """The last lines that were written straight to stdout or stderr, with their times."""
        self._full_log: Path | None = None
        self._is_over = False

    # Snakemake's events

    def logs_to(self, file: Path) -> None:
        self._full_log = file

    def planned(self, jobs_by_rule: dict[str, int]) -> None:
        with self._lock:
            for key in list(self._running):  # an earlier command's Slurm jobs
                self._end(key)
            self._steps = {rule: _Step(count) for rule, count in jobs_by_rule.items()}
            if (total := sum(jobs_by_rule.values())) and not self._screen.is_live:
                self._screen.say([f"Running {_jobs(total)}: {', '.join(jobs_by_rule)}"])

    def started(self, key: Key, job: StartedJob) -> None:
        with self._lock:
            self._running[key] = JobLog(job)
            if isinstance(key, int):
                step = self._steps.setdefault(job.rule, _Step())
                step.failed -= self._failures.pop(key, None) is not None  # it is tried again
                step.clock(is_running=True)

    def submitted(self, key: Key, slurm_job: str) -> None:
        with self._lock:
            if (log := self._running.get(key)) and not log.latest:
                log.latest = f"Slurm job {slurm_job} is queued"
                if log.job.name.startswith("train/"):
                    self._tell(log.job, [f"Submitted as Slurm job {slurm_job}"])

    def finished(self, key: Key) -> None:
        with self._lock:
            if key in self._running and (step := self._steps.get(rule := self._end(key).job.rule)):
                step.done += 1
                if step.done == step.total:
                    self._tell_omitted(rule)
                    if not self._screen.is_live:
                        took = duration(step.seconds or 0)
                        self._screen.say([f"{rule}: {_jobs(step.done)} done in {took}"])

    def failed(
        self, key: Key, cause: list[str], slurm_log: Path | None, *, in_group: bool = False
    ) -> None:
        with self._lock:
            if not (log := self._running.get(key)):
                self.error("\n".join(cause) or f"Job {key} failed.")
                return
            self._tell(log.job, log.read(is_last=True))
            if in_group and log.is_built:  # it was another job of the group that failed
                self.finished(key)
                return
            self._failures[key] = failure = self._diagnose(log, cause, slurm_log)
            self._end(key)
            if step := self._steps.get(log.job.rule):
                step.failed += 1
            errors = [line for line in failure.cause if line.startswith("Error: ")]
            others = [line for line in reversed(failure.cause) if line[:1].strip()]
            gist = [*errors, *others, "see its log"][0].removeprefix("Error: ")
            self._tell(log.job, [f"{_title(log.job)} failed: {gist}"], "red")

    def message(self, text: str, level: int) -> None:
        with self._lock:
            style = "red" if level >= logging.ERROR else "yellow" if level > logging.INFO else None
            if text not in self._said and not text.startswith("Report: "):  # which comes last
                self._said.add(text)
                self._screen.say(text.strip().splitlines(), style)

    def error(self, text: str) -> None:
        with self._lock:
            self._failures[text] = _Failure(lines := text.strip().splitlines())
            if self._running:  # the run may go on for hours
                self._screen.say([" ".join(lines[:2])], "red")

    # The run's clock

    def echo(self, *, is_last: bool = False) -> None:
        """Prints what a user's rule, or the planner, has written straight to stdout or stderr."""
        with self._lock:
            lines = self._captured_lines.feed(self._captured.read(), is_last=is_last)
            self._direct.extend((time.monotonic(), line) for line in lines)
            self._screen.say(lines)

    def tick(self) -> float:
        """Reads the logs and redraws the bars. Returns the seconds until it is due again."""
        with self._lock:
            for log in self._running.values():
                self._tell(log.job, log.read())
            self._draw()
            return max(TICK, TICK_PER_JOB * len(self._running))

    def close(self) -> None:
        """Prints what is left, and last the cause of each failure with its log's path."""
        with self._lock:
            self._is_over = True
            with self._screen.surviving_faults():
                self.echo(is_last=True)
                for log in [*self._ended, *self._running.values()]:  # NFS may show its end late
                    self._tell(log.job, log.read(is_last=True) + log.release())
                self._tell_omitted()
                self._draw()
                self._screen.end_bars()
            alike: dict[object, list[_Failure]] = {}
            for key, own in sorted(self._failures.items(), key=lambda item: bool(item[1].job)):
                kind = (own.job.rule, _shape("\n".join(own.cause))) if own.job else key
                alike.setdefault(kind, []).append(own)
            for first, *others in alike.values():
                self._explain(first, len(others))

    def _diagnose(self, log: JobLog, reported: list[str], slurm_log: Path | None) -> _Failure:
        """Takes a job's own error as its cause, or else its last lines and how it ended."""
        job = log.job
        self.echo()
        # A rule without a log writes to the terminal, and so does a `tee` that cannot write one.
        direct = [line for when, line in self._direct if when >= job.started]
        direct = [line for line in direct if not job.log or job.log.name in line]
        # A `run:` is a Snakemake of its own, whose summary follows the exception.
        direct = list(takewhile(lambda line: not SUMMARY.match(line), direct))
        if error := log.take_error():
            return _Failure(direct + slurm_errors(slurm_log) + error, job, [job.log])
        last = log.last_lines() or tail(slurm_log)
        last += [line for line in slurm_errors(slurm_log) if line not in last]
        return _Failure(last + direct + reported, job, [job.log, slurm_log])

    def _explain(self, failure: _Failure, others: int) -> None:
        self._screen.say([""])
        if failure.job:
            more = f", and {others} more in the same way" if others else ""
            self._screen.say([f"{_title(failure.job)} failed{more}:"], "bold red")
        self._screen.say(failure.cause, None if failure.job else "red")
        logs = [log for log in failure.logs if tail(log)]  # an empty one is of no help
        self._screen.say([f"Log: {log}" for log in logs or filter(None, [self._full_log])])

    def _end(self, key: Key) -> JobLog:
        self.echo()
        self._ended.append(log := self._running.pop(key))
        self._tell(log.job, log.read(is_last=True) + log.release())
        if step := self._steps.get(rule := log.job.rule):
            step.clock(is_running=any(own.job.rule == rule for own in self._running.values()))
        return log

    # Messages

    def _tell(self, job: StartedJob, lines: Iterable[str], style: str | None = None) -> None:
        """Prints a job's lines, but none twice, and only a few of those that are alike."""
        for line in chain.from_iterable(self._due(job, own) for own in lines):
            text = line if style or STOPPED.match(line) else f"{_label(job)}: {line}"
            self._screen.say([text], style or ("yellow" if NOTE.match(line) else None))

    def _due(self, job: StartedJob, line: str) -> list[str]:
        """Returns what to print for a line. A new indented one brings back its omitted heading."""
        if training := TRAINING.match(line):
            return [line] if self._is_training_line_due(job, *map(int, training.groups())) else []
        heading = self._omitted_headings.pop(job.name, None)
        if line.startswith(" "):
            if (kind := (job.rule, _shape(line))) not in self._indented or not heading:
                self._indented.add(kind)
                return [heading, line] if heading else [line]
        elif self._is_new(job, line):
            return [line]
        else:
            heading = line
        self._omitted_headings[job.name] = heading
        return []

    def _is_training_line_due(self, job: StartedJob, step: int, last: int) -> bool:
        """Passes a training's last line, and without bars the first in each tenth of its steps."""
        tenth = TRAINING_LINES * step // max(last, 1)
        if step != last and (self._screen.is_live or step == 1):  # which has no ETA
            return False
        is_due = tenth > self._tenths.get(job.name, -1)
        self._tenths[job.name] = max(tenth, self._tenths.get(job.name, -1))
        return is_due

    def _is_new(self, job: StartedJob, line: str) -> bool:
        text = line if NOTE.match(line) else f"{_label(job)}: {line}"
        if text in self._said:
            return False
        self._said.add(text)
        if line.startswith(NEVER_OMITTED):
            return True
        alike = self._alike.setdefault((_label(job), _shape(line)), _Alike())
        alike.count += 1
        if alike.count > MOST_ALIKE:
            alike.omitted, alike.last = alike.omitted + 1, line
            alike.log = job.log.parent if job.log and alike.log not in (None, job.log) else job.log
        return alike.count <= MOST_ALIKE

    def _tell_omitted(self, rule: str | None = None) -> None:
        """Prints the last of each kind of omitted message, of one step or of all."""
        for (label, _), alike in self._alike.items():
            if alike.omitted and rule in (None, label.partition(" ")[0]):
                more = f" ({alike.omitted - 1} more like it in {alike.log})"
                self._screen.say([f"{label}: {alike.last}{more if alike.omitted > 1 else ''}"])
                alike.omitted = 0

    # Bars

    def _draw(self) -> None:
        if not self._screen.is_live:
            return
        logs = sorted(self._running.values(), key=lambda log: log.job.rule)
        running = {rule: list(own) for rule, own in groupby(logs, lambda log: log.job.rule)}
        bars = [self._bar(rule, step, running.get(rule, [])) for rule, step in self._steps.items()]
        trainings = [f"{_label(log.job)}: {log.training}" for log in logs if log.training]
        self._screen.draw(bars, [] if self._is_over else trainings)

    def _bar(self, rule: str, step: _Step, logs: list[JobLog]) -> Bar:
        step.total = max(step.total, step.done + step.failed + len(logs))  # after a `checkpoint`
        state: State = "done" if step.done == step.total else "waiting"
        details = [f"{step.failed} failed"] if step.failed else []
        if logs:
            step.clock(is_running=True)
            state = "stopped" if self._is_over else "running"
            if not self._is_over:
                details += [log.latest for log in logs if log.latest and not log.training][:1]
        done = step.done + sum(log.fraction for log in logs)
        state, count = "failed" if step.failed else state, f"{step.done}/{step.total}"
        return Bar(rule, state, done, count, step.total, step.seconds, ", ".join(details))


@contextmanager
def monitoring(screen: Screen) -> Iterator[Monitor]:
    """Yields a monitor that a thread keeps up to date. Meanwhile nothing reaches stdout."""
    is_over = threading.Event()

    def follow() -> None:
        due = 0.0
        while not is_over.is_set():
            with screen.surviving_faults():  # or a rule would wait forever at the full pipe
                monitor.echo()
                if time.monotonic() >= due:
                    due = time.monotonic() + monitor.tick()
            captured.wait(TICK / 5)

    with closing(screen), capturing_output() as captured:
        monitor = Monitor(screen, captured)
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield monitor
        finally:
            flush_streams()
            is_over.set()
            thread.join()
            with screen.surviving_faults():
                monitor.close()


def _label(job: StartedJob) -> str:
    return f"{job.rule} ({job.member})" if job.member else job.rule


def _title(job: StartedJob) -> str:
    return f"{job.name} ({job.member})" if job.member else job.name


def _shape(text: str) -> str:
    """Masks the numbers and hashes in a message."""
    return re.sub(rf"\b{HASH}\b|-?\d+([.,]\d+)*(e[-+]\d+)?", "0", text)


def _jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count} jobs"
