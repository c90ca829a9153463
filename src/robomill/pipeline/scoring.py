"""Plans `robomill eval`: the data steps for a trained model's samples, its scores, and a report.

No step here fits anything. The statistics, the codec and the form of a sample are the model's.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from robomill.artifacts.integrity import verify_checksums
from robomill.artifacts.results import Results
from robomill.config.base import parse, plain
from robomill.config.compose import SCORED, Composed
from robomill.config.data import MAIN
from robomill.config.diffusion import SamplingConfig
from robomill.config.encoders import Pretrained
from robomill.config.evaluation import ScoredModel, ValidationSet
from robomill.config.experiment import Experiment
from robomill.config.export import NEGATIVE, PROMPTS, TOKENIZER, RecordedSource, Recordings
from robomill.config.filter import SplitConfig
from robomill.config.language import LanguageConfig
from robomill.config.model import CODEC, Blueprint
from robomill.config.overrides import GROUPS, key_and_text
from robomill.config.step_settings import HubFiles, LocalFiles, ScoredPage
from robomill.config.training import EvaluateConfig
from robomill.data.episode import CALIBRATION
from robomill.data.language.prompts import prompt_for
from robomill.inference.model_lookup import StoredModel, find_model, with_readings
from robomill.pipeline.channels import ROLES, RotationProbe
from robomill.pipeline.graph import Graph
from robomill.pipeline.initial_weights import InitialWeights
from robomill.pipeline.matching import DatasetMatcher, channel_count, read_columns
from robomill.pipeline.plan import Inputs, Plan
from robomill.pipeline.pretrained import (
    PinnedModel,
    Selection,
    plan_pinned,
    plan_pretrained,
    visible,
)
from robomill.pipeline.source import Source, plan_sources
from robomill.pipeline.upstream_runs import weights_selection
from robomill.report.request import eval_request
from robomill.steps import evaluate, match
from robomill.utils.errors import ConfigError, suggest

ALL = "all"
"""The name of the set of all episodes."""
ENCODER = "text.encoder"
FREE_KEYS = (
    *("results", "site", "accept_edits", "dataset", "filter", "evaluate", "sampling", "captions"),
    *("resources.gpus", "resources.model_memory_gb", "resources.inference_time"),
    *("frames.store", "frames.jpeg_quality", ENCODER, "text.overflow"),
    *("validation.sets", "validation.metrics.lpips", "validation.lpips_trunk"),
)
"""The keys and sections that a user may set, except for `FIXED_KEYS`."""
FIXED_KEYS = (
    *("dataset.others", "dataset.weight", "dataset.layout", "filter.balance", "evaluate.select"),
    *("dataset.action_rotations", "dataset.state_rotations", "sampling.ensemble"),
    *("captions.template", "captions.default"),
)
BASE_GB = 12  # as at size=small
COPIES = 3  # of the weights: the mapped files, the joined shards, and the model's own
SMALL_TEXT_CHANNELS = 1024
WHOLE_FOLDER = Selection("folder", lambda lister: visible(lister(PurePosixPath(), deep=True)))


def plan_scoring(composed: Composed) -> Plan:
    """Plans the scores of `evaluate.model` on all episodes of the dataset."""
    _require_free_keys(composed)
    keys = composed.experiment.evaluate
    model = with_readings(find_model(str(keys.model), Results(composed.results), keys.revision))
    graph = ScoringGraph(composed, model)
    plan = graph.finish(graph.plan_targets())
    resources = plan.config.resources
    if not composed.is_users("resources.model_memory_gb"):
        resources = replace(resources, model_memory_gb=_host_memory_gb(plan, model.blueprint))
    return replace(plan, config=replace(plan.config, resources=resources), overrides=None)


def _host_memory_gb(plan: Plan, blueprint: Blueprint) -> int:
    """Returns the host memory for the largest model that a job loads, which no recipe says here.

    A text encoder's size is not on record, so a wide one gets the key's default, which fits UMT5.
    """
    usual = plan.config.resources.model_memory_gb
    needs = [
        usual if own.size is None else BASE_GB + round(COPIES * own.size / 2**30)
        for own in plan.pretrained.values()
    ]
    has_large_encoder = (blueprint.text_channels or 0) > SMALL_TEXT_CHANNELS
    return max(*needs, usual if has_large_encoder and f"fetch/{ENCODER}" in plan.links else 0)


class ScoringGraph(Graph):
    """Gives the data steps a trained model's samples, in place of a recipe's."""

    def __init__(self, composed: Composed, model: StoredModel) -> None:
        self._model, blueprint = model, model.blueprint
        self._like = like = composed.experiment.evaluate.like or MAIN
        if like not in (known := [MAIN, *blueprint.samples.others]):
            raise ConfigError(
                f"evaluate.like={like}: the model knows no such source. {suggest(like, known)}"
            )
        self.start = InitialWeights("trained")
        self._begin(replace(composed, experiment=_with_models_keys(composed, model)))
        matcher = DatasetMatcher(self.composed, model, like)
        (own,) = plan_sources(self.steps, self.results, self.composed, matcher.resolve).values()
        matcher.require_rate(own)
        self.samples, self.clip = blueprint.samples, blueprint.samples.clip
        columns, orders = read_columns(self.samples), matcher.orders(own)
        self._take({like: self._under_models_names(own)})
        action, state = (columns.get(role, getattr(own.streams, role)) for role in ROLES)
        self.source = replace(own, streams=replace(own.streams, action=action, state=state))
        """The source with its own cameras, and with the names that its columns are staged under."""
        self.probe = RotationProbe(self.results, self.sources, self.samples)
        self.validation = self._checked_validation()
        self.notes += [f"The {role}'s channels are read in the model's order." for role in orders]
        if self.config.filter != composed.experiment.filter:
            self.notes.append("Using filter.trim_idle=true, as the model's training did.")
        self._require_trained_kind_of_text()
        self._scored = ScoredModel(
            like=like,
            step=model.settings.step,
            precision=model.settings.precision,
            orders={columns[role]: order for role, order in orders.items()},
        )

    def plan_targets(self) -> list[str]:
        """Plans the check of the dataset, the scores and their page, and returns their ids."""
        config, label = self.config, self._model.blueprint.model.label
        data = self.inputs("stage", "filter", "captions") | {"model": self._weights}
        data["tokenizer"] = self._part(TOKENIZER) if self.samples.language else []
        embeddings = self._embeddings()
        cached = {"model_prompts": embeddings.get("model_prompts", [])}
        checks = data | cached | self.recording_inputs
        checked = self.add("match", label, self._match_settings(), checks)
        inputs = data | embeddings | self.scoring_inputs
        inputs["codec"] = self._part(CODEC) if self.clip.codec.kind == "wan_vae" else []
        keys = replace(config.evaluate, model=None, revision=None, like=None, strict=True)
        settings = replace(evaluate.settings_of(self), evaluate=keys, scored=self._scored)
        plugins = evaluate.plugins_of(config)
        scores = self.add("evaluate", label, settings, inputs, after=checked, plugins=plugins)
        page = ScoredPage(
            like=self._like,
            name=str(config.evaluate.model),
            folder=str(self._model.folder.resolve()),
            source=config.dataset.source,
            notes=list(self.notes),
            request=eval_request(self.composed, [SCORED, "dataset.source"]),
        )
        inputs = {"evaluate": scores, "model": self._weights}
        return checked + scores + self.add("report", label, page, inputs)

    def pin(self, key: str, model: Pretrained, *, has_weights: bool = True) -> PinnedModel:
        """Plans a fetch. The text encoder is that of training, unless the user names a copy."""
        if key != ENCODER or not (text := self._model.settings.text):
            return super().pin(key, model, has_weights=has_weights)
        is_typed = self.composed.is_users(ENCODER)
        pinned = super().pin(key, model) if is_typed else plan_pinned(self.steps, key, text.encoder)
        # The text_embeddings step cleans the prompts of UMT5, and must do as training did.
        return replace(pinned, config={"model_type": "umt5" if text.cleans else "t5"})

    @property
    def _reads_texts(self) -> bool:
        """Whether any clip gets its episode's text, and not a prompt of `validation.sets`."""
        return any(chosen.prompt is None for chosen in self.validation_sets.values())

    def _require_trained_kind_of_text(self) -> None:
        tasks, is_typed = self._model.settings.tasks, self.composed.is_users("captions.describe")
        if tasks and tasks.are_described and self._reads_texts and not is_typed:
            raise ConfigError(
                "All of the model's prompts in training were written by a vision-language model. "
                "Set captions.describe=all, with training's other `captions` keys, to have this "
                "dataset described too, or captions.describe=none to use its own texts."
            )

    def _under_models_names(self, own: Source) -> Source:
        """Has the dataset staged as the source that it is like, under the model's column names."""
        streams, names = own.streams, read_columns(self.samples)
        staged = {getattr(streams, role): column for role, column in names.items()}
        if len(staged) != len(set(names.values())):
            raise ConfigError(
                "dataset.action and dataset.state must name the same column if, and only if, the "
                f"model's do: {' and '.join(names.values())}."
            )
        calibrations = (CALIBRATION.format(camera=camera) for camera in self.clip.cameras)
        staged |= dict(zip(streams.calibrations, calibrations, strict=False))
        staged_as = [staged.get(column, column) for column in streams.staged_columns]
        shards = {
            label: replace(shard, dataset=self._like, staged_as=staged_as)
            for label, shard in own.shards.items()
        }
        return replace(own, shards=shards)

    def _match_settings(self) -> match.Settings:
        source, blueprint = self.sources[self._like], self._model.blueprint.of(self._like)
        roles, recordings = read_columns(self.samples), self._model.settings.recordings
        own = RecordedSource(
            format=source.listing.format, flip=source.reading.flip, names={}, path=self.place.path
        )
        tasks, sets = self._model.settings.tasks, self.validation_sets.values()
        needs_text = tasks and tasks.only is None and not tasks.has_default and self._reads_texts
        return match.Settings(
            scored=self._scored,
            columns=roles,
            channels={role: channel_count(blueprint, role) for role in roles},
            cameras=source.streams.cameras,
            trained=recordings.get(self._like, Recordings()),
            recorded={self._like: own},
            strict=self.config.evaluate.strict,
            mixed_rates=self.config.dataset.mixed_rates,
            prompts=sorted({chosen.prompt for chosen in sets if chosen.prompt}),
            unknown_default=self.config.captions.default if needs_text else None,
            lacks_encoder=self.needs.embeddings and not self._has_encoder,
        )

    @cached_property
    def _weights(self) -> list[str]:
        """The copy of the weights. Their content is in the ids, and their location is not."""
        place = Pretrained(source=str(self._model.folder.resolve()))
        selection = weights_selection(SCORED, place, None)
        return plan_pretrained(self.steps, self.results, SCORED, place, selection=selection).fetch

    def _part(self, name: str) -> list[str]:
        """Plans a copy of the model's VAE, tokenizer or embeddings."""
        folder = self._model.part(name)
        verify_checksums(folder.parent, lambda file: file.startswith(f"{folder.name}/"))
        place, key = Pretrained(source=str(folder.absolute())), f"{SCORED}.{name}"
        return plan_pretrained(
            self.steps, self.results, key, place, has_weights=False, selection=WHOLE_FOLDER
        ).fetch

    @cached_property
    def _has_encoder(self) -> bool:
        """Whether the text encoder can be fetched. One in a folder may be on another machine."""
        if not (text := self._model.settings.text):
            return False
        files, fetched = text.encoder, self._model.blueprint.pretrained.get(ENCODER)
        if self.composed.is_users(ENCODER) or (fetched and self.results.is_finished(fetched)):
            return True
        if isinstance(files, LocalFiles):
            return bool(files.root) and Path(files.root).is_dir()
        return isinstance(files, HubFiles) or bool(files.bucket)

    def _embeddings(self) -> Inputs:
        """Plans the prompts' embeddings. Without the encoder, the model's cached ones must do."""
        if not self.needs.embeddings:
            return {}
        if self._has_encoder:
            found = self.inputs("text_embeddings")
            if self.composed.is_users(ENCODER):  # to tell whether it is the encoder of training
                found["model_prompts"] = self._part(PROMPTS)
            return found | {"negative": self.negative}
        if any(own.prompt is not None for own in self.validation_sets.values()):
            raise ConfigError(f"The prompt of validation.sets {match.NO_ENCODER}")
        cached = self._part(PROMPTS)
        return {"text_embeddings": cached, "model_prompts": cached, "negative": self.negative}

    @property
    def negative(self) -> list[str]:
        """Returns the negative prompt's embedding, or nothing if guidance is to use zeros."""
        sampling, model = self.config.sampling, self._model
        own = model.settings.sampling
        if sampling.guidance == 1:
            return []
        if own.guidance != 1 and sampling.negative_prompt == own.negative_prompt:
            return self._part(NEGATIVE) if model.settings.has_negative else []
        if not sampling.negative_prompt:
            if not model.train:
                raise ConfigError(
                    f"sampling.guidance={sampling.guidance:g}: the export does not say what stood "
                    "for a dropped prompt in training. Set sampling.negative_prompt, or score one "
                    "of the run's checkpoints."
                )
            if model.train.dropped_text == "zeros":
                return []
        if not self._has_encoder:
            raise ConfigError(f"sampling.negative_prompt {match.NO_ENCODER}")
        return self["text_embeddings-negative"]


def _require_free_keys(composed: Composed) -> None:
    def is_among(key: str, names: tuple[str, ...]) -> bool:
        return any(key == name or key.startswith(f"{name}.") for name in names)

    groups = {key_and_text(word)[0] for word in composed.overrides}.intersection(GROUPS)
    leaves = (k for k in composed.typed if not any(o.startswith(f"{k}.") for o in composed.typed))
    for key in sorted({*groups, *leaves}):
        if not is_among(key, FREE_KEYS) or is_among(key, FIXED_KEYS):
            raise ConfigError(
                f"{key} does not act in robomill eval, which trains nothing and takes the model's "
                "own settings. Leave it out; docs/evaluation.md lists the keys that act."
            )
    if "dataset.source" not in composed.typed:
        raise ConfigError(f"{SCORED} needs a dataset to be scored on. Name it as dataset.source.")
    if composed.experiment.frames.store == "source":
        raise ConfigError("robomill eval stores its frames. Use frames.store=auto.")


def _with_models_keys(composed: Composed, model: StoredModel) -> Experiment:
    """Returns the experiment with the model's own keys, and with those that the user typed."""
    config, settings, blueprint = composed.experiment, model.settings, model.blueprint
    samples, needs, is_typed = blueprint.samples, blueprint.model.needs, composed.is_users
    typed = {k: v for k, v in plain(config.sampling).items() if is_typed(f"sampling.{k}")}
    if typed.get("guidance") == 1:
        typed.setdefault("negative_prompt", "")
    text, language, validation = config.text, None, config.validation
    if own := settings.text:
        overflow = text.overflow if is_typed("text.overflow") else own.overflow
        text = replace(text, length=own.length, overflow=overflow)
        if is_typed(ENCODER) and not is_typed(f"{ENCODER}.folders"):  # the default is Wan's
            text = replace(text, encoder=replace(text.encoder, folders=_folders_of(text.encoder)))
    elif is_typed("text"):
        raise ConfigError("The model reads no text embeddings, so leave the `text` keys out.")
    if tokens := samples.language:
        tokenizer = Pretrained(source=str(model.part(TOKENIZER)))
        language = LanguageConfig(tokenizer=tokenizer, bos=tokens.bos, eos=tokens.eos)
    if not is_typed("validation.sets"):
        validation = replace(validation, sets={ALL: ValidationSet()})
    prompts = settings.captions
    if settings.tasks and settings.tasks.only:  # an episode without text gets it, as a robot does
        prompts = replace(prompts, default=prompt_for(settings.tasks.only, prompts))
    rules = config.filter
    if not is_typed("filter.trim_idle"):
        rules = replace(rules, trim_idle=any(own.trim_idle for own in settings.recordings.values()))
    clips = config.evaluate.clips if is_typed("evaluate.clips") else EvaluateConfig.clips
    sampling = parse(SamplingConfig, plain(settings.sampling) | typed | {"ensemble": None})
    if sampling.guidance != 1 and not needs.embeddings:
        raise ConfigError("sampling.guidance needs a model with text embeddings. Leave it out.")
    return replace(
        config,
        model=blueprint.model,
        frames=replace(config.frames, **plain(samples.clip.frames)),
        window=samples.clip.window,
        captions=replace(config.captions, **plain(prompts)),
        filter=rules,
        split=SplitConfig(val_fraction=0),  # so all kept episodes lie on one side
        text=text,
        language=language,
        sampling=sampling,
        validation=validation,
        evaluate=replace(config.evaluate, clips=clips),
    )


def _folders_of(encoder: Pretrained) -> list[str]:
    """Keeps the default's subfolders only for a local folder that has them."""
    has_them = all(Path(encoder.source, name).expanduser().is_dir() for name in encoder.folders)
    return encoder.folders if has_them else []
