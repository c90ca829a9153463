"""Writes an export's model card, with examples of use from robomill and from diffusers.

Text that a user wrote appears only as code, and never in a table.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from robomill.artifacts.run import Progress
from robomill.config.export import CardSource, ExportSettings, PinnedFiles, StartingWeights
from robomill.config.model import Blueprint
from robomill.config.step_settings import MODEL_CONFIG, HubFiles
from robomill.config.training import TrainConfig
from robomill.data.store.verdicts import Verdict
from robomill.data.transforms.images import EDGES
from robomill.evaluation.labels import MAKERS, METRICS
from robomill.inference import diffusers_usage
from robomill.inference.export import ExportedModel
from robomill.inference.observations import Input
from robomill.report.intervals import SetResamples
from robomill.report.suites import suite_tables

MEANINGS = {
    "camera": "uint8 frames, which are resized to this",
    "control": "uint8 frames, which are resized to this",
    "calibration": "for each frame: height, width, 3 x 3 intrinsics and 4 x 4 pose",
    "actions": "steps of actions, in the robot's units",
    "state": "the state at the first frame, in the robot's units",
}
TOKENIZER_FILES = ("tokenizer.json", "spiece.model")


@dataclass(frozen=True)
class TrainingRecord:
    """How a model was trained, and how it scored."""

    sources: list[CardSource]
    verdicts: Sequence[Verdict]
    start: StartingWeights | None
    train: TrainConfig
    progress: Progress
    scores: dict[str, dict[str, Any]]
    """By validation set."""
    rollouts: dict[str, Any] | None
    held_out_caveat: str | None = None
    selection: Sequence[dict[str, Any]] = ()
    """The step and action error of each checkpoint, if held-out action error chose among them."""
    resampled: dict[str, SetResamples] = field(default_factory=dict)
    """Holds each validation set's resampled scores, if it has enough episodes for an interval."""


def model_card(model: ExportedModel, record: TrainingRecord, *, has_diffusers: bool) -> str:
    """Returns the card as Markdown."""
    blueprint, settings = model.pipeline.blueprint, model.settings
    pages = Environment(
        loader=PackageLoader("robomill.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"code": as_code, "python": repr, "count": "{:,}".format}
    pages.filters["number"] = "{:.4g}".format
    pages.filters["format_as"] = lambda value, label: label.shown(value)
    pages.filters["cell"] = lambda value: as_code(value).replace("|", r"\|")
    card = pages.get_template("card.md").render(
        **vars(record),
        **usage_facts(model),
        suite=suite_tables(record.rollouts or {}),
        makers=MAKERS,
        measures=METRICS,
        blueprint=blueprint,
        settings=settings,
        acts="actions" in model.pipeline.generates,
        episodes=Counter((verdict.dataset, verdict.split) for verdict in record.verdicts),
        diffusers=diffusers_facts(blueprint, settings) if has_diffusers else None,
    )
    return re.sub(r"\n{3,}", "\n\n", card).rstrip() + "\n"


def as_code(value: object) -> str:
    """Returns a one-line code span, within which Markdown and HTML have no effect."""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if "`" in text or not text else ""
    return f"{fence}{gap}{text}{gap}{fence}"


class ObservationField(NamedTuple):
    """A row of the card's table of inputs or outputs."""

    key: str
    shape: tuple[int, ...]
    meaning: str


def usage_facts(model: ExportedModel) -> dict[str, Any]:
    """Returns the template's variables for the inputs, outputs and robomill example."""
    inputs, prompts = model.processor.inputs, model.prompts
    prompt_builder = model.pipeline.prompt_builder
    example = {key: _example(key, model) for key in inputs}
    task = next(iter(prompts.tasks), "") if prompts else ""
    if prompts:
        example["task"] = repr(task)
    if prompt_builder and prompt_builder.needs_subtask and not prompt_builder.subtask_branch:
        example["subtask"] = repr("the step at hand")
    return {
        "inputs": [ObservationField(key, own.shape, _meaning(own)) for key, own in inputs.items()],
        "outputs": list(_outputs(model)),
        "example": example,
        "prompts": prompts,
        "prompt_builder": prompt_builder,
        "prompt": prompts.prompt_for(task) if prompts else model.settings.captions.default,
    }


def _meaning(entry: Input) -> str:
    if not entry.offsets:
        return MEANINGS[entry.kind]
    what = MEANINGS[entry.kind].replace("the state at the first frame", "the state")
    return f"{what}, at the steps {list(entry.offsets)}, where 0 is the present one"


def diffusers_facts(blueprint: Blueprint, settings: ExportSettings) -> dict[str, Any]:
    """Returns the template's variables for the diffusers example."""
    assert settings.text
    facts: dict[str, Any] = {
        "channels": diffusers_usage.transformer_channels(blueprint),
        "pipeline": (stock := diffusers_usage.stock_pipeline(blueprint)),
    }
    if not stock:
        return facts
    return facts | {
        "arguments": diffusers_usage.pipeline_arguments(blueprint, settings.sampling),
        "departures": list(diffusers_usage.pipeline_departures(blueprint, settings.sampling)),
        "encoder": _place(settings.text.encoder, (MODEL_CONFIG,)),
        "tokenizer": _place(settings.text.encoder, TOKENIZER_FILES),
    }


def _example(key: str, model: ExportedModel) -> str:
    """Returns Python code for a value that the model accepts."""
    entry, blueprint = model.processor.inputs[key], model.pipeline.blueprint
    if entry.kind in ("camera", "control"):
        recorded = model.checks.recordings.cameras.get(key)
        shape = (entry.shape[0], *recorded.shapes[0], 3) if recorded else entry.shape
        return f"np.full({shape}, 128, np.uint8)"
    if column := model.checks.column(key):
        row = ", ".join(f"{value:.6g}" for value in column.example[: entry.shape[-1]])
        return f"np.tile([{row}], ({entry.shape[0]}, 1))" if entry.shape[1:] else f"[{row}]"
    if entry.kind == "calibration":
        size = blueprint.samples.clip.frames
        row = f"np.r_[{size.height}, {size.width}, np.eye(3).flat, np.eye(4).flat]"
        return f"np.tile({row}, ({entry.shape[0]}, 1))"
    return f"np.full({entry.shape}, 0.5)"  # four halves are a unit quaternion


def _outputs(model: ExportedModel) -> Iterator[ObservationField]:
    pipeline = model.pipeline
    samples = pipeline.blueprint.samples
    clip, control = samples.clip, samples.control
    edges = [EDGES.format(camera=camera) for camera in clip.cameras]
    keys = {"video": clip.cameras, "control_video": (control and control.cameras) or edges}
    for stream in pipeline.generates:
        if stream in keys:
            counts = pipeline.roles[stream].generated.sum(1).tolist()
            for key, count in zip(keys[stream], counts, strict=True):
                if count:
                    shape = (count, clip.frames.height, clip.frames.width, 3)
                    yield ObservationField(key, shape, "uint8 frames")
        elif stream == "rays":
            for camera in clip.cameras:
                meaning = "the direction and moment of the ray through each latent"
                yield ObservationField(f"{camera}.rays", (6, *clip.latent_shape[1:]), meaning)
        elif samples.actions:
            chunk, channels = model.processor.actions_shape
            steps, meaning = pipeline.sampling.answered_steps(chunk), MEANINGS["actions"]
            if pipeline.sampling.ensemble:
                meaning += ". They are ensembled: execute all, and `reset` before each episode"
            yield ObservationField(samples.actions.column, (steps, channels), meaning)


def _place(files: PinnedFiles, marks: tuple[str, ...]) -> str:
    """Returns the arguments with which transformers loads the part that has one of `marks`."""
    if isinstance(files, HubFiles) and any(name.endswith(MODEL_CONFIG) for name in files.names):
        for path in map(PurePosixPath, files.names):
            if path.name in marks:
                folder = f", subfolder={str(path.parent)!r}" if path.parent.name else ""
                return f"{files.repository!r}, revision={files.commit!r}{folder}"
    return repr("path/to/the/text/encoder")
