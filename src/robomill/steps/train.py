"""Brings a run up to its target. The run's folder is shared by all of its targets."""

from robomill.artifacts.job import Job
from robomill.artifacts.locks import lock
from robomill.artifacts.run import CHECKPOINT, METRICS, Run
from robomill.config.training import TrainConfig
from robomill.files import write_link, write_text


def run(job: Job) -> None:
    config, training = job.config("train", TrainConfig), Run(job.out.parent)
    # The live figures can be watched from here, until those of the target replace them.
    write_link(job.out / METRICS, training.metrics)
    write_link(job.out / training.tensorboard.name, training.tensorboard)
    while (step := training.reached(config)) is None:
        with lock(training.folder):
            if training.reached(config) is None:
                from robomill.training.launch import launch  # a kept checkpoint needs no torch

                launch(job, config.ranks)
    write_text(job.out / METRICS, training.metrics_until(step))
    write_link(job.out / CHECKPOINT, training.checkpoint(step))
