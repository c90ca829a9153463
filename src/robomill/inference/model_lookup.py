"""Finds the trained model that a user names: an export, a run or a checkpoint. It needs no torch.

A checkpoint holds only weights and statistics. The rest comes from an export of the same run, or
else from the artifacts that its training read.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from robomill.artifacts.gc_roots import Lineage
from robomill.artifacts.integrity import UNREADABLE, damaged
from robomill.artifacts.links import experiments_using
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.names import NamedRun, find_experiment, find_run
from robomill.artifacts.results import Results
from robomill.artifacts.run import (
    CHECKPOINT,
    CHECKPOINTS,
    PROGRESS,
    SPEC,
    read_progress,
    verify_checkpoint,
)
from robomill.artifacts.spec import Spec, own_folder
from robomill.artifacts.tags import read_tags
from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.base import parse, plain
from robomill.config.data import MAIN, Reading
from robomill.config.diffusion import SamplingConfig
from robomill.config.export import (
    CAMERAS,
    NEGATIVE,
    PROMPTS,
    SET_PROMPTS,
    SETTINGS,
    TOKENIZER,
    Cameras,
    ExportSettings,
    PinnedFiles,
    Recordings,
    TextSettings,
)
from robomill.config.language import PromptConfig
from robomill.config.model import CODEC, Blueprint
from robomill.config.training import TrainConfig
from robomill.inference.export_lookup import (
    downloaded_export,
    local_export,
    names_repository,
    read_settings,
    require_known_model,
)
from robomill.utils.errors import ConfigError, RobomillError, format_list
from robomill.utils.files import read_json

PARTS = {
    CODEC: "VAE",
    PROMPTS: "prompt embeddings",
    NEGATIVE: "negative prompt's embedding",
    SET_PROMPTS: "validation prompts' embeddings",
    TOKENIZER: "tokenizer",
}
"""What a model may need besides its weights, by its folder's name in an export."""
_SHARD_END = re.compile(r"\d+-\d+-[0-9a-f]+$")


@dataclass(frozen=True)
class StoredModel:
    """Locates a trained model's files, and holds what its export says, or would say."""

    folder: Path
    """The export or the checkpoint, which has the weights and the blueprint."""
    blueprint: Blueprint
    settings: ExportSettings
    parts: dict[str, Path]
    """The folders of those `PARTS` that it has."""
    train: TrainConfig | None = None
    """A checkpoint's training keys. None for an export."""
    rows: tuple[list[Path], Path] | None = None
    """The stage and filter artifacts of a checkpoint's training, if its results still have them."""

    def part(self, name: str) -> Path:
        """Returns the folder of one of `PARTS`. An export's reader reports it if it is missing."""
        if self.train and name not in self.parts:
            raise _incomplete(self.folder, PARTS[name])
        return self.parts.get(name, self.folder / name)


def find_model(
    name: str | os.PathLike[str], results: Results, revision: str | None = None
) -> StoredModel:
    """Finds an export in a folder or on the Hub, a checkpoint, or a run as `find_run` names it.

    A run or a target stands for its export, or else for the checkpoint that it was scored by.
    """
    folder, home = Path(name).expanduser(), results
    if not (folder / SETTINGS).exists() and (run := find_run(results, os.fspath(name))):
        is_target = run.target and folder.name != CHECKPOINT
        home, folder = run.results, _chosen(run, os.fspath(name)) if is_target else run.checkpoint()
    elif names_repository(name):
        folder = downloaded_export(str(name), revision)
        # A downloaded export must not choose which local folders and buckets are read.
        return exported_model(
            folder, parse(ExportSettings, plain(read_settings(folder), hashed_only=True))
        )
    elif not folder.exists() and (near := get_close_matches(str(name), read_tags(results), 1)):
        raise RobomillError(f"{name} is no export and no run. Did you mean the tag {near[0]}?")
    if revision is not None and folder.is_dir():
        raise RobomillError(f"revision={revision} is for the Hub, and {folder} is a folder.")
    if (folder / PROGRESS).exists():
        return _checkpoint(folder, home)
    folder = local_export(folder)
    return exported_model(folder, read_settings(folder))


def exported_model(folder: Path, settings: ExportSettings) -> StoredModel:
    """Describes the export in `folder`, which has these settings."""
    require_known_model(folder)
    parts = {name: folder / name for name in PARTS if (folder / name).exists()}
    return StoredModel(folder, read_blueprint(folder), settings, parts)


def _chosen(run: NamedRun, name: str) -> Path:
    """Returns the target's export, or else the checkpoint that was scored, or else its own.

    Experiments that differ only in `sampling` or in their choice of a checkpoint share a target.
    So an experiment's name stands for what it links, and any other name must leave no doubt.
    """
    results, users = run.results, experiments_using(run.results)
    experiment = find_experiment(results, name)
    is_experiment = experiment in users.get(str(run.target), [])

    def made_by(step: str) -> list[Path]:
        made = [own for own, target in _readers(results, step, run.id) if target == run.target]
        if is_experiment:
            return [results.folder(own) for own in made if experiment in users.get(own, [])]
        return list(map(results.folder, [own for own in made if own in users] or made))

    if exports := made_by("export"):
        first, *others = map(read_settings, exports)
        # An export of an earlier release does not record its step.
        if any(o.sampling != first.sampling or o.step not in (first.step, None) for o in others):
            raise RobomillError(
                f"{name} has exports that differ in their checkpoint or their sampling. Name an "
                f"experiment, or one of these: {format_list(exports, 4)}."
            )
        return exports[0]
    scores = (read_json(own / "metrics.json") for own in made_by("evaluate"))
    if len(steps := sorted({own["step"] for own in scores})) > 1:
        raise RobomillError(
            f"{name} has no export, and was scored at the steps {format_list(steps)}. Name an "
            f"experiment, or a checkpoint as {run.id}/{CHECKPOINTS}/step-{steps[0]}"
        )
    last = run.checkpoint()
    is_earlier = steps and steps[0] != read_progress(last).step
    return replace(run, step=steps[0]).checkpoint() if is_earlier else last


def _readers(results: Results, step: str, run: str) -> list[tuple[str, str]]:
    """Lists a step's finished artifacts that were made from a run, each with the target.

    Those that an experiment links come first, and then the newest.
    """
    found, linked = [], experiments_using(results)
    for artifact in filter(results.is_finished, results.artifacts(step)):
        with suppress(*UNREADABLE):  # a damaged one is as good as none
            manifest = read_manifest(results.folder(artifact))
            for target in manifest.spec.inputs.get("train", []):
                if own_folder(target) == run:
                    found.append((artifact in linked, manifest.finished, artifact, target))
    return [(artifact, target) for _, _, artifact, target in sorted(found, reverse=True)]


def _checkpoint(folder: Path, results: Results) -> StoredModel:
    require_known_model(folder)
    verify_checkpoint(folder)
    try:
        spec = parse(Spec, read_json(folder / SPEC))
        train = parse(TrainConfig, spec.config["train"])
    except (OSError, ValueError, KeyError, ConfigError) as error:
        raise damaged(folder / SPEC, error) from None
    blueprint, step = read_blueprint(folder), read_progress(folder).step
    own = {CODEC: folder / CODEC} if blueprint.samples.clip.codec.kind == "linear" else {}
    run = _Training(folder, spec, results)
    shards, kept = run.folders("stage"), run.folders("filter")
    rows = (shards, kept[0]) if shards and kept else None
    if exports := _readers(results, "export", own_folder(spec.id)):
        export = results.folder(exports[0][0])
        settings = read_settings(export)
        errors = settings.action_errors if settings.step == step else {}
        model = exported_model(export, replace(settings, step=step, action_errors=errors))
        return replace(model, folder=folder, parts=model.parts | own, train=train, rows=rows)
    settings = run.settings(blueprint, train, step)
    parts = run.parts(blueprint, settings) | own
    return StoredModel(folder, blueprint, settings, parts, train, rows)


class _Training:
    """Reads from the specs and artifacts of a training what its export would hold."""

    def __init__(self, checkpoint: Path, spec: Spec, results: Results) -> None:
        self._checkpoint, self._spec, self._results = checkpoint, spec, results
        self._lineage = Lineage(results)

    def folders(self, role: str) -> list[Path]:
        """Returns the folders of the training's inputs in a role, or none if any is gone."""
        return self._finished(self._spec.inputs.get(role, []))

    def parts(self, blueprint: Blueprint, settings: ExportSettings) -> dict[str, Path]:
        """Returns the folders of the `PARTS` that the results still have."""
        vae = blueprint.pretrained.get("codec.wan_vae")
        found = {
            CODEC: self._finished([vae] if vae else []),
            PROMPTS: self.folders("text_embeddings"),
            NEGATIVE: self._embedding_of(settings.sampling.negative_prompt),
            SET_PROMPTS: self.folders("validation_prompts"),
            TOKENIZER: self.folders("tokenizer"),
        }
        return {name: folders[0] for name, folders in found.items() if folders}

    def settings(self, blueprint: Blueprint, train: TrainConfig, step: int) -> ExportSettings:
        """Returns the export's settings, without the ranges of the columns."""
        config, inputs, needs = self._spec.config, self._spec.inputs, blueprint.model.needs
        sampling, captions, text = parse(SamplingConfig, config["sampling"]), PromptConfig(), None
        if needs.text:
            made = self._spec_of(inputs["captions"][0], "prompt template")
            captions = parse(PromptConfig, made.config["captions"])
        if needs.embeddings:
            made = self._spec_of(inputs["text_embeddings"][0], "text encoder")
            any_kind: Any = PinnedFiles
            files = self._spec_of(made.inputs["encoder"][0], "text encoder").config["files"]
            text = TextSettings(
                encoder=parse(any_kind, files),
                length=made.config["length"],
                overflow=made.config["overflow"],
                cleans=made.config.get("cleans", False),
            )
        preflights = [a for a in self._spec.after if a.startswith("preflight/")]
        checked = (spec for artifact in preflights for spec in self._lineage.specs(artifact))
        is_mixed = any(spec.config.get("mixed_rates") for spec in checked)
        measured = (own / CAMERAS for own in self._finished(preflights) if (own / CAMERAS).exists())
        cameras = next((parse(Cameras, read_json(path)) for path in measured), {})
        reads_zeros = train.dropped_text == "zeros" and not sampling.negative_prompt
        settings = ExportSettings(
            sampling=sampling,
            captions=captions,
            has_negative=sampling.guidance != 1 and not reads_zeros,
            fps=dict.fromkeys(blueprint.samples.others, None if is_mixed else config["fps"])
            | {MAIN: config["fps"]},
            precision=train.autocast,
            text=text,
            recordings={
                name: replace(
                    own, mirrored=bool(train.augment.mirror), cameras=cameras.get(name, {})
                )
                for name, own in _readings(self._lineage, self._spec).items()
            },
            step=step,
        )
        return self._with_tasks(settings) if needs.text else settings

    def _with_tasks(self, settings: ExportSettings) -> ExportSettings:
        from robomill.data.store.prompts import Captions  # late, since planning needs no pyarrow
        from robomill.inference.tasks import measure_tasks

        shards, kept = self.folders("captions"), self.folders("filter")
        if not (shards and kept):
            raise _incomplete(self._checkpoint, "prompts")
        captions = Captions(shards)
        tasks = measure_tasks(settings.captions, captions, kept[0])
        return replace(settings, prompts=sorted(captions.prompts), tasks=tasks)

    def _embedding_of(self, prompt: str) -> list[Path]:
        """Finds the artifacts that hold just this prompt, embedded as those of training are."""
        if not (own := self._spec.inputs.get("text_embeddings")):
            return []
        from robomill.data.store.prompts import encoding_of  # late, since it needs pyarrow

        trained = encoding_of(self._spec_of(own[0], "text encoder"))
        finished = filter(self._results.is_finished, self._results.artifacts("text_embeddings"))
        return [
            self._results.folder(artifact)
            for artifact in finished
            for spec in self._lineage.specs(artifact)
            if spec.config["prompts"] == [prompt] and encoding_of(spec) == trained
        ]

    def _finished(self, artifacts: list[str]) -> list[Path]:
        is_whole = all(map(self._results.is_finished, artifacts))
        return list(map(self._results.folder, artifacts)) if is_whole else []

    def _spec_of(self, artifact: str, what: str) -> Spec:
        if not (specs := self._lineage.specs(artifact)):
            raise _incomplete(self._checkpoint, what)
        return specs[0]


def with_readings(model: StoredModel) -> StoredModel:
    """Adds how training read its sources, where an export of an earlier release does not say.

    That is known only as long as the export or the checkpoint lies in its results.
    """
    folder, recordings = model.folder.resolve(), dict(model.settings.recordings)
    if home := next((own for own in folder.parents if (own / "specs").is_dir()), None):
        lineage, parts = Lineage(Results(home)), folder.relative_to(home).parts
        trainings = lineage.read_by("/".join(parts)) if parts[0] == "export" else set()
        specs = [s for a in trainings if a.startswith("train/") for s in lineage.specs(a)]
        for spec in [parse(Spec, read_json(folder / SPEC))] if model.train else specs[:1]:
            for name, read in _readings(lineage, spec).items():
                recordings[name] = replace(
                    recordings.get(name, read),
                    action_offset=read.action_offset,
                    row_step=read.row_step,
                    trim_idle=read.trim_idle,
                )
    return replace(model, settings=replace(model.settings, recordings=recordings))


def _readings(lineage: Lineage, train: Spec) -> dict[str, Recordings]:
    """Says how a training read each source, if the spec of one of its shards is still there."""
    found, filters = {}, lineage.specs(train.inputs["filter"][0])
    by_source = {_SHARD_END.sub("", own): own for own in train.inputs["stage"]}
    for spec in (s for own in by_source.values() for s in lineage.specs(own)[:1]):
        shard = spec.config["shard"]
        reading = parse(Reading, shard["reading"])
        found[shard["dataset"]] = Recordings(
            format=shard["reader"],
            flip=reading.flip,
            action_offset=reading.action_offset,
            row_step=reading.row_step,
            trim_idle=filters[0].config["filter"]["trim_idle"] if filters else None,
        )
    return found


def _incomplete(checkpoint: Path, what: str) -> RobomillError:
    return RobomillError(
        f"The checkpoint {checkpoint} does not hold the model's {what}, and neither do its "
        "results. Name the folder that it was trained in as results=DIR, or run its experiment "
        "again, which exports it without training anew."
    )
