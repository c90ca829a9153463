"""Runs one job: `python -m robomill.steps SPEC`."""

import signal
import sys
import time
from importlib import import_module
from pathlib import Path

from robomill.artifacts.job import Job, execute
from robomill.artifacts.spec import STEP_VERSIONS
from robomill.artifacts.startup import collect_garbage_rarely
from robomill.cluster.slurm import describe_host, own_job, requeue_if_preempted
from robomill.errors import RobomillError, exiting_on_errors


def main(spec_file: Path) -> None:
    collect_garbage_rarely()
    job = Job.read(spec_file)
    trains = job.spec.step == "train"
    if (slurm_job := own_job()) and not trains:  # a training sees to both itself
        print(describe_host(), flush=True)
        signal.signal(signal.SIGTERM, lambda number, frame: _give_way(slurm_job))
    execute(job, _build, in_place=trains)


def _give_way(slurm_job: str) -> None:
    requeue_if_preempted(slurm_job)
    raise RobomillError("Slurm has ended the job.")


def _build(job: Job) -> None:
    spec, started = job.spec, time.monotonic()
    if spec.version != STEP_VERSIONS[spec.step]:
        raise RobomillError(
            f"{spec.id} was planned by another version of robomill. Run the same command again."
        )
    import_module(f"robomill.steps.{spec.step}").run(job)
    print(f"Built {spec.id} in {time.monotonic() - started:.1f} s", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with exiting_on_errors():
        main(Path(sys.argv[1]))
