"""Chooses the values that follow from the dataset, as the `from_data` keys ask.

Each rule proposes values for ordinary keys, and sees those of the rules before it. A key that the
user has set is left alone. The rest of the planner gets a config that could have been typed, and
typing it gives the same ids.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from robomill.artifacts.results import Results
from robomill.config.base import spelled
from robomill.config.compose import Composed
from robomill.config.data import AUTO, MAIN, SourceConfig
from robomill.config.experiment import Experiment
from robomill.config.filter import USUAL_VAL_FRACTION
from robomill.config.from_data import FromDataConfig
from robomill.pipeline.channels import source_names
from robomill.pipeline.plan import PlanBuilder
from robomill.pipeline.source import Source, offered_cameras, plan_sources
from robomill.pipeline.source_files import open_origin, require_results_outside
from robomill.pipeline.survey import Survey, survey
from robomill.pipeline.upstream_runs import Planner, UpstreamFinder

Values = dict[str, Any]
"""Values by dotted key."""
FEWEST_ACTIONS, MOST_ACTIONS = 4, 100
CHECKPOINTS = 10
WARMUP_SHARE, LONGEST_WARMUP = 0.05, 1000
LOGGED_LINES = 100


def with_data_values(composed: Composed, planner: Planner | None = None) -> Composed:
    """Returns the experiment with the values that follow from its dataset, and a note on them.

    `planner` plans the experiments of `rollouts://` sources.
    """
    if composed.experiment.from_data == FromDataConfig():
        return composed
    require_results_outside(composed.results, composed.experiment.dataset)
    chosen: Values = {}

    def adopt(values: Values) -> None:
        nonlocal composed
        if values := {key: own for key, own in values.items() if not composed.is_users(key)}:
            composed = composed.with_values(values)
            chosen.update(values)

    finder = UpstreamFinder(composed, PlanBuilder(), planner) if planner else None
    adopt(_inputs(composed, finder))  # it decides which cameras and columns are surveyed
    data = _Dataset(composed, finder)
    for rule in _RULES:
        adopt(rule(composed, data))
    words = [f"{key}={spelled(value)}" for key, value in chosen.items()]
    notes = [f"Chosen from the dataset: {' '.join(words)}"] if words else []
    return replace(composed, notes=composed.notes + notes)


class _Dataset:
    """Holds the facts about the sources that the rules ask for. Each is read on first use."""

    def __init__(self, composed: Composed, finder: UpstreamFinder | None) -> None:
        self._composed, self._results, self._finder = composed, Results(composed.results), finder

    @cached_property
    def sources(self) -> dict[str, Source]:
        return plan_sources(PlanBuilder(), self._results, self._composed, finder=self._finder)

    @cached_property
    def surveys(self) -> dict[str, Survey]:
        configs = self._composed.experiment.dataset.sources
        return {name: self._survey(configs[name], own) for name, own in self.sources.items()}

    def _survey(self, config: SourceConfig, source: Source) -> Survey:
        """Rollouts are yet to be played, so their policy's own data stands in for them."""
        if player := source.origin.player:
            return self._survey(player.config.dataset, player.sources[MAIN])
        return survey(self._results, source, source_names(config, source))

    @cached_property
    def rows(self) -> float:
        """The rows of all sources. An episode that declares no length counts as a usual one."""
        unplayed = sum(
            self.surveys[name].mean_rows * len(shard.episodes)
            for name, source in self.sources.items()
            if source.origin.player
            for shard in source.shards.values()
        )
        return unplayed + sum(
            len(shard.reading.rows(entry.declared_length))
            if entry.declared_length
            else self.surveys[name].mean_rows
            for name, source in self.sources.items()
            for shard in source.shards.values()
            for entry in shard.entries
        )


def _of_model(config: Experiment, **values: object) -> Values:
    """Returns those of the values for which the model has a key."""
    return {f"model.{name}": own for name, own in values.items() if hasattr(config.model, name)}


def _inputs(composed: Composed, finder: UpstreamFinder | None) -> Values:
    config = composed.experiment
    if not config.from_data.inputs:
        return {}
    dataset, results = config.dataset, Results(composed.results)
    listing = open_origin(PlanBuilder(), results, "dataset", dataset, finder).listing
    has_state = bool(listing.usual_column("state") if dataset.state == AUTO else dataset.state)
    values = _of_model(config, proprio=has_state)
    if dataset.cameras is not None:  # they have set the views already
        return values
    views = len(offered_cameras("dataset", dataset, listing))
    # If none of its cameras can be read, the planner is to say so.
    return _of_model(config, views=max(views, len(listing.unread_cameras[:1]))) | values


def _text(composed: Composed, data: _Dataset) -> Values:
    config = composed.experiment
    if not config.from_data.text:
        return {}
    texts = {text for own in data.surveys.values() for text in own.texts}
    return _of_model(config, text=len(texts) > 1 or config.captions.describe != "none")


def _actions(composed: Composed, data: _Dataset) -> Values:
    """The first source speaks for trials that share its statistics, but for no other mixture.

    Nor does it speak for a layout's common format.
    """
    config, dataset = composed.experiment, composed.experiment.dataset
    is_absolute = composed.is_users("actions.mode") and config.actions.mode == "absolute"
    if not config.from_data.actions or dataset.layout:
        return {}
    if any(
        dataset.normalizers[n] != MAIN or not data.sources[n].holds_trials for n in dataset.others
    ):
        return {}
    if not (found := data.surveys[MAIN]).anchors:
        return {"actions.mode": "absolute"}
    paired = {} if is_absolute else {"actions.mode": "relative", "actions.anchors": found.anchors}
    return paired | {"normalizer.least_range": found.least_range}


def _frames(composed: Composed, data: _Dataset) -> Values:
    config = composed.experiment
    side, frames = config.from_data.frame_side, config.frames
    if not (side and config.model.needs.cameras and (sizes := data.surveys[MAIN].frame_sizes)):
        return {}
    # All cameras share one size. This aspect ratio distorts the widest and the tallest alike.
    aspects = [width / height for height, width in sizes]
    aspect, largest = math.sqrt(min(aspects) * max(aspects)), max(map(math.prod, sizes))
    multiple = 1 if largest <= side**2 else 16 if side >= 128 else 8

    def rounded(pixels: float) -> int:
        return max(round(pixels / multiple), 1) * multiple

    height = rounded(math.sqrt(min(largest, side**2) / aspect))
    if composed.is_users("frames.height"):
        height = frames.height
    elif composed.is_users("frames.width"):
        height = rounded(frames.width / aspect)
    return {"frames.height": height, "frames.width": rounded(height * aspect)}


def _augmentation(composed: Composed, data: _Dataset) -> Values:
    config = composed.experiment
    augment, side, frames = config.train.augment, config.from_data.frame_side, config.frames
    if not config.model.needs.cameras:
        is_dropped = config.from_data.inputs and augment
        return {"train.augment.shift": 0, "train.augment.random": None} if is_dropped else {}
    if not side:
        return {}
    shift = round(augment.shift * min(math.sqrt(frames.height * frames.width) / side, 1))
    return {"train.augment.shift": shift} if shift != augment.shift else {}


def _chunk(composed: Composed, data: _Dataset) -> Values:
    seconds = composed.experiment.from_data.chunk_seconds
    if not (seconds and (fps := data.sources[MAIN].fps)):
        return {}
    return {"window.chunk": min(max(round(seconds * fps), FEWEST_ACTIONS), MOST_ACTIONS)}


def training_share(config: Experiment) -> float:
    """Estimates the share of the episodes that is not held out."""
    held_out = config.split.val_fraction
    return 1 - (USUAL_VAL_FRACTION if held_out is None else held_out)


def steps_per_epoch(config: Experiment, sources: dict[str, Source], rows: float) -> float:
    """Estimates an epoch's steps. The exact number is known only once the filter has run."""
    episodes = sum(len(s.episodes) for own in sources.values() for s in own.shards.values())
    items = episodes if config.train.unit == "episodes" else rows / config.window.stride
    return training_share(config) * items / config.train.batch_size


def _steps_per_epoch(config: Experiment, data: _Dataset) -> float:
    return steps_per_epoch(config, data.sources, data.rows)


def _steps(composed: Composed, data: _Dataset) -> Values:
    config = composed.experiment
    asked = config.from_data
    if not asked.epochs or config.train.epochs:
        return {}
    steps = int(float(f"{asked.epochs * _steps_per_epoch(config, data):.2g}"))
    return {"train.steps": max(min(steps, asked.max_steps or steps), asked.min_steps)}


def _schedule(composed: Composed, data: _Dataset) -> Values:
    config = composed.experiment
    train, schedule = config.train, config.train.schedule
    steps = train.epochs and train.epochs * math.ceil(_steps_per_epoch(config, data))
    if not (config.from_data.schedule and (steps := steps or train.steps)):
        return {}
    length = (composed.is_users("train.schedule.length") and schedule.length) or steps
    interval = math.ceil(steps / CHECKPOINTS)
    values = {"train.schedule.length": length} if schedule.kind != "constant" else {}
    values["train.schedule.warmup"] = min(int(WARMUP_SHARE * length), LONGEST_WARMUP)
    if train.checkpoint_unit == "steps":
        values["train.checkpoint_every"] = interval
    values["validation.every"] = interval
    return values | {"train.log_every": math.ceil(steps / LOGGED_LINES)}


_RULES: list[Callable[[Composed, _Dataset], Values]] = [
    _text,
    _actions,
    _frames,
    _augmentation,
    _chunk,
    _steps,
    _schedule,
]
