"""The rollouts step."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from robomill.artifacts.integrity import model_id
from robomill.artifacts.job import Job
from robomill.artifacts.run import CHECKPOINT
from robomill.artifacts.spec import Spec
from robomill.config.base import REPEATED, Fps, added, derived, plain, section, shown
from robomill.config.data import MAIN
from robomill.config.diffusion import SamplingConfig
from robomill.config.evaluation import (
    RECORDING_SEED,
    AdapterVersion,
    PackageVersions,
    PlayedCheckpoints,
    RolloutsConfig,
)
from robomill.config.export import TrialFormat
from robomill.config.language import PromptConfig
from robomill.steps import Hardware, Step, Summary, flattened
from robomill.utils.errors import ConfigError, RobomillError, format_list
from robomill.utils.files import read_json, write_json

if TYPE_CHECKING:
    from robomill.config.experiment import Experiment
    from robomill.envs.episode import RolloutEpisode
    from robomill.inference.limits import ActionLimits
    from robomill.pipeline.graph import Graph
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)

DATASET = "dataset"
"""The folder of the recording, within the artifact."""
_BY_TASK = ("suite", "tasks", "task_intervals", "group_intervals")  # too long for a summary


@section
class Settings:
    """Names the environment, the checkpoints to play, and how the policy is sampled."""

    adapter_version: AdapterVersion
    sampling: SamplingConfig
    captions: PromptConfig
    rollouts: RolloutsConfig
    candidates: PlayedCheckpoints
    fps: Fps
    packages: PackageVersions = added({})
    trials: Annotated[TrialFormat | None, derived("what is recorded (rollouts.record)")] = added(
        None
    )
    recorded_episodes: Annotated[int, REPEATED] = shown(0)
    """How many episodes another experiment's plan counts on."""
    recorded_state_width: Annotated[int, REPEATED] = shown(0)
    """How many channels the recording's state will have, if planning can tell."""


class RolloutsStep(Step):
    """Runs the policy in a simulator. Some seeds choose a checkpoint, and others score it."""

    version = 1
    settings = Settings
    is_target = True
    runs_on = "gpu"
    holds_scores = True
    report_category = "Scores"
    report_files = ("metrics.json",)

    def plan(self, graph: "Graph") -> list[str]:
        config = graph.config
        if not config.rollouts.environment:
            dreamt = ["execute", "task", "max_steps"] if config.dream.world.source else []
            acting = {f"rollouts.{key}" for key in ["environment", *dreamt]}
            if idle := sorted(
                key for key in graph.composed.typed - acting if key.startswith("rollouts.")
            ):
                graph.notes.append(
                    f"Without rollouts.environment, setting {format_list(idle)} has no effect."
                )
            return []
        return self._plan(graph, config.rollouts)

    def plan_recorded(self, graph: "Graph") -> list[str]:
        """Plans the recorded rollouts that another experiment names as a source."""
        config = graph.config.rollouts
        if not config.environment:
            raise ConfigError("It plays no episodes. Set rollouts.environment.")
        # Unless it records anyway, the usual seeds are left for scoring what learns from it.
        is_settled = config.record or "rollouts.first_seed" in graph.composed.typed
        first_seed = None if is_settled else RECORDING_SEED
        return self._plan(
            graph, replace(config, record=True), first_seed, graph.trials.count_episodes()
        )

    def _plan(
        self,
        graph: "Graph",
        rollouts: RolloutsConfig,
        first_seed: int | None = None,
        episodes: int = 0,
    ) -> list[str]:
        from robomill.envs.base import find_adapter

        config = graph.config
        is_users = not first_seed and graph.composed.is_users("rollouts.first_seed")
        flip = None if rollouts.flip == "none" else rollouts.flip  # the same result
        adapter = find_adapter(str(rollouts.environment), rollouts.options)
        batch_size = rollouts.batch_size
        if adapter.usual_batch_size and not graph.composed.is_users("rollouts.batch_size"):
            batch_size = adapter.usual_batch_size
        if not rollouts.delay:  # then nothing is under way, and the result is the same
            rollouts = replace(rollouts, continue_chunks=True)
        version = graph.adapter_version  # which checks the keys first
        first_seed = graph.trials.unseen_seed(first_seed or rollouts.first_seed, is_users=is_users)
        settings = Settings(
            adapter_version=version,
            sampling=config.sampling,
            captions=config.captions.prompts,
            rollouts=replace(rollouts, flip=flip, batch_size=batch_size, first_seed=first_seed),
            candidates=graph.kept_checkpoints if rollouts.select.episodes else None,
            fps=graph.source.fps,
            packages=graph.simulator_packages,
            trials=graph.trials.format() if rollouts.record else None,
            recorded_episodes=episodes,
            recorded_state_width=graph.trials.state_width() if rollouts.record else 0,
        )
        # Wait for preflight, which tests the environment. A finished training would not.
        inputs, gate = graph.inference_inputs, graph["preflight"]
        if rollouts.record and not graph.needs.text:  # only the dataset knows the task's text
            inputs |= graph.inputs("stage")
        if rollouts.limits:
            inputs |= graph.inputs("stage", "filter")
        plugins = [type(config.model), adapter]
        return graph.add("rollouts", graph.run_label, settings, inputs, after=gate, plugins=plugins)

    def run(self, job: Job) -> None:
        from robomill.checkpoint.blueprint import read_blueprint
        from robomill.data.store.staged import Staged
        from robomill.envs.interpreter import Interpreter
        from robomill.envs.vector import VectorEnv
        from robomill.evaluation.checkpoints import candidate_checkpoints, checkpoint_policy
        from robomill.evaluation.env_adapter import EnvObservationAdapter
        from robomill.evaluation.robot_conditions import RolloutLimits
        from robomill.evaluation.rollouts import film, model_policy, summarise, write_episodes
        from robomill.evaluation.trials import RolloutRecorder
        from robomill.inference.prompts import open_prompts

        settings = job.settings(Settings)
        config, target = settings.rollouts, job.input("train") / CHECKPOINT
        Interpreter(config).require_planned(settings.adapter_version, settings.packages)
        checkpoints, blueprint = candidate_checkpoints(job), read_blueprint(target)
        steps, last = list(checkpoints), max(checkpoints)
        limits = _limits(job, config, target) if config.limits else None
        with VectorEnv(config, job.threads, config.episodes) as simulators:
            tasks = simulators.facts.tasks
            env_adapter = EnvObservationAdapter(
                config, simulators.facts, blueprint, open_prompts(job)
            )
            _require_planned_episodes(settings, len(tasks))

            def play(step: int, seeds: range) -> "list[RolloutEpisode]":
                model = checkpoint_policy(job, checkpoints[step])
                limited = RolloutLimits(limits, config.execute) if limits else None
                policy = model_policy(model, config, simulators.facts, limited)
                seen = blueprint.samples.clip.window.offsets.seen
                if limited:
                    played = simulators.play(
                        limited.around(policy), seeds, seen, each_action=limited.each_action
                    )
                    episodes = list(map(limited.counted, played))
                else:
                    episodes = simulators.play(policy, seeds, seen)
                log.info(_summary(step, seeds, summarise(episodes, tasks)))
                return episodes

            trials = {step: play(step, config.select.seeds) for step in steps if len(steps) > 1}
            selection = [{"step": step} | summarise(own, tasks) for step, own in trials.items()]
            chosen = max(selection, key=_merit)["step"] if selection else last
            if settings.trials:
                policy, folder = model_id(checkpoints[chosen]), job.out / DATASET
                text = Staged(job.inputs("stage")).only_text() if job.has("stage") else None
                own = replace(settings.trials, policy=policy, only_task=text)
                with RolloutRecorder(folder, own, config, simulators, env_adapter) as recorder:
                    recorder.write(episodes := play(chosen, config.seeds))
            else:
                episodes = play(chosen, config.seeds)
            fps = simulators.facts.fps or settings.fps
            write_json(
                job.out / "videos.json", film(simulators, episodes, config.videos, job.out, fps)
            )
        write_episodes(job.out / "episodes.parquet", {chosen: episodes})
        if trials:
            write_episodes(job.out / "selection.parquet", trials)
        protocol = {
            "format": 1,
            "environment": config.environment,
            "cameras": env_adapter.cameras,
            "task": env_adapter.texts.get(None),
            "execute": config.execute
            or settings.sampling.answered_steps(blueprint.samples.clip.window.action_steps),
            "max_steps": max(episode.max_steps or 0 for episode in episodes),
            "first_seed": config.first_seed,
            "step": chosen,
            "target_step": last,
        }
        if config.delay:
            protocol |= {"delay": config.delay, "continue_chunks": config.continue_chunks}
        if config.limits:
            protocol["limits"] = plain(config.margins)
        if settings.packages:
            protocol["packages"] = settings.packages
        if tasks:
            ends = {episode.task: episode.max_steps for episode in episodes}
            protocol["suite"] = {
                name: {"text": env_adapter.texts[name], "group": group, "max_steps": ends[name]}
                for name, _, group in tasks
            }
        scores = summarise(episodes, tasks) | {"selection": selection}
        write_json(job.out / "metrics.json", protocol | scores)
        if selection:
            log.info(f"Step {chosen} did best, so it is the one that is evaluated and exported.")

    def hardware(self, config: "Experiment") -> tuple[Hardware, int]:
        return self.runs_on, config.rollouts.cpus

    def is_evidence(self, spec: Spec) -> bool:
        """Keeps a recording that a model was trained on, since a GPU would play other episodes."""
        return "trials" in spec.config

    def purpose(self, spec: Spec) -> object:
        return "trials" in spec.config

    def summary(self, folder: Path) -> Summary:
        return flattened(read_json(folder / "metrics.json"), "selection", *_BY_TASK)

    def details(self, folder: Path) -> Summary:
        return flattened({"tasks": read_json(folder / "metrics.json").get("tasks", {})})

    def preview(self, job: Job, preview: "Preview") -> None:
        from robomill.report.suites import suite_tables

        metrics = read_json(job.out / "metrics.json")
        preview.tables = suite_tables(metrics)
        preview.tables["selection"] = [
            {k: v for k, v in row.items() if not isinstance(v, dict)} | row["means"]
            for row in metrics["selection"]
        ]
        preview.tables["episodes"] = [
            {k: v for k, v in row.items() if k != "actions"} for row in preview.records("episodes")
        ]


def _require_planned_episodes(settings: Settings, tasks: int) -> None:
    config, planned = settings.rollouts, settings.recorded_episodes
    if planned not in (0, count := config.episodes * max(tasks, 1)):
        raise RobomillError(
            f"{config.name} would play {count} episodes, and {planned} were planned. If the "
            "adapter's tasks have changed, raise its version. If they depend on its options, set "
            "`tasks` in its constructor alone."
        )


def _limits(job: Job, config: RolloutsConfig, checkpoint: Path) -> "ActionLimits":
    """Returns the limits that the export of this training has for its first source."""
    from robomill.checkpoint.blueprint import read_blueprint
    from robomill.checkpoint.format import read_config
    from robomill.inference.limits import ActionLimits
    from robomill.inference.motion import motion_in
    from robomill.inference.recordings import measure_limits

    blueprint, mirror = read_blueprint(checkpoint), read_config(checkpoint).augment.mirror
    found = measure_limits(job.inputs("stage"), job.input("filter"), blueprint, mirror).get(MAIN)
    return ActionLimits(found.motion if found else motion_in(blueprint, None), config.margins)


def _merit(row: dict[str, Any]) -> tuple[float, ...]:
    # Equal means of different rates may differ by rounding, which must not break their tie.
    headline = round(row.get("group_mean", row["success"]), 12)
    return headline, row["means"]["best_reward"], row["step"]


def _summary(step: int, seeds: range, figures: dict[str, Any]) -> str:
    def rate(name: str, value: float, interval: tuple[float, float]) -> str:
        return f"{name} {value:.1%} ({interval[0]:.1%} to {interval[1]:.1%})"

    parts = [rate("success", figures["success"], figures["interval"])]
    if "group_mean" in figures:
        parts += [rate("mean of groups", figures["group_mean"], figures["group_mean_interval"])]
    parts += [f"{name} {mean:.3f}" for name, mean in figures["means"].items() if "best_" in name]
    tasks = f" of {len(figures['tasks'])} tasks" if "tasks" in figures else ""
    return f"Step {step}, seeds {seeds[0]} to {seeds[-1]}{tasks}: {', '.join(parts)}"
