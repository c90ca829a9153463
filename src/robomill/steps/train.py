"""Brings a run up to its target. The run's folder is shared by all of its targets."""

from robomill.artifacts.attempts import attempts
from robomill.artifacts.job import Job
from robomill.artifacts.locks import lock
from robomill.artifacts.run import CHECKPOINT, METRICS, Run
from robomill.config.training import TrainConfig
from robomill.config.watching import CheckpointsConfig
from robomill.files import write_link, write_text
from robomill.launch.supervisor import train_to_target


def run(job: Job) -> None:
    config, training = job.config("train", TrainConfig), Run(job.out.parent)
    if config.steps == 0:
        _take_the_start(job)
        return
    # The live figures can be watched from here, until those of the target replace them.
    write_link(job.out / METRICS, training.metrics)
    write_link(job.out / training.tensorboard.name, training.tensorboard)
    training.videos.mkdir(exist_ok=True)
    write_link(job.out / training.videos.name, training.videos)
    # A kept checkpoint needs no wait for whoever trains the run further.
    has_chores = job.config("checkpoints", CheckpointsConfig).mirror or _was_cut_short(
        training, config
    )
    if has_chores or training.reached(config) is None:
        with lock(training.folder):
            train_to_target(job, training)
    step = training.reached(config)
    assert step is not None
    write_text(job.out / METRICS, training.metrics_until(step))
    write_link(job.out / CHECKPOINT, training.checkpoint(step))


def _was_cut_short(training: Run, config: TrainConfig) -> bool:
    """An attempt that is killed after its last save has yet to prune the checkpoints."""
    records = [attempt.record for attempt in attempts(training)[-1:]]
    return any(record.target == config.target and not record.ending for record in records)


def _take_the_start(job: Job) -> None:
    """Its checkpoint lies in the target's own folder, where no training resumes from it."""
    from robomill.training.untrained import write_untrained  # a supervisor must not load torch

    write_text(job.out / METRICS, "")
    if not (job.out / CHECKPOINT).exists():
        write_untrained(job, job.out / CHECKPOINT)
