"""The train step."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from robomill.artifacts.job import Job
from robomill.artifacts.links import put_link
from robomill.artifacts.locks import PARENTS_CLAIM, lock
from robomill.artifacts.results import bytes_in
from robomill.artifacts.run import CHECKPOINT, METRICS, Run, attempts, read_progress
from robomill.artifacts.spec import identify, own_folder
from robomill.config.train_settings import TrainSettings
from robomill.config.training import TrainConfig
from robomill.steps import Hardware, Step, Summary
from robomill.utils.errors import ConfigError
from robomill.utils.files import write_link, write_text

if TYPE_CHECKING:
    from robomill.config.experiment import Experiment
    from robomill.data.transforms.augment import ImageTransform
    from robomill.pipeline.graph import Graph
    from robomill.pipeline.plan import Inputs
    from robomill.report.preview import Preview


class TrainStep(Step):
    """Trains a run up to its target step. All targets of a run share its folder."""

    version = 2
    settings = TrainSettings
    runs_on = "training"
    builds_in_place = True
    report_category = "Training"
    report_files = ("metrics.jsonl",)

    def plan(self, graph: "Graph") -> list[str]:
        config, schedule = graph.config, graph.config.train.schedule
        if config.train.steps and schedule.ends_at_zero and not graph.is_trained:
            schedule.require_learning(config.train, config.train.steps, own_folder(graph.train_id))
        if config.language and config.language.fast and graph.is_begun:
            run = Run(graph.results.folder(own_folder(graph.train_id)))
            _require_whole_chunks(run, config.language.fast.length)
        if schedule.kind != "constant" and config.train.steps not in (0, schedule.length):
            graph.notes.append(
                f"The learning rate's schedule spans train.schedule.length={schedule.length}, not "
                f"train.steps={config.train.steps}. Set both alike to train by a whole schedule."
            )
        if config.parallel.shard_size > config.layout.ranks:
            graph.notes.append(
                f"parallel.shard_size={config.parallel.shard_size} is more than there are ranks, "
                f"so the model is sharded over {config.layout.ranks}."
            )
        return graph.add(
            "train",
            config.model.label,
            _settings(graph),
            graph.training_inputs,
            after=graph["preflight"],
            target=config.train.target,
            unhashed_inputs=_watching_inputs(graph),
            plugins=[type(config.model), *_transforms(config.train).values()],
        )

    def run(self, job: Job) -> None:
        settings = job.settings(TrainSettings)
        config, training = settings.train, Run(job.out.parent)
        if config.steps == 0:
            _take_the_start(job)
            return
        # Link the run's live metrics here. The target's own copy replaces them at the end.
        write_link(job.out / METRICS, training.metrics)
        put_link(job.results, job.out / training.tensorboard.name, training.tensorboard)
        training.videos.mkdir(exist_ok=True)
        put_link(job.results, job.out / training.videos.name, training.videos)
        # If the checkpoint exists, do not wait for a job that is training the run further.
        has_chores = settings.checkpoints.mirror or _was_cut_short(training, config)
        if has_chores or training.reached(config) is None:
            _train(job, training, config)
        step = training.reached(config)
        assert step is not None
        write_text(job.out / METRICS, training.metrics_until(step))
        put_link(job.results, job.out / CHECKPOINT, training.checkpoint(step))

    def hardware(self, config: "Experiment") -> tuple[Hardware, int]:
        """Asks for no GPU with `train.steps=0`, which only writes the initial weights."""
        return ("model", 1) if config.train.steps == 0 else super().hardware(config)

    def summary(self, folder: Path) -> Summary:
        last = {name: value for line in _logged(folder) for name, value in line.items()}
        return {name: v for name, v in last.items() if name in ("step", "epoch") or "loss" in name}

    def preview(self, job: Job, preview: "Preview") -> None:
        from robomill.utils.bars import Bars

        run = Run(job.out.parent)
        lines = _logged(job.out)
        preview.files += sorted((job.out / run.videos.name).rglob("[!.]*.mp4"))
        losses = {name: _curve(lines, name) for name in preview.facts if "loss" in name}
        preview.tables["curves"] = [
            {"name": name, "first": values[0], "lowest": min(values), "last": values[-1]}
            | {"curve": Bars(values)}
            for name, (_, values) in losses.items()
            if values
        ]
        if losses:
            others = {name: {name: _curve(lines, name)} for name in ("grad_norm", "lr")}
            preview.draw_curves({"loss": losses} | others, "step")
        with preview.part("the checkpoints"):
            preview.tables["checkpoints"] = [
                {
                    "step": read_progress(folder).step,
                    "bytes": bytes_in(folder),
                    "folder": str(folder),
                }
                for folder in map(run.checkpoint, reversed(run.saved_steps()))
            ]


class _ReachedError(Exception):
    """Signals that a job with a longer target has saved this target's checkpoint."""


def _train(job: Job, training: Run, config: TrainConfig) -> None:
    """Trains once the run is free, unless another job reaches this target first."""

    from robomill.launch.supervisor import train_to_target

    def give_up_if_reached() -> None:
        if training.reached(config) is not None:
            raise _ReachedError

    with suppress(_ReachedError), lock(training.folder, meanwhile=give_up_if_reached) as claim:
        os.environ[PARENTS_CLAIM] = str(claim.path)
        try:
            train_to_target(job, training)
        except Exception:
            claim.require()  # report a lost lock as the cause
            raise
        finally:
            del os.environ[PARENTS_CLAIM]


def _was_cut_short(training: Run, config: TrainConfig) -> bool:
    """Returns whether the last attempt was killed, perhaps before it pruned the checkpoints."""
    records = [attempt.record for attempt in attempts(training)[-1:]]
    return any(record.target == config.target and not record.ending for record in records)


def _take_the_start(job: Job) -> None:
    """Writes the step-0 checkpoint to the target's folder, where no training resumes from it."""
    from robomill.data.inputs import PreparedInputs
    from robomill.training.state import write_untrained  # a supervisor must not load torch

    write_text(job.out / METRICS, "")
    if not (job.out / CHECKPOINT).exists():
        settings, inputs = job.settings(TrainSettings), PreparedInputs.of(job)
        write_untrained(settings, inputs, job.spec, job.out / CHECKPOINT)


def _logged(folder: Path) -> list[Summary]:
    """Reads the logged metrics, without an incomplete last line."""
    metrics = folder / METRICS  # a link to the run's own, until the target is reached
    lines = metrics.read_text().splitlines(keepends=True) if metrics.exists() else []
    return [json.loads(own, parse_constant=lambda _: None) for own in lines if own.endswith("\n")]


def _curve(lines: list[Summary], name: str) -> tuple[list[float], list[float]]:
    own = [line for line in lines if line.get(name) is not None]
    return [line["step"] for line in own], [line[name] for line in own]


def planned_id(graph: "Graph") -> str:
    """Returns the id that the training will have, for the steps that are planned before it."""
    label, target = graph.config.model.label, graph.config.train.target
    return identify("train", label, _settings(graph), graph.training_inputs, target=target).id


def _settings(graph: "Graph") -> TrainSettings:
    config = graph.config
    operation = ("layout", "resources", "parallel", "checkpoints", "monitor", "wandb", "sampling")
    return TrainSettings(
        **vars(graph.model_settings),
        **{key: getattr(config, key) for key in operation},
        train=graph.hashed.train,
        seed=config.seed,
        transform_versions={name: own.version for name, own in _transforms(config.train).items()},
        validation=graph.validation,
        fps=graph.source.fps,
        scratch=config.site.scratch,
        experiment=graph.name,
    )


def _transforms(config: TrainConfig) -> "dict[str, type[ImageTransform]]":
    if not config.augment.custom:
        return {}
    from robomill.data.transforms.augment import find_transform  # which loads torch

    return {name: find_transform(name) for name in config.augment.custom}


def _watching_inputs(graph: "Graph") -> "Inputs":
    if graph.validation.clips:
        sampling = {"codec": graph["codec"], "negative": graph.negative}
        return graph.scoring_inputs | sampling
    return graph.pixels if graph.validation.shows_training else {}


def _require_whole_chunks(run: Run, length: int) -> None:
    """Refuses a run whose log shows that an earlier release cut some chunks' FAST tokens short."""
    records = map(json.loads, run.metrics_until(sys.maxsize).splitlines())
    if any(record.get("fast_cut") for record in records):
        raise ConfigError(
            f"An earlier robomill trained this run on action chunks that it cut at "
            f"language.fast.length={length}. Raise that to train a new run on whole chunks."
        )
