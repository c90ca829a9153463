"""One rank of a train job: `python -m robomill.training SPEC LAUNCHER_PID`."""

import os
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

from robomill.artifacts.job import Job
from robomill.artifacts.locks import lock
from robomill.artifacts.run import Run
from robomill.artifacts.startup import collect_garbage_as_usual, collect_garbage_rarely
from robomill.config.training import TrainConfig
from robomill.errors import exiting_on_errors


def main(spec_file: Path, launcher: int) -> None:
    threading.Thread(target=_die_with, args=[launcher], daemon=True).start()
    collect_garbage_rarely()
    # Only now, since importing torch takes seconds that the two lines above must cover.
    from robomill.training.trainer import Trainer
    from robomill.training.world import join_world

    job = Job.read(spec_file)
    with join_world(job.config("train", TrainConfig)) as world:
        # The launcher's lock dies with it, a moment before its ranks do. This one covers that.
        checkpoints = Run(job.out.parent).checkpoints
        with lock(checkpoints) if world.leads else nullcontext():
            world.meet()
            trainer = Trainer(job, world)
            collect_garbage_as_usual()
            trainer.train()


def _die_with(launcher: int) -> None:
    """torchrun gives each rank a session of its own, which a kill of the job's group misses."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    with exiting_on_errors():
        main(Path(sys.argv[1]), int(sys.argv[2]))
