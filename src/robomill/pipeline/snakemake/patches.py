"""Holds every monkeypatch of Snakemake and of its Slurm plug-ins.

Each does something that they have no setting for. To raise a version here and in pyproject.toml,
compare these functions, `SlurmExecutor` and `LogHandler` with the new source, and run
`make test test-slow test-slurm`.
"""

import os
import subprocess
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import snakemake.api  # without it, the next import is circular
import snakemake.jobs
import snakemake.workflow
import snakemake_executor_plugin_slurm_jobstep as jobstep
from snakemake.io import is_flagged
from snakemake.logging import logger
from snakemake.settings.types import RerunTrigger

from robomill.launch.slurm import CLIENT_VARIABLES
from robomill.pipeline.snakemake.slurm_executor import SlurmExecutor
from robomill.utils.errors import RobomillError

TESTED = {
    "snakemake": "9.27.2",
    "snakemake-executor-plugin-slurm": "2.8.0",
    "snakemake-executor-plugin-slurm-jobstep": "0.6.1",
    "snakemake-interface-executor-plugins": "9.4.0",
    "snakemake-interface-logger-plugins": "2.1.0",
}
RECEIPT_FLAG = "robomill_receipt"
REMEDY = "pip install " + " ".join(f"{name}=={tested}" for name, tested in TESTED.items())


def note_untested_versions() -> None:
    """Warns if an installed version differs from the one that is tested."""
    for name, tested in TESTED.items():
        if (installed := version(name)) != tested:
            logger.warning(
                f"Note: robomill replaces parts of {name} {tested}, and is untested with "
                f"{installed}. To go back: {REMEDY}"
            )


def excuse_receipts(dag: Any, receipts: Collection[str]) -> None:
    """Stops Snakemake from treating receipts as incomplete outputs.

    It distrusts the outputs of a job that it did not see end. That is right for other rules, but
    only a manifest says whether an artifact is finished.
    """
    distrusted = _part(dag, "incomplete_files")

    async def incomplete_files() -> list[Any]:
        return [file for file in await distrusted() if str(file) not in receipts]

    dag.incomplete_files = incomplete_files


@cache
def keep_receipts_of_failed_jobs() -> None:
    """Stops Snakemake from deleting the outputs with `RECEIPT_FLAG` when their job fails.

    A receipt is there only if its artifact is finished, perhaps by another run, which needs it.
    """
    cleanup = _part(snakemake.jobs.Job, "cleanup")

    async def cleanup_but_receipts(job: Any, skip_outputs: Collection[Any]) -> None:
        await cleanup(job, [*skip_outputs, *(f for f in job.output if is_flagged(f, RECEIPT_FLAG))])

    snakemake.jobs.Job.cleanup = cleanup_but_receipts


def follow_receipts(workflow: Any, receipts: Collection[str]) -> None:
    """Reruns a user's rule whenever it depends on another artifact than it did last time.

    Timestamps cannot tell, since reverting a key brings back an older artifact. So Snakemake's
    `input` trigger is turned on for these rules, and is as the user has set it for all others.

    robomill's own rules have no such trigger, since their ids cover all that matters. If one reran
    a finished job, Snakemake would overlook the missing outputs beyond the next finished job.
    """
    settings, persistence = workflow.dag_settings, workflow.persistence
    is_on_for_all = RerunTrigger.INPUT in settings.rerun_triggers
    settings.rerun_triggers = {*settings.rerun_triggers, RerunTrigger.INPUT}

    def has_receipt(files: Iterable[Any]) -> bool:
        return any(str(file) in receipts for file in files)

    def changed(check: Callable[..., Any], is_on: bool, job: Any, file: Any = None) -> Any:
        if not has_receipt(job.output) and (is_on or has_receipt(job.input)):
            return check(job, file=file)
        return () if file is None else False

    for name in ("input_changed", "params_changed", "code_changed", "software_stack_changed"):
        is_on = is_on_for_all or name != "input_changed"
        setattr(persistence, name, partial(changed, _part(persistence, name), is_on))


def end_at_files(dag: Any, rules: Collection[str], files: Collection[str]) -> None:
    """Makes `--until` name these files in place of these rules."""
    _part(dag, "untilrules").difference_update(rules)
    _part(dag, "untilfiles").update(files)


def spare_read_only_folder(workflow: Any) -> None:
    """Moves `.snakemake/`, to which even a dry run writes, if it is another user's."""
    nearest = next(path for path in (Path(".snakemake"), Path()) if path.exists())
    if not os.access(nearest, os.W_OK):
        usual = _part(snakemake.workflow, "FilePersistence")
        own = workflow.snakemake_tmp_dir / "persistence"
        snakemake.workflow.FilePersistence = lambda **keys: usual(**keys | {"path": own})


def use_own_executor(workflow: Any) -> None:
    """Swaps in `SlurmExecutor`, keeping the Slurm plug-in's name and so its options."""
    _part(workflow.executor_plugin, "executor")
    workflow.executor_plugin.executor = SlurmExecutor


def keep_slurm_conf_for_srun() -> None:
    """Puts back what the jobstep plug-in drops from the environment of a job's command."""

    def popen(command: str, *, env: dict[str, str], **options: Any) -> subprocess.Popen[str]:
        kept = {name: os.environ[name] for name in CLIENT_VARIABLES if name in os.environ}
        return subprocess.Popen(command, env=env | kept, **options)

    jobstep.subprocess = SimpleNamespace(**vars(_part(jobstep, "subprocess")) | {"Popen": popen})


def _part(owner: object, name: str) -> Any:
    """Returns the attribute to patch. It raises if that is gone, as patching would do nothing."""
    if not hasattr(owner, name):
        raise RobomillError(f"This Snakemake has no `{name}`, which robomill needs. Run: {REMEDY}")
    return getattr(owner, name)
