"""Refuses to ask a run for checkpoints that it has passed and does not have."""

from robomill.artifacts.retention import kept_candidates
from robomill.artifacts.run import Run, read_progress
from robomill.config.base import parse
from robomill.config.rollouts import Candidates
from robomill.config.training import TrainConfig
from robomill.plan.steps import Plan


def require_target(plan: Plan, train: str) -> None:
    config = parse(TrainConfig, plan.specs[train].config["train"])
    if config.steps != 0:  # the start can always be made again
        Run(plan.results.folder(train).parent).reached(config)


def require_candidates(plan: Plan, loop: str) -> None:
    """`loop` is a step that chooses among the checkpoints of the plan's training."""
    run = Run(plan.results.folder(plan.links["train"]).parent)
    candidates = plan.specs[loop].config["candidates"]
    if candidates and run.saved_steps():
        epoch = read_progress(run.checkpoint(run.last_saved_step())).steps_per_epoch
        kept_candidates(run, parse(Candidates, candidates), plan.config.train.last_step(epoch))
