"""Opens an experiment's sources, picks their cameras and columns, and cuts them into shards."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

from robomill.artifacts.results import Results
from robomill.config.compose import Composed
from robomill.config.data import (
    AUTO,
    IDS_PER_SOURCE,
    MAIN,
    ROLLOUTS,
    Columns,
    OtherSourceConfig,
    Reading,
    SourceConfig,
    source_key,
)
from robomill.config.export import TRIAL_MARK
from robomill.config.model import Needs
from robomill.config.samples import Streams
from robomill.data.camera_names import scene_cameras
from robomill.data.episode import CALIBRATION
from robomill.data.finding_codes import advised
from robomill.data.formats.lerobot.video_spans import DISPUTED, is_disputed, settled
from robomill.data.reader import Entry, Listing
from robomill.data.shard import Shard
from robomill.pipeline.alignment import (
    FootagePlan,
    Rate,
    is_timed_by_videos,
    paired_cameras,
    require_one_rate,
)
from robomill.pipeline.plan import PlanBuilder
from robomill.pipeline.source_files import SourceLocation, open_origin
from robomill.pipeline.upstream_runs import UpstreamFinder
from robomill.utils.errors import ConfigError, format_list, suggest


@dataclass(frozen=True)
class Source:
    """Holds what the planner knows about one source of the dataset."""

    key: str
    """The source's config key, such as `dataset` or `dataset.others.NAME`."""
    origin: SourceLocation
    rate: Rate
    streams: Streams
    views: list[int]
    """The model's view index for each of its cameras."""
    reading: Reading
    shards: dict[str, Shard]
    """The shards, by a label that names their range of episode ids."""
    fetch: dict[str, list[str]]
    """The id of each shard's fetch, if it has one."""
    first_id: int
    """The offset that is added to its episode ids."""
    notes: list[str]
    is_unmeasured: bool
    """Whether its frame rate is known only from videos that are not yet fetched."""

    @property
    def fps(self) -> float | None:
        """The frame rate after `row_step`, if it is known."""
        return self.rate.fps

    @property
    def listing(self) -> Listing:
        """The source's episodes, cameras and columns, as its reader lists them."""
        return self.origin.listing

    @property
    def holds_trials(self) -> bool:
        """Whether it is a recording of a policy's trials."""
        return TRIAL_MARK in self.listing.attributes


Resolver = Callable[[Listing, list[str]], tuple[SourceConfig, Needs]]
"""Given the first source's listing and the notes, returns its keys and what the model reads."""


def plan_sources(
    steps: PlanBuilder,
    results: Results,
    composed: Composed,
    resolve: Resolver | None = None,
    finder: UpstreamFinder | None = None,
) -> dict[str, Source]:
    """Opens and shards every source, and returns them by name, the main one first."""
    resolve = resolve or partial(_lapse_cameras, composed)
    dataset = composed.experiment.dataset
    sources: dict[str, Source] = {}
    for name, config in dataset.sources.items():
        origin = open_origin(steps, results, source_key(name), config, finder)
        sources[name] = _plan_source(origin, results, composed, name, config, sources, resolve)
    if dataset.others and any(max(s.listing.entries) >= IDS_PER_SOURCE for s in sources.values()):
        raise ConfigError(f"dataset.others needs all episode ids to be under {IDS_PER_SOURCE}.")
    return sources


def require_episodes(known: Collection[int], key: str, episodes: list[int]) -> None:
    """Raises a ConfigError if the key `key` names an episode that is not in `known`."""
    if unknown := [episode for episode in episodes if episode not in known]:
        raise ConfigError(
            f"{key} names episodes that the source does not have: {format_list(unknown)}. "
            f"Its {len(known)} ids run from {min(known)} to {max(known)}."
        )


def _plan_source(
    origin: SourceLocation,
    results: Results,
    composed: Composed,
    name: str,
    config: SourceConfig,
    earlier: dict[str, Source],
    resolve: Resolver,
) -> Source:
    main, needs = earlier.get(MAIN), composed.experiment.model.needs
    key, listing = source_key(name), origin.listing
    if TRIAL_MARK in listing.attributes:
        _check_trials(key, name, config)
    notes = [*origin.notes, *(advised(finding).message for finding in listing.findings)]
    try:
        if main:
            needs = replace(needs, cameras=len(main.streams.cameras))
            config = named_alike(_with_cameras(key, config, listing, main), listing, main.streams)
            if needs.masks and not (needs.control or needs.rays):
                needs = replace(needs, cameras=_cameras_at_hand(key, config, listing, main))
        else:
            config, needs = resolve(listing, notes)
        streams = find_streams(key, config, listing, needs)
    except ConfigError as error:  # the notes may say why something is not there
        raise ConfigError("\n".join([str(error), *notes])) from None
    if config.cameras is None and len(listing.cameras) > len(streams.all_cameras) > 0:
        notes.append(
            f"Using {format_list(streams.cameras)} of {len(listing.cameras)} cameras; "
            f"{key}.cameras=[NAME] picks another."
        )
    episodes = _select(key, listing, config)
    views = _views(streams.cameras, (main.streams if main else streams).cameras)
    if main:
        streams = _matched(key, streams, main)
        notes += _pairing(key, streams, views, main)
    reading = find_reading(key, config, listing, streams)
    empty = Shard(
        root=origin.root,
        reader=origin.reader.name,
        reader_version=origin.reader.version,
        streams=streams,
        reading=reading,
        dataset=name,
        first_id=len(earlier) * IDS_PER_SOURCE,
        staged_as=(main.streams if main else streams).staged_columns,
        episodes=[],
    )
    used = [*streams.all_cameras, *streams.staged_columns, *chain(*reading.joined.values())]
    entries = [listing.entries[e].limited_to(used) for e in episodes]
    dataset = composed.experiment.dataset
    shards = _shards(_in_order(key, config, entries), empty, dataset.shard_size)
    footage = FootagePlan(results, composed.experiment, origin, list(shards.values()))
    rate = Rate(key, footage.rate(key, config), config.row_step, is_timed_by_videos(origin))
    if main and not dataset.mixed_rates:
        require_one_rate(rate, main.rate)
    shards = {
        n: replace(own, reading=footage.reading(own, config.fps)) for n, own in shards.items()
    }
    shards, fetch = origin.supply(shards, "fetch")
    is_unmeasured = rate.is_video_folder and not (origin.root or rate.fps or dataset.mixed_rates)
    return Source(
        key,
        origin,
        rate,
        streams,
        views,
        reading,
        shards,
        fetch,
        empty.first_id,
        notes,
        is_unmeasured,
    )


def _check_trials(key: str, name: str, config: SourceConfig) -> None:
    """Raises if a recording of a policy's trials would be read otherwise than the policy saw it."""
    for correction, neutral in {"flip": "none", "action_offset": 0}.items():
        if (value := getattr(config, correction)) not in (None, neutral):
            raise ConfigError(
                f"{key}.{correction}={value}: trials are recorded as their policy saw them, and "
                f"need no correction. Set {key}.{correction}=null."
            )
    has_default = config.source.startswith(ROLLOUTS)
    if isinstance(config, OtherSourceConfig) and not (config.normalizer or has_default):
        raise ConfigError(
            f"{key}.source={config.source} holds a policy's trials. If they are of the first "
            f"source's robot, set {key}.normalizer={MAIN}, so that a normalized action means the "
            f"same in both. If not, set {key}.normalizer={name}."
        )


def _with_cameras(key: str, config: SourceConfig, listing: Listing, main: Source) -> SourceConfig:
    """Returns another source's config, with its cameras paired by name unless they are set."""
    offered, views = offered_cameras(key, config, listing), main.streams.cameras
    named = set(views) & set(listing.cameras) - set(config.control_cameras or [])
    offered = [*offered, *sorted(named - set(offered))]  # such as a mask that the first one names
    if config.cameras is not None or len(offered) < len(views):  # too few are refused later
        return config
    unused = [name for name in main.listing.cameras if name not in views]
    return replace(config, cameras=paired_cameras(key, offered, views, unused))


def _cameras_at_hand(key: str, config: SourceConfig, listing: Listing, main: Source) -> int:
    """Returns how many views a further source fills, for a model that is told which are real."""
    offered, wanted = offered_cameras(key, config, listing), main.streams.cameras
    if len(offered) < len(wanted) and config.cameras is None and not set(offered) <= set(wanted):
        raise ConfigError(
            f"{key}.source has only {format_list(offered)} for the views {format_list(wanted)}. "
            f"Name its cameras as {key}.cameras: each takes the view of its own name, or else the "
            "first that is free."
        )
    return min(len(offered), len(wanted))


def _views(cameras: list[str], wanted: list[str]) -> list[int]:
    """Returns each camera's view. Too few cameras go by name, and then into the free views."""
    if len(cameras) == len(wanted):
        return list(range(len(wanted)))
    free = (view for view, name in enumerate(wanted) if name not in cameras)
    return [wanted.index(name) if name in wanted else next(free) for name in cameras]


def _in_order(key: str, config: SourceConfig, entries: list[Entry]) -> list[Entry]:
    """Settles where episodes lie in a shared video, if their times and their ids disagree."""
    if not (disputed := [entry.id for entry in entries if is_disputed(entry)]):
        return entries
    if not config.video_order:
        raise ConfigError(
            f"{key}.source, episodes {format_list(disputed)}: {DISPUTED.format(key=key)}."
        )
    return [settled(entry, config.video_order) for entry in entries]


def _lapse_cameras(
    composed: Composed, listing: Listing, notes: list[str]
) -> tuple[SourceConfig, Needs]:
    """Returns the first source's config and the model's needs, less the cameras a trial lacks."""
    config, needs = composed.experiment.dataset, composed.experiment.model.needs
    known = listing.cameras + listing.depths
    missing = [name for name in config.cameras or [] if name not in known]
    if missing and composed.may_lapse("dataset.cameras"):
        notes.append(
            f"The source has no {format_list(missing)}, so this trial takes its first cameras."
        )
        config = replace(config, cameras=None)
    offered = offered_cameras("dataset", config, listing)
    if 0 < len(offered) < needs.cameras and composed.may_lapse("model.views"):
        notes.append(f"This trial has {len(offered)} of model.views={needs.cameras} cameras.")
        needs = replace(needs, cameras=len(offered))
    return config, needs


def _matched(key: str, streams: Streams, main: Source) -> Streams:
    """Returns another source's streams, checked to have the same roles as the first one's."""
    for role in ("action", "state"):
        if getattr(main.streams, role) and not getattr(streams, role):
            raise ConfigError(
                f"dataset.source has a column for the {role}, and {key}.source has none. "
                f"Name it as {key}.{role}, or set dataset.{role}=null."
            )
    streams = replace(
        streams,
        action=main.streams.action and streams.action,
        state=main.streams.state and streams.state,
    )
    if len(streams.columns) != len(main.streams.columns):
        raise ConfigError(f"{key}: action and state must be one column in all sources, or in none.")
    return streams


def _pairing(key: str, streams: Streams, views: list[int], main: Source) -> list[str]:
    """Returns a note on how another source's cameras pair with the first's, if names differ."""
    if streams.cameras == main.streams.cameras:
        return []
    own = dict(zip(views, streams.cameras, strict=True))
    pairs = ((own.get(view, "no camera"), name) for view, name in enumerate(main.streams.cameras))
    return [
        f"{key} gives {format_list((f'{name} for {first}' for name, first in pairs), 24)}; "
        f"{key}.cameras sets the pairing."
    ]


def _select(key: str, listing: Listing, config: SourceConfig) -> list[int]:
    chosen = list(listing.entries) if config.episodes is None else config.episodes
    if isinstance(chosen, str):
        if not re.fullmatch(r"\d+:\d+", chosen):
            raise ConfigError(f"{key}.episodes={chosen!r}: give ids as [0,3] or a range as 0:50.")
        start, stop = map(int, chosen.split(":"))
        if stop > max(listing.entries) + 1:
            require_episodes(listing.entries, f"{key}.episodes", [stop - 1])
        chosen = [episode for episode in listing.entries if start <= episode < stop]
    require_episodes(listing.entries, f"{key}.episodes", chosen)
    if not chosen:
        raise ConfigError(f"{key}.episodes={config.episodes} selects no episode.")
    return chosen


def _shards(entries: list[Entry], empty: Shard, size: int) -> dict[str, Shard]:
    prefix = "" if empty.dataset == MAIN else f"{empty.dataset}-"
    shards = {}
    for _, group in groupby(entries, key=lambda entry: entry.id // size):
        members = list(group)
        shards[f"{prefix}{members[0].id:06d}-{members[-1].id:06d}"] = replace(
            empty, episodes=[entry.id for entry in members], entries=members
        )
    return shards


def offered_cameras(key: str, config: SourceConfig, listing: Listing) -> list[str]:
    """Returns the cameras that can be views, in order. `key` is the source's config key."""
    if config.cameras is None:
        controls = config.control_cameras or []
        return [name for name in scene_cameras(listing.cameras) if name not in controls]
    _require_cameras(f"{key}.cameras", config.cameras, listing)
    return config.cameras


def named_alike(config: SourceConfig, listing: Listing, first: Streams) -> SourceConfig:
    """Defaults another source's columns to the first source's names, where it has those too."""
    if config.action == AUTO and first.action in listing.columns:
        config = replace(config, action=first.action)
    if config.state == AUTO and first.state in listing.columns:
        config = replace(config, state=first.state)
    return config


def find_streams(key: str, config: SourceConfig, listing: Listing, needs: Needs) -> Streams:
    """Picks the source's cameras and columns that the model needs, or raises a ConfigError."""
    offered = offered_cameras(key, config, listing)
    if config.cameras is None and listing.unread_cameras and needs.cameras:
        raise ConfigError(
            f"{key}.source has cameras that cannot be read: {format_list(listing.unread_cameras)}. "
            f"To train without them, set {key}.cameras to some of: {format_list(offered, 24)}."
        )
    if len(offered) < needs.cameras or len(config.cameras or []) > needs.cameras:
        found = f"{key}.source has" if config.cameras is None else f"{key}.cameras names"
        others = [name for name in listing.cameras + listing.depths if name not in offered]
        hint = f" These are views only if {key}.cameras names them: {format_list(others, 24)}."
        raise ConfigError(
            f"The model takes {needs.cameras} camera(s), but {found} {len(offered)}: "
            f"{format_list(offered, 24)}. model.views sets how many it takes."
            + (hint if others and config.cameras is None else "")
        )
    base_moves = any(finding.code == "base_action" for finding in listing.findings)
    if base_moves and needs.actions and config.action == AUTO:
        raise ConfigError(
            f"The robot's base moves in {key}.source, and `action` holds only the arms. Set "
            f"{key}.action=[action,base_action] to learn both, or {key}.action=action for the arms."
        )
    cameras = offered[: needs.cameras]
    return Streams(
        cameras=cameras,
        action=_column(key, listing, "action", config.action, required=needs.actions),
        state=_column(key, listing, "state", config.state, required=needs.state),
        control_cameras=_control_cameras(key, config.control_cameras or [], listing, needs),
        calibrations=_calibrations(key, cameras, listing) if needs.rays else [],
    )


def find_reading(key: str, config: SourceConfig, listing: Listing, streams: Streams) -> Reading:
    """Resolves how the source is read, from its keys and its format's defaults."""
    named = {"action": config.action, "state": config.state}
    joined = {role: parts for role, parts in named.items() if isinstance(parts, list)}
    if joined and streams.action == streams.state:
        raise ConfigError(
            f"{key}: the joined {streams.action} hides the source's column of that name. "
            f"Write both {key}.action and {key}.state as lists."
        )
    offset = listing.action_offset if config.action_offset is None else config.action_offset
    if offset and streams.action and streams.action == streams.state:
        raise ConfigError(
            f"{key}: action_offset={offset} would move the state too, since {streams.state} is "
            f"both. Write {key}.action=[{streams.action}], which makes a column of its own."
        )
    if config.decoder != "av" and not set(streams.all_cameras) & set(listing.video_cameras):
        raise ConfigError(f"{key}.decoder={config.decoder} acts only on cameras in video files.")
    return Reading(
        flip=config.flip or listing.flip,
        action_offset=offset,
        shifted=[streams.action] if offset and streams.action else [],
        row_step=config.row_step,
        decoder=config.decoder,
        joined=joined,
    )


def _require_cameras(key: str, names: list[str], listing: Listing) -> None:
    for name in names:
        if name not in (known := listing.cameras + listing.depths):
            raise ConfigError(f"{key}: the source has no {name}. {suggest(name, known)}")


def _control_cameras(key: str, named: list[str], listing: Listing, needs: Needs) -> list[str]:
    key = f"{key}.control_cameras"
    if needs.control != "cameras":
        if named:
            raise ConfigError(f"{key} acts only with a model that takes its control from cameras.")
        return []
    if len(named) != needs.cameras:
        raise ConfigError(
            f"{key} names {len(named)}, but the model takes one for each of its {needs.cameras} "
            f"view(s). Choose from: {format_list(listing.cameras + listing.depths, 24)}."
        )
    _require_cameras(key, named, listing)
    return named


def _calibrations(key: str, cameras: list[str], listing: Listing) -> list[str]:
    columns = [CALIBRATION.format(camera=camera) for camera in cameras]
    if missing := [name for name in columns if name not in listing.columns]:
        raise ConfigError(
            f"The model's rays and pose_est need calibrated cameras, but {key}.source has no "
            f"{format_list(missing)}. Name calibrated ones as {key}.cameras, or turn both off."
        )
    return columns


def _column(key: str, listing: Listing, role: str, named: Columns, *, required: bool) -> str | None:
    """Resolves the action or state column. A concatenation is named after its role."""
    if named == AUTO:
        named = listing.usual_column(role)
    if named is None and required:
        raise ConfigError(
            f"The model takes {role}s, but no column is known to hold them. "
            f"Set {key}.{role} to one of: {format_list(listing.columns, 24)}."
            + (" Built-in models do without: set model.proprio=false." if role == "state" else "")
        )
    for name in [named] if isinstance(named, str) else named or []:
        if name not in listing.columns:
            raise ConfigError(
                f"{key}.{role}={name}: the source has no such column. "
                f"{suggest(name, listing.columns)}"
            )
    return role if isinstance(named, list) else named
