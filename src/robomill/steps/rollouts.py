"""Runs the policy in a simulator: chooses a checkpoint on some seeds, and scores it on others."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from robomill.artifacts.job import Job
from robomill.artifacts.retention import kept_candidates
from robomill.artifacts.run import CHECKPOINT, Run, read_progress
from robomill.config.rollouts import Candidates, RolloutsConfig
from robomill.config.sampling import SamplingConfig
from robomill.errors import RobomillError
from robomill.evaluation.films import film
from robomill.evaluation.rollouts import model_policy, summarise
from robomill.evaluation.wiring import Wiring
from robomill.features.device import best_device
from robomill.files import write_json
from robomill.inference.predictor import Predictor
from robomill.inference.prompts import open_prompts
from robomill.inference.trained import checkpoint_generator
from robomill.simulation.environment import find_adapter
from robomill.simulation.episode import Episode
from robomill.simulation.simulators import Simulators
from robomill.training.checkpoint import read_blueprint


def run(job: Job) -> None:
    config, target = job.config("rollouts", RolloutsConfig), job.input("train") / CHECKPOINT
    _require_planned_adapter(job, config)
    training, progress = Run(job.input("train").parent), read_progress(target)
    candidates = job.optional("candidates", Candidates)
    steps = kept_candidates(training, candidates, progress.step) if candidates else []
    with Simulators(config, min(job.threads, config.episodes)) as simulators:

        def play(step: int, seeds: range) -> list[Episode]:
            checkpoint = target if step == progress.step else training.checkpoint(step)
            policy = model_policy(_predictor(job, checkpoint), config, simulators)
            episodes = simulators.play(policy, seeds)
            print(_summary(step, seeds, summarise(episodes)), flush=True)
            return episodes

        trials = {step: play(step, config.select.seeds) for step in steps if len(steps) > 1}
        selection = [{"step": step} | summarise(episodes) for step, episodes in trials.items()]
        chosen = max(selection, key=_merit)["step"] if selection else progress.step
        episodes = play(chosen, config.seeds)
        blueprint = read_blueprint(target)
        wiring = Wiring(config, simulators.facts, blueprint, open_prompts(job))
        fps = simulators.facts.fps or job.optional("fps", float)
        write_json(job.out / "videos.json", film(simulators, episodes, config.videos, job.out, fps))
    _write_episodes(job.out / "episodes.parquet", {chosen: episodes})
    if trials:
        _write_episodes(job.out / "selection.parquet", trials)
    protocol = {
        "format": 1,
        "environment": config.environment,
        "cameras": wiring.cameras,
        "task": wiring.task,
        "execute": config.execute or blueprint.samples.clip.window.action_steps,
        "max_steps": simulators.max_steps,
        "first_seed": config.first_seed,
        "step": chosen,
        "target_step": progress.step,
    }
    write_json(job.out / "metrics.json", protocol | summarise(episodes) | {"selection": selection})
    if chosen != progress.step:
        print(f"Step {chosen} did best. To export it, add: train.steps={chosen} -- --until export")


def _require_planned_adapter(job: Job, config: RolloutsConfig) -> None:
    planned = job.config("adapter_version", int)
    found = find_adapter(str(config.environment), config.options).version
    if found != planned:
        raise RobomillError(
            f"{job.spec.id} was planned for version {planned} of {config.environment}, which is "
            f"now at version {found}. Run the same command again."
        )


def _predictor(job: Job, checkpoint: Path) -> Predictor:
    sampling = job.config("sampling", SamplingConfig)
    generator = checkpoint_generator(job, checkpoint, best_device())(sampling, replays=True)
    return Predictor(generator, open_prompts(job))


def _merit(row: dict[str, Any]) -> tuple[float, ...]:
    return row["successes"], row["means"]["best_reward"], row["step"]


def _write_episodes(path: Path, by_step: dict[int, list[Episode]]) -> None:
    rows = [
        {"checkpoint": step} | episode.record | {"actions": episode.actions.tolist()}
        for step, episodes in by_step.items()
        for episode in episodes
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)


def _summary(step: int, seeds: range, figures: dict[str, Any]) -> str:
    low, high = figures["interval"]
    bests = (f"{name} {mean:.3f}" for name, mean in figures["means"].items() if "best_" in name)
    return (
        f"Step {step}, seeds {seeds[0]} to {seeds[-1]}: success {figures['success']:.1%} "
        f"({low:.1%} to {high:.1%}), {', '.join(bests)}"
    )
