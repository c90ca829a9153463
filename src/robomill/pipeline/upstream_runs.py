"""Finds a model that robomill has trained, or is to train first, and chooses its files."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from itertools import filterfalse
from pathlib import Path, PurePosixPath
from typing import Literal

from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINT, PROGRESS, SPEC
from robomill.artifacts.spec import Spec, is_untrained, own_folder
from robomill.artifacts.tags import tagged
from robomill.config.base import parse
from robomill.config.compose import Composed, compose_experiment, recipe_names
from robomill.config.data import MAIN, OWN_ROLLOUTS, ROLLOUTS, SourceConfig, source_key
from robomill.config.encoders import Pretrained
from robomill.config.export import LOADED, SETTINGS, TRAINED_ON, WEIGHTS
from robomill.config.finetuning import Averaging, TrainedSource
from robomill.config.model import (
    BLUEPRINT,
    CODEC,
    FITTED_CODEC,
    Blueprint,
    ModelConfig,
    parse_model,
    require_known_type,
)
from robomill.config.samples import SampleConfig
from robomill.pipeline.plan import Plan, PlanBuilder
from robomill.pipeline.pretrained import (
    Lister,
    PinnedModel,
    Selection,
    choose_files,
    plan_pretrained,
    visible,
)
from robomill.utils.errors import ConfigError, RobomillError, format_list, suggest
from robomill.utils.files import CHECKSUMS

ARTIFACTS = ("train/", "export/")
SHARED_KEY = re.compile(r"\+*(results=|site[.=])")
SCORING_KEY = re.compile(
    r"\+*rollouts\.(episodes|first_seed|videos|record|delay|continue_chunks|limits|margins)[.=]"
)
"""These keys do not reach the recording of `rollouts://self`, or a new score would train again."""
REMOTE = re.compile(r"s3://.+|(hf://)?\w[\w.-]*/[\w.-]+")
UpstreamStep = Literal["train", "export", "rollouts", "rollouts-recorded"]
Planner = Callable[[Composed, UpstreamStep], Plan]
"""Plans an experiment, with this step as its one target."""
TOP = PurePosixPath()
FILE_STEMS = {"ema": "ema", "live": "model"}


@dataclass(frozen=True)
class UpstreamRun:
    """Describes a model that robomill has trained, or will train before this experiment."""

    name: str
    """The key and value that name it in the config, such as `init=demo`."""
    ids: list[str]
    """The id of its artifact, as an input."""
    model: ModelConfig
    model_version: int
    samples: SampleConfig
    pretrained: dict[str, str]

    @property
    def has_action_codes(self) -> bool:
        """Whether it was trained with a FAST tokenizer."""
        return bool(self.samples.language and self.samples.language.codes)

    @classmethod
    def trained_by(cls, name: str, ids: list[str], train: Spec) -> "UpstreamRun":
        """Describes the model from the spec of its training."""
        keys = train.config
        model, samples = parse_model(keys["model"]), parse(SampleConfig, keys["samples"])
        return cls(name, ids, model, keys["model_version"], samples, keys["pretrained"])

    @classmethod
    def in_files(cls, name: str, files: PinnedModel) -> "UpstreamRun":
        """Describes the model from the blueprint among its pinned files."""
        require_known_type(files.config or {}, name)
        try:
            found = parse(Blueprint, files.config)
        except ConfigError as error:
            raise ConfigError(f"{name}: its {BLUEPRINT} cannot be read.\n{error}") from None
        return cls(
            name, files.fetch, found.model, found.model_version, found.samples, found.pretrained
        )


class UpstreamFinder:
    """Finds upstream models, and adds the steps that provide them to an experiment's plan."""

    def __init__(self, composed: Composed, steps: PlanBuilder, planner: Planner) -> None:
        self.steps = steps
        self.results = Results(composed.results)
        self.plans: list[Plan] = []
        """The plans of all upstream experiments."""
        self._composed = composed
        self._planner = planner

    def export(self, key: str, config: TrainedSource) -> UpstreamRun:
        """Plans the export that `key` names: another experiment's, or one to fetch."""
        name = f"{key}={config.source}"
        if plan := self.experiment(key, config, "export"):
            return UpstreamRun.trained_by(name, plan.targets, plan.specs[plan.links["train"]])
        place = self.place(key, config)
        selection = export_selection(key, place)
        files = plan_pretrained(self.steps, self.results, key, place, selection=selection)
        return UpstreamRun.in_files(name, files)

    def training(self, key: str, config: TrainedSource) -> Spec | None:
        """Returns the train spec if the source is an experiment or a run in these results."""
        if plan := self.experiment(key, config, "train"):
            return plan.specs[plan.targets[0]]
        if not (target := self._target(key, config)):
            return None
        # It is finished, and only its own experiment can build it again.
        spec = replace(read_manifest(self.results.folder(target)).spec, inputs={}, after=[])
        self.steps.adopt(f"train-{key}", target, {target: spec})
        return spec

    def experiment(self, key: str, config: TrainedSource, step: UpstreamStep) -> Plan | None:
        """Plans the source up to `step` if it names an experiment, or else returns None."""
        name = str(config.source)
        if name not in recipe_names():
            if config.overrides:
                raise ConfigError(
                    f"{key}.overrides is for an experiment, and {name} is none. "
                    + suggest(name, recipe_names())
                )
            return None
        if Path(name).exists():
            raise ConfigError(
                f"{key}={name} is both an experiment and a path. Write ./{name} for the path, "
                "or rename it."
            )
        _require_no_revision(key, config)
        return self._adopt(key, f"{key}={name}", name, config.overrides, step)

    def rollouts(self, key: str, config: SourceConfig) -> Plan:
        """Plans the experiment of a `rollouts://` source, up to the recording of its episodes."""
        name, typed = config.source.removeprefix(ROLLOUTS), f"{key}.source={config.source}"
        inherited: list[str] = []
        if config.source == OWN_ROLLOUTS:
            if key == source_key(MAIN):
                raise ConfigError(
                    f"{typed}: its first policy would have no data. Name demonstrations here, and "
                    f"set dataset.others.NAME.source={OWN_ROLLOUTS}."
                )
            name = self._composed.name
            inherited = list(filterfalse(SCORING_KEY.match, self._without_own_rollouts()))
        elif name not in recipe_names():
            raise ConfigError(f"{typed}: {name} is no experiment. {suggest(name, recipe_names())}")
        return self._adopt(key, typed, name, config.overrides, "rollouts-recorded", inherited)

    def baseline(self, key: str, config: SourceConfig, first_seed: int) -> Plan:
        """Plans the rollouts that score the policy of `rollouts://self` as ours is scored."""
        own = [word for word in config.overrides if not re.match(r"\+*rollouts[.=]", word)]
        own += [f"rollouts.first_seed={first_seed}", "rollouts.record=false"]
        typed, name = f"{key}.source={config.source}", self._composed.name
        inherited, link = self._without_own_rollouts(), f"baseline-{key}"
        return self._adopt(key, typed, name, own, "rollouts", inherited, link)

    def _without_own_rollouts(self) -> list[str]:
        """Returns this experiment's overrides, and those that remove its `rollouts://self`."""
        others = self._composed.experiment.dataset.others
        own = (name for name, other in others.items() if other.source == OWN_ROLLOUTS)
        return [*self._composed.overrides, *(f"{source_key(name)}=null" for name in own)]

    def _adopt(
        self,
        key: str,
        typed: str,
        name: str,
        overrides: list[str],
        step: UpstreamStep,
        inherited: Sequence[str] = (),
        link: str | None = None,
    ) -> Plan:
        """Plans the experiment `name` up to `step`. `typed` is the key and value that name it.

        `overrides` come after the `inherited` ones. `link` tells apart two uses of one key.
        """
        ours = self._composed.experiment
        if shared := list(filter(SHARED_KEY.match, overrides)):
            raise ConfigError(
                f"{key}.overrides has {format_list(shared)}, which one DAG shares. Set it for the "
                "whole command. A model in other results is named by its path."
            )
        size = [f"size={ours.size}"] if "size" in self._composed.typed else []
        try:
            other = compose_experiment([f"experiment={name}", *size, *inherited, *overrides])
            edits = [*other.experiment.accept_edits, *ours.accept_edits]
            keys = replace(
                other.experiment, results=ours.results, site=ours.site, accept_edits=edits
            )
            plan = self._planner(replace(other, experiment=keys), step)
        except RobomillError as error:
            raise ConfigError(
                f"In {typed}, whose keys are set by {key}.overrides: {error}"
            ) from None
        self.steps.adopt(f"{step.partition('-')[0]}-{link or key}", plan.targets[0], plan.specs)
        notes = [] if link else [f"In {typed}: {note}" for note in plan.notes]
        self.plans += [replace(plan, notes=notes), *(replace(p, notes=[]) for p in plan.earlier)]
        return plan

    def place(self, key: str, config: TrainedSource) -> Pretrained:
        """Resolves the source to a local, S3 or Hub location."""
        source = str(config.source)
        path = self._path(key, source)
        if path.exists():
            source = str(path / CHECKPOINT if (path / CHECKPOINT).is_dir() else path)
        elif "/" not in source and not path.suffix:
            raise ConfigError(
                f"{key}={source} is no experiment and no path. {suggest(source, recipe_names())}"
            )
        elif source.startswith(ARTIFACTS):
            known = self.results.artifacts(source.partition("/")[0])
            raise ConfigError(
                f"{key}={source} is not in {self.results.root}. {suggest(source, known)}"
            )
        elif Path(path.parts[0]).is_dir() or not REMOTE.fullmatch(source):
            raise ConfigError(f"{key}={source}: there is nothing at {path.absolute()}.")
        return Pretrained(source=source.removeprefix("hf://"), revision=config.revision)

    def _path(self, key: str, source: str) -> Path:
        """Resolves a source to a path. An artifact's id, or a tag, stands for its folder."""
        source = tagged(self.results, source) or source
        path, root = Path(source).expanduser(), self.results.root
        if not path.exists() and source.startswith(ARTIFACTS):
            path = root / source if (root / own_folder(source)).exists() else path
        links = self.results.experiment(self._composed.name).resolve()
        if path.exists() and links in (parent.resolve() for parent in path.absolute().parents):
            raise ConfigError(
                f"{key}={source} is a link that this very experiment will move, so the same "
                f"command would then mean another model. Use {key}={path.resolve()}"
            )
        return path

    def _target(self, key: str, config: TrainedSource) -> str | None:
        results, path = self.results, self._path(key, str(config.source)).resolve()
        targets = [
            target
            for target in results.artifacts("train")
            if path in (results.folder(name).resolve() for name in (target, own_folder(target)))
        ]
        if not targets:
            return None
        _require_no_revision(key, config)
        target = targets[0]
        is_named = path == results.folder(target).resolve()
        if len(targets) > 1 or (is_untrained(target) and not is_named):
            raise ConfigError(
                f"{key}={config.source} is a run. Name a target: {format_list(targets)}."
            )
        if not results.is_finished(target):
            raise ConfigError(
                f"{key}={config.source}: {target} is not finished. Name its experiment, or a "
                "folder in the run's checkpoints/."
            )
        return target


def _require_no_revision(key: str, config: TrainedSource) -> None:
    if config.revision != TrainedSource().revision:
        raise ConfigError(f"{key}.revision is for the Hub, not for {config.source}.")


def weights_selection(key: str, model: Pretrained, averaging: Averaging | None) -> Selection:
    """Selects one set of weights and its blueprint, or published weights if there is none."""
    return Selection(f"weights {averaging}", partial(_weights, key, model, averaging))


def export_selection(key: str, model: Pretrained) -> Selection:
    """Selects the files that loading an export needs."""
    return Selection("export", partial(_export, key, model))


def _weights(key: str, model: Pretrained, averaging: Averaging | None, lister: Lister) -> list[str]:
    names = visible(lister(TOP))
    if BLUEPRINT not in names:
        return choose_files(key, model, lister)
    files = [BLUEPRINT, *(name for name in (TRAINED_ON, CHECKSUMS) if name in names)]
    files += [f"{CODEC}/{FITTED_CODEC}"] * (FITTED_CODEC in lister(TOP / CODEC))
    if PROGRESS not in names:
        if averaging:
            raise ConfigError(
                f"{key}.weights={averaging}: {model.source} is an export, which has one set of "
                "weights. Leave the key out, or name the run or its checkpoint."
            )
        return _present(key, model, [WEIGHTS], names) + files
    found = {
        kind: [name for name in names if name.startswith(stem) and name.endswith(".safetensors")]
        for kind, stem in FILE_STEMS.items()
    }
    if not (tensors := found[averaging] if averaging else found["ema"] or found["live"]):
        raise ConfigError(
            f"{key}.source={model.source} has no {averaging or 'model'} weights, only "
            f"{format_list(names)}. With train.ema=null a run keeps only the live ones."
        )
    tensors += [name for name in names if fnmatch(name, "frozen*.safetensors")]
    return _present(key, model, [PROGRESS, SPEC], names) + tensors + files


def _export(key: str, model: Pretrained, lister: Lister) -> list[str]:
    _present(key, model, [SETTINGS, BLUEPRINT, WEIGHTS], visible(lister(TOP)))
    names = visible(lister(TOP, deep=True))
    return [name for name in names if name.partition("/")[0] in (*LOADED, TRAINED_ON)]


def _present(key: str, model: Pretrained, needed: list[str], names: list[str]) -> list[str]:
    if missing := [name for name in needed if name not in names]:
        raise ConfigError(
            f"{key}.source={model.source} has no {format_list(missing)}, only "
            f"{format_list(names)}. Name a whole export of robomill."
        )
    return needed
