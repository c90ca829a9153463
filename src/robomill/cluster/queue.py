"""Finds the jobs that build into a results folder. Slurm's queue is the only record of them."""

import re
from typing import NamedTuple

from robomill.artifacts.results import Results
from robomill.artifacts.spec import STEP_VERSIONS, digest
from robomill.cluster.slurm import ask

# The plug-in's comment, in which the slash before a training's target is an underscore.
COMMENT = re.compile(  # in a module, a rule's name may have a prefix
    rf"rule_(?:\w+?_)??({'|'.join(STEP_VERSIONS)})_wildcards_(.+?)(?:_((?:steps|epochs)-\d+))?"
)


class QueuedJob(NamedTuple):
    id: str
    state: str


def job_prefix(results: Results) -> str:
    """How the names of its jobs begin."""
    return f"robomill-{digest(str(results.root.resolve()))}"


def queued_jobs(results: Results, *options: str) -> dict[str, QueuedJob]:
    """Any user's jobs, by default those that are pending or running, by their artifact."""
    prefix, jobs = job_prefix(results), {}
    for line in ask("squeue", "--all", "--noheader", "--format=%j|%i|%T|%k", *options).splitlines():
        if line.startswith(prefix):
            _, job, state, comment = line.split("|", 3)
            if match := COMMENT.fullmatch(comment):
                jobs["/".join(filter(None, match.groups()))] = QueuedJob(job, state.lower())
    return jobs
