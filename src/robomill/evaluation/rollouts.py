"""Runs a model in closed loop, summarizes its episodes, and saves videos of some."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from robomill.config.evaluation import DreamConfig, LoopConfig
from robomill.envs.base import Picture, Task, Values
from robomill.envs.episode import EpisodeKey, Observed, RolloutEpisode, require_same_measures
from robomill.envs.vector import EnvSpec, PolicyFunction, VectorEnv
from robomill.evaluation.env_adapter import EnvObservationAdapter, require_policy
from robomill.evaluation.robot_conditions import Latency, RolloutLimits
from robomill.evaluation.videos import video_rate, write_video
from robomill.inference.continuation import UnderWay
from robomill.inference.predictor import EpisodeMemory, Predictor

Z_95 = NormalDist().inv_cdf(0.975)
LONGEST_NAME = 80  # characters of a task's name in a file's
LEAST_SIDE = 256  # px; a browser would blur what is smaller


def model_policy(
    model: Predictor,
    config: LoopConfig | DreamConfig,
    facts: EnvSpec,
    limits: RolloutLimits | None = None,
) -> PolicyFunction:
    """Wraps a model as a function from observations to chunks. It serves one set of episodes.

    If it will be played with `limits`, it continues the actions under way as those leave them.
    """
    blueprint = model.pipeline.blueprint
    require_policy(model.pipeline.roles, blueprint.samples.clip.window)
    observe = EnvObservationAdapter(config, facts, blueprint, model.prompts)
    assert blueprint.samples.actions
    column = blueprint.samples.actions.column

    memories: dict[EpisodeKey, EpisodeMemory] = defaultdict(EpisodeMemory)
    latency, continues = None, False
    if isinstance(config, LoopConfig) and config.delay:
        assert config.execute
        latency = Latency(config.delay, config.execute, facts.action_channels)
        continues = config.continue_chunks

    def running(episode: Observed) -> UnderWay:
        assert latency
        actions, delay = latency.under_way(episode.key)
        return UnderWay(limits.foreseen(episode, actions).actions if limits else actions, delay)

    def act(episodes: list[Observed], seeds: list[int]) -> Values:
        observations = [observe(episode.views, episode.task) for episode in episodes]
        keys = [episode.key for episode in episodes]
        under_way = list(map(running, episodes)) if continues else []
        answers = model.predict_many(observations, seeds, [memories[k] for k in keys], under_way)
        chunks = [answer[column] for answer in answers]
        return np.stack(list(map(latency.executed, keys, chunks)) if latency else chunks)

    return act


def summarise(episodes: Sequence[RolloutEpisode], tasks: Sequence[Task] = ()) -> dict[str, Any]:
    """Returns the success rate, its 95% interval, and the mean of each measure.

    With the `tasks` of a suite, it also gives the rates and intervals by task and by group.
    """
    count, successes = len(episodes), sum(episode.success for episode in episodes)
    require_same_measures(episodes)
    means = {name: fmean(e.figures[name] for e in episodes) for name in episodes[0].figures}
    if limited := [e.limited_steps for e in episodes if e.limited_steps is not None]:
        means["limited_steps"] = fmean(limited)
    return {
        "episodes": count,
        "successes": successes,
        "success": successes / count,
        "interval": wilson_interval(successes, count),
        "means": means | {"steps": fmean(episode.steps for episode in episodes)},
    } | (_suite_metrics(episodes, tasks) if tasks else {})


def _suite_metrics(episodes: Sequence[RolloutEpisode], tasks: Sequence[Task]) -> dict[str, Any]:
    by_task = _by_task(episodes)
    by_group: dict[str | None, list[RolloutEpisode]] = defaultdict(list)
    for task in tasks:
        if task.group:
            by_group[task.group] += by_task[task.name]
    metrics: dict[str, Any] = {}
    for kind, parts in {"task": by_task, "group": by_group}.items():
        counts = {name: (sum(e.success for e in own), len(own)) for name, own in parts.items()}
        metrics[f"{kind}s"] = {name: hits / count for name, (hits, count) in counts.items()}
        metrics[f"{kind}_intervals"] = {name: wilson_interval(*own) for name, own in counts.items()}
    if by_group:
        rates, intervals = metrics["groups"].values(), metrics["group_intervals"].values()
        metrics["group_mean"] = fmean(rates)
        metrics["group_mean_interval"] = mean_interval(list(rates), list(intervals))
    return metrics


def _by_task(episodes: Sequence[RolloutEpisode]) -> dict[str | None, list[RolloutEpisode]]:
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.task].append(episode)
    return by_task


def write_episodes(path: Path, by_step: dict[int, list[RolloutEpisode]]) -> None:
    """Writes a Parquet row for each episode, with its actions and its checkpoint's step."""
    rows = [
        {"checkpoint": step} | episode.record | {"actions": episode.actions.tolist()}
        for step, episodes in by_step.items()
        for episode in episodes
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """Returns the 95% Wilson interval, which has a width at 0 and at 100% success too."""

    def lower(hits: int) -> float:
        spread = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4)
        return (hits + Z_95**2 / 2 - spread) / (count + Z_95**2) if hits else 0.0

    return lower(successes), 1 - lower(count - successes)


def mean_interval(
    rates: Sequence[float], intervals: Sequence[tuple[float, float]]
) -> tuple[float, float]:
    """Returns the interval of the mean of independent rates, from the interval of each.

    The distances to their lower ends add in quadrature, and so do those to their upper ends. This
    is the method of variance estimates recovery (MOVER). It keeps a width at 0 and at 100%.
    """
    mean = fmean(rates)
    below, above = (math.dist(rates, ends) / len(rates) for ends in zip(*intervals, strict=True))
    return max(mean - below, 0.0), min(mean + above, 1.0)


def film(
    simulators: VectorEnv,
    episodes: Sequence[RolloutEpisode],
    count: int,
    out: Path,
    fps: float | None,
) -> list[dict[str, Any]]:
    """Writes videos of the first `count` successes and failures, and returns their records.

    Taking the first ones means that none is picked for its looks. The tasks of a suite take
    turns, beginning with those that have that outcome most often.
    """
    chosen = _spread([e for e in episodes if e.success])[:count]
    chosen += _spread([e for e in episodes if not e.success])[:count]
    tasks = list(_by_task(episodes))
    files = {episode.key: _file(episode, tasks.index(episode.task)) for episode in chosen}
    simulators.replay(chosen, lambda e, pictures: write_film(out / files[e.key], pictures, fps))
    return [{"file": files[episode.key]} | episode.record for episode in chosen]


def write_film(
    path: Path, pictures: Iterator[Picture], fps: float | None, frame_step: int = 1
) -> None:
    """Writes frames as an MP4 at `fps / frame_step`, enlarging small ones."""
    path.parent.mkdir(exist_ok=True)
    write_video(path, map(_enlarged, pictures), video_rate(fps) / frame_step)


def _spread(episodes: Sequence[RolloutEpisode]) -> list[RolloutEpisode]:
    turns = zip_longest(*sorted(_by_task(episodes).values(), key=len, reverse=True))
    return [episode for turn in turns for episode in turn if episode]


def _file(episode: RolloutEpisode, task_number: int) -> str:
    """Names a video. A task's name may be any text, so its number keeps the files apart."""
    words = ["success" if episode.success else "failure"]
    if episode.task:
        words += [str(task_number), *re.findall("[A-Za-z0-9]+", episode.task[:LONGEST_NAME])]
    return f"videos/{'-'.join(words)}-{episode.seed}.mp4"


def _enlarged(picture: Picture) -> Image.Image:
    """Enlarges a small frame, and makes its sides even, which H.264 needs."""
    image = Image.fromarray(picture)
    scale = -(-LEAST_SIDE // min(image.size))
    width, height = (side * scale + side * scale % 2 for side in image.size)
    return image.resize((width, height), Image.Resampling.NEAREST)
