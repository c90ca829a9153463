"""The export step."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from robomill.artifacts.job import Job
from robomill.artifacts.run import read_progress
from robomill.artifacts.spec import Spec
from robomill.config.base import Tolerance, added, derived, parse, section, user_key
from robomill.config.data import MAIN
from robomill.config.diffusion import SamplingConfig
from robomill.config.export import (
    CARD,
    NEGATIVE,
    PROMPTS,
    SET_PROMPTS,
    TOKENIZER,
    CardSource,
    ExportSettings,
    PinnedFiles,
    RecordedSources,
    StartingWeights,
    TextSettings,
)
from robomill.config.language import PromptConfig
from robomill.config.model import CODEC
from robomill.config.step_settings import SOURCE_FACTS, HubFiles
from robomill.inference.lerobot_layout import DataFacts, require_lerobot_layout
from robomill.steps import Step
from robomill.utils.files import read_json, write_text

if TYPE_CHECKING:
    from robomill.pipeline.graph import Graph
    from robomill.report.model_card import TrainingRecord
    from robomill.report.preview import Preview


@section
class Settings:
    """Holds what an export and its model card say beyond the checkpoint."""

    sampling: SamplingConfig
    captions: PromptConfig
    text: TextSettings | None
    diffusers: Annotated[bool, user_key("export.diffusers")]
    sources: Annotated[list[CardSource], SOURCE_FACTS]
    start: Annotated[StartingWeights | None, derived("the start that the card names (init)")]
    recorded: RecordedSources
    tolerance: Tolerance
    lerobot: Annotated[bool, user_key("export.lerobot")] = added(False)
    has_limits: Annotated[bool, derived("whether it holds a policy's limits")] = added(False)


class ExportStep(Step):
    """Writes the trained model as a self-contained folder."""

    version = 3
    settings = Settings
    is_target = True
    runs_on = "model"
    report_category = "Model"
    report_files = ("README.md",)

    def plan(self, graph: "Graph") -> list[str]:
        config, scores = graph.config, graph.inputs("evaluate", "rollouts")
        if config.export.diffusers:
            config.model.check_diffusers(config.text.length)
        if config.export.lerobot:
            require_lerobot_layout(config, graph.samples, _data_facts(graph))
        settings = Settings(
            sampling=config.sampling,
            captions=config.captions.prompts,
            text=_text(graph),
            diffusers=config.export.diffusers,
            sources=list(_sources(graph)),
            start=_start(graph.steps.specs, graph["train"][0]),
            recorded=graph.recorded,
            tolerance=config.normalizer.tolerance,
            lerobot=config.export.lerobot,
            has_limits=bool(graph.samples.actions)
            and config.model.capabilities(config.sampling).acts,
        )
        inputs = graph.inference_inputs | scores | graph.inputs("captions")
        inputs["validation_prompts"] = graph["text_embeddings-validation"]
        inputs |= graph.recording_inputs
        # Preflight's measurements save reading the source, and change nothing in the result.
        watched = {} if graph.is_trained else graph.inputs("preflight")
        return graph.add(
            "export",
            graph.run_label,
            settings,
            inputs,
            unhashed_inputs=watched,
            plugins=[type(graph.config.model)],
        )

    def run(self, job: Job) -> None:
        from robomill.checkpoint.blueprint import read_blueprint
        from robomill.checkpoint.format import read_config
        from robomill.data.curation.held_out import of_model
        from robomill.data.inputs import PreparedInputs
        from robomill.data.store.packed import PackedArray
        from robomill.data.store.prompts import Captions
        from robomill.data.store.staged import Staged
        from robomill.evaluation.checkpoints import chosen_checkpoint
        from robomill.inference.export import open_export, write_export
        from robomill.inference.lerobot_export import write_lerobot, write_plugin_config
        from robomill.inference.recordings import measure_limits, measure_recordings
        from robomill.inference.tasks import measure_tasks
        from robomill.report.model_card import model_card

        settings = job.settings(Settings)
        checkpoint = chosen_checkpoint(job)
        blueprint, train = read_blueprint(checkpoint), read_config(checkpoint)
        samples, mirror = blueprint.samples, train.augment.mirror
        errors = _action_errors(job)
        captions, tasks = Captions(job.inputs("captions")), None
        if job.has("captions"):
            tasks = measure_tasks(settings.captions, captions, job.input("filter"))
        exported = ExportSettings(
            sampling=settings.sampling,
            captions=settings.captions,
            has_negative=job.has("negative"),
            fps={source.name: source.fps for source in settings.sources},
            precision=train.autocast,
            prompts=sorted(captions.prompts) if samples.language else [],
            text=settings.text,
            recordings=measure_recordings(job, samples, mirrored=bool(mirror)),
            tasks=tasks,
            unread_task=None if tasks else Staged(job.inputs("stage")).only_text(),
            step=read_progress(checkpoint).step,
            limits=measure_limits(job.inputs("stage"), job.input("filter"), blueprint, mirror)
            if settings.has_limits
            else {},
            action_errors=errors,
        )
        folders = {
            CODEC: PreparedInputs.of(job).codec_folder(samples.clip.codec, checkpoint),
            PROMPTS: job.optional_input("text_embeddings"),
            NEGATIVE: job.optional_input("negative"),
            SET_PROMPTS: job.optional_input("validation_prompts"),
            TOKENIZER: job.optional_input("tokenizer"),
        }
        for folder in filter(None, folders.values()):
            for array in folder.glob("*.zarr"):  # copying it checks none of its items
                PackedArray(array).verify()
        of_model(job.results, checkpoint).without_pictures().save(job.out)
        write_export(job.out, checkpoint, exported, {k: v for k, v in folders.items() if v})
        if has_diffusers := settings.diffusers:
            from robomill.inference.diffusers_export import write_diffusers  # slow to import

            write_diffusers(job.out, settings.sampling)
        # An export that does not load must not look finished.
        model = open_export(job.out, device="cpu")
        record = _training_record(job, settings, checkpoint)
        execute = (record.rollouts or {}).get("execute")
        if "actions" in model.pipeline.generates:
            write_plugin_config(job.out, model.processor.actions_shape[1], execute)
        if settings.lerobot:
            write_lerobot(job.out, exported, execute)
        write_text(job.out / CARD, model_card(model, record, has_diffusers=has_diffusers))

    def preview(self, job: Job, preview: "Preview") -> None:
        preview.list_tensors()


def _action_errors(job: Job) -> dict[str, float]:
    """Returns the action error of the model and its baselines, or nothing if it is no policy."""
    sets = read_json(job.input("evaluate") / "metrics.json")["sets"].values()
    errors: dict[str, float | None] = next(
        (own["actions_mse"] for own in sets if "actions_mse" in own), {}
    )
    return {
        maker: sys.float_info.max if error is None else error for maker, error in errors.items()
    }


def _training_record(job: Job, settings: Settings, checkpoint: Path) -> "TrainingRecord":
    from robomill.checkpoint.format import read_config
    from robomill.data.curation.held_out import Overlap
    from robomill.report.intervals import read_resampled
    from robomill.report.model_card import TrainingRecord

    rollouts = job.optional_input("rollouts")
    overlap = Overlap.read(job.input("evaluate"))
    evaluation = read_json(job.input("evaluate") / "metrics.json")
    return TrainingRecord(
        sources=settings.sources,
        verdicts=overlap.verdicts(job.input("filter")),
        held_out_caveat=overlap.caveat,
        start=settings.start,
        train=read_config(checkpoint),
        progress=read_progress(checkpoint),
        scores=evaluation["sets"],
        resampled=read_resampled(job.input("evaluate")),
        selection=evaluation.get("selection", ()),
        rollouts=read_json(rollouts / "metrics.json") if rollouts else None,
    )


def _data_facts(graph: "Graph") -> DataFacts:
    source, found = graph.config.dataset.sources[MAIN], graph.probe.read_by_model(MAIN)
    declared = {"action": source.action_rotations, "state": source.state_rotations}
    return DataFacts(
        flip=graph.recorded[MAIN].flip,
        rotating=[
            role for role, own in declared.items() if (role in found if own is None else own)
        ],
        widths={role: len(names) for role, names in graph.channel_names(MAIN).items()},
    )


def _text(graph: "Graph") -> TextSettings | None:
    if not graph["text_embeddings"]:
        return None
    specs, text = graph.steps.specs, graph.config.text
    embeddings = specs[graph["text_embeddings"][0]]
    (fetch,) = embeddings.inputs["encoder"]
    return TextSettings(
        encoder=_files(specs[fetch]),
        length=text.length,
        overflow=text.overflow,
        cleans=embeddings.config["cleans"],
    )


def _sources(graph: "Graph") -> Iterator[CardSource]:
    from robomill.data.remote.hosts import is_remote, parse_address

    for name, config in graph.config.dataset.sources.items():
        source = graph.sources[name]
        place = parse_address(config.source).location if is_remote(config.source) else None
        repository = place.home if place and place.scheme == "hf" else None
        yield CardSource(
            name=name, format=source.listing.format, fps=source.fps, repository=repository
        )


def _start(specs: Mapping[str, Spec], train: str) -> StartingWeights | None:
    """Describes the initial weights. Only a Hub location is named, as the id has no other."""
    if not (weights := specs[train].inputs.get("weights")):
        return None
    start = specs[weights[0]]
    is_trained = start.step == "init"
    fetches = start.inputs.get("files", []) if is_trained else weights
    files = _files(specs[fetches[0]]) if fetches else None
    return StartingWeights(
        is_trained=is_trained, hub=files if isinstance(files, HubFiles) else None
    )


def _files(fetch: Spec) -> PinnedFiles:
    any_kind: Any = PinnedFiles
    return parse(any_kind, fetch.config["files"])
