"""Starts the ranks of a train job with torchrun."""

import logging
import os

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from robomill.artifacts.job import Job
from robomill.errors import RobomillError


def launch(job: Job, ranks: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(max(job.threads // ranks, 1))
    # A failed rank has said why; the launcher's own account of it would bury that.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    arguments = [
        "--standalone",  # on a free port, so that runs can share a machine
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "--module",
        "robomill.training",
        str(job.spec_file.absolute()),
        str(os.getpid()),
    ]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        cause = f"was ended by {failure.signal_name()}" if code < 0 else "failed, as it says above"
        raise RobomillError(f"Rank {rank} of the training {cause}.") from None
