"""Composes an experiment from `config/` and the overrides, and checks it."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from robomill.config.base import parse
from robomill.config.cluster import SiteConfig
from robomill.config.experiment import Experiment
from robomill.config.init import PUBLISHED, RANDOM
from robomill.errors import ConfigError, suggest
from robomill.plan.overrides import BY_SOURCE, GROUPS, parse_overrides

DEFAULT_EXPERIMENT = "demo"
SIZES = get_args(get_type_hints(Experiment)["size"])
SITE_VARIABLE = "ROBOMILL_SITE"
SITE_FILE = Path("config/site.yaml")
_PACKAGE = Path(__file__).parents[1]
WORKFLOW = _PACKAGE / "_workflow" if (_PACKAGE / "_workflow").exists() else _PACKAGE.parents[1]
"""Holds the Snakefile and `config/`: part of the wheel, or the checkout."""
SNAKEFILE = str(WORKFLOW / "Snakefile")


@dataclass(frozen=True)
class Composed:
    name: str
    experiment: Experiment
    notes: list[str]
    is_trial: bool
    """Whether the recipe is run at another size than its own."""
    typed: frozenset[str]
    """The keys that overrides set."""

    def may_lapse(self, key: str) -> bool:
        """Whether `key` gives way, with a note, where the source lacks what it asks for.

        A recipe can thus be tried out on any dataset, while what the user typed always counts.
        """
        return self.is_trial and key not in self.typed

    @property
    def results(self) -> Path:
        return Path(self.experiment.results).expanduser()


def compose_experiment(words: Sequence[str]) -> Composed:
    overrides = parse_overrides(words)
    groups = {"experiment": DEFAULT_EXPERIMENT}
    groups |= {group: overrides.pop(group) for group in GROUPS if group in overrides}
    try:
        config, own_size = _load_at_size(groups, overrides.get("size"))
        config.site = OmegaConf.merge(_load_site(), config.get("site", {}))
        notes = _apply(config, overrides)
        data = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        key = error.full_key
        raise ConfigError(
            f"{key} has no value. Set it in the recipe, or pass {key}=VALUE."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(f"The experiment {groups['experiment']} is wrong: {error}") from None
    experiment, typed = parse(Experiment, data), frozenset(_keys(overrides))
    return Composed(groups["experiment"], experiment, notes, experiment.size != own_size, typed)


def recipe_names() -> list[str]:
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


def _load_at_size(groups: dict[str, str], size: object) -> tuple[DictConfig, str]:
    """A recipe is written for its own size, and there its values win over the size's preset.
    At any other size the preset wins, or `size=tiny` could not make every recipe tiny."""
    config = _load(groups, {})
    for name in sorted(set(map(str, config.sizes)) - set(SIZES)):
        raise ConfigError(f"sizes.{name} is no size. {suggest(name, SIZES)}")
    own_size = config.size
    size = size or own_size
    preset = config.sizes.get(str(size), {})
    if size == own_size:
        config = _load(groups, preset)
    else:
        config.merge_with(preset)
    del config["sizes"]
    return config, own_size


def _load(groups: dict[str, str], preset: Any) -> DictConfig:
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
    words = [f"{group}={choice}" for group, choice in groups.items()]
    if own.is_dir() and own != built_in:
        words.append(f"hydra.searchpath=[{json.dumps(f'file://{own}', ensure_ascii=False)}]")
    ConfigStore.instance().store("size_preset", preset)
    with initialize_config_dir(str(built_in), version_base="1.3"):
        config = compose("config", words)
    OmegaConf.set_struct(config, False)  # the dataclasses say which keys exist
    return config


def _load_site() -> Any:
    path = Path(os.environ.get(SITE_VARIABLE) or SITE_FILE)
    if path == SITE_FILE and not path.exists():
        return {}
    try:
        site = OmegaConf.load(path)
        parse(SiteConfig, OmegaConf.to_container(site))
    except (OSError, ValueError, ConfigError, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(f"The site settings in {path} are wrong: {error}") from None
    return site


def _apply(config: DictConfig, overrides: dict[str, Any]) -> list[str]:
    """Set the overrides, and unset what the recipe says only of the values that they replace."""
    notes = []
    own_source = OmegaConf.select(config, "dataset.source")
    is_own = _place(overrides.get("dataset.source", own_source)) == _place(own_source)
    if not is_own and config.pop("expect", None):
        notes.append("The recipe's `expect` keys are about its own dataset, and are not checked.")
    for target, other in [("train.steps", "train.epochs"), ("train.epochs", "train.steps")]:
        if overrides.get(target) is not None:
            OmegaConf.update(config, other, None)
    for key in BY_SOURCE:
        _ready_source(config, key, overrides.get(f"{key}.source"))
    for key, value in overrides.items():
        OmegaConf.update(config, key, value)
    return notes


def _ready_source(config: DictConfig, key: str, typed: str | None) -> None:
    """Spell the section out, less what it says of another source than the `typed` one."""
    section = OmegaConf.select(config, key)
    if not isinstance(section, DictConfig):
        OmegaConf.update(config, key, {"source": section}, merge=False)
    elif typed and section.get("source") not in (None, typed):
        for name in list(section) if typed in (RANDOM, PUBLISHED) else ["overrides", "revision"]:
            section.pop(name, None)


def _place(source: object) -> Path:
    return Path(str(source)).expanduser().resolve()
