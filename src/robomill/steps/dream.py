"""The dream step."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from robomill.artifacts.job import Job
from robomill.artifacts.run import CHECKPOINT
from robomill.config.base import Fps, Place, added, code_version, section
from robomill.config.data import MAIN
from robomill.config.diffusion import SamplingConfig
from robomill.config.evaluation import DreamConfig, PlayedCheckpoints
from robomill.config.finetuning import TrainedSource
from robomill.config.language import PromptConfig
from robomill.config.samples import ClipConfig, DecoderVersion, SampleConfig
from robomill.steps import Step, Summary, flattened
from robomill.utils.errors import ConfigError, RobomillError, format_list
from robomill.utils.files import read_json, write_json

if TYPE_CHECKING:
    from robomill.envs.base import Judge, Picture
    from robomill.evaluation.dreams import DreamStart
    from robomill.inference.export import ExportedModel
    from robomill.pipeline.graph import Graph
    from robomill.pipeline.upstream_runs import UpstreamRun
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)


@section
class Settings:
    """Names the judge and the checkpoints to play. The world model is an input."""

    dream: DreamConfig
    judge_version: Annotated[int, code_version("the version of dream.judge")]
    candidates: PlayedCheckpoints
    sampling: SamplingConfig
    captions: PromptConfig
    fps: Fps
    source: Place
    decoder_version: DecoderVersion = added(1)


class DreamStep(Step):
    """Runs the policy in a world model, from the first frames of the dataset's episodes."""

    version = 2
    settings = Settings
    is_target = True
    runs_on = "gpu"
    threads = 8
    holds_scores = True
    report_category = "Scores"
    report_files = ("metrics.json",)

    def plan(self, graph: "Graph") -> list[str]:
        from robomill.envs.base import BUILT_IN_JUDGES, find_judge

        config, rollouts = graph.config, graph.config.rollouts
        if not config.dream.world.source:
            if config.dream != DreamConfig():
                graph.notes.append("Without dream.world, the other dream keys do nothing.")
            return []
        world = graph.finder.export("dream.world", config.dream.world)
        if not config.dream.judge:
            raise ConfigError(
                f"{world.name} needs a dream.judge to read its frames: "
                f"{format_list(BUILT_IN_JUDGES)}, or the dotted name of your own."
            )
        judge = find_judge(config.dream.judge)
        chunk = config.sampling.answered_steps(graph.clip.window.action_steps)
        dream = replace(
            config.dream,
            world=TrainedSource(),  # it is identified by its content, as an input
            task=rollouts.task if config.dream.task is None else config.dream.task,
            execute=config.dream.execute or rollouts.execute or chunk,
            max_steps=config.dream.max_steps or rollouts.max_steps or judge.max_steps,
        )
        faults = [*_policy_faults(graph, world.name), *_world_faults(world, graph.samples)]
        faults += _channel_faults(graph, world)
        if dream.task is not None and not (config.model.needs.text or world.model.needs.text):
            faults.append(f"dream.task={dream.task!r} needs a policy or a world with text.")
        if faults := faults or list(_loop_faults(dream, world, graph.samples)):
            raise ConfigError("\n".join(faults))
        graph.notes.extend(_doubts(dream, world.samples, graph.samples))
        settings = Settings(
            dream=dream,
            judge_version=judge.version,
            candidates=graph.kept_checkpoints if dream.checkpoints == "all" else None,
            sampling=config.sampling,
            captions=config.captions.prompts,
            fps=graph.source.fps,
            source=graph.place,
            decoder_version=world.samples.clip.codec.decoder_version,
        )
        inputs = graph.inference_inputs | graph.data_inputs | graph.pixels | {"world": world.ids}
        plugins = [type(config.model), type(world.model), judge]
        return graph.add("dream", graph.run_label, settings, inputs, plugins=plugins)

    def run(self, job: Job) -> None:
        from robomill.checkpoint.blueprint import read_blueprint
        from robomill.data.inputs import PreparedInputs
        from robomill.data.store.staged import Staged
        from robomill.evaluation.checkpoints import candidate_checkpoints, checkpoint_policy
        from robomill.evaluation.dreams import DreamEnv, require_same_units
        from robomill.evaluation.rollouts import model_policy, summarise, write_episodes, write_film

        settings = job.settings(Settings)
        config, model = settings.dream, _world_model(job.input("world"))
        judge, fps = _planned_judge(job, settings), _common_rate(settings.fps, model.fps)
        samples = read_blueprint(job.input("train") / CHECKPOINT).samples
        clip = model.pipeline.blueprint.samples.clip
        recorded, starts = _starts(job, config, samples, clip)
        assert samples.actions
        for _, actions in Staged(job.inputs("stage")).each_column(
            samples.actions.column, recorded[:1]
        ):
            require_same_units(model, actions)
        world = DreamEnv(model, judge, config, starts)
        videos: list[dict[str, Any]] = []

        def film(step: int, seed: int, pictures: "list[Picture]") -> None:
            name = f"videos/step-{step}-seed-{seed}.mp4"
            write_film(job.out / name, iter(pictures), fps, clip.window.frame_step)
            videos.append({"file": name, "step": step, "seed": seed, "start": recorded[seed]})

        played, rows = {}, []
        for step, checkpoint in candidate_checkpoints(job).items():
            player = checkpoint_policy(job, checkpoint)
            # If the policy reads no text, the task is for the world model only.
            told = config if player.prompts else replace(config, task=None)
            policy = model_policy(player, told, world.facts)
            played[step] = world.play(policy, partial(film, step), samples.clip.window.offsets.seen)
            figures, score = summarise(played[step]), f"best_{judge.score}"
            rows.append({"step": step} | figures)
            found = f"{score} {figures['means'][score]:.3f}, success {figures['success']:.1%}"
            log.info(f"Step {step}: {found}")
        write_episodes(job.out / "episodes.parquet", played)
        protocol = {
            "format": 1,
            "world": job.spec.inputs["world"][0],
            "judge": config.judge,
            "score": f"best_{judge.score}",
            "split": PreparedInputs.of(job).scored_split,
            "starts": recorded,
            "execute": config.execute,
            "max_steps": config.max_steps,
        }
        write_json(job.out / "metrics.json", protocol | {"checkpoints": rows})
        write_json(
            job.out / "videos.json", [v | played[v["step"]][v["seed"]].record for v in videos]
        )

    def summary(self, folder: Path) -> Summary:
        return flattened(read_json(folder / "metrics.json"), "checkpoints")

    def details(self, folder: Path) -> Summary:
        rows = read_json(folder / "metrics.json")["checkpoints"]
        return flattened({f"step {row.pop('step')}": row for row in rows})

    def preview(self, job: Job, preview: "Preview") -> None:
        rows = read_json(job.out / "metrics.json")["checkpoints"]
        preview.tables["checkpoints"] = [
            {k: v for k, v in row.items() if k != "means"} | row["means"] for row in rows
        ]


def _planned_judge(job: Job, settings: Settings) -> "Judge":
    from robomill.envs.base import find_judge

    config = settings.dream
    planned, judge = settings.judge_version, find_judge(str(config.judge))
    if judge.version != planned:
        raise RobomillError(
            f"{job.spec.id} was planned for version {planned} of {config.judge}, which is now at "
            f"version {judge.version}. Run the same command again."
        )
    return judge()


def _world_model(export: Path) -> "ExportedModel":
    """Opens the world model without its text encoder, which a job must not fetch."""
    from robomill.inference.export import ExportedModel
    from robomill.inference.export_lookup import read_settings
    from robomill.inference.model_lookup import exported_model
    from robomill.launch.device import best_device

    settings = replace(read_settings(export), text=None)
    return ExportedModel(exported_model(export, settings), best_device(), MAIN, None)


def _common_rate(own: float | None, theirs: float | None) -> float | None:
    from robomill.evaluation.env_adapter import FPS_TOLERANCE

    if own and theirs and abs(own / theirs - 1) > FPS_TOLERANCE:
        raise ConfigError(
            f"dream.world takes {theirs:g} steps a second, and the dataset has {own:g}. Train both "
            "on recordings at one rate, or correct dataset.fps."
        )
    return own or theirs


def _starts(
    job: Job, config: DreamConfig, policy: SampleConfig, world: ClipConfig
) -> "tuple[list[int], list[DreamStart]]":
    """Returns the episodes to start from and their first frames, repeated if there are too few."""
    from robomill.data.inputs import PreparedInputs
    from robomill.data.store.prompts import Captions
    from robomill.data.store.staged import Staged
    from robomill.data.windows import spread
    from robomill.envs.base import match_cameras
    from robomill.evaluation.dreams import DreamStart
    from robomill.evaluation.env_adapter import chosen_task
    from robomill.inference.prompts import open_prompts

    assert policy.actions
    inputs, window = PreparedInputs.of(job), world.window
    staged, split = Staged(inputs.stage), inputs.scored_split
    steps = (window.given - 1) * window.frame_step
    kept = inputs.episodes(split)
    usable = [e for e in staged.by_source(kept).get(MAIN, []) if len(kept[e]) > steps]
    if (prompts := open_prompts(job)) and len(prompts.tasks) > 1:
        wanted = prompts.prompt_for(chosen_task(config.key, config.task, prompts))
        captions = Captions(inputs.captions)
        usable = [e for e in usable if captions.at(e, kept[e].start) == wanted]
    if not usable:
        raise ConfigError(
            f"No dream can start: no {split} episode of dataset.source has more than "
            f"{steps} rows and begins with dream.task={config.task!r}."
        )
    chosen = [usable[place] for place in spread(len(usable), config.episodes)]
    paired = match_cameras(
        policy.clip.cameras, world.cameras, config.cameras, config.key, "dream.world"
    )
    frames, starts = inputs.open_frames(staged, policy.clip), {}
    for episode, actions in staged.each_column(policy.actions.column, chosen):
        rows = kept[episode][: steps + 1]
        views = frames.read(episode, rows[:: window.frame_step])
        clips = dict(zip(paired.values(), views, strict=True))
        starts[episode] = DreamStart(clips, actions[rows.start : rows[-1]])
    recorded = np.resize(chosen, config.episodes).tolist()
    return recorded, [starts[episode] for episode in recorded]


def _doubts(dream: DreamConfig, world: SampleConfig, policy: SampleConfig) -> Iterator[str]:
    own, theirs = policy.clip.frames, world.clip.frames
    if own != theirs:
        yield (
            f"The policy's frames are {own.height}x{own.width} and the world's {theirs.height}x"
            f"{theirs.width}. One of them will see enlarged frames, which it was not trained on."
        )
    for role, mine in _columns(policy).items():
        other = _columns(world)[role]
        if mine and other and mine != other:
            yield (
                f"The policy's {role} is {format_list(mine)}, and the world's "
                f"{format_list(other)}. The dream's scores hold only if both have the same "
                "channels and units."
            )
    window = world.clip.window
    if (dream.execute or 0) % (steps := (window.frames - window.given) * window.frame_step):
        yield (
            f"The world takes {steps} actions at a time, and dream.execute={dream.execute} is no "
            "multiple of that. It will be told that the last action is repeated."
        )


def _channel_faults(graph: "Graph", world: "UpstreamRun") -> Iterator[str]:
    """Yields an error where the two models clearly disagree on the action or the state."""
    from robomill.data.channels import find_order

    policy, known = graph.samples, set(graph.source.listing.columns)
    if not (policy.actions and world.samples.actions):
        return
    for role, own in _columns(policy).items():
        if not (own and (theirs := _columns(world.samples)[role])):
            continue
        own_names, their_names = (each.names.get(role, []) for each in (policy, world.samples))
        if own != theirs and known >= set(theirs):
            yield (
                f"The policy's {role} is {format_list(own)}, and that of {world.name} is "
                f"{format_list(theirs)}, which the dataset has too. Train both with the same "
                f"dataset.{role}."
            )
        elif find_order(own_names, their_names):
            yield (
                f"The policy's {role} has the channels {format_list(own_names, 24)}, and "
                f"{world.name} has them in another order: {format_list(their_names, 24)}. Train "
                f"both on one dataset, or correct the names as dataset.{role}_names."
            )


def _columns(samples: SampleConfig) -> dict[str, list[str]]:
    assert samples.actions
    state = samples.state.column if samples.state else samples.actions.state
    names = {"action": samples.actions.column, "state": state}
    return {role: samples.joined.get(name, [name]) if name else [] for role, name in names.items()}


def _policy_faults(graph: "Graph", name: str) -> Iterator[str]:
    model, samples = graph.config.model, graph.samples
    window = samples.clip.window
    if not (samples.actions and model.capabilities(graph.config.sampling).acts):
        yield (
            f"{name} needs a policy to play in it, and this model is asked for no actions. "
            "Choose one such as model=flashwam, or set dream.world=null."
        )
    elif window.given > len(window.offsets.seen_frames):
        yield f"{name}: a policy is given only the present frame. Use window.given=1."
    if not samples.clip.cameras:
        yield f"{name} starts from the policy's recorded frames, and this policy has no camera."
    if samples.rays or (samples.control and samples.control.cameras):
        yield f"{name} gives no calibration and no control cameras, which this policy reads."


def _world_faults(world: "UpstreamRun", policy: SampleConfig) -> Iterator[str]:
    can, samples = world.model.capabilities(SamplingConfig()), world.samples
    if not can.follows_actions:
        yield f"{world.name} follows no actions. Train it with model.tasks.world_model above 0."
    elif not samples.clip.window.given:
        yield f"{world.name} has window.given=0, so it cannot go on from its own frames."
    elif samples.control or samples.rays or can.reads_target:
        yield (
            f"{world.name} needs control frames, rays or noise from the video to come, and a "
            "dream has none. Use a world model that takes only frames, actions and text."
        )
    own, theirs = policy.clip.frames, samples.clip.frames
    same_shape = own.height * theirs.width == own.width * theirs.height
    if own.fit != theirs.fit or not (same_shape or own.fit == "stretch"):
        yield (
            f"{world.name} has frames.fit={theirs.fit} at {theirs.height}x{theirs.width}, and the "
            f"policy {own.fit} at {own.height}x{own.width}, so they see different parts of the "
            "scene. Give both the same."
        )


def _loop_faults(dream: DreamConfig, world: "UpstreamRun", policy: SampleConfig) -> Iterator[str]:
    from robomill.envs.base import match_cameras

    step, chunk = world.samples.clip.window.frame_step, policy.clip.window.action_steps
    if (dream.execute or 0) > chunk:
        yield f"dream.execute={dream.execute}: a chunk has only {chunk} actions."
    for key, steps in {"execute": dream.execute, "max_steps": dream.max_steps}.items():
        if not steps:
            yield f"dream.judge={dream.judge} has no time limit. Set dream.{key}."
        elif steps % step:
            yield (
                f"dream.{key}={steps}: {world.name} makes a frame for every {step} actions. "
                f"Use a multiple of {step}."
            )
    if any(offset % step for offset in policy.clip.window.offsets.seen):
        yield (
            f"The policy observes the steps {policy.clip.window.offsets.seen}, and {world.name} "
            f"makes a frame for every {step} actions. Train the world with window.frame_step=1."
        )
    own, theirs = policy.clip.cameras, world.samples.clip.cameras
    try:
        paired = match_cameras(own, theirs, dream.cameras, dream.key, world.name)
    except ConfigError as error:
        yield str(error)
    else:
        if sorted(paired.values()) != sorted(theirs):
            yield (
                f"{world.name} needs first frames of {format_list(theirs)}, and the policy's "
                f"cameras stand for {format_list(paired.values())}. Train both on the same cameras."
            )
