"""Extends the Slurm plug-in's executor, so that it works within a site's limits.

A job is submitted exactly once, however often Slurm defers it or fails to answer. The plug-in alone
fails a job at the first refusal or timeout, asks `sinfo` and `sacctmgr` for what a site may keep
private, and waits forever for a job that is preempted for good, can never start, or has left the
queue unseen.
"""

import os
import re
import shlex
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from robomill.artifacts.manifest import MANIFEST, RECEIPT
from robomill.config.cluster import minutes
from robomill.launch.slurm import CLIENT_VARIABLES, SlurmError, ask, requeue

LONGEST_PAUSE = 30  # seconds between polls of the queue
ABSENT_SECONDS = 300  # for a job's last files to show, or a site's cached squeue to list a new job
GROUP_LIMIT = "group_limit"
"""A resource, such as `240m`, that caps the time of the job's group. A number would be added up."""
NEVER_STARTS = re.compile(r"PartitionTimeLimit|(Assoc|QOS)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+")
"""The reasons for which Slurm keeps a job pending whose size its partition or QOS forbids."""
LONGEST_RETRY_PAUSE = 30  # seconds between two tries
SETTLING_SECONDS = 5  # for a controller that answers again to work off what it was sent
OWN_LIMIT = re.compile(r"AssocMaxSubmitJobLimit|QOSMaxSubmitJobPerUserLimit")
SHARED_LIMIT = re.compile(r"GrpSubmitJobs|MaxSubmitJobsPerAccount|temporarily un")
NO_ANSWER = re.compile(
    r"timed out|Unable to contact slurm controller|Zero Bytes were transmitted|standby mode"
    r"|Connection re(fused|set)|Communication \w+ failure|Unexpected message received"
    r"|Transport endpoint is not connected"
)


class SlurmExecutor(plugin.Executor):  # type: ignore[misc]
    """Submits and polls Slurm jobs, with retries, requeues and detection of lost jobs."""

    def __init__(self, workflow: Any, logger: Any) -> None:
        if "SLURM_JOB_ID" in os.environ:  # the plug-in would drop the clients' variables too
            for name in list(os.environ):
                if name.startswith("SLURM_") and name not in CLIENT_VARIABLES:
                    del os.environ[name]
        self._unfinished: dict[str, int] = {}
        """How many artifacts each submitted job still lacked at submission, by Slurm job id."""
        self._absent_since: dict[str, float] = {}
        """When each active job that the queue does not list was first missed, by Slurm job id."""
        super().__init__(workflow, logger)
        self._submitter = Submitter(self.run_uuid, logger.warning)
        self._fallback_partition = ""  # Slurm knows its default

    def get_account_arg(self, job: Any) -> Iterator[str]:
        """Leaves it to Slurm to check the account, and to take the user's default one."""
        accounts = str(job.resources.get("slurm_account") or "").replace(",", " ").split()
        yield f"--account={shlex.quote(accounts[0])}" if accounts else ""

    def run_job(self, job: Any) -> None:
        try:
            submitted = self._submit(job)
        except AbandonedError:
            return
        except Exception as error:  # an exception in this thread would go unseen
            self._report_job_error_threadsafe(SubmittedJobInfo(job), f"{error}\n")
        else:
            self._report_job_submission_threadsafe(submitted)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        hopeless = {}
        if active_jobs:
            with suppress(SlurmError):  # the next poll tries again
                hopeless = self._tend({own.external_jobid for own in active_jobs})
        for own in active_jobs:
            if reason := hopeless.get(own.external_jobid):
                self.report_job_error(own, f"Slurm would never start the job: {reason}.\n")
        others = [own for own in active_jobs if own.external_jobid not in hopeless]
        async for own in super().check_active_jobs(others):
            if not self._report_if_forgotten(own):
                yield own
        # Slurm forgets a job soon after its end.
        pause: float = self.next_seconds_between_status_checks  # type: ignore[has-type]
        self.next_seconds_between_status_checks = min(pause, LONGEST_PAUSE)

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        """Reports a failure, or resubmits a timed-out group that has finished any shard."""
        job, slurm_id = job_info.job, job_info.external_jobid
        is_timed_out = group_minutes(job) and slurm_id and "'TIMEOUT'" in (msg or "")
        if is_timed_out and _unfinished(job) < self._unfinished[slurm_id]:
            self.logger.warning(f"Slurm job {slurm_id} ran out of time. Another does the rest.")
            with suppress(RuntimeError):  # Snakemake is stopping
                self._job_submission_executor.submit(self.run_job, job)
            return
        if job.is_group() and msg:  # Snakemake omits the message for a group
            self.logger.error(msg.strip(), extra={"failed_jobids": _jobids(job)})
        super().report_job_error(job_info, msg, **details)

    def cancel(self) -> None:
        self._submitter.stop()
        self._job_submission_executor.shutdown(cancel_futures=True)
        with suppress(SlurmError):  # by name, which also finds one whose answer was lost
            ask("scancel", f"--name={self.run_uuid}", tries=1)
        super().cancel()

    def _submit(self, job: Any) -> SubmittedJobInfo:
        plugin.validate_slurm_extra(job)
        wildcards = plugin.get_job_wildcards(job)
        comment = f"rule_{job.name}_wildcards_{wildcards}" if wildcards else f"rule_{job.name}"
        logs = self.slurm_logdir / f"{'group' if job.is_group() else 'rule'}_{job.name}" / wildcards
        logs.mkdir(parents=True, exist_ok=True)
        options = {
            "run_uuid": self.run_uuid,
            "slurm_logfile": logs / "%j.log",
            "comment_str": comment,
            "account": next(self.get_account_arg(job)),
            "partition": self.get_partition_arg(job),
            "workdir": self.workflow.workdir_init,
        }
        command = plugin.get_submit_command(
            job, options, self.workflow.executor_settings, self._failed_nodes
        )
        command += plugin.set_gres_string(job)
        if limit := group_minutes(job):
            command += f" --time={limit}"
        script, unfinished = f"#!/bin/sh\n{self.format_job_exec(job)}\n", _unfinished(job)
        self.logger.debug(f"sbatch call: {command}\nsbatch script:\n{script}")
        answer = self._submitter.submit(command, script, comment, self._unfinished)
        slurm_id = plugin.validate_or_get_slurm_job_id(answer.strip().split(";")[0], answer)
        self._unfinished[slurm_id] = unfinished
        clusters = map(job.resources.get, ["cluster", "clusters", "slurm_cluster"])
        self._submitted_job_clusters.update(filter(None, clusters))
        log = logs / f"{slurm_id}.log"
        self.logger.info(
            f"Job {job.jobid} is Slurm job {slurm_id} (log: {log}).",
            extra={"jobids": _jobids(job), "slurm_job": slurm_id, "slurm_log": log},
        )
        return SubmittedJobInfo(job, external_jobid=slurm_id, aux={"slurm_logfile": log})

    def _report_if_forgotten(self, own: Any) -> bool:
        """Judges a job by its manifests if Slurm has forgotten it, and returns whether it did.

        That happens when Snakemake is suspended or cut off for longer than `MinJobAge`, and to a
        job that Slurm will not requeue after a preemption or the loss of its node.
        """
        job, slurm_id = own.job, own.external_jobid
        if slurm_id not in self._absent_since:
            return False
        if {Path(file).name for file in job.output} == {RECEIPT} and not _unfinished(job):
            self.report_job_success(own)
        elif time.monotonic() >= self._absent_since[slurm_id] + ABSENT_SECONDS:
            self.report_job_error(
                own, f"Slurm job {slurm_id} left the queue, and was not seen to finish.\n"
            )
        else:
            return False
        return True

    def _tend(self, active: set[str]) -> dict[str, str]:
        """Requeues the jobs that preemption has canceled, and cancels those that can never start.

        Returns the reasons of the latter, by their ids. It also notes which jobs are absent.
        """
        states, hopeless = "--states=all", {}
        lines = ask("squeue", "-ah", states, f"--name={self.run_uuid}", "--format=%i|%T|%P|%r")
        rows = [line.split("|", 3) for line in lines.splitlines() if line.count("|") >= 3]
        if not self._submitted_job_clusters:  # whose jobs squeue leaves out
            absent = {job for job in active if job in self._unfinished} - {row[0] for row in rows}
            self._absent_since = {j: self._absent_since.get(j, time.monotonic()) for j in absent}
        for job, state, partitions, reason in rows:
            if job in active and state == "PREEMPTED":
                with suppress(SlurmError):  # the next poll tries again
                    requeue(job)
            # With several partitions, the reason is that of only one.
            never_starts = NEVER_STARTS.fullmatch(reason) and "," not in partitions
            if job in active and state == "PENDING" and never_starts:
                hopeless[job] = reason
        if hopeless:
            ask("scancel", *hopeless)
        return hopeless


def group_minutes(job: Any) -> int | None:
    """Returns the time limit of a group of shards. It is long enough for the slowest of them."""
    if not (job.is_group() and (cap := job.resources.get(GROUP_LIMIT))):
        return None
    longest = max(member.resources.get("runtime", 0) for member in job.jobs)
    return int(min(job.resources.get("runtime", 0), max(longest, minutes(cap)))) or None


def _jobids(job: Any) -> list[int]:
    """Returns Snakemake's id of a job, or the ids of a group's jobs."""
    return [own.jobid for own in (job.jobs if job.is_group() else [job])]


def _unfinished(job: Any) -> int:
    """Counts a job's unfinished artifacts by manifest, as Snakemake may remove receipts."""
    return sum(not Path(receipt).with_name(MANIFEST).exists() for receipt in job.output)


class AbandonedError(SlurmError):
    """Signals that the submitter was stopped while a job waited for its next try."""


class Submitter:
    """Submits jobs that share a name. Their comments tell them apart."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self._stopped = Event()
        self._said: set[str] = set()

    def submit(self, command: str, script: str, comment: str, earlier: Collection[str]) -> str:
        """Runs an `sbatch --parsable` command until Slurm has the job, and returns its output.

        `earlier` holds the ids of jobs that may have this comment from another attempt.
        """
        pauses, was_queue_empty = _pauses(), False
        while True:
            self._wait(next(pauses))
            done = subprocess.run(command, shell=True, input=script, capture_output=True, text=True)
            if not done.returncode:
                return done.stdout
            reason = " ".join(done.stderr.replace("sbatch: error: ", "").split())
            # A limit that refuses a user's only job will never clear. It takes two refusals to
            # know, since the last job may have ended between the first refusal and the poll.
            is_own_limit = OWN_LIMIT.search(reason) and not was_queue_empty
            if not (is_own_limit or SHARED_LIMIT.search(reason) or NO_ANSWER.search(reason)):
                raise SlurmError(f"Slurm refused the job: {reason}")
            was_queue_empty = bool(is_own_limit) and not self._queue("--format=%i")
            if reason not in self._said and not was_queue_empty:
                self._said.add(reason)
                self._warn(f"Slurm takes no job just now, so submission waits: {reason}")
            if NO_ANSWER.search(reason) and (job := self._taken(comment, earlier)):
                return job

    def stop(self) -> None:
        """Ends every wait, now and later, with an `AbandonedError`."""
        self._stopped.set()

    def _taken(self, comment: str, earlier: Collection[str]) -> str | None:
        """Returns the job's id, if Slurm took it and only the answer was lost."""
        for pause in (0, SETTLING_SECONDS):
            self._wait(pause)
            for line in self._queue("--states=all", f"--name={self._name}", "--format=%i|%k"):
                job, _, its_comment = line.partition("|")
                if its_comment == comment and job not in earlier:
                    return job
        return None

    def _queue(self, *options: str) -> list[str]:
        """Returns lines about the user's jobs, as soon as the controller answers."""
        pauses = _pauses()
        while True:
            self._wait(next(pauses))
            try:
                return ask("squeue", "--all", "--me", "--noheader", *options, tries=1).splitlines()
            except SlurmError as error:
                if not NO_ANSWER.search(str(error)):
                    raise

    def _wait(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise AbandonedError("The job was not submitted, since Snakemake is stopping.")


def _pauses() -> Iterator[float]:
    pause = 0.0
    while True:
        yield pause
        pause = min(1.3 * pause + 1, LONGEST_RETRY_PAUSE)
