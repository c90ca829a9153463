"""Checks all that can be known before a GPU is requested."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from robomill.artifacts.job import Job
from robomill.artifacts.mirror import Mirror
from robomill.config.augment import MirrorConfig
from robomill.config.captions import PromptConfig
from robomill.config.data import ExpectConfig, NormalizerConfig
from robomill.config.language import FastFit
from robomill.config.model import Blueprint
from robomill.config.rollouts import RolloutsConfig
from robomill.config.samples import Streams
from robomill.config.sampling import SamplingConfig
from robomill.config.training import TrainLength
from robomill.config.validation import MetricsConfig, ValidationSet
from robomill.curate.expectations import Check, check_expectations
from robomill.curate.fast_limits import require_suitable
from robomill.errors import RobomillError, some
from robomill.evaluation.rehearsal import rehearse
from robomill.features.codecs import load_codec
from robomill.files import read_json, write_json, write_text
from robomill.inference.prompts import open_prompts
from robomill.loading.inputs import draw_blueprint
from robomill.loading.order import Order, fixed_draws
from robomill.loading.samples import Samples
from robomill.loading.survey import survey
from robomill.models.model import Model, weights_matching
from robomill.models.origins import origin_table
from robomill.scoring.board import Board
from robomill.scoring.generator import in_raw_frames
from robomill.scoring.trial import open_lpips, scored_split
from robomill.store.prompts import Captions, Embeddings
from robomill.store.selection import read_stats
from robomill.store.staged import Staged
from robomill.training.first_weights import hollow_model
from robomill.training.tracker import import_wandb
from robomill.transforms.dialogue import Vocabulary
from robomill.transforms.mirror import require_covered
from robomill.transforms.normalizer import Normalizer
from robomill.transforms.prompts import prompt_for


def run(job: Job) -> None:
    blueprint, length = draw_blueprint(job), job.config("length", TrainLength)
    checks = list(_check_data(job, blueprint))
    if failed := [check.message for check in checks if not check.passed]:
        raise RobomillError("\n  ".join(["Preflight failed:", *failed]))

    if codes := job.optional_input("action_tokenizer"):
        require_suitable(read_json(codes / "metrics.json"), job.config("fast", FastFit))
    if reflection := job.optional("reflection", MirrorConfig):
        require_covered(reflection, blueprint)

    model = hollow_model(blueprint)
    if job.has("weights"):
        table = origin_table(model.published_weights(job.input("weights")).origins)
        write_text(job.out / "weights.txt", table + "\n")
        print(table)
    weights_matching(model, job.config("unsharded", list[str]))
    if mirror := job.optional("mirror", str):
        Mirror(mirror).check()
    if job.config("wandb", bool):
        import_wandb()
    if job.has("codec"):
        load_codec(blueprint.samples.clip.codec, job.input("codec"))
    samples = Samples(job, blueprint, "train")
    texts = _survey_texts(job, blueprint, samples)
    batch = samples.batch(fixed_draws(samples.windows.spread(length.batch_size)))
    if broken := [key for key, values in batch.items() if not values.isfinite().all()]:
        raise RobomillError(f"A training batch has values that are not finite in {some(broken)}.")
    _check_validation(job, model)
    if "rollouts" in job.spec.config:
        _check_rollouts(job, model)

    steps_per_epoch = Order(samples.windows.counts, length, seed=0, text_dropout=0).steps_per_epoch
    steps = length.last_step(steps_per_epoch)
    counts = {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "windows": len(samples.windows),
        "steps_per_epoch": steps_per_epoch,
        "steps": steps,
        "checkpoints": -(-steps // length.checkpoint_interval(steps_per_epoch)),
    }
    shapes = {key: list(values.shape) for key, values in batch.items()}
    findings = {"batch": shapes, "checks": [asdict(check) for check in checks]}
    write_json(job.out / "preflight.json", counts | texts | findings)
    print(f"{len(checks)} checks passed;", ", ".join(f"{k} {v:,}" for k, v in counts.items()))


def _survey_texts(job: Job, blueprint: Blueprint, training: Samples) -> dict[str, Any]:
    if not training.language:
        return {}
    _check_typed_prompts(job, training.language.vocabulary)
    captions, held_out = Captions(job.inputs("captions")), Samples(job, blueprint, "val")
    found = survey(
        training.language, captions, training.rows, held_out.rows, blueprint.state_channels
    )
    shares = ", ".join(f"{name} {share:.1%}" for name, share in found["branches"].items())
    print(f"Texts take up to {found['longest_text']} tokens. Samples by branch: {shares}")
    for warning in found["warnings"]:
        print(f"Warning: in language.recipe, {warning}.")
    return found


def _check_typed_prompts(job: Job, vocabulary: Vocabulary) -> None:
    sets = job.config("sets", dict[str, ValidationSet])
    typed = {f"validation.sets.{name}.prompt": chosen.prompt for name, chosen in sets.items()}
    if "rollouts" in job.spec.config:
        task = job.config("rollouts", RolloutsConfig).task
        typed["rollouts.task"] = task and prompt_for(task, job.config("captions", PromptConfig))
    for key, text in typed.items():
        if text is not None:
            vocabulary.require_readable(key, text)


def _check_validation(job: Job, model: Model) -> None:
    blueprint, metrics = model.blueprint, job.optional("metrics", MetricsConfig)
    clip = blueprint.samples.clip
    for name, chosen in job.config("sets", dict[str, ValidationSet]).items():
        Samples(job, blueprint, scored_split(job), chosen, pixels=True).batch(fixed_draws([0]))
        if metrics and any(metrics.by_name(len(clip.cameras)).values()):
            roles = model.question(chosen.sampling(job.config("sampling", SamplingConfig))).roles
            if not len(Board(in_raw_frames(roles, clip.codec.time_stride), metrics, None).sums):
                raise RobomillError(
                    f"validation.metrics names only views that the set {name} is given, so nothing "
                    "would be scored. Name one that it generates."
                )
    open_lpips(job)


def _check_rollouts(job: Job, model: Model) -> None:
    config, sampling = (
        job.config("rollouts", RolloutsConfig),
        job.config("sampling", SamplingConfig),
    )
    rehearse(config, model, sampling, open_prompts(job), job.optional("fps", float))


def _check_data(job: Job, blueprint: Blueprint) -> Iterator[Check]:
    config = job.config("normalizer", NormalizerConfig)
    yield from check_expectations(
        job.config("expect", ExpectConfig),
        Staged(job.inputs("stage")),
        job.config("streams", Streams),
        job.optional("fps", float),
        config.tolerance,
    )
    if job.has("text_embeddings"):
        prompts = Captions(job.inputs("captions")).prompts
        missing = sorted(prompts - set(Embeddings(job.input("text_embeddings")).tokens))
        yield Check(not missing, f"prompts with no embedding: {some(map(repr, missing))}")
    if not blueprint.samples.actions:
        return
    for column, stats in read_stats(job.input("normalizer")).items():
        normalizer, constant = Normalizer(stats, config.mode), np.array(stats.constant)
        extremes = normalizer.normalise(np.array([stats.min, stats.max]))
        # Whatever a model puts out in a constant channel, the robot must get the constant.
        returned = normalizer.restore(extremes + 1)
        is_safe = (extremes == 0) & (returned >= stats.min) & (returned <= stats.max)
        yield Check(
            bool(is_safe[:, constant].all()),
            f"{column}: the constant channels ({some(np.flatnonzero(constant), 64)}) must "
            "normalise to 0, and come back as their constant",
        )
        if column == blueprint.samples.actions.column:
            peaks = np.abs(extremes).max(axis=0)
            yield Check(
                bool(peaks.max() <= config.limit),
                f"normalizer.limit={config.limit:g}: with normalizer.mode={config.mode}, channel "
                f"{peaks.argmax()} of {column} reaches {peaks.max():.3g}; min_max stays within 1",
            )
