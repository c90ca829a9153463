"""Keeps a Snakemake from submitting what an earlier one, dead or alive, already has."""

import time
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

from snakemake.logging import logger

from robomill.artifacts.attempts import last_ending
from robomill.artifacts.locks import lock
from robomill.artifacts.run import Run
from robomill.artifacts.spec import own_folder
from robomill.cluster.queue import QueuedJob, queued_jobs
from robomill.cluster.slurm import SlurmError
from robomill.errors import ConfigError, RobomillError, some
from robomill.plan.graph import Plan

LONGEST_PAUSE = 30  # seconds between two looks at the queue
SHELL_CHARACTERS = set("'\\%")


def check_paths(*paths: Path) -> None:
    """The plug-in writes paths into scripts as Python would, and sbatch expands `%`."""
    for path in paths:
        if SHELL_CHARACTERS & set(str(path)) or not str(path).isprintable():
            raise ConfigError(f"{path}: on Slurm, a folder's path cannot have ', \\ or % in it.")


def sole_submitter(plan: Plan) -> AbstractContextManager[None]:
    """A second Snakemake for the same run waits here until the first has ended."""
    run = Path(own_folder(plan.links["train"])).name
    return lock(plan.results.planner_file(f"submitters/{run}"), holder="Snakemake")


def await_earlier_jobs(plan: Plan, forced: Collection[str]) -> None:
    """Return once none is left in the queue. One that did not finish is not submitted again."""
    awaited = _in_the_way(plan)
    for artifact, job in awaited.items():
        if own_folder(artifact) in map(own_folder, forced):
            raise RobomillError(
                f"{artifact} cannot be forced while Slurm job {job.id} builds it: scancel {job.id}"
            )
        logger.warning(f"Waiting for Slurm job {job.id} ({job.state}), which builds {artifact}")
    pause, left = 1.0, awaited
    while left:
        time.sleep(pause)
        pause = min(1.2 * pause, LONGEST_PAUSE)
        try:
            left = _in_the_way(plan)
        except SlurmError as error:  # over days, the controller is bound to be away at times
            logger.warning(str(error))
    unfinished = [
        f"{job.id} ({artifact}{_cause(plan, artifact, job)})"
        for artifact, job in awaited.items()
        if not plan.results.is_finished(artifact)
    ]
    if unfinished:
        raise RobomillError(
            f"These Slurm jobs ended unfinished: {some(unfinished)}. Their logs are in "
            f"{plan.results.root / 'logs'}. The same command submits them anew."
        )


def _in_the_way(plan: Plan) -> dict[str, QueuedJob]:
    """Also those for another target of the run, behind which ours would idle on its GPUs."""
    folders = set(map(own_folder, plan.specs))
    return {a: job for a, job in queued_jobs(plan.results).items() if own_folder(a) in folders}


def _cause(plan: Plan, artifact: str, job: QueuedJob) -> str:
    ending = last_ending(Run(plan.results.folder(own_folder(artifact))), job=job.id)
    return f", {ending}" if ending else ""
