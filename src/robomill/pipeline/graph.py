"""Plans one experiment: derives what its steps share, and has each step plan itself."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from robomill.artifacts.registry import STEP_NAMES, find_step
from robomill.artifacts.results import Results
from robomill.artifacts.spec import own_folder
from robomill.config.base import Place
from robomill.config.compose import Composed
from robomill.config.data import ExpectConfig
from robomill.config.encoders import LPIPS_MIN_SIDE, Pretrained, require_lpips, wan22_config
from robomill.config.evaluation import Candidates, ValidationConfig, ValidationSet
from robomill.config.experiment import Experiment
from robomill.config.export import RecordedSource
from robomill.config.filter import FilterRules
from robomill.config.samples import SourceChannels
from robomill.config.train_settings import ModelSettings
from robomill.envs.base import find_adapter
from robomill.envs.interpreter import Interpreter
from robomill.pipeline.captions import visible_texts
from robomill.pipeline.channels import RotationProbe, source_channels, source_names
from robomill.pipeline.filter import KnownAttributes, filter_rules
from robomill.pipeline.from_data import with_data_values
from robomill.pipeline.initial_weights import plan_start
from robomill.pipeline.language import language_input
from robomill.pipeline.plan import Inputs, Plan, PlanBuilder
from robomill.pipeline.plugin_edits import require_unedited
from robomill.pipeline.pretrained import PinnedModel, plan_pretrained
from robomill.pipeline.samples import (
    derive_samples,
    for_all_sources,
    has_bars,
    latent_disk_need,
    repeats_last_action,
)
from robomill.pipeline.source import Source, plan_sources
from robomill.pipeline.source_files import opening_folders_once, require_results_outside
from robomill.pipeline.trials import TrialPlanner
from robomill.pipeline.unused_keys import idle_overrides, without_idle_values
from robomill.pipeline.upstream_runs import UpstreamFinder, UpstreamStep
from robomill.steps.train import planned_id
from robomill.utils.errors import ConfigError

SAMPLED_SHARDS = 8  # of a remote source, which may have to be downloaded again to be read


@opening_folders_once()
def plan_experiment(composed: Composed) -> Plan:
    """Plans the experiment's target steps, and all that they depend on."""
    graph = _graph_of(with_data_values(composed, partial(_plan_earlier, [])), [])
    targets = [a for name in STEP_NAMES if find_step(name).is_target for a in graph[name]]
    # Preflight is otherwise only a gate to training, but a new expectation must be checked.
    if composed.experiment.expect != ExpectConfig():
        targets += graph["preflight"]
    return graph.finish(targets)


def _plan_earlier(waiting: list[Experiment], composed: Composed, step: UpstreamStep) -> Plan:
    """Plans an upstream experiment up to `step`. `waiting` are the experiments that need it."""
    if composed.experiment not in waiting:
        composed = with_data_values(
            composed, partial(_plan_earlier, [*waiting, composed.experiment])
        )
    if composed.experiment in waiting:
        raise ConfigError(f"The experiment {composed.name} would wait for itself.")
    graph = _graph_of(composed, waiting)
    return graph.finish(graph[step])


def _graph_of(composed: Composed, waiting: list[Experiment]) -> "Graph":
    """Builds the graph. An existing trial keeps its id, which has its recipe's `model.views`."""
    graph = _hashed_graph(composed, waiting)
    if (as_written := composed.with_recipes_views()) and not graph.is_begun:
        with suppress(ConfigError):  # then no such trial can have begun
            if (existing := _hashed_graph(as_written, waiting)).is_begun:
                return existing
    return graph


def _hashed_graph(composed: Composed, waiting: list[Experiment]) -> "Graph":
    """Builds the graph with unused keys left out of the ids, unless an existing run has them."""
    hashed = without_idle_values(composed)
    graph = Graph(replace(composed, hashed=hashed), waiting)
    if hashed == composed.experiment or graph.is_begun:
        return graph
    as_written = Graph(composed, waiting)
    return as_written if as_written.is_begun else graph


class Graph:
    """Holds what is known of an experiment and its dataset, for the `plan` of each step."""

    _earlier: Sequence[Plan] = ()
    """The plans of the upstream experiments."""

    def __init__(self, composed: Composed, waiting: Sequence[Experiment] = ()) -> None:
        self._begin(composed)
        config = self.config
        self.finder = UpstreamFinder(
            composed, self.steps, partial(_plan_earlier, [*waiting, config])
        )
        self._earlier = self.finder.plans
        self.start = start = plan_start(config, self.finder)
        weights = self["init"]
        sources = plan_sources(self.steps, self.results, composed, finder=self.finder)
        self._take(sources)
        self.notes += idle_overrides(composed)
        self.vae = None
        if config.codec.kind == "wan_vae":
            self.vae = self.pin("codec.wan_vae", config.codec.wan_vae)
        vae_config = (self.vae.config or wan22_config(self.vae.files)) if self.vae else None
        language = language_input(composed, sources.values(), self.notes)
        first = derive_samples(config, self.source.streams, vae_config, language)
        self.samples = for_all_sources(first, config, sources)
        self.clip = self.samples.clip
        if config.train.augment.must_find_bars:
            bars = any(has_bars(self.results, own, self.clip.frames) for own in sources.values())
            self.samples = replace(self.samples, keeps_bars=bars)
        self.probe = RotationProbe(self.results, sources, self.samples)
        start.check(config, self.samples)
        self.kept_statistics = weights if start.keeps_statistics(config.init, self.samples) else []
        """The init step as an input, if its statistics are kept."""
        config.model.check_context(config.layout.context, self.samples)
        self.validation = self._checked_validation()

    def _begin(self, composed: Composed) -> None:
        require_results_outside(composed.results, composed.experiment.dataset)
        self.composed, self.name, self.results = composed, composed.name, Results(composed.results)
        self.config = config = composed.experiment
        self.hashed = composed.hashed or config
        """The config that ids are computed from, without the keys that have no effect."""
        self.needs, self.steps = config.model.needs, PlanBuilder()
        self.add = self.steps.add
        self._ids: dict[str, list[str]] = {}

    def _take(self, sources: dict[str, Source]) -> None:
        composed, config, self.sources = self.composed, self.config, sources
        self.source = next(iter(sources.values()))
        """The main source, whose names for cameras and columns are used for all sources."""
        self.shards = {
            label: shard for source in sources.values() for label, shard in source.shards.items()
        }
        self._places = {label: place for place, label in enumerate(self.shards)}
        self.notes = composed.notes + [note for source in sources.values() for note in source.notes]
        self.attributes = KnownAttributes(composed, sources, self.notes)
        self.validation_sets = {
            name: self._resolved(f"validation.sets.{name}", chosen)
            for name, chosen in config.validation.sets.items()
        }

    def __getitem__(self, link: str) -> list[str]:
        """Returns a step's ids, planning it on first use. `step-NAME` calls its `plan_NAME`."""
        if link not in self._ids:
            name, _, variant = link.partition("-")
            step = find_step(name)
            self._ids[link] = (getattr(step, f"plan_{variant}") if variant else step.plan)(self)
        return self._ids[link]

    def inputs(self, *steps: str) -> Inputs:
        """Returns the artifacts of these steps as inputs, each in the role of its step's name."""
        return {step: self[step] for step in steps}

    def each_shard(
        self, link: str, work: Callable[[Source, str], tuple[object, Inputs]]
    ) -> list[str]:
        """Adds a job for each shard. `work` gives its settings and inputs, by source and label."""
        return [
            self.add(f"{link}/{label}", label, *work(self.sources[shard.dataset], label))[0]
            for label, shard in self.shards.items()
        ]

    def of_shard(self, label: str, inputs: Inputs) -> Inputs:
        """Narrows inputs that have an artifact for each shard, or none, to one shard's."""
        place = self._places[label]
        return {role: ids[place : place + 1] for role, ids in inputs.items()}

    def pin(self, key: str, model: Pretrained, *, has_weights: bool = True) -> PinnedModel:
        """Plans the fetch of the pretrained model or tokenizer that the config names as `key`."""
        return plan_pretrained(self.steps, self.results, key, model, has_weights=has_weights)

    def finish(self, targets: list[str]) -> Plan:
        """Returns the steps that are planned so far, with these targets."""
        steps, earlier = self.steps, list(self._earlier)
        own = (spec for artifact, spec in steps.specs.items() if artifact not in steps.borrowed)
        require_unedited(self.results, own, self.config.accept_edits)
        return Plan(
            name=self.name,
            config=self.config,
            results=self.results,
            specs=steps.specs,
            links=steps.links,
            targets=targets,
            notes=[note for plan in earlier for note in plan.notes] + self.notes,
            borrowed=frozenset(steps.borrowed),
            earlier=earlier,
            sources=self.sources,
            pretrained=steps.pretrained,
            overrides=self.composed.overrides,
        )

    # Facts about the dataset

    @property
    def place(self) -> Place:
        """Returns the location of the first source."""
        return Place(path=self.source.origin.root)

    @cached_property
    def repeats_last_action(self) -> bool:
        """Returns whether a source fills in the last action of its episodes with a copy."""
        return any(repeats_last_action(self.results, own) for own in self.sources.values())

    @property
    def trims_repeated_row(self) -> bool:
        """Returns whether that row is trimmed. Unpadded windows without a chunk never read it."""
        window = self.clip.window
        return (
            bool(self.needs.actions and (window.pad or window.chunk)) and self.repeats_last_action
        )

    @property
    def pads_from_trimmed_end(self) -> bool:
        """Returns whether padding begins where the filter trims an episode."""
        return self.config.window.pad and self.config.filter.trim_idle

    @property
    def latent_disk_need(self) -> str:
        """Returns a note on the disk space that cached latents take."""
        return latent_disk_need(self.samples, self.shards.values())

    @cached_property
    def recorded(self) -> dict[str, RecordedSource]:
        """Describes each source for a step that measures the recordings."""
        return {
            name: RecordedSource(
                format=source.listing.format,
                flip=source.reading.flip,
                names=self.samples.of(name).names,
                path=source.origin.root,
            )
            for name, source in self.sources.items()
        }

    def filter_rules(self) -> FilterRules:
        """Checks the `filter` keys against the sources, and reads the files that they name."""
        return filter_rules(self.composed, self.sources.values(), self.attributes, self.notes)

    def source_channels(self) -> dict[str, SourceChannels]:
        """Returns the names, order and rotations of each source's channels."""
        return source_channels(self.samples, self.config, self.sources, self.probe)

    def channel_names(self, source: str) -> dict[str, list[str]]:
        """Returns the names of a source's action and state channels, where they have any."""
        return source_names(self.config.dataset.sources[source], self.sources[source])

    def visible_texts(self, source: Source) -> set[str]:
        """Returns the texts of a source that can be read before it is staged."""
        return visible_texts(self.results, source)

    # Facts about the training

    @cached_property
    def train_id(self) -> str:
        """Returns the id that the training will have, without planning it."""
        return planned_id(self)

    @property
    def is_begun(self) -> bool:
        """Returns whether the results have a folder for this run."""
        return self.results.folder(own_folder(self.train_id)).exists()

    @property
    def is_trained(self) -> bool:
        """Returns whether the training is finished."""
        return self.results.is_finished(self.train_id)

    @property
    def run_label(self) -> str:
        """Returns the label of the steps that follow the training."""
        return f"{self.config.model.label}-{self.config.train.target}"

    @cached_property
    def model_settings(self) -> ModelSettings:
        """Returns the settings that the training shares with its preflight."""
        model, text = self.hashed.model.for_start(self.start.kind), self.config.text.encoder
        fetches = {  # the models that define the inputs' meaning
            "text.encoder": self.pin("text.encoder", text).fetch if self.needs.embeddings else [],
            "language.tokenizer": self.tokenizer,
            "codec.wan_vae": self.vae.fetch if self.vae else [],
        }
        return ModelSettings(
            model=replace(model, weights=None),  # they are identified by content, as an input
            model_version=model.version,
            samples=self.samples,
            pretrained={key: ids[0] for key, ids in fetches.items() if ids},
            source=self.place,
            source_weights=self.config.dataset.weights,
        )

    @cached_property
    def adapter_version(self) -> int:
        """Checks the keys of the rollouts, and returns the version of their environment."""
        rollouts, samples, flip = self.config.rollouts, self.samples, self.source.reading.flip
        chunk = samples.clip.window.action_steps
        adapter = find_adapter(str(rollouts.environment), rollouts.options)
        key = f"rollouts.environment={rollouts.environment}"
        if not samples.actions:
            raise ConfigError(
                f"{key} needs a policy, and this model has no actions. Choose one such as "
                "model=flashwam, or set rollouts.environment=null."
            )
        if samples.rays or (samples.control and samples.control.cameras):
            raise ConfigError(
                f"{key}: an environment gives no calibration and no control cameras. "
                "Use a model without rays and without control from cameras."
            )
        rollouts.check_chunk(chunk)
        # Rollouts look like the recordings that their policy was trained on.
        recorded = (self.source.origin.player or self).config.dataset.source
        adapter.check_plan(rollouts, recorded, self.source.listing, flip)
        return adapter.version

    @property
    def trials(self) -> TrialPlanner:
        """Returns what plans the recording of the rollouts, and their seeds."""
        return TrialPlanner(self)

    @cached_property
    def simulator_packages(self) -> dict[str, str]:
        """Returns the installed versions of the simulator's packages, from its interpreter."""
        return Interpreter(self.config.rollouts).package_versions()

    @property
    def kept_checkpoints(self) -> Candidates | None:
        """Returns the keys that decide which checkpoints the training leaves to choose from."""
        config = self.config
        if config.train.steps == 0:
            return None
        return Candidates(
            checkpoint_every=config.train.checkpoint_every,
            checkpoint_unit=config.train.checkpoint_unit,
            keep_last=config.checkpoints.keep_last,
            keep_every=config.checkpoints.keep_every,
        )

    # Inputs that several steps share

    @cached_property
    def tokenizer(self) -> list[str]:
        """Returns the fetch of the tokenizer, for a model that reads tokens."""
        if not (language := self.config.language):
            return []
        return self.pin("language.tokenizer", language.tokenizer, has_weights=False).fetch

    @property
    def videos(self) -> list[str]:
        """Returns the fetch of each shard's videos, if no frames are stored."""
        if self["frames"] or not self.clip.cameras:
            return []
        return [own for ids in self.source.fetch.values() for own in ids]

    @property
    def pixels(self) -> Inputs:
        """Returns the inputs that frames are read from."""
        return {
            "frames": self["frames"],
            "videos": self.videos,
            "control_frames": self["frames-control"],
        }

    @property
    def data_inputs(self) -> Inputs:
        """Returns the inputs that samples are read from, other than their frames."""
        steps = self.inputs("stage", "filter", "captions", "text_embeddings")
        return steps | {"tokenizer": self.tokenizer}

    @property
    def recording_inputs(self) -> Inputs:
        """Returns the inputs with which a step can measure the recordings."""
        fetches = []
        for source in self.sources.values():
            own = list(dict.fromkeys(fetch for ids in source.fetch.values() for fetch in ids))
            fetches += own[:: -(-len(own) // SAMPLED_SHARDS) or 1]
        return self.inputs("stage", "filter") | {"source": fetches}

    @cached_property
    def training_inputs(self) -> Inputs:
        """Returns the inputs that a training's id depends on."""
        inputs = self.data_inputs | self.inputs("normalizer", "action_tokenizer")
        if self.config.codec.cache_latents:
            inputs |= {"latents": self["latents"], "control_latents": self["latents-control"]}
        else:
            inputs |= self.pixels | {"codec": self["codec"]}
        return inputs | {"weights": self["init"]}

    @property
    def negative(self) -> list[str]:
        """Returns the negative prompt's embedding. An empty one means training's dropped text."""
        if self.config.train.dropped_text == "zeros" and not self.config.sampling.negative_prompt:
            return []
        return self["text_embeddings-negative"]

    @cached_property
    def scoring_inputs(self) -> Inputs:
        """Returns the further inputs that scoring generated clips needs."""
        inputs = self.pixels | {"validation_prompts": self["text_embeddings-validation"]}
        if self.validation.metrics.lpips:
            trunk = self.pin("validation.lpips_trunk", self.validation.lpips_trunk)
            inputs["lpips_trunk"] = trunk.fetch
        return inputs

    @property
    def inference_inputs(self) -> Inputs:
        """Returns the inputs that running the trained model needs."""
        return {
            "train": self["train"],
            # A fitted codec comes with the checkpoint.
            "codec": self.vae.fetch if self.vae else [],
            "text_embeddings": self["text_embeddings"],
            "negative": self.negative,
            "tokenizer": self.tokenizer,
            # A model that reads embeddings finds the dataset's texts in those.
            "captions": self["captions"] if self.tokenizer else [],
        }

    def _resolved(self, key: str, chosen: ValidationSet) -> ValidationSet:
        if chosen.prompt is not None and not self.needs.text:
            raise ConfigError(f"{key}.prompt needs a model with text. Set it to null.")
        return replace(chosen, where=self.attributes.where(f"{key}.where", chosen.where))

    def _checked_validation(self) -> ValidationConfig:
        """Checks the `validation` keys, and returns them with the sets that apply here."""
        config, clip = self.config, self.clip
        validation, views = config.validation, len(clip.cameras)
        of_sets = [chosen.sampling(config.sampling) for chosen in validation.sets.values()]
        config.model.check_sampling([config.sampling, *of_sets], self.samples)
        for name, measured in validation.metrics.by_name(views).items():
            if any(view >= views for view in measured):
                raise ConfigError(
                    f"validation.metrics.{name}={measured}: the views are 0 to {views - 1}."
                )
        if validation.metrics.lpips:
            require_lpips()
            if min(clip.frames.height, clip.frames.width) < LPIPS_MIN_SIDE:
                raise ConfigError(
                    f"validation.metrics.lpips needs frames of {LPIPS_MIN_SIDE} pixels."
                )
        if validation.training_videos_every and not validation.videos:
            raise ConfigError("validation.training_videos_every needs validation.videos above 0.")
        return replace(validation, sets=self.validation_sets)
