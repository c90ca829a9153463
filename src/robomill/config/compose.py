"""Composes an experiment from `config/` and the overrides, and checks it."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_type_hints

import yaml
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from robomill.config.base import parse
from robomill.config.cluster import SiteConfig
from robomill.config.experiment import Experiment
from robomill.config.finetuning import PUBLISHED, RANDOM
from robomill.config.implied import implied_values
from robomill.config.overrides import BY_SOURCE, GROUPS, parse_overrides
from robomill.config.values import as_declared, read_yaml
from robomill.config.yaml_files import BUILT_IN_RECIPES, TARGETS, Layer, compose_files
from robomill.utils.errors import ConfigError, suggest

DEFAULT_EXPERIMENT = "demo"
SCORED, EVAL = "evaluate.model", "eval"
"""The key that asks for a trained model's scores, and the experiment's name in that case."""
SIZES = get_args(get_type_hints(Experiment)["size"])
"""The size presets, from the smallest to the largest."""
SITE_VARIABLE = "ROBOMILL_SITE"
SITE_FILE = Path("config/site.yaml")
_PACKAGE = Path(__file__).parents[1]
WORKFLOW = _PACKAGE / "_workflow" if (_PACKAGE / "_workflow").exists() else _PACKAGE.parents[1]
"""Holds the Snakefile and `config/`: part of the wheel, or the checkout."""
SNAKEFILE = str(WORKFLOW / "Snakefile")


@dataclass(frozen=True)
class Composed:
    """Holds a composed experiment, and records where its values came from."""

    name: str
    overrides: list[str]
    """The `KEY=VALUE` words, as typed."""
    experiment: Experiment
    notes: list[str]
    is_trial: bool
    """Whether the recipe is run at a smaller size than its own."""
    typed: frozenset[str]
    """The keys that overrides set."""
    written: frozenset[str]
    """The keys that the user's own recipe sets."""
    presets: Callable[[], dict[str, Any]]
    """Composes what robomill's files alone set at this size, by dotted key."""
    layers: "_Layers"
    hashed: Experiment | None = None
    """The config that ids are computed from, if not `experiment`. See `unused_keys.py`."""

    def is_users(self, key: str) -> bool:
        """Returns whether an override or the user's recipe gives `key`, or a key below it."""
        return self.layers.priority(key) > 0

    def written_values(self) -> dict[str, str]:
        """Returns the values of the user's recipe that apply, with interpolations as written."""
        return self._unresolved(key for key in self.layers.kept if key not in self.layers.typed)

    def chosen_values(self) -> dict[str, str]:
        """Returns the values that `with_values` has set, such as those chosen from the dataset."""
        return self._unresolved(self.layers.typed - self.typed)

    def _unresolved(self, keys: Iterable[str]) -> dict[str, str]:
        wanted = set(keys)
        values = _leaves(self.layers.config) if wanted else {}
        return {
            key: value if isinstance(value, str) else _spelled(value)
            for key, value in values.items()
            if key in wanted
        }

    def with_values(self, values: dict[str, Any]) -> "Composed":
        """Returns the experiment with these values, by dotted key, as if they had been typed."""
        layers = self.layers.with_values(values)
        # An upstream experiment has these from the one that names it.
        shared = {key: getattr(self.experiment, key) for key in ("results", "site", "accept_edits")}
        return replace(self, experiment=replace(layers.parsed(), **shared), layers=layers)

    def with_recipes_views(self) -> "Composed | None":
        """Returns a trial with its recipe's `model.views`, if it names fewer cameras than those."""
        views = OmegaConf.select(self.layers.config, "model.views")
        if views and self.is_trial and views > self.experiment.model.needs.cameras:
            return self.with_values({"model.views": views})
        return None

    def may_lapse(self, key: str) -> bool:
        """Returns whether `key` is ignored, with a note, if the dataset lacks what it asks for.

        This lets a recipe be tried at a smaller size on any dataset. Overrides are never ignored,
        nor are the keys of the user's own recipe while it runs on the dataset that it names.
        """
        is_for_this_source = key in self.written and "dataset.source" not in self.typed
        return self.is_trial and key not in self.typed and not is_for_this_source

    @property
    def results(self) -> Path:
        """The results folder, with `~` expanded."""
        return Path(self.experiment.results).expanduser()


@dataclass(frozen=True)
class _Layers:
    """Holds the merged files and overrides, whose interpolations are not yet resolved."""

    config: DictConfig
    typed: frozenset[str]
    kept: frozenset[str]
    """The keys of the user's recipe that the size's preset has not replaced."""

    def priority(self, key: str) -> int:
        def is_among(keys: frozenset[str]) -> bool:
            return any(own == key or own.startswith(f"{key}.") for own in keys)

        return 2 if is_among(self.typed) else int(is_among(self.kept))

    def with_values(self, values: dict[str, Any]) -> "_Layers":
        config = deepcopy(self.config)
        for key, value in values.items():
            OmegaConf.update(config, key, value, merge=False)
        return replace(self, config=config, typed=self.typed | values.keys())

    def parsed(self) -> Experiment:
        data = self._resolved()
        if implied := implied_values(data, self.priority):
            data = self.with_values(implied)._resolved()
        return parse(Experiment, data)

    def _resolved(self) -> Any:
        return OmegaConf.to_container(self.config, resolve=True, throw_on_missing=True)


def compose_experiment(words: Sequence[str]) -> Composed:
    """Composes and validates the experiment that the `KEY=VALUE` overrides describe."""
    overrides = parse_overrides(words)
    groups = {"experiment": DEFAULT_EXPERIMENT}
    groups |= {group: overrides.pop(group) for group in GROUPS if group in overrides}
    try:
        # A trained model brings its own keys, so the tiny presets must not shrink its resources.
        files = _Sized(groups, overrides.get("size", "full" if SCORED in overrides else None))
        typed, kept = frozenset(_keys(overrides)), files.kept()
        config, notes = files.config, files.replaced(typed)
        config.site = OmegaConf.merge(_load_site(), config.get("site", {}))
        notes += _apply(config, overrides)
        _keep_shell_variables(config.site)
        layers = _Layers(config, typed, kept)
        experiment = layers.parsed()
    except MissingMandatoryValue as error:
        key = error.full_key
        raise ConfigError(
            f"{key} has no value. Set it in the recipe, or pass {key}=VALUE."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(f"The experiment {groups['experiment']} is wrong: {error}") from None
    return Composed(
        name=EVAL if experiment.evaluate.model else groups["experiment"],
        overrides=list(words),
        experiment=experiment,
        notes=notes,
        is_trial=files.is_smaller,
        typed=typed,
        written=frozenset(_leaves(files.own) | _leaves(files.own_preset)),
        presets=files.presets,
        layers=layers,
    )


def recipe_names() -> list[str]:
    """Returns the names of the built-in recipes and of the user's."""
    return _choices("experiment")


def _homes() -> tuple[Path, Path]:
    """Recipes and models are found in robomill's `config/`, and in the working directory's."""
    return (WORKFLOW / "config").resolve(), Path("config").resolve()


def _choices(group: str) -> list[str]:
    return sorted(path.stem for home in set(_homes()) for path in (home / group).glob("*.yaml"))


def _keys(overrides: dict[str, Any]) -> Iterator[str]:
    for key, value in overrides.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _keys(value))


def _leaves(keys: Any, prefix: str = "") -> dict[str, Any]:
    """Flattens nested keys to their values by dotted key, with interpolations left as written."""
    found: dict[str, Any] = {}
    if OmegaConf.is_config(keys):
        keys = OmegaConf.to_container(keys)
    for name, value in keys.items():
        key = f"{prefix}{name}"
        found |= _leaves(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return found


class _Sized:
    """Composes the files of an experiment with the preset of a size.

    The values of the user's recipe win over the preset at the recipe's own size and above. At a
    smaller size the preset wins, or `size=tiny` could not make every recipe tiny. At any size but
    its own, the recipe's entry in `sizes` comes last.
    """

    def __init__(self, groups: dict[str, str], size: object) -> None:
        self._load = partial(_load, groups)
        unsized = self._load({}, "all")
        for name in sorted(set(map(str, unsized.sizes)) - set(SIZES)):
            raise ConfigError(f"sizes.{name} is no size. {suggest(name, SIZES)}")
        self._own_size, self._size = str(unsized.size), str(size or unsized.size)
        for name in sorted({self._own_size, self._size} - set(SIZES)):
            raise ConfigError(f"size={name!r} is no size. {suggest(name, SIZES)}")
        self.is_smaller = SIZES.index(self._size) < SIZES.index(self._own_size)
        is_built_in = groups["experiment"] in BUILT_IN_RECIPES
        self._recipe_wins = self._size == self._own_size or (is_built_in and not self.is_smaller)
        """Whether the whole recipe comes after the preset, with all that it includes."""
        self.own = OmegaConf.create() if is_built_in else self._load({}, "own")
        """The values of the user's recipe, and of the user's files that it includes."""
        self.own_preset = self.own.pop("sizes", {}).get(self._size, {})
        self.own.pop("size", None)
        self.config = self._with_preset(unsized, "all")
        if not (self._recipe_wins or self.is_smaller):
            self.config.merge_with(self.own, self.own_preset)

    def presets(self) -> dict[str, Any]:
        return _leaves(self._with_preset(self._load({}, "shared"), "shared"))

    def kept(self) -> frozenset[str]:
        """Returns the keys of the user's recipe whose values apply at this size."""
        final, own = _leaves(self.config), _leaves(self.own) | _leaves(self.own_preset)
        return frozenset(key for key, value in own.items() if final.get(key) == value)

    def replaced(self, typed: frozenset[str]) -> list[str]:
        """Returns a note that lists what a smaller size's preset replaces in the user's recipe."""
        if not self.is_smaller:
            return []
        final, meant = _leaves(self.config), typed | _leaves(self.own_preset).keys()
        changes = [
            f"{key} ({_spelled(value)} -> {_spelled(final.get(key))})"
            for key, value in _leaves(self.own).items()
            if key not in meant and final.get(key) != value and value != MISSING
        ]
        note = (
            f"The recipe is written for size={self._own_size}, so the preset of size={self._size} "
            f"replaces its {', '.join(changes)}. To keep a value, pass it as an override, or "
            f"repeat it under sizes.{self._size}."
        )
        return [note] if changes else []

    def _with_preset(self, config: DictConfig, layer: Layer) -> DictConfig:
        preset = config.sizes.get(self._size, {})
        if not self._recipe_wins:
            config.merge_with(preset)
        elif preset:
            config = self._load(preset, layer)
        del config["sizes"]
        return config


def _spelled(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _load(groups: dict[str, str], preset: Any, layer: Layer) -> DictConfig:
    built_in, own = _homes()
    for group, choice in groups.items():
        found = _choices(group)
        if choice not in found:
            raise ConfigError(
                f"There is no {group}={choice}. {suggest(choice, found)} "
                f"Yours are looked for in {own / group}."
            )
        if found.count(choice) > 1:
            raise ConfigError(
                f"{own / group / choice}.yaml has the name of a built-in {group}. Rename it."
            )
    folders = [built_in, own] if own.is_dir() and own != built_in else [built_in]
    return compose_files(folders, groups, preset, layer)


def _load_site() -> Any:
    path = Path(os.environ.get(SITE_VARIABLE) or SITE_FILE)
    if path == SITE_FILE and not path.exists():
        return {}
    try:
        site = as_declared(read_yaml(path) or {}, (SiteConfig,))
        parse(SiteConfig, site)
    except (OSError, ConfigError, yaml.YAMLError) as error:
        raise ConfigError(f"The site settings in {path} are wrong: {error}") from None
    return site


def _keep_shell_variables(site: DictConfig) -> None:
    """Keeps `${TMPDIR}` in `site.scratch` from OmegaConf, so that the node expands it."""
    if isinstance(scratch := _leaves(site).get("scratch"), str):
        site.scratch = re.sub(r"(?<!\\)\$\{[A-Z_][A-Z0-9_]*\}", r"\\\g<0>", scratch)


def _apply(config: DictConfig, overrides: dict[str, Any]) -> list[str]:
    """Applies the overrides, and unsets recipe keys that only fit the values they replace."""
    notes = []
    own_source = OmegaConf.select(config, "dataset.source")
    is_own = _place(overrides.get("dataset.source", own_source)) == _place(own_source)
    if not is_own and config.pop("expect", None):
        notes.append("The recipe's `expect` keys are about its own dataset, and are not checked.")
    for target, other in (TARGETS, TARGETS[::-1]):
        if _leaves(overrides).get(f"train.{target}") is not None:
            OmegaConf.update(config, f"train.{other}", None)
    for key in BY_SOURCE:
        _ready_source(config, key, overrides.get(f"{key}.source"))
    for key, value in overrides.items():
        OmegaConf.update(config, key, value)
    return notes


def _ready_source(config: DictConfig, key: str, typed: str | None) -> None:
    """Expands the section's shorthand, and drops keys meant for a source other than `typed`."""
    section = OmegaConf.select(config, key)
    if not isinstance(section, DictConfig):
        OmegaConf.update(config, key, {"source": section}, merge=False)
    elif typed and section.get("source") not in (None, typed):
        for name in list(section) if typed in (RANDOM, PUBLISHED) else ["overrides", "revision"]:
            section.pop(name, None)


def _guided(scale: float, *, _root_: DictConfig) -> float:
    """Resolves `${guided:SCALE}`: guidance applies to video from pretrained weights and text."""
    select = partial(OmegaConf.select, _root_)
    is_pretrained = select("model.weights") and select("init.source") != RANDOM
    acts = select("model.tasks.policy") or select("model.tasks.inv_dyn")
    return scale if is_pretrained and select("model.text", default=True) and not acts else 1


OmegaConf.register_new_resolver("guided", _guided)


def _place(source: object) -> Path:
    return Path(str(source)).expanduser().resolve()
