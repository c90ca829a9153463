"""A logger plug-in for Snakemake, which passes the events of a run to an `Observer`.

`robomill run` registers it in its own process, so plain `snakemake` never loads it.
"""

import logging
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import snakemake
from snakemake.logging import logger
from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent, logger_plugin_module_prefix
from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

from robomill.artifacts.manifest import RECEIPT
from robomill.artifacts.results import Results
from robomill.pipeline.plan import Plan

NAME = "robomill"
NEWS = re.compile(
    "Nothing to be done|Creating conda|Downloading and installing|Pulling|Trying to restart"
    "|Waiting at most|Terminating processes"
)
"""Matches those of Snakemake's messages below a warning that explain a wait or an end."""
SUMMARY = re.compile(r"Exiting because a job execution failed|.*\sAt least one job did not")
EXIT_STATUS = re.compile(r"CalledProcessError.*' (returned non-zero .*|died with .*)\.\s*$", re.S)
NO_RECEIPT = re.compile(rf"Cannot restore .*/{RECEIPT}: no backup found")
"""Follows the failure of each of robomill's jobs, which has no receipt to restore."""


@dataclass(frozen=True)
class StartedJob:
    """Describes a job that has been started, or submitted to a cluster."""

    rule: str
    name: str
    """Its artifact's id, or for a user's rule the rule's name with its wildcards."""
    log: Path | None = None
    all_attempts: Path | None = None
    """The log that every attempt appends to. Only robomill's own jobs have one."""
    offset: int = 0
    """Where this attempt begins in `all_attempts`."""
    member: str = ""
    """Names the experiment that it is for, if a command has several that do not share it."""
    started: float = field(default_factory=time.monotonic)


class Observer(Protocol):
    """Receives the events of a run. A job's key is Snakemake's job id, or its artifact's id."""

    def logs_to(self, file: Path) -> None: ...
    def planned(self, jobs_by_rule: dict[str, int]) -> None: ...
    def started(self, key: int | str, job: StartedJob) -> None: ...
    def submitted(self, key: int | str, slurm_job: str) -> None: ...
    def finished(self, key: int | str) -> None: ...
    def failed(
        self, key: int | str, cause: list[str], slurm_log: Path | None, *, in_group: bool
    ) -> None: ...
    def message(self, text: str, level: int) -> None: ...
    def error(self, text: str) -> None: ...


class LogHandler(LogHandlerBase):
    """Translates Snakemake's log records. Snakemake calls it in a thread of its own."""

    observer: ClassVar[Observer]
    writes_to_stream = True  # in place of Snakemake's own output
    writes_to_file = False
    has_filter = True
    has_formatter = True
    needs_rulegraph = False

    def __post_init__(self) -> None:
        self._plan: Plan | None = None
        self._artifacts: dict[str, str] = {}
        """The id of each planned artifact, by the path of its log."""
        self._members: dict[str, str] = {}
        self._workflow: Any = None
        self._errors: dict[int | None, str] = {}
        """The last exception of each thread, which goes on to report its job's failure."""
        self._slurm_logs: dict[int, Path] = {}
        self._group_causes: dict[int, str] = {}
        self._has_failed = False
        logger.addFilter(self._describe)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._translate(record, vars(record))
        except Exception:  # which would end Snakemake's thread, and with it all further output
            self.handleError(record)

    def close(self) -> None:
        logger.removeFilter(self._describe)
        while self._errors:
            self.observer.error(self._errors.popitem()[1])
        super().close()

    def _translate(self, record: logging.LogRecord, fields: dict[str, Any]) -> None:
        text, event = record.getMessage(), fields.get("event")
        for key, job in fields.get("started", {}).items():
            self.observer.started(key, job)
        if event == LogEvent.RUN_INFO:
            counts = fields["stats"].items()
            self.observer.planned({k: n for k, n in counts if k != "total" and self._does_work(k)})
        elif event == LogEvent.JOB_FINISHED:
            self.observer.finished(fields["job_id"])
        elif event == LogEvent.GROUP_ERROR:  # each of its jobs then reports an error too
            for log in fields["aux_logs"]:
                self._slurm_logs |= {job["jobid"]: Path(log) for job in fields["job_error_info"]}
        elif event == LogEvent.JOB_ERROR:
            self._fail(fields, self._errors.pop(record.thread, ""))
        elif NO_RECEIPT.match(text) or (self._has_failed and SUMMARY.match(text)):
            pass  # these add nothing to the failure itself
        elif event == LogEvent.ERROR:
            self._raise(record.thread, text)
        elif "failed_jobids" in fields:
            self._group_causes |= dict.fromkeys(fields["failed_jobids"], text)
        elif "slurm_job" in fields:
            for key in fields["jobids"]:
                self._slurm_logs[key] = fields["slurm_log"]
                self.observer.submitted(key, fields["slurm_job"])
        elif record.levelno >= logging.WARNING or (event is None and _is_news(record)):
            self.observer.message(text, record.levelno)

    def _raise(self, thread: int | None, text: str) -> None:
        if earlier := self._errors.pop(thread, None):
            self.observer.error(earlier)
        if EXIT_STATUS.search(text):
            self._errors[thread] = text
        else:
            self._has_failed = True
            self.observer.error(text)

    def _fail(self, fields: dict[str, Any], exception: str) -> None:
        self._has_failed = True
        key = fields["jobid"]
        cause = (fields["rule_msg"] or self._group_causes.pop(key, "")).strip().splitlines()
        if status := EXIT_STATUS.search(exception):
            cause.append(f"Its command {status[1]}.")
        self.observer.failed(key, cause, self._slurm_logs.get(key), in_group=fields["indent"])

    def _describe(self, record: logging.LogRecord) -> bool:
        try:
            self._describe_jobs(vars(record))
        except Exception:  # which would end the run, since Snakemake's scheduler is the caller
            self.handleError(record)
        return True

    def _describe_jobs(self, fields: dict[str, Any]) -> None:
        """Adds `started` to a record as it is logged. By `emit`, the job may be writing already."""
        if plan := fields.get("plan"):
            for handler in logger.handlers:
                if isinstance(handler, logging.FileHandler):
                    self.observer.logs_to(Path(handler.baseFilename))
            self._plan, self._workflow = plan, fields["workflow"]
            self._members = _members_by_artifact(plan)
            self._artifacts = {str(plan.results.log(a)): a for a in plan.specs}
        elif fields.get("event") == LogEvent.JOB_INFO and self._does_work(fields["rule_name"]):
            fields["started"] = {fields["jobid"]: self._job_of(fields)}
        elif "awaited" in fields:
            fields["started"] = {
                a: self._own_job(a.partition("/")[0], a) for a in fields["awaited"]
            }

    def _does_work(self, rule: str) -> bool:
        """Returns whether a rule has a command, unlike `all`, which only names targets."""
        return not (self._workflow and self._workflow.get_rule(rule).norun)

    def _job_of(self, fields: dict[str, Any]) -> StartedJob:
        rule, log = fields["rule_name"], next(iter(fields["log"]), None)
        if artifact := self._artifacts.get(str(log)):
            return self._own_job(rule, artifact)
        name = " ".join([rule, *(f"{key}={value}" for key, value in fields["wildcards"].items())])
        return StartedJob(rule, name, Path(log).absolute() if log else None)

    def _own_job(self, rule: str, artifact: str) -> StartedJob:
        assert self._plan
        log = Results(self._plan.results.root.absolute()).log(artifact)
        all_attempts, offset = log.with_name(f"{log.name}.all"), 0
        with suppress(OSError):
            offset = all_attempts.stat().st_size
        member = self._members.get(artifact, "")
        return StartedJob(rule, artifact, log, all_attempts, offset, member)


def register(observer: Observer) -> None:
    """Makes `--logger robomill` pass the events to `observer`."""
    LogHandler.observer = observer
    LoggerPluginRegistry().register_plugin(
        logger_plugin_module_prefix + NAME, sys.modules[__name__]
    )


def _is_news(record: logging.LogRecord) -> bool:
    """Returns whether a message below a warning is worth a line. Those of a user's rules are."""
    is_snakemakes = record.pathname.startswith(snakemake.__path__[0])  # as are its plug-ins
    return not is_snakemakes or bool(NEWS.match(record.getMessage()))


def _members_by_artifact(plan: Plan) -> dict[str, str]:
    """Names each artifact's earlier experiment, or the swept values that all its users share."""
    users: dict[str, list[str]] = {}
    for name, member in plan.members.items():
        for artifact in member.specs.keys() - member.borrowed:
            users.setdefault(artifact, []).append(name)
    labels = {artifact: plan.earlier_name(artifact) for artifact in plan.borrowed}
    for artifact, (first, *others) in users.items():
        common = set(first.split(",")).intersection(*(name.split(",") for name in others))
        is_shared = len(others) + 1 == len(plan.members)
        labels[artifact] = "" if is_shared else ",".join(k for k in first.split(",") if k in common)
    return labels
