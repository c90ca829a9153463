"""The preflight step."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from robomill.artifacts.job import Job
from robomill.config.augment import AugmentConfig, MirrorConfig
from robomill.config.base import Fps, added, derived, parse, plain, section, shown, user_key
from robomill.config.data import MAIN, ExpectConfig, NormalizerConfig
from robomill.config.diffusion import SamplingConfig
from robomill.config.evaluation import (
    AdapterVersion,
    MetricsConfig,
    PackageVersions,
    RolloutsConfig,
    SelectConfig,
    ValidationSet,
)
from robomill.config.export import CAMERAS, RecordedSources
from robomill.config.finetuning import FinetuningConfig
from robomill.config.language import FastFit, PromptConfig
from robomill.config.limits import DEFAULT_LIMITS
from robomill.config.model import Blueprint
from robomill.config.samples import Streams
from robomill.config.train_settings import ModelSettings
from robomill.config.training import ScheduleConfig, TrainLength
from robomill.steps import Step, Summary, flattened
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import read_json, write_json

if TYPE_CHECKING:
    from robomill.data.curation.expectations import Check
    from robomill.data.dataset import WindowDataset
    from robomill.data.inputs import PreparedInputs
    from robomill.data.language.tokens import Vocabulary
    from robomill.models.base import Model
    from robomill.pipeline.graph import Graph
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)


_SAMPLED = derived("what validation samples with (validation.clips)", "itself")


@section
class Settings(ModelSettings):
    """Holds every key that preflight checks. Those after `sampling` are often absent."""

    length: Annotated[dict[str, Any], user_key("train")]
    """A `TrainLength`. Like `adapting` and `fast`, it is a dict so that all its keys are hashed."""
    adapting: Annotated[dict[str, Any], user_key("train")]
    expect: ExpectConfig
    streams: Annotated[Streams, user_key("dataset")]
    fps: Fps
    normalizer: NormalizerConfig
    unsharded: Annotated[list[str], user_key("parallel.unsharded")]
    reflection: Annotated[MirrorConfig | None, user_key("train.augment.mirror")]
    mirror: Annotated[str | None, user_key("checkpoints.mirror")]
    wandb: Annotated[bool, derived("whether W&B is used (wandb.project)")]
    sets: Annotated[dict[str, ValidationSet], user_key("validation.sets")]
    metrics: Annotated[MetricsConfig | None, user_key("validation.metrics"), _SAMPLED]
    sampling: Annotated[SamplingConfig | None, _SAMPLED]
    other_files: Annotated[
        dict[str, list[str]],
        derived("the encoders to compare with those of init (init.same_files)"),
    ] = added({})
    unmeasured: Annotated[
        list[str], derived("the remote videos whose rate is checked (dataset.fps)")
    ] = added([])
    mixed_rates: bool = added(False)
    fast: Annotated[dict[str, Any] | None, user_key("language.fast")] = added(None)
    """The error limits are not in the tokenizer's id, so it may have passed looser ones."""
    adapter_version: AdapterVersion = added(None)
    packages: PackageVersions = added({})
    captions: PromptConfig | None = added(None)
    selects: Annotated[bool, user_key("evaluate.select")] = added(False)
    rollouts: RolloutsConfig | None = added(None)
    recorded: RecordedSources = added({})
    tolerance: Annotated[float | None, user_key("normalizer.tolerance")] = added(None)
    schedule: Annotated[ScheduleConfig | None, user_key("train.schedule")] = added(None)
    """Set with a target in epochs, since only preflight knows an epoch's steps."""
    custom_transforms: Annotated[list[str], user_key("train.augment.custom")] = added([])
    custom_metrics: Annotated[list[str], user_key("evaluate.metrics")] = added([])
    torchao_keys: Annotated[
        list[str], derived("the keys that need torchao (train.precision, train.optimizer)")
    ] = added([])
    fp8_skip: Annotated[list[str] | None, user_key("train.fp8_skip")] = added(None)
    """None unless `train.precision=fp8`."""
    distinct_prompts: bool = shown(False)


class PreflightStep(Step):
    """Runs every check that is possible before a GPU is requested."""

    version = 2
    settings = Settings
    runs_on = "model"
    report_category = "Training"
    report_files = ("preflight.json",)

    def plan(self, graph: "Graph") -> list[str]:
        config, validation, train = graph.config, graph.validation, graph.config.train
        model, inputs = graph.model_settings, graph.training_inputs | graph.scoring_inputs
        fast, composed = config.language and config.language.fast, graph.composed
        accepts_cuts = composed.is_trial or "text.overflow" in composed.typed | composed.written
        is_sampled = validation.clips or config.rollouts.environment or config.evaluate.metrics
        settings = Settings(
            **vars(model),
            length={key.name: getattr(train, key.name) for key in fields(TrainLength)},
            adapting={key.name: getattr(train, key.name) for key in fields(FinetuningConfig)},
            expect=config.expect,
            streams=graph.source.streams,
            fps=graph.source.fps,
            normalizer=config.normalizer,
            unsharded=config.parallel.unsharded,
            reflection=train.augment.mirror,
            mirror=config.checkpoints.mirror,
            wandb=config.wandb.project is not None,
            sets=validation.sets,
            metrics=validation.metrics if validation.clips else None,
            sampling=config.sampling if is_sampled or config.selects_offline else None,
            selects=config.selects_offline,
            custom_transforms=train.augment.custom,
            custom_metrics=config.evaluate.metrics,
            other_files=graph.start.other_files(config.init, model.pretrained),
            unmeasured=[name for name, own in graph.sources.items() if own.is_unmeasured],
            mixed_rates=config.dataset.mixed_rates,
            fast=plain(fast.fit) if fast else None,
            schedule=train.schedule if train.epochs and train.schedule.ends_at_zero else None,
            torchao_keys=train.torchao_keys,
            fp8_skip=train.fp8_skip if train.precision == "fp8" else None,
            distinct_prompts=graph.needs.embeddings and not (accepts_cuts or graph.is_trained),
        )
        tolerance = config.normalizer.tolerance
        if config.rollouts.environment:
            undelayed = replace(config.rollouts, delay=0, continue_chunks=True)
            undelayed = replace(undelayed, limits=False, margins=DEFAULT_LIMITS)
            settings = replace(
                settings,
                adapter_version=graph.adapter_version,
                packages=graph.simulator_packages,
                captions=config.captions.prompts,
                # The delay and the number of episodes cannot fail a check, so are not in the id.
                rollouts=replace(undelayed, episodes=1, first_seed=0, select=SelectConfig()),
                recorded=graph.recorded,
                tolerance=tolerance,
            )
            inputs |= graph.recording_inputs
        told: dict[str, object] = (
            {"schedule": None} if settings.schedule and graph.is_trained else {}
        )
        watched = {}
        if any(source.origin.root for source in graph.sources.values()):
            # Preflight measures the cameras for the export, since a local dataset may change during
            # training.
            told |= {"recorded": graph.recorded, "tolerance": tolerance}
            watched = graph.recording_inputs
        return graph.add(
            "preflight",
            config.model.label,
            settings,
            inputs,
            unhashed=told,
            unhashed_inputs=watched,
        )

    def run(self, job: Job) -> None:
        from robomill.checkpoint.mirror import S3Mirror
        from robomill.data.curation.held_out import find_overlap, require_replays_together
        from robomill.data.dataset import WindowDataset
        from robomill.data.inputs import PreparedInputs, new_blueprint
        from robomill.data.language.fast import require_suitable
        from robomill.data.sampler import StepSampler, shares_of
        from robomill.data.store.prompts import Captions, Embeddings
        from robomill.data.transforms.mirror import require_covered
        from robomill.inference.recordings import measure_cameras
        from robomill.models.build import build_on_meta
        from robomill.models.encoders.loading import load_codec
        from robomill.training.finetuning import fp8_layers, own_parameters
        from robomill.training.loggers import import_wandb
        from robomill.training.preflight import (
            check_batch,
            check_cut_prompts,
            check_weights,
            require_same_files,
            require_torchao,
            source_shares,
        )

        settings, inputs = job.settings(Settings), PreparedInputs.of(job)
        blueprint, length = new_blueprint(settings, inputs), parse(TrainLength, settings.length)
        checks = list(_check_data(job, settings, blueprint))
        if failed := [check.message for check in checks if not check.passed]:
            raise RobomillError("\n  ".join(["Preflight failed:", *failed]))

        require_replays_together(job)
        if caveat := find_overlap(job).caveat:
            log.info(caveat)
        if codes := job.optional_input("action_tokenizer"):
            require_suitable(read_json(codes / "metrics.json"), parse(FastFit, settings.fast))
        if reflection := settings.reflection:
            require_covered(reflection, blueprint)

        for key, fetches in settings.other_files.items():
            require_same_files(job.results, key, *fetches)
        if settings.distinct_prompts:
            check_cut_prompts(
                Embeddings(job.input("text_embeddings")), Captions(job.inputs("captions"))
            )
        model = build_on_meta(blueprint)
        adapting = parse(FinetuningConfig, settings.adapting)
        check_weights(model, job.optional_input("weights"), adapting, settings.unsharded, job.out)
        require_torchao(settings.torchao_keys)
        if settings.fp8_skip is not None:
            log.info(f"{len(fp8_layers(model, settings.fp8_skip)):,} linear layers train in FP8.")
        if mirror := settings.mirror:
            S3Mirror(mirror).check()
        if settings.wandb:
            import_wandb()
        if job.has("codec"):
            load_codec(blueprint.samples.clip.codec, job.input("codec"))
        samples = WindowDataset(inputs, blueprint, "train")
        texts = _survey_texts(job, inputs, settings, blueprint, samples)
        shapes = check_batch(
            samples, length.batch_size, AugmentConfig(custom=settings.custom_transforms)
        )
        _check_validation(inputs, settings, model)
        if settings.rollouts:
            _check_rollouts(job, settings, model, samples)
        if settings.recorded:
            write_json(job.out / CAMERAS, plain(measure_cameras(job)))

        shares = shares_of(settings.source_weights, samples.sources)
        order = StepSampler(samples.windows.counts, length, seed=0, text_dropout=0, shares=shares)
        steps_per_epoch = order.steps_per_epoch
        steps = length.last_step(steps_per_epoch)
        if settings.schedule:
            settings.schedule.require_learning(length, steps)
        counts = {
            "parameters": own_parameters(model),
            "windows": len(samples.windows),
            "steps_per_epoch": steps_per_epoch,
            "steps": steps,
            "checkpoints": -(-steps // length.checkpoint_interval(steps_per_epoch)),
        }
        sources = source_shares(samples, order, length, steps) if blueprint.samples.others else {}
        findings = {"batch": shapes, "checks": [asdict(check) for check in checks]}
        write_json(job.out / "preflight.json", counts | texts | sources | findings)
        counted = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        log.info(f"{len(checks)} checks passed; {counted}")

    def summary(self, folder: Path) -> Summary:
        return flattened(read_json(folder / "preflight.json"), "checks")

    def preview(self, job: Job, preview: "Preview") -> None:
        preview.tables["checks"] = read_json(job.out / "preflight.json")["checks"]


def _survey_texts(
    job: Job,
    inputs: "PreparedInputs",
    settings: Settings,
    blueprint: Blueprint,
    training: "WindowDataset",
) -> dict[str, Any]:
    from robomill.data.dataset import WindowDataset
    from robomill.data.store.prompts import Captions
    from robomill.training.preflight import survey_texts

    if not training.language:
        return {}
    _check_typed_prompts(settings, training.language.vocabulary)
    captions, held_out = Captions(job.inputs("captions")), WindowDataset(inputs, blueprint, "val")
    found = survey_texts(
        training.language, captions, training.rows, held_out.rows, blueprint.state_channels
    )
    shares = ", ".join(f"{name} {share:.1%}" for name, share in found["branches"].items())
    log.info(f"Texts take up to {found['longest_text']} tokens. Samples by branch: {shares}")
    for warning in found["warnings"]:
        log.warning(f"in language.recipe, {warning}.")
    return found


def _check_typed_prompts(settings: Settings, vocabulary: "Vocabulary") -> None:
    for name, chosen in settings.sets.items():
        if chosen.prompt is not None:
            vocabulary.require_readable(f"validation.sets.{name}.prompt", chosen.prompt)


def _check_validation(inputs: "PreparedInputs", settings: Settings, model: "Model") -> None:
    from robomill.data.dataset import WindowDataset
    from robomill.data.sampler import fixed_draws
    from robomill.evaluation.checkpoint_choice import require_actions
    from robomill.evaluation.custom_metrics import require_generated
    from robomill.evaluation.eval_set import open_lpips
    from robomill.evaluation.metrics import MetricAccumulator
    from robomill.inference.pipeline import in_raw_frames

    blueprint, metrics = model.blueprint, settings.metrics
    clip = blueprint.samples.clip
    for name, chosen in settings.sets.items():
        WindowDataset(inputs, blueprint, inputs.scored_split, chosen, pixels=True).batch(
            fixed_draws([0])
        )
        if metrics and settings.sampling and any(metrics.by_name(len(clip.cameras)).values()):
            roles = model.question(chosen.sampling(settings.sampling)).roles
            if not len(
                MetricAccumulator(in_raw_frames(roles, clip.codec.time_stride), metrics, None).sums
            ):
                raise RobomillError(
                    f"validation.metrics names only views that the set {name} is given, so nothing "
                    "would be scored. Name one that it generates."
                )
    open_lpips(inputs.lpips_trunk)
    if settings.selects and settings.sampling:
        name, first = next(iter(settings.sets.items()))
        require_actions(name, model.question(first.sampling(settings.sampling)).roles)
    if settings.custom_metrics and (sampling := settings.sampling):
        questions = (model.question(own.sampling(sampling)) for own in settings.sets.values())
        roles_of_sets = (in_raw_frames(own.roles, clip.codec.time_stride) for own in questions)
        generated = {key for own in roles_of_sets for key in own if own[key].generated.any()}
        require_generated(settings.custom_metrics, generated)


def _check_rollouts(job: Job, settings: Settings, model: "Model", samples: "WindowDataset") -> None:
    from robomill.envs.interpreter import Interpreter
    from robomill.evaluation.env_adapter import check_env
    from robomill.inference.prompts import open_prompts
    from robomill.inference.recordings import measure_recordings

    config, sampling = settings.rollouts, settings.sampling
    assert config and sampling
    recordings = measure_recordings(job, model.blueprint.samples)[MAIN]
    Interpreter(config).require_planned(settings.adapter_version, settings.packages)
    prompts = open_prompts(job)
    texts = check_env(config, model, sampling, prompts, settings.fps, recordings)
    if not (prompts and samples.language):
        return
    for task, text in texts.items():
        key = f"The text of {task}" if task and config.task is None else "rollouts.task"
        samples.language.vocabulary.require_readable(key, prompts.prompt_for(text))
    known = set(prompts.known)
    if new := [t for t, text in texts.items() if t and prompts.prompt_for(text) not in known]:
        log.info(f"The dataset lacks the texts of {len(new)} tasks: {format_list(new)}.")


def _check_data(job: Job, settings: Settings, blueprint: Blueprint) -> "Iterator[Check]":
    from robomill.data.curation.expectations import (
        Check,
        check_episode_rates,
        check_expectations,
        check_videos,
    )
    from robomill.data.store.prompts import Captions, Embeddings
    from robomill.data.store.staged import Staged
    from robomill.data.store.stats import read_stats
    from robomill.training.preflight import check_scale

    config = settings.normalizer
    staged = Staged(job.inputs("stage"))
    yield from check_videos(
        job.results,
        staged,
        settings.unmeasured,
        keeps_aspect=blueprint.samples.clip.frames.fit != "stretch",
    )
    if not settings.mixed_rates:
        yield from check_episode_rates(staged, job.input("filter"))
    yield from check_expectations(
        settings.expect, staged, settings.streams, settings.fps, config.tolerance
    )
    if job.has("text_embeddings"):
        prompts = Captions(job.inputs("captions")).prompts
        missing = sorted(prompts - set(Embeddings(job.input("text_embeddings")).tokens))
        yield Check(not missing, f"prompts with no embedding: {format_list(map(repr, missing))}")
    for source, actions in blueprint.samples.staged_actions.items():
        place = f" in {source}" if blueprint.samples.others else ""
        for column, stats in read_stats(job.input("normalizer"), source).items():
            yield from check_scale(config, column + place, stats, column == actions.column)
