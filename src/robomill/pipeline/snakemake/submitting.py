"""Checks and prepares a submission to Slurm on the login node."""

import os
import time
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from snakemake.logging import logger

from robomill.artifacts.locks import lock
from robomill.artifacts.results import Results
from robomill.artifacts.run import Run, last_ending
from robomill.artifacts.spec import own_folder
from robomill.launch.queue import QueuedJob, job_prefix, queued_jobs
from robomill.launch.slurm import SlurmError, is_in_the_way
from robomill.pipeline.snakemake.patches import use_own_executor
from robomill.pipeline.snakemake.slurm_executor import LONGEST_PAUSE
from robomill.pipeline.snakemake.stopping import outlive_sigterm
from robomill.utils.errors import ConfigError, RobomillError, format_list

FILE_LATENCY = 90  # seconds for another node's last files to show
SHELL_CHARACTERS = set("'\\%")


def adapt_plugin(workflow: Any, results: Results) -> None:
    """Configures Snakemake's Slurm plug-in, and the environment, for robomill's jobs."""
    _check_paths(results.root.absolute(), Path.cwd())
    results.planner_file("submitters").mkdir(exist_ok=True)  # `robomill ls` then asks Slurm
    outlive_sigterm(workflow)
    use_own_executor(workflow)
    settings = workflow.executor_settings
    settings.jobname_prefix = job_prefix(results)
    settings.logdir = settings.logdir or (results.root / "logs/slurm").absolute()
    # Compute nodes compose nothing, and overrides would reach them through a shell, badly quoted.
    # Other keys are for the rules of a workflow that has robomill as a module.
    workflow.config_settings.config_args = [
        "overrides=planned" if word.startswith("overrides=") else word
        for word in workflow.config_settings.config_args or []
    ]
    for variable in list(filter(is_in_the_way, os.environ)):
        del os.environ[variable]
    os.environ["SQUEUE_ALL"] = "1"  # or the plug-in misses the jobs in hidden partitions


def _check_paths(*paths: Path) -> None:
    """The plug-in writes paths into scripts as Python would, and sbatch expands `%`."""
    for path in paths:
        if SHELL_CHARACTERS & set(str(path)) or not str(path).isprintable():
            raise ConfigError(f"{path}: on Slurm, a folder's path cannot have ', \\ or % in it.")


def sole_submitter(results: Results, run: str) -> AbstractContextManager[object]:
    """Returns a lock that makes a second Snakemake for the same run wait for the first."""
    return lock(results.planner_file(f"submitters/{Path(run).name}"), holder="Snakemake")


def await_earlier_jobs(results: Results, wanted: Collection[str], forced: Collection[str]) -> None:
    """Waits for queued jobs that build the wanted artifacts, and raises if one fails."""
    awaited = _in_the_way(results, wanted)
    for artifact, job in awaited.items():
        if own_folder(artifact) in map(own_folder, forced):
            raise RobomillError(
                f"{artifact} cannot be forced while Slurm job {job.id} builds it: scancel {job.id}"
            )
    for job in dict.fromkeys(awaited.values()):
        built = [artifact for artifact, own in awaited.items() if own == job]
        logger.warning(
            f"Waiting for Slurm job {job.id} ({job.state}), which builds {format_list(built)}",
            extra={"awaited": built},
        )
    pause, left = 1.0, awaited
    while left:
        time.sleep(pause)
        pause = min(1.2 * pause, LONGEST_PAUSE)
        try:
            left = _in_the_way(results, wanted)
        except SlurmError as error:  # over days, the controller will be unreachable at times
            logger.warning(str(error))
    _require_finished(results, awaited)


def _require_finished(results: Results, awaited: dict[str, QueuedJob]) -> None:
    deadline = time.monotonic() + FILE_LATENCY
    while True:
        endings = {
            artifact: last_ending(Run(results.folder(own_folder(artifact))), job=job.id)
            for artifact, job in awaited.items()
            if not results.is_finished(artifact)
        }
        are_known = all(ending and ending.cause != "finished" for ending in endings.values())
        if are_known or time.monotonic() > deadline:
            break
        time.sleep(1)
    unfinished = [f"{awaited[a].id} ({a}, {e or 'see its log'})" for a, e in endings.items()]
    if unfinished:
        raise RobomillError(
            f"These Slurm jobs ended unfinished: {format_list(unfinished)}. Their logs are in "
            f"{results.root / 'logs'}. The same command submits them anew."
        )


def _in_the_way(results: Results, wanted: Collection[str]) -> dict[str, QueuedJob]:
    """Returns the queued jobs to wait for, including those for other targets of a run."""
    folders = set(map(own_folder, wanted))
    return {a: job for a, job in queued_jobs(results).items() if own_folder(a) in folders}
