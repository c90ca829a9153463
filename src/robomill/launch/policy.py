"""What becomes of a Slurm job whose training stops short of its target.

The cluster's doing (a time limit, preemption, a lost node) is requeued, which keeps the job's id,
so Snakemake simply goes on waiting. A cancel or an error of the training's own is final.
"""

import signal
import threading
import time
from dataclasses import replace

from robomill.artifacts.attempts import Attempt, Cause, Ending, attempts
from robomill.artifacts.run import Run
from robomill.cluster.slurm import JobStatus, SlurmError, all_nodes_answer, requeue
from robomill.launch.signals import StopRequest

LAST_MOMENT = 5  # seconds before the time limit
LONGEST_PAUSE = 300  # seconds between two questions to Slurm, whose limit may be changed
FRUITLESS_ATTEMPTS = 3
REQUEUED: tuple[Cause, ...] = ("time limit", "preempted", "node failure")
# A rank whose neighbour's node is gone hangs, aborts or sees a connection close.
MAY_BE_A_NODE: tuple[Cause, ...] = ("killed", "hung", "lost contact")


class Policy:
    def __init__(self, job: str, nodes: int, run: Run, stop: StopRequest) -> None:
        self._job = job
        self._nodes = nodes
        self._run = run
        self._stop = stop
        self._restarts = JobStatus.of(job).restarts
        self._verdict: Ending | None = None
        self._deciding = threading.Lock()

    def watch(self, attempt: Attempt) -> None:
        """Also act when there is no time left to wait for a save, or the warning never came."""
        threading.Thread(target=self._keep_watching, args=[attempt], daemon=True).start()

    def settle(self, attempt: Attempt, ending: Ending) -> Ending:
        """Record the true cause of what the ranks have reported, and requeue if it calls for it."""
        with self._deciding:
            if self._verdict:
                ending = replace(self._verdict, step=ending.step)
                attempt.end(ending)
                return ending
            attempt.end(ending)  # in case that Slurm does not answer
            ending = self._judge(ending)
            self._verdict = ending
            attempt.end(ending)
            if ending.cause in REQUEUED:
                requeue(self._job)
            return ending

    def _judge(self, ending: Ending) -> Ending:
        status = JobStatus.of(self._job)
        cause: Cause | None = None
        if status.restarts > self._restarts:
            cause = "requeued"
        elif status.is_preempted:
            cause = "preempted"
        elif not status.is_running:
            cause = "time limit" if status.seconds_left <= 0 else "cancelled"
        elif ending.cause in MAY_BE_A_NODE and self._nodes > 1:
            cause = None if all_nodes_answer(self._nodes) else "node failure"
        if cause:
            ending = Ending(cause=cause, step=ending.step)
        if ending.cause in ("time limit", "node failure") and self._is_fruitless():
            message = (
                f"{FRUITLESS_ATTEMPTS} attempts in a row saved nothing, the last for a "
                f"{ending.cause}. Raise resources.time or resources.save_seconds."
            )
            return Ending(cause="error", message=message, step=ending.step)
        return ending

    def _is_fruitless(self) -> bool:
        saved = max(self._run.saved_steps(), default=0)
        records = (attempt.record for attempt in attempts(self._run))
        return (
            sum((r.job, r.from_step) == (self._job, saved) for r in records) >= FRUITLESS_ATTEMPTS
        )

    def _keep_watching(self, attempt: Attempt) -> None:
        ask_at = 0.0
        while not self._verdict:
            time.sleep(1)
            if self._stop.signal != signal.SIGTERM and time.monotonic() < ask_at:
                continue
            try:
                status = JobStatus.of(self._job)
                spare = status.seconds_left - LAST_MOMENT
                ask_at = time.monotonic() + min(spare, LONGEST_PAUSE)
                if spare <= 0 or (self._stop.signal == signal.SIGTERM and not status.is_running):
                    self.settle(attempt, attempt.first_cause() or Ending(cause="time limit"))
            except SlurmError as error:
                print(f"Warning: {error}", flush=True)
                time.sleep(LAST_MOMENT)
