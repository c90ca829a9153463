"""Finds a trained model's cameras, channels and frame rate in another dataset, or refuses it."""

import re
import shlex
from dataclasses import replace

from robomill.config.compose import Composed
from robomill.config.data import AUTO, Columns, SourceConfig
from robomill.config.export import Recordings
from robomill.config.model import Blueprint, Needs
from robomill.config.samples import SampleConfig
from robomill.data.channels import column_channels, find_order
from robomill.data.io.frame_rates import Timing
from robomill.data.reader import USUAL_COLUMNS, Listing
from robomill.inference.model_lookup import StoredModel
from robomill.pipeline.alignment import paired_cameras
from robomill.pipeline.channels import is_in_order, source_names
from robomill.pipeline.source import Source
from robomill.utils.errors import ConfigError, format_list


def read_columns(samples: SampleConfig) -> dict[str, str]:
    """Returns the columns that a model reads, by role."""
    actions, state = samples.actions, samples.state
    columns = {
        "action": actions and actions.column,
        "state": state.column if state else actions and actions.state,
    }
    return {role: column for role, column in columns.items() if column}


def channel_count(blueprint: Blueprint, role: str) -> int | None:
    """Returns how many channels a column had in training, or None if nothing says so."""
    actions = blueprint.samples.actions
    if role == "action" and actions and actions.layout:
        return actions.layout.channels
    stats = blueprint.action_stats if role == "action" else blueprint.state_stats
    if role == "state" and not stats and actions and actions.anchors is None and not actions.layout:
        stats = blueprint.action_stats  # the action is relative to it, channel by channel
    return len(stats.mean) if stats else None


class DatasetMatcher:
    """Matches the dataset with `like`, one of the sources that the model was trained on."""

    def __init__(self, composed: Composed, model: StoredModel, like: str) -> None:
        self._composed = composed
        self._config: SourceConfig = composed.experiment.dataset
        self._blueprint = model.blueprint.of(like)
        self._samples = samples = self._blueprint.samples
        self._cameras = [samples.clip.cameras[view] for view in samples.clip.views_of(like)]
        self._recorded = model.settings.recordings.get(like, Recordings())
        self._fps = model.settings.fps.get(like)

    def resolve(self, listing: Listing, notes: list[str]) -> tuple[SourceConfig, Needs]:
        """Returns the dataset's keys, with training's values for those that are not typed."""
        config, recorded, control = self._config, self._recorded, self._samples.control
        is_alike = _family(recorded.format) == _family(listing.format)
        controls = (control and control.cameras) or []
        config = replace(
            config,
            cameras=self._paired("cameras", self._cameras, listing, notes),
            control_cameras=self._paired("control_cameras", controls, listing, notes),
            action=self._column("action", listing),
            state=self._column("state", listing),
        )
        for key, neutral in {"flip": "none", "action_offset": 0}.items():
            trained = getattr(recorded, key)
            if getattr(config, key) is not None or trained in (None, getattr(listing, key)):
                continue
            if is_alike:
                config = replace(config, **{key: trained})
                notes.append(f"Using dataset.{key}={trained}, as the model's training did.")
            elif trained != neutral:
                raise ConfigError(
                    f"The model was trained on {recorded.format} data with dataset.{key}="
                    f"{trained}, and this dataset is {listing.format}. Set dataset.{key}={trained} "
                    f"if it is stored in the same way, or else {getattr(listing, key)}."
                )
        matters = {"flip": self._cameras, "action_offset": self._samples.actions}
        notes += [
            f"The model does not record its training's dataset.{key}, so this dataset's default, "
            f"{getattr(listing, key)}, is used. If training set that key, set it here too."
            for key, is_read in matters.items()
            if is_read and getattr(recorded, key) is None and getattr(config, key) is None
        ]
        if is_alike:
            config = self._with_trained_rate(config, listing, notes)
        return config, replace(self._blueprint.model.needs, cameras=len(self._cameras))

    def require_rate(self, source: Source) -> None:
        """Raises unless the dataset has the model's frame rate, where that is known."""
        wanted, rate = self._fps, source.rate
        if not wanted or self._composed.experiment.dataset.mixed_rates:
            return
        if rate.fps and Timing(rate.fps).runs_at(wanted):
            return
        step = max(round((rate.stored or 0) / wanted), 1)
        if rate.is_video_folder:
            fix = f"Set dataset.fps={wanted * rate.row_step:g} to resample its videos."
        elif not rate.stored:
            fix = "State its rate as dataset.fps."
        elif Timing(rate.stored / step).runs_at(wanted):
            fix = f"Set dataset.row_step={step} to read it at that rate."
        else:
            fix = "No dataset.row_step brings it to that rate."
        raise ConfigError(
            f"The model was trained at {wanted:g} fps, and dataset.source has "
            f"{f'{rate.fps:g} fps' if rate.fps else 'no known rate'}. {fix} With "
            "dataset.mixed_rates=true it is scored as it is, at another speed than in training."
        )

    def orders(self, source: Source) -> dict[str, list[int]]:
        """Returns, by role, the dataset's channel for each of the model's, where those differ."""
        ours, orders = source_names(self._config, source), {}
        for role in read_columns(self._samples):
            column = getattr(source.streams, role)
            stated = column_channels(
                source.listing.channels, column, source.reading.joined.get(column)
            )
            own, trained = ours.get(role, []), self._names(role)
            found, wanted = len(own or stated), channel_count(self._blueprint, role) or len(trained)
            if found and wanted and found != wanted:
                raise ConfigError(
                    f"The model's {role} has {wanted} channels{_in_brackets(trained)}, and the "
                    f"dataset's {column} has {found}{_in_brackets(own)}. Set dataset.{role} to the "
                    f"column that has them, or to a list of columns to join, from: "
                    f"{format_list(source.listing.columns, 24)}."
                )
            if not (own and trained):
                continue
            if order := find_order(trained, own):
                orders[role] = order
            elif not is_in_order(own, trained):
                raise ConfigError(
                    f"The model's {role} has the channels {format_list(trained, 24)}, and the "
                    f"dataset's {column} has {format_list(own, 24)}. Name another column as "
                    f"dataset.{role}, or give the model's name for each of these channels as "
                    f"dataset.{role}_names=[...]."
                )
        return orders

    def _names(self, role: str) -> list[str]:
        recorded = self._recorded.actions if role == "action" else self._recorded.state
        return self._samples.names.get(role) or (recorded.names if recorded else [])

    def _paired(
        self, key: str, trained: list[str], listing: Listing, notes: list[str]
    ) -> list[str] | None:
        """Returns the dataset's camera for each of the model's. Only names decide."""
        offered, typed = listing.cameras + listing.depths, getattr(self._config, key)
        if not trained or (typed is not None and len(typed) == len(trained)):
            return typed
        if typed is None:
            try:
                # With all of them as `unused`, a lone camera of another name is not taken.
                paired = paired_cameras("dataset", offered, trained, unused=offered)
            except ConfigError:
                paired = []
            if paired and paired != trained:
                pairs = (f"{own} for {name}" for own, name in zip(paired, trained, strict=True))
                notes.append(f"Using {format_list(pairs, 24)}; dataset.{key} sets the pairing.")
            if paired:
                return paired
        names = offered if len(offered) == len(trained) else ["NAME"] * len(trained)
        override = shlex.quote(f"dataset.{key}=[{','.join(names)}]")
        if len(offered) < len(trained):
            fix = "That is too few: score it on a dataset that has each of its views."
        elif len(offered) == len(trained):
            fix = f"If they show the same views, in that order, add {override}."
        else:
            fix = f"Name one for each, in that order, as {override}."
        raise ConfigError(
            f"The model was trained on the {key.replace('_', ' ')} {format_list(trained, 24)}, and "
            f"dataset.source has {format_list(offered, 24)}. {fix}"
        )

    def _column(self, role: str, listing: Listing) -> Columns:
        typed, trained = getattr(self._config, role), read_columns(self._samples).get(role)
        if not trained or typed not in (AUTO, None):
            return typed
        parts = self._samples.joined.get(trained)
        if typed == AUTO and set(parts or [trained]) <= set(listing.columns):
            return parts or trained
        is_usual = typed == AUTO and not parts and trained in USUAL_COLUMNS[role]
        if is_usual and (usual := listing.usual_column(role)):
            return usual
        raise ConfigError(
            f"The model's {role} is the column {' + '.join(parts or [trained])}, and the dataset "
            f"has {format_list(listing.columns, 24)}. Name the one that holds the same values, or "
            f"a list of columns to join, as dataset.{role}."
        )

    def _with_trained_rate(
        self, config: SourceConfig, listing: Listing, notes: list[str]
    ) -> SourceConfig:
        """Takes over training's `row_step`, and its `fps` for a format that stores no rate."""
        step, fps, stored = self._recorded.row_step or 1, self._fps, config.fps or listing.fps
        is_typed = "dataset.row_step" in self._composed.typed
        if step > 1 and not is_typed and not (fps and stored and Timing(stored).runs_at(fps)):
            config = replace(config, row_step=step)
            notes.append(f"Using dataset.row_step={step}, as the model's training did.")
        if fps and not (stored or listing.rates or listing.video_cameras):
            config = replace(config, fps=fps * step)
            notes.append(
                "The dataset stores no frame rate, so it is taken to have training's "
                f"{fps * step:g} fps. If it has another, set dataset.fps."
            )
        return config


def _family(format_name: str | None) -> str | None:
    """Returns a format's name without its version."""
    return format_name and re.sub(r"_v[\d.]+$", "", format_name)


def _in_brackets(names: list[str]) -> str:
    return f" ({format_list(names, 24)})" if names else ""
