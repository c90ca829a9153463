"""Readies a node and runs torchrun: `python -m robomill.launch.node SPEC ATTEMPT HOST PORT`."""

import logging
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from robomill.artifacts.attempts import Attempt, Ending
from robomill.artifacts.job import Job
from robomill.artifacts.startup import collect_garbage_rarely
from robomill.cluster.gpus import require_free_gpus
from robomill.cluster.network import interface_towards
from robomill.cluster.scratch import copied_inputs, job_folder, scratch_root
from robomill.cluster.slurm import describe_host, neighbour_address, own_job
from robomill.config.cluster import ResourcesConfig
from robomill.config.parallel import Layout, ParallelConfig
from robomill.config.training import TrainConfig
from robomill.errors import RobomillError
from robomill.launch.pulse import read_beats
from robomill.launch.signals import StopRequest, die_with
from robomill.launch.watchdog import Watchdog

COPIES = "inputs"
COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# Snakemake sets each to the whole job's cores.
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
JOIN_SECONDS = 24 * 3600  # nodes may take very different times to copy their inputs


def main(job: Job, attempt: Attempt, host: str, port: str) -> bool:
    stop = StopRequest()
    die_with(os.getppid())
    collect_garbage_rarely()
    layout = job.config("layout", Layout)
    node = int(os.environ["SLURM_NODEID"]) if layout.nodes > 1 else 0
    try:
        with ExitStack() as held:
            folder = _prepare(job, layout, held)
            timeout = job.config("parallel", ParallelConfig).timeout_seconds
            watchdog = Watchdog(folder, stop, attempt, timeout)
            watchdog.start()
            held.callback(watchdog.end)
            place = [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
            program = [job.spec_file.absolute(), attempt.folder.absolute(), folder, os.getpid()]
            signals = _torchrun(layout, place, [str(word) for word in program])
            if signals and not watchdog.has_killed:
                _report_killed(attempt, folder, signals)
            return signals is None
    except (RobomillError, OSError) as error:
        attempt.report(f"node-{node}", Ending(cause="error", message=str(error)))
        return False


def _prepare(job: Job, layout: Layout, held: ExitStack) -> Path:
    """Gives the job's folder on this node."""
    resources = job.config("resources", ResourcesConfig)
    root = scratch_root(job.optional("scratch", str))
    folder = held.enter_context(job_folder(root))
    threads = (layout.cpus if own_job() else job.threads) // layout.node_ranks
    settings = dict.fromkeys(THREAD_COUNTS, str(max(threads, 1)))
    if layout.nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if slurm_job := own_job():
        print(describe_host(), flush=True)
        if resources.gpus and job.config("train", TrainConfig).device != "cpu":
            require_free_gpus()
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            settings["GLOO_SOCKET_IFNAME"] = interface_towards(neighbour_address(slurm_job))
        # A cache on a shared disk mixes the builds of unlike nodes.
        settings |= {name: str(folder / name.lower()) for name in COMPILE_CACHES}
    os.environ.update(settings | resources.env)
    if resources.copy_inputs:
        roles = (ids for role, ids in job.spec.inputs.items() if role != "weights")  # read once
        inputs = {artifact: job.results.folder(artifact) for ids in roles for artifact in ids}
        held.enter_context(copied_inputs(root, inputs, folder / COPIES))
    return folder


def _torchrun(layout: Layout, place: list[str], program: list[str]) -> dict[int, str] | None:
    """None if all ranks ended well. Else, by rank, the signals that ended the first to fail."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # A failed rank has said why; the launcher's own account of it would bury that.
    logging.disable(logging.ERROR)
    options = [
        f"--nnodes={layout.nodes}",
        f"--nproc-per-node={layout.node_ranks}",
        f"--rdzv-conf=timeout={JOIN_SECONDS}",
        f"--log-dir={program[2]}",
        "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT",  # not SIGTERM, on which ranks first save
    ]
    try:
        torchrun.run(torchrun.parse_args([*options, *place, "-m", "robomill.training", *program]))
    except ChildFailedError as error:
        first = error.get_first_failure()[1].timestamp
        return {
            rank: failure.signal_name()
            for rank, failure in error.failures.items()
            if failure.exitcode < 0 and failure.timestamp <= first + 1
        }
    return None


def _report_killed(attempt: Attempt, folder: Path, signals: dict[int, str]) -> None:
    beats = read_beats(folder)
    for rank, name in signals.items():
        hint = " The usual cause is a lack of host memory." if name == "SIGKILL" else ""
        step = beats[rank].step if rank in beats else None
        ending = Ending(cause="killed", message=f"It got {name}.{hint}", rank=rank, step=step)
        attempt.report(f"killed-{rank}", ending)


if __name__ == "__main__":
    spec_file, attempt_folder, *meeting_place = sys.argv[1:]
    sys.exit(not main(Job.read(Path(spec_file)), Attempt(Path(attempt_folder)), *meeting_place))
