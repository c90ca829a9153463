"""Runs a model in closed loop, and sums up its episodes."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robomill.config.dreams import DreamConfig
from robomill.config.rollouts import LoopConfig
from robomill.errors import RobomillError, some
from robomill.evaluation.wiring import Wiring, require_policy
from robomill.inference.predictor import Predictor
from robomill.simulation.environment import Values, View
from robomill.simulation.episode import Episode
from robomill.simulation.simulators import Facts, Policy

Z_95 = NormalDist().inv_cdf(0.975)


def model_policy(model: Predictor, config: LoopConfig | DreamConfig, facts: Facts) -> Policy:
    blueprint = model.generator.blueprint
    require_policy(model.generator.roles)
    observe = Wiring(config, facts, blueprint, model.prompts)
    assert blueprint.samples.actions
    column = blueprint.samples.actions.column

    def act(views: list[View], seeds: list[int]) -> Values:
        answers = model.predict_many([observe(view) for view in views], seeds)
        return np.stack([answer[column] for answer in answers])

    return act


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    count, successes = len(episodes), sum(episode.success for episode in episodes)
    names = [set(episode.figures) for episode in episodes]
    if odd := set.union(*names) - set.intersection(*names):
        raise RobomillError(
            f"Only some episodes have {some(sorted(odd))}. Have the adapter give every measure at "
            "every step."
        )
    means = {name: fmean(e.figures[name] for e in episodes) for name in episodes[0].figures}
    return {
        "episodes": count,
        "successes": successes,
        "success": successes / count,
        "interval": wilson_interval(successes, count),
        "means": means | {"steps": fmean(episode.steps for episode in episodes)},
    }


def write_episodes(path: Path, by_step: dict[int, list[Episode]]) -> None:
    rows = [
        {"checkpoint": step} | episode.record | {"actions": episode.actions.tolist()}
        for step, episodes in by_step.items()
        for episode in episodes
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """Of 95%. Unlike the normal approximation, it has a width at 0 and at 100% too."""

    def lower(hits: int) -> float:
        spread = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4)
        return (hits + Z_95**2 / 2 - spread) / (count + Z_95**2) if hits else 0.0

    return lower(successes), 1 - lower(count - successes)
