"""Locates a source's files: in a local folder, or still to be fetched or recorded."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from robomill.artifacts.memos import read_pin
from robomill.artifacts.registry import STEP_NAMES
from robomill.artifacts.remotes import naming_pin
from robomill.artifacts.results import Results
from robomill.artifacts.spec import digest
from robomill.config.base import parse, plain
from robomill.config.data import ROLLOUTS, DatasetConfig, SourceConfig, source_key
from robomill.config.export import ENVIRONMENT, POLICY, SEED, SUCCESS, TASK_NAME, TRIAL_MARK
from robomill.config.step_settings import DemoRecording, ShardFiles
from robomill.data.formats.lerobot.reader import LeRobotReader
from robomill.data.formats.registry import open_reader
from robomill.data.io.fingerprint import fingerprints
from robomill.data.io.folders import FolderKeys
from robomill.data.reader import Entry, Listing, Reader
from robomill.data.remote.dataset import RemoteDataset
from robomill.data.remote.downloads import FOLDER
from robomill.data.remote.hosts import Snapshot, is_remote, parse_address, take_snapshot
from robomill.data.shard import Shard
from robomill.envs import metaworld
from robomill.envs import pusht as demo
from robomill.envs.metaworld.address import PREFIX as METAWORLD
from robomill.envs.metaworld.address import parse_recording
from robomill.pipeline.plan import Plan, PlanBuilder
from robomill.pipeline.upstream_runs import UpstreamFinder
from robomill.steps import fetch as fetch_step
from robomill.steps import record as record_step
from robomill.steps import rollouts as rollouts_step
from robomill.utils.errors import ConfigError
from robomill.utils.files import unless_read_only, write_json

RESULTS_FOLDERS = ("experiments", "logs", "planner", "specs")
"""What a results folder holds besides a folder for each step."""


class SuppliedShards(NamedTuple):
    """Holds shards whose files are identified, and their fetches, by shard label."""

    shards: dict[str, Shard]
    fetch: dict[str, list[str]]
    """The id of each shard's fetch, if it has one."""


class SourceLocation(ABC):
    """Lists a source's episodes, and provides the files of its shards."""

    listing: Listing
    reader: type[Reader]
    root: str | None = None
    """The folder, if the files are there before any step has run."""
    notes: Sequence[str] = ()
    player: Plan | None = None
    """The experiment whose rollouts these are."""

    @abstractmethod
    def supply(self, shards: dict[str, Shard], link: str) -> SuppliedShards:
        """Identifies the files of the shards' entries. Steps for them are linked under `link`."""

    def download_size(self, entries: Sequence[Entry]) -> int:
        """Returns the bytes that `files_at_hand` downloads for these entries, at most."""
        return 0

    def files_at_hand(self, entries: Sequence[Entry]) -> AbstractContextManager[Path]:
        """Gives a root from which the planner can read these entries of its shards."""
        assert self.root
        return nullcontext(Path(self.root))


_opened: ContextVar[dict[str, SourceLocation] | None] = ContextVar("opened", default=None)


@contextmanager
def opening_folders_once() -> Iterator[None]:
    """Has all plans within the block share one listing and fingerprinting of each local source."""
    token = _opened.set({} if (outer := _opened.get()) is None else outer)
    try:
        yield
    finally:
        _opened.reset(token)


def open_origin(
    steps: PlanBuilder,
    results: Results,
    key: str,
    config: SourceConfig,
    finder: UpstreamFinder | None = None,
) -> SourceLocation:
    """Opens a local, remote or demo source, or with a `finder` another experiment's rollouts.

    `key` is the source's config key.
    """
    if config.source.startswith(ROLLOUTS):
        return _Rollouts(key, config, finder)
    if config.overrides:
        raise ConfigError(
            f"{key}.overrides is for a source {ROLLOUTS}EXPERIMENT, and not for {config.source}. "
            f"Set {key}.overrides=[]."
        )
    if config.source.startswith(METAWORLD):
        return _MetaWorld(steps, key, config.source)
    if config.source.startswith("demo://"):
        return _Demo(steps, key, config.source)
    if is_remote(config.source):
        return _Remote(steps, results, key, config)
    opened = {} if (shared := _opened.get()) is None else shared
    arguments = config.source, config.format, _folder_keys(config)
    if (asked := repr((results, arguments))) not in opened:
        opened[asked] = _Folder(results, open_reader(*arguments))
    return opened[asked]


def require_results_outside(results: Path, dataset: DatasetConfig) -> None:
    """Raises if the run would write into a source. It must be called before anything is written."""
    root = results.resolve()
    for name, config in dataset.sources.items():
        if "://" in config.source:
            continue
        key = f"{source_key(name)}.source"
        source = Path(config.source).expanduser().resolve()
        is_written = source.parent == root and source.name in (*STEP_NAMES, *RESULTS_FOLDERS)
        if root.is_relative_to(source) or is_written:
            raise ConfigError(
                f"results={results} would write into {key}={config.source}, and a dataset is never "
                "written to. Set results=DIR to a folder outside the dataset. Results that exist "
                "can be moved there, and stay valid."
            )


def _folder_keys(config: SourceConfig) -> FolderKeys:
    return FolderKeys(config.videos, config.caption_files, config.caption_column)


class _Folder(SourceLocation):
    def __init__(self, results: Results, reader: Reader) -> None:
        reader.memo_home = results.planner_folder
        self.listing, self.reader, self.root = reader.listing(), type(reader), str(reader.root)
        self._results = results
        self._path = reader.root
        self._fingerprints: dict[str, str | None] = {}

    def supply(self, shards: dict[str, Shard], link: str) -> SuppliedShards:
        files = {label: shard.files for label, shard in shards.items()}
        known = self._fingerprints
        if new := [name for name in chain(*files.values()) if name not in known]:
            known |= fingerprints(self._results, self._path, new)
        return SuppliedShards(
            {
                label: replace(shard, fingerprints={name: known[name] for name in files[label]})
                for label, shard in shards.items()
            },
            {label: [] for label in shards},
        )


class _Remote(SourceLocation):
    """Pins a Hub or S3 dataset on first use, so planning works offline and `main` cannot move."""

    def __init__(
        self, steps: PlanBuilder, results: Results, key: str, config: SourceConfig
    ) -> None:
        self._steps, address = steps, parse_address(config.source)
        self._pin = pin = results.pin(address)
        snapshot = read_pin(pin, Snapshot) if pin.exists() else take_snapshot(address)
        with naming_pin(str(pin)):
            self._dataset = RemoteDataset(
                snapshot,
                config.format,
                results.downloads,
                results.planner_file("listings"),
                _folder_keys(config),
            )
        if not pin.exists():  # only now, so that a half-uploaded dataset is looked at again
            with unless_read_only():
                write_json(pin, plain(snapshot))
        self.listing, self.reader = self._dataset.listing, self._dataset.reader
        commit = snapshot.location.revision
        is_kept = pin.is_relative_to(results.root)  # `robomill plan` pins nothing
        if is_kept and (not commit or commit != address.location.revision):
            state = f"at commit {commit[:12]}" if commit else "as it was first listed"
            self.notes = [f"{key}.source is pinned {state}. For a newer state, delete {pin}"]

    def download_size(self, entries: Sequence[Entry]) -> int:
        return sum(file.size for file in self._dataset.files_of(entries).values())

    @contextmanager
    def files_at_hand(self, entries: Sequence[Entry]) -> Iterator[Path]:
        with naming_pin(str(self._pin)), self._dataset.downloaded(entries) as root:
            yield root

    def supply(self, shards: dict[str, Shard], link: str) -> SuppliedShards:
        dataset, fetch = self._dataset, {}
        for label, shard in shards.items():
            entries = digest(plain(shard.entries))
            files = ShardFiles(entries=entries, files=dataset.files_of(shard.entries))
            settings = fetch_step.Settings(
                files=files,
                location=dataset.snapshot.location,
                metadata=dataset.metadata,
                pin=str(self._pin),
            )
            fetch[label] = self._steps.add(f"{link}/{label}", label, settings, {})
        root = f"{FOLDER}/{dataset.snapshot.root}"
        return SuppliedShards(
            {n: replace(shard, fetched_as=root) for n, shard in shards.items()}, fetch
        )


class _Demo(SourceLocation):
    """Provides the demo dataset, which is identified by the step that records it."""

    def __init__(self, steps: PlanBuilder, key: str, source: str) -> None:
        match = re.fullmatch(r"demo://pusht/([1-9]\d{0,5})", source)
        if not match:
            raise ConfigError(
                f"{key}.source={source}: for N demo episodes, write demo://pusht/N. For N of each "
                f"Meta-World task, write {METAWORLD}/N."
            )
        recording = DemoRecording(version=demo.VERSION, episodes=int(match[1]))
        self.reader = LeRobotReader
        self.listing = _future_listing(
            demo.FPS, [demo.CAMERA], [demo.STATE, demo.ACTION], recording.episodes
        )
        settings = fetch_step.Settings(files=recording)
        self._fetch = steps.add(f"fetch/{key}", f"pusht-{match[1]}", settings, {})

    def supply(self, shards: dict[str, Shard], link: str) -> SuppliedShards:
        return SuppliedShards(
            {label: replace(shard, entries=[]) for label, shard in shards.items()},
            dict.fromkeys(shards, self._fetch),
        )


class _MetaWorld(SourceLocation):
    """Provides Meta-World's demonstrations. Each shard is recorded by a job of its own."""

    def __init__(self, steps: PlanBuilder, key: str, source: str) -> None:
        recording = parse_recording(f"{key}.source", source)
        self._steps, self._framing = steps, recording.framing
        self._demonstrations = recording.demonstrations
        self._packages = record_step.installed_versions()
        self.reader = LeRobotReader
        listing = _future_listing(
            metaworld.FPS, [metaworld.CAMERA], list(metaworld.CHANNELS), len(self._demonstrations)
        )
        self.listing = replace(listing, channels=metaworld.CHANNELS)

    def supply(self, shards: dict[str, Shard], link: str) -> SuppliedShards:
        recordings = {}
        for label, shard in shards.items():
            settings = record_step.Settings(
                version=metaworld.VERSION,
                packages=self._packages,
                framing=self._framing,
                demonstrations=[self._demonstrations[episode] for episode in shard.episodes],
            )
            recordings[label] = self._steps.add(f"record/{label}", label, settings, {})
        return SuppliedShards(
            {label: replace(shard, entries=[]) for label, shard in shards.items()}, recordings
        )


class _Rollouts(SourceLocation):
    """Provides the episodes that another experiment's policy is to play."""

    def __init__(self, key: str, config: SourceConfig, finder: UpstreamFinder | None) -> None:
        if not finder:
            raise ConfigError(
                f"{config.source} serves only in an experiment. Name the folder that it was "
                f"recorded in, results/rollouts/ID/{rollouts_step.DATASET}."
            )
        self.player = plan = finder.rollouts(key, config)
        settings = parse(rollouts_step.Settings, plan.specs[plan.targets[0]].config)
        trials, self._rollouts = settings.trials, plan.targets
        assert trials and trials.fps
        columns = {trials.action: "action"} | ({trials.state: "state"} if trials.state else {})
        channels = {n: trials.names[role] for n, role in columns.items() if role in trials.names}
        width = settings.recorded_state_width
        if trials.state and width and len(channels.get(trials.state, [])) != width:
            channels[trials.state] = [""] * width
        self.reader = LeRobotReader
        self.listing = replace(
            _future_listing(trials.fps, trials.cameras, list(columns), settings.recorded_episodes),
            attributes=[ENVIRONMENT, POLICY, SEED, SUCCESS, TASK_NAME, TRIAL_MARK],
            channels=channels,
        )

    def supply(self, shards: dict[str, Shard], link: str) -> SuppliedShards:
        root = rollouts_step.DATASET
        return SuppliedShards(
            {label: replace(own, entries=[], fetched_as=root) for label, own in shards.items()},
            dict.fromkeys(shards, self._rollouts),
        )


def _future_listing(fps: float, cameras: list[str], columns: list[str], episodes: int) -> Listing:
    """Lists a LeRobot dataset that is yet to be recorded."""
    return Listing(
        format="lerobot_v3.0",
        fps=fps,
        cameras=cameras,
        video_cameras=[],
        columns=columns,
        entries={n: Entry(id=n, declared_length=None, parts={}) for n in range(episodes)},
        findings=[],
        attributes=[SUCCESS],
    )
