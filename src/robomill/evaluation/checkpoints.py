"""The checkpoints that a closed loop plays."""

from pathlib import Path

from robomill.artifacts.job import Job
from robomill.artifacts.retention import kept_candidates
from robomill.artifacts.run import CHECKPOINT, Run, read_progress
from robomill.config.rollouts import Candidates
from robomill.config.sampling import SamplingConfig
from robomill.features.device import best_device
from robomill.inference.predictor import Predictor
from robomill.inference.prompts import open_prompts
from robomill.inference.trained import checkpoint_generator


def candidate_checkpoints(job: Job) -> dict[int, Path]:
    """By step, with the target's last."""
    target, training = job.input("train") / CHECKPOINT, Run(job.input("train").parent)
    last, candidates = read_progress(target).step, job.optional("candidates", Candidates)
    steps = kept_candidates(training, candidates, last) if candidates else []
    return {step: training.checkpoint(step) for step in steps} | {last: target}


def checkpoint_policy(job: Job, checkpoint: Path) -> Predictor:
    sampling = job.config("sampling", SamplingConfig)
    generator = checkpoint_generator(job, checkpoint, best_device())(sampling, replays=True)
    return Predictor(generator, open_prompts(job))
