"""The evaluate step."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from robomill.artifacts.job import Job
from robomill.artifacts.run import read_progress
from robomill.artifacts.spec import Spec
from robomill.config.base import Fps, Place, added, code_version, section, user_key
from robomill.config.diffusion import SamplingConfig
from robomill.config.evaluation import MetricsConfig, PlayedCheckpoints, ScoredModel, ValidationSet
from robomill.config.model import Blueprint
from robomill.config.samples import DecoderVersion
from robomill.config.training import EvaluateConfig
from robomill.evaluation.custom_metrics import find_metric, require_generated
from robomill.evaluation.labels import custom_metrics
from robomill.steps import Step, Summary
from robomill.utils.errors import ConfigError
from robomill.utils.files import read_json, write_json

if TYPE_CHECKING:
    from robomill.config.experiment import Experiment
    from robomill.data.dataset import WindowDataset
    from robomill.data.inputs import PreparedInputs
    from robomill.data.store.verdicts import Split
    from robomill.evaluation.videos import Scene
    from robomill.pipeline.graph import Graph
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)


@section
class Settings:
    """Says which clips to sample, and how to score them."""

    evaluate: EvaluateConfig
    sampling: SamplingConfig
    sets: Annotated[list[tuple[str, ValidationSet]], user_key("validation.sets")]
    metrics: Annotated[MetricsConfig, user_key("validation.metrics")]
    fps: Fps
    source: Place
    metric_versions: Annotated[dict[str, int], code_version("the version of evaluate.metrics")] = (
        added({})
    )
    candidates: PlayedCheckpoints = added(None)
    scored: ScoredModel | None = added(None)
    """Set by `robomill eval`, whose model is the input `model`, in place of a training."""
    decoder_version: DecoderVersion = added(1)


class EvaluateStep(Step):
    """Scores the trained model on each validation set, and saves some samples as videos.

    With `evaluate.select`, it first chooses the checkpoint, which the export then takes. For
    `robomill eval`, it scores all episodes and stores the predictions.
    """

    version = 5
    settings = Settings
    is_target = True
    runs_on = "gpu"
    threads = 8
    holds_scores = True
    report_category = "Scores"
    report_files = ("metrics.json",)

    def plan(self, graph: "Graph") -> list[str]:
        config = graph.config
        if config.evaluate.select and config.rollouts.environment:
            graph.notes.append(
                "With rollouts.environment, evaluate.select has no effect: the checkpoint that is "
                "played is exported. That is the last one, unless rollouts.select.episodes is set."
            )
        elif config.evaluate.select and not graph.samples.actions:
            raise ConfigError(
                "evaluate.select=true chooses by action error, and this model has no actions. "
                "Choose a policy such as model=flashwam, or set evaluate.select=false."
            )
        inputs = graph.inference_inputs | graph.data_inputs | graph.scoring_inputs
        if config.rollouts.select.episodes:  # the rollouts choose the checkpoint
            inputs["rollouts"] = graph["rollouts"]
        settings, plugins = settings_of(graph), plugins_of(config)
        return graph.add("evaluate", graph.run_label, settings, inputs, plugins=plugins)

    def run(self, job: Job) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from robomill.checkpoint.blueprint import read_blueprint
        from robomill.data.curation.held_out import find_overlap, find_trained_on
        from robomill.data.dataset import WindowDataset
        from robomill.data.inputs import PreparedInputs
        from robomill.evaluation.checkpoints import chosen_checkpoint
        from robomill.evaluation.eval_set import (
            EvalSet,
            open_lpips,
            some_subtasks,
            subtask_figures,
        )
        from robomill.evaluation.offline import score
        from robomill.evaluation.predictions import PredictionWriter
        from robomill.evaluation.videos import write_grid
        from robomill.inference.pipeline import checkpoint_pipeline
        from robomill.launch.device import best_device

        settings, inputs = job.settings(Settings), PreparedInputs.of(job)
        config, choice = settings.evaluate, _choose(job, settings, inputs)
        if model := settings.scored:
            checkpoint, trained_on = job.input("model"), find_trained_on(job)
            _require_models_encoder(job)
        else:
            checkpoint = choice.checkpoint if choice else chosen_checkpoint(job)
            find_overlap(job).save(job.out)
        blueprint, device = read_blueprint(checkpoint), best_device()
        clip, fps = blueprint.samples.clip, settings.fps
        pipeline = checkpoint_pipeline(
            inputs, checkpoint, device, model.precision if model else None
        )
        metrics, lpips = settings.metrics, open_lpips(inputs.lpips_trunk, device)
        split = inputs.scored_split
        predictions = PredictionWriter(job.out) if model else None
        sets: dict[str, dict[str, Any]] = {}
        videos: list[dict[str, Any]] = []
        action_errors, subtasks, episode_scores = [], [], []
        trained_subtasks = cache(
            lambda: list(some_subtasks(WindowDataset(inputs, blueprint, "train")))
        )

        def film(set_name: str, scene: "Scene", episode: int, start: int) -> None:
            path = write_grid(job.out / "videos", scene, fps and fps / clip.window.frame_step)
            facts = {"set": set_name, "episode": episode, "start": start, "prompt": scene.prompt}
            facts |= scene.words or {}
            videos.append({"file": f"videos/{path.name}", "shows": "clip"} | facts)

        for name, chosen, samples in _sets(inputs, settings, blueprint, split):
            asked = pipeline(chosen.sampling(settings.sampling))
            eval_set = EvalSet(
                name,
                samples,
                asked,
                clips=config.clips,
                videos=config.videos,
                covers_all=bool(model),
            )
            figures, errors, namings, by_episode = score(
                eval_set,
                metrics,
                lpips,
                config.batch_size,
                partial(film, name),
                config.metrics,
                predictions,
            )
            if namings:
                figures |= subtask_figures(namings, trained_subtasks(), by_episode)
            episode_scores += [{"set": name} | row for row in by_episode.rows()]
            subtasks += [{"set": name} | naming._asdict() for naming in namings]
            sets[name] = {"split": split, "prompt": chosen.prompt} | figures
            if model:
                seen = sorted(eval_set.episodes.intersection(trained_on.episodes))
                sets[name] |= {"split": "all", "trained_on": seen}
                sets[name]["trained_on_is_complete"] = trained_on.is_complete
            if choice and choice.episodes & eval_set.episodes:
                sets[name]["best_of"] = len(choice.selection)
            log.info(_summary(name, sets[name]))
            if errors:
                from robomill.report.policy_plots import write_plots  # matplotlib is slow to import

                action_errors += [{"set": name} | cell for cell in errors.cells()]
                videos += write_plots(job.out, eval_set, errors, config.batch_size)
        require_generated(
            config.metrics, {key for own in sets.values() for key in own["generated"]}
        )
        tables = {"action_errors": action_errors, "subtasks": subtasks}
        for name, rows in (tables | {"episode_scores": episode_scores}).items():
            if rows:
                pq.write_table(pa.Table.from_pylist(rows), job.out / f"{name}.parquet")
        first = {key: value for key, value in next(iter(sets.values())).items() if key != "actions"}
        scored: dict[str, Any] = {"step": model.step if model else read_progress(checkpoint).step}
        if predictions:
            predictions.close()
            scored["dropped"] = _dropped(job)
        if choice:
            scored |= {"target_step": choice.selection[-1]["step"], "selection": choice.selection}
        write_json(job.out / "metrics.json", first | scored | {"sets": sets})
        write_json(job.out / "videos.json", videos)

    def summary(self, folder: Path) -> Summary:
        found = read_json(folder / "metrics.json")
        steps = {key: found[key] for key in ("step", "target_step") if "selection" in found}
        return steps | {
            f"{name}.{key}": own[key]
            for name, own in found["sets"].items()
            for key in ("split", "episodes", "clips", "best_of")
            if key in own
        }

    def details(self, folder: Path) -> Summary:
        return {
            f"{row['set']}.{row['metric']}.{maker}": value
            for row in _scores(folder)
            for maker, value in row.items()
            if maker not in ("set", "metric")
        }

    def preview(self, job: Job, preview: "Preview") -> None:
        preview.tables["scores"] = _scores(job.out)
        if selection := read_json(job.out / "metrics.json").get("selection"):
            preview.tables["selection"] = selection
        if (job.out / "subtasks.parquet").exists():
            preview.tables["subtasks"] = preview.records("subtasks")

    def purpose(self, spec: Spec) -> object:
        return "model" in spec.inputs

    def comparable(self, config: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        sets = dict(config["sets"])
        return config | {"sets": sets} if sets != dict(other["sets"]) else config


def settings_of(graph: "Graph") -> Settings:
    """Returns the step's settings for an experiment's keys."""
    config = graph.config
    ways = [own.sampling(config.sampling) for own in graph.validation.sets.values()]
    decodes = not all(config.model.capabilities(way).only_acts for way in ways)
    return Settings(
        evaluate=replace(config.evaluate, select=config.selects_offline),
        sampling=replace(config.sampling, ensemble=None),  # it scores single chunks
        sets=list(graph.validation.sets.items()),  # the first is the headline set
        metrics=MetricsConfig(lpips=graph.validation.metrics.lpips),
        fps=graph.source.fps,
        source=graph.place,
        metric_versions={name: find_metric(name).version for name in config.evaluate.metrics},
        candidates=graph.kept_checkpoints if config.selects_offline else None,
        decoder_version=graph.clip.codec.decoder_version if decodes else 1,
    )


def plugins_of(config: "Experiment") -> list[type]:
    """Returns the classes that the step runs and that may be a user's own."""
    return [type(config.model), *map(find_metric, config.evaluate.metrics)]


class Choice(NamedTuple):
    """The checkpoint with the lowest held-out action error, and what it was chosen by."""

    checkpoint: Path
    selection: list[dict[str, Any]]
    """Each candidate's `step` and `actions_mse`, with the target's last."""
    episodes: set[int]
    """The episodes whose clips chose it, on which its scores are therefore optimistic."""


def _choose(job: Job, settings: Settings, inputs: "PreparedInputs") -> Choice | None:
    """Scores all candidates on the same clips and noise. Returns None if there is no choice."""
    from robomill.checkpoint.blueprint import read_blueprint
    from robomill.data.dataset import WindowDataset
    from robomill.evaluation.checkpoint_choice import action_error, best_step
    from robomill.evaluation.checkpoints import candidate_checkpoints
    from robomill.evaluation.eval_set import EvalSet
    from robomill.inference.pipeline import checkpoint_pipeline
    from robomill.launch.device import best_device

    if not settings.candidates:
        return None
    checkpoints = candidate_checkpoints(job)
    if len(checkpoints) == 1 or inputs.scored_split != "val":
        # Training clips would favor the checkpoint that overfits most.
        cause = "the run keeps no other" if len(checkpoints) == 1 else "no episode is held out"
        log.info(f"evaluate.select takes the last checkpoint, since {cause}.")
        return None
    config, (name, first) = settings.evaluate, settings.sets[0]
    blueprint, sampling = read_blueprint(checkpoints[max(checkpoints)]), settings.sampling
    samples = WindowDataset(inputs, blueprint, "val", first, pixels=True)
    selection: list[dict[str, Any]] = []
    for step, checkpoint in checkpoints.items():
        pipeline = checkpoint_pipeline(inputs, checkpoint, best_device())(first.sampling(sampling))
        eval_set = EvalSet(name, samples, pipeline, clips=config.clips, videos=0)
        error, episodes = action_error(eval_set, config.batch_size), eval_set.episodes
        del pipeline, eval_set  # so that the device holds one model at a time
        selection.append({"step": step, "actions_mse": error})
        log.info(f"Step {step}: actions_mse {error:.4g} on {name}")
    best = best_step(selection)
    log.info(f"Step {best} did best, so it is the one that is evaluated and exported.")
    return Choice(checkpoints[best], selection, episodes)


def _require_models_encoder(job: Job) -> None:
    """Raises unless the text encoder gives the embeddings that the model was trained on."""
    from robomill.data.store.prompts import Embeddings
    from robomill.inference.prompts import are_alike

    if not job.has("model_prompts"):
        return
    ours, trained = (Embeddings(job.input(role)) for role in ("text_embeddings", "model_prompts"))
    probe = max(ours.tokens.keys() & trained.tokens.keys(), key=trained.tokens.__getitem__)
    if not are_alike(ours[probe], trained[probe]):
        raise ConfigError(
            "text.encoder is not the encoder that the model was trained with: it gives another "
            f"embedding of {probe[:200]!r}. Name a copy of that one as text.encoder.source."
        )


def _dropped(job: Job) -> list[dict[str, Any]]:
    """Lists the episodes that the filter left out, each with the reason."""
    from robomill.data.store.verdicts import read_verdicts

    lost = (verdict for verdict in read_verdicts(job.input("filter")) if not verdict.kept)
    return [{"episode": verdict.episode, "reason": verdict.reason} for verdict in lost]


def _sets(
    inputs: "PreparedInputs", settings: Settings, blueprint: Blueprint, split: "Split"
) -> "Iterator[tuple[str, ValidationSet, WindowDataset]]":
    """Yields each validation set, followed by its part in each source if it spans several."""
    from robomill.data.dataset import WindowDataset

    for name, chosen in settings.sets:
        whole = WindowDataset(inputs, blueprint, split, chosen, pixels=True)
        yield name, chosen, whole
        for source in whole.sources if len(whole.sources) > 1 else []:
            yield f"{name}.{source}", chosen, whole.only(source)


def _summary(name: str, figures: dict[str, Any]) -> str:
    kind = "" if figures["split"] == "all" else f" {figures['split']}"
    lines = [f"{name}: {figures['clips']}{kind} clips"]
    if figures["from_target"]:
        lines[0] += f", with {' and '.join(figures['from_target'])} from the target"
    if "best_of" in figures:
        lines[0] += ", from episodes that also chose the checkpoint, so the scores are optimistic"
    built_in = [key for key in figures if key.endswith(("psnr", "_mse", "_accuracy"))]
    for metric in built_in + custom_metrics(figures):
        shown = (
            f"{who} {float('inf') if v is None else v:.4g}" for who, v in figures[metric].items()
        )
        lines.append(f"  {metric}: {', '.join(shown)}")
    return "\n".join(lines)


def _scores(folder: Path) -> list[Summary]:
    """Lists each set's metrics, with a value for the model and for each baseline."""
    return [
        {"set": name, "metric": metric} | by_maker
        for name, own in read_json(folder / "metrics.json")["sets"].items()
        for metric, by_maker in own.items()
        if isinstance(by_maker, dict) and "model" in by_maker
    ]
