"""Hands the YAML files of `config/` to Hydra, parsed as `values.py` parses them."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from robomill.config.experiment import Experiment
from robomill.config.values import Types, as_declared, entry_types, read_yaml
from robomill.utils.errors import ConfigError, format_list

BUILT_IN_RECIPES = (
    "demo",
    "driving_canny",
    "droid_world_model",
    "gr1_video2world",
    "metaworld_mt50",
    "metaworld_trials",
    "my_arm",
    "pusht_flashwam",
    "pusht_human",
    "pusht_world_model",
    "robocasa_pi05",
)
"""They are known by name, since in a checkout the user's recipes lie in the same folder."""
TARGETS = ("steps", "epochs")
"""The keys of `train` of which setting one unsets the other."""
Layer = Literal["all", "own", "shared"]
"""Whose values are composed: everyone's, only those of the user's recipe, or all but those."""
_GLOBAL = "_global_"
_ROOT: Types = (Experiment,)
_MODEL_CHOICE = re.compile("(?:override +)?/?model")
_HEADER = re.compile(r"(?:\s*(?:#.*|---.*|%.*)\n)*?\s*(?:--- +)?#\s*@package\s+(\S+)")


def compose_files(
    folders: Iterable[Path], groups: dict[str, str], preset: Any, layer: Layer
) -> DictConfig:
    """Composes `config.yaml` with the chosen recipe and model. `preset` goes between those two."""
    store = ConfigStore.instance()
    # Hydra reads its primary config before it knows the search path, so this one only names ours.
    store.store("robomill_root", {"defaults": ["config"]})
    store.store("size_preset", preset)
    Plugins.instance().register(_Files)
    places = [f"{_Files.scheme()}://{layer}:{folder}" for folder in folders]
    choices = groups | {"hydra.searchpath": places}
    with initialize(version_base="1.3", job_name="robomill"):
        words = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in choices.items()]
        config = compose("robomill_root", words)
    OmegaConf.set_struct(config, False)  # the dataclasses say which keys exist
    return config


class _Files(ConfigSource):
    """A folder of config files, at a path of the form `LAYER:FOLDER`."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._layer, _, folder = self.path.partition(":")
        self._folder = Path(folder)

    @staticmethod
    def scheme() -> str:
        return "robomill"

    def available(self) -> bool:
        return self._folder.is_dir()

    def is_group(self, config_path: str) -> bool:
        return (self._folder / config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return sorted(path.stem for path in (self._folder / config_path).glob("*.yaml"))

    def load_config(self, config_path: str) -> ConfigResult:
        path, name = self._file(config_path), config_path.removesuffix(".yaml")
        group, _, choice = name.partition("/")
        try:
            package, keys = _read(path, group)
        except (OSError, ConfigError, yaml.YAMLError) as error:
            raise ConfigError(f"{path} is wrong: {error}") from None
        is_built_in = group == "experiment" and choice in BUILT_IN_RECIPES
        is_shared = is_built_in or name == "config" or group in ("model", "presets")
        if self._layer == ("own" if is_shared else "shared"):
            keys = {"defaults": keys.get("defaults", [])}
        return ConfigResult(
            provider=self.provider,
            path=self.full_path(),
            config=OmegaConf.create(keys),
            header={"package": package},
        )

    def _file(self, config_path: str) -> Path:
        return self._folder / f"{config_path.removesuffix('.yaml')}.yaml"


def _read(path: Path, group: str) -> tuple[str | None, dict[str, Any]]:
    """Gives a file's Hydra package, where None stands for its group, and its keys."""
    keys = read_yaml(path) or {}
    if not isinstance(keys, dict):
        raise ConfigError("It must have a line KEY: VALUE for each key.")
    defaults = as_declared(keys.pop("defaults", None) or [], (list[str],))
    sizes: dict[str, Any] = {}
    header = _HEADER.match(path.read_text("utf-8-sig", errors="replace"))
    package = header[1] if header else _implied_package(keys, group)
    types = _ROOT
    for name in (package or group).split("."):
        types = types if name == _GLOBAL else entry_types(types, name)
    if types == _ROOT:
        if group == "experiment":
            if isinstance(keys.get("model"), str) and keys["model"]:  # as in `model=NAME`
                defaults.append({"model": str(keys.pop("model"))})
            defaults = _with_model_last(defaults)
        sizes = keys.pop("sizes", None) or {}
        if not isinstance(sizes, dict):
            raise ConfigError("`sizes` must have an entry SIZE: KEYS for each size.")
        sizes = {size: _experiment_keys(own or {}) for size, own in sizes.items()}
        keys = _experiment_keys(keys) | ({"sizes": sizes} if sizes else {})
    else:
        keys = as_declared(keys, types)
    return package, keys | {"defaults": defaults}


def _with_model_last(defaults: list[Any]) -> list[Any]:
    """Rewrites a recipe's choice of a model in the one form and place that Hydra accepts."""
    others: list[Any] = []
    models: list[Any] = []
    for entry in defaults:
        if isinstance(entry, dict) and entry and all(map(_MODEL_CHOICE.fullmatch, entry)):
            models += entry.values()
        else:
            others.append(entry)
    if len(set(map(str, models))) > 1:
        raise ConfigError(f"It chooses the models {format_list(map(str, models))}. Keep one.")
    return others + [{"override /model": model} for model in models[:1]]


def _implied_package(keys: dict[str, Any], group: str) -> str | None:
    """Infers the Hydra package of a file without a header.

    Its keys are top-level, unless it is in a section's folder, as `train/fast.yaml` is, and has
    keys of that section.
    """
    if not (section := entry_types(_ROOT, group)):
        return _GLOBAL
    is_top_level = all(name == "sizes" or entry_types(_ROOT, name) for name in keys)
    fits_section = all(entry_types(section, name) for name in keys)
    return _GLOBAL if group in keys or (is_top_level and not fits_section) else None


def _experiment_keys(written: Any) -> dict[str, Any]:
    keys: dict[str, Any] = as_declared(written, _ROOT)
    if not isinstance(keys, dict):
        raise ConfigError(f"Found {keys!r}, and expected keys.")
    for name in keys:
        if "." in name:
            section, _, rest = name.partition(".")
            raise ConfigError(f"In a file, {name} is written nested: {section}: {{{rest}: ...}}")
    if isinstance(train := keys.get("train"), dict):
        for target, other in (TARGETS, TARGETS[::-1]):
            if train.get(target) is not None:
                train.setdefault(other, None)
    return keys
