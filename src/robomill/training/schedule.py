"""The learning rate: a function of the step alone, on any number of ranks and across resumes."""

import math

from robomill.config.training import ScheduleConfig


def rate_factor(schedule: ScheduleConfig, step: int) -> float:
    """The share of `train.lr` at a step, the first being 1. Past its length it holds the floor."""
    if step <= schedule.warmup:
        return step / schedule.warmup
    if schedule.kind == "constant" or schedule.length is None:
        return 1.0
    done = min((step - schedule.warmup) / (schedule.length - schedule.warmup), 1)
    left = 1 - done if schedule.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
    return schedule.floor + (1 - schedule.floor) * left
