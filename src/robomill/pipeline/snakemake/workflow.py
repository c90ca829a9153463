"""The entry point from which the Snakefile gets its jobs."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from snakemake.logging import logger

from robomill.artifacts.links import main_page
from robomill.config.base import parse
from robomill.config.overrides import words_from_snakemake
from robomill.launch.slurm import JOB_VARIABLE
from robomill.pipeline.snakemake.jobs import JOBS_VARIABLE, JobList, Jobs
from robomill.pipeline.snakemake.planned_jobs import PlannedJobs
from robomill.pipeline.snakemake.stopping import stopper
from robomill.pipeline.sweeps import plan_command
from robomill.utils.errors import ConfigError, exiting_on_errors, format_list
from robomill.utils.files import read_json
from robomill.utils.log import log_to
from robomill.utils.startup import collect_garbage_rarely, making_lasting_objects

FOLLOWED_VARIABLE = "ROBOMILL_FOLLOWS_LOGS"
"""Tells the Snakefile's command to write a job's output only to its logs."""


@dataclass
class Caller:
    """Links the Snakefile to a `robomill` command that has started Snakemake in its own process."""

    overrides: list[str]
    follows_logs: bool = False
    page: Path | None = None
    """The report or the sweep's comparison, once it is planned."""


caller: ContextVar[Caller | None] = ContextVar("caller", default=None)
_connected: dict[int, tuple[list[str], Jobs]] = {}
"""The overrides and jobs of each workflow, since every `use rule` parses the Snakefile again."""


def connect(workflow: Any, config: dict[str, Any]) -> Jobs:
    """Returns the jobs for the Snakefile, given Snakemake's `workflow` and `config` globals."""
    log_to("stderr")
    own = caller.get()
    os.environ[FOLLOWED_VARIABLE] = "1" if own and own.follows_logs else ""
    if not workflow.is_main_process:
        if workflow.remote_exec and "SLURM_JOB_ID" in os.environ:
            os.environ[JOB_VARIABLE] = os.environ["SLURM_JOB_ID"]
        return Jobs(workflow, parse(JobList, read_json(Path(os.environ[JOBS_VARIABLE]))))
    with exiting_on_errors():
        words = words_from_snakemake(config, workflow.config_settings)
        if own and words[max(len(words) - len(own.overrides), 0) :] != own.overrides:
            raise ConfigError(
                f"{workflow.main_snakefile} gives robomill's module a config of its own, so "
                f"{format_list(own.overrides)} would be ignored. Write `config: config` there, or "
                "put these overrides into it."
            )
        if id(workflow) not in _connected:
            _connected[id(workflow)] = words, _planned(workflow, words)
        first_words, jobs = _connected[id(workflow)]
        if words != first_words:
            raise ConfigError(
                "A workflow can have one robomill module. For several experiments in one DAG, "
                "use a sweep (experiment=A,B) or init=."
            )
    return jobs


def _planned(workflow: Any, words: list[str]) -> PlannedJobs:
    collect_garbage_rarely()
    outlive_the_reader()
    stopper.listen()
    with making_lasting_objects():
        plan = plan_command(words)
        if {"{", "}"} & set(root := str(plan.results.root)):
            raise ConfigError(f"results={root}: Snakemake takes braces for wildcards.")
        if variable := re.search("<[a-z][a-z0-9_]*>", root):
            raise ConfigError(
                f"results={root}: Snakemake takes {variable[0]} for a path variable. "
                "Name a folder without angle brackets."
            )
        jobs = PlannedJobs(workflow, plan)
    if own := caller.get():
        own.page = main_page(plan.results, plan.name, is_sweep=bool(plan.members))
    logger.info(f"Experiment: {plan.name}", extra={"plan": plan, "workflow": workflow})
    for note in plan.notes:
        logger.warning(f"Note: {note}")
    return jobs


def outlive_the_reader() -> None:
    """Makes Snakemake's log handlers ignore a broken pipe.

    Snakemake logs a job's failure before it tells its scheduler, so a handler that raises would
    leave the scheduler waiting for that job forever.
    """
    for handler in logger.handlers:
        handler.emit = partial(_emit, handler.emit)


def _emit(emit: Callable[[logging.LogRecord], None], record: logging.LogRecord) -> None:
    with suppress(BrokenPipeError):
        emit(record)
