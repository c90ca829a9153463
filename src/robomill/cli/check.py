"""`robomill check`: audits any dataset without a config, and prints what it found."""

import json
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from robomill.cli.terminal import as_text
from robomill.config.data import MAIN
from robomill.config.samples import Streams
from robomill.data.channels import column_channels
from robomill.data.curation.audit import audit_all
from robomill.data.curation.drop_limit import excessive_losses
from robomill.data.curation.expectations import video_timings
from robomill.data.curation.filter import default_losses
from robomill.data.curation.outliers import all_findings
from robomill.data.episode import Finding
from robomill.data.finding_codes import advised
from robomill.data.formats.video_folder.reader import VideoFolderReader
from robomill.data.io.folders import NO_KEYS, FolderKeys
from robomill.data.io.frame_rates import common_clock, describe
from robomill.data.reader import Listing
from robomill.data.source import open_source
from robomill.data.store.staged import AuditedEpisode, Staged, write_staged
from robomill.utils.errors import ConfigError, RobomillError, format_list, suggest
from robomill.utils.isolation import usable_cores

if TYPE_CHECKING:
    from robomill.report.viewer import EpisodeViewer

SHARD_SIZE = 64
CLEAN, HAS_ERRORS, NOT_CHECKED = 0, 1, 2
EXAMPLES = 3
LONGEST_MESSAGE = 600  # characters
STYLES = {"error": "bold red", "warning": "bold yellow"}


@dataclass(frozen=True)
class CheckedEpisode:
    """Holds the audit's findings for one episode."""

    id: int
    frames: int
    findings: list[Finding] = field(default_factory=list)

    @property
    def usable(self) -> bool:
        """Whether the episode has no errors."""
        return all(finding.severity != "error" for finding in self.findings)


@dataclass(frozen=True)
class CheckResult:
    """Holds everything that `robomill check` found in a dataset."""

    findings: list[Finding]
    """The findings about the dataset as a whole."""
    format: str | None = None
    fps: float | None = None
    cameras: list[str] = field(default_factory=list)
    streams: Streams = field(default_factory=lambda: Streams(cameras=[], action=None, state=None))
    """The cameras and columns that were audited."""
    episodes: list[CheckedEpisode] = field(default_factory=list)
    stop: str | None = None
    """The message with which a run would stop, if errors drop too many episodes."""
    channels: dict[str, list[str]] = field(default_factory=dict)
    """The names of the action's and the state's channels, where they have any."""
    viewer: list[Path] = field(default_factory=list)
    """Holds the paths of the page and its folder, if `--html` was given."""

    @property
    def has_errors(self) -> bool:
        """Whether the dataset or any episode has an error."""
        own = any(finding.severity == "error" for finding in self.findings)
        return own or bool(self.stop) or not all(episode.usable for episode in self.episodes)


def print_verdict(source: str, verdict: CheckResult) -> None:
    """Prints the dataset's facts, its findings grouped by code, and a conclusion."""
    lines = [Text(as_text(source), "bold")]
    for name, value in _facts(verdict).items():
        lines.append(Text.assemble((f"  {name:<10}", "dim"), as_text(value)))
    groups: dict[tuple[str, str], list[tuple[int | None, str]]] = defaultdict(list)
    for finding in verdict.findings:
        groups[finding.severity, finding.code].append((None, finding.message))
    for episode in verdict.episodes:
        for finding in episode.findings:
            groups[finding.severity, finding.code].append((episode.id, finding.message))
    for severity, code in sorted(groups, key=lambda key: (key[0], -len(groups[key]))):
        lines += [Text(), *_group(severity, code, groups[severity, code])]
    if not verdict.viewer and any(episode.findings for episode in verdict.episodes):
        lines += [Text(), Text("To watch the episodes, add --html episodes.html.", "dim")]
    lines += [Text(), _conclusion(verdict)]
    if verdict.viewer:
        page, folder = (as_text(str(path)) for path in verdict.viewer)
        lines.append(Text(f"Open {page} in a browser. To move it, take {folder} along."))
    Console(soft_wrap=True).print(Text("\n").join(lines))


def _facts(verdict: CheckResult) -> dict[str, str]:
    frames, streams = sum(episode.frames for episode in verdict.episodes), verdict.streams
    rate = f"{verdict.fps:g} fps" if verdict.fps else "no single stored rate"
    duration = f" ({timedelta(seconds=round(frames / verdict.fps))})" if verdict.fps else ""
    facts = {
        "format": f"{verdict.format}, {rate}",
        "episodes": f"{len(verdict.episodes):,}, with {_count(frames, 'frame')}{duration}",
        "cameras": format_list(streams.cameras, 24),
        "action": streams.action or "none found (--action names a column)",
        "state": streams.state or "none found (--state names a column)",
    }
    for role, names in verdict.channels.items():
        facts[role] += f" ({format_list(names, 24)})"
    return facts


def _group(severity: str, code: str, found: list[tuple[int | None, str]]) -> list[Text]:
    """Returns a heading with the episodes, and the first few distinct messages."""
    episodes = sorted({episode for episode, _ in found if episode is not None})
    where = f"{_count(len(episodes), 'episode')}: {_spans(episodes)}" if episodes else "the dataset"
    lines = [Text.assemble((f"{severity} {code}", STYLES[severity]), f" in {where}")]
    sharers: dict[str, list[int]] = defaultdict(list)
    for episode, message in found:
        text = message.removeprefix(f"Episode {episode}: ")
        sharers[text] += [] if episode is None else [episode]
    for message, own in list(sharers.items())[:EXAMPLES]:
        label = f"{_spans(own)}: " if own and own != episodes else ""
        cut = "..." if len(message) > LONGEST_MESSAGE else ""
        lines.append(Text.assemble("  ", (label, "dim"), as_text(message[:LONGEST_MESSAGE]), cut))
    if len(sharers) > EXAMPLES:
        lines.append(Text(f"  and {len(sharers) - EXAMPLES:,} more; --json has all", "dim"))
    return lines


def _conclusion(verdict: CheckResult) -> Text:
    usable = [episode for episode in verdict.episodes if episode.usable]
    warned = sum(bool(episode.findings) for episode in usable)
    words = f"Usable: {len(usable):,} of {_count(len(verdict.episodes), 'episode')}"
    words += f", {warned:,} of them with warnings." if warned else "."
    if verdict.stop:
        first, *_, fix = map(as_text, verdict.stop.split("\n"))
        words += f" A run stops: {first.replace(' were ', ' would be ', 1).rstrip(':')}. {fix}"
    elif len(usable) < len(verdict.episodes):
        words += " A run drops those with errors."
    return Text(words, "bold red" if verdict.has_errors else "bold green")


def _spans(episodes: list[int]) -> str:
    """Formats ascending ids as ranges, as in 0-3, 7."""
    runs = (list(run) for _, run in groupby(enumerate(episodes), lambda pair: pair[1] - pair[0]))
    return format_list(f"{run[0][1]}-{run[-1][1]}" if run[1:] else run[0][1] for run in runs)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass(frozen=True)
class CheckOptions:
    """Holds the command's options. Those that are not given are inferred from the source."""

    format: str
    episodes: str | None
    cameras: str | None
    action: str | None
    state: str | None
    keys: FolderKeys = NO_KEYS
    html: Path | None = None


def check_source(source: str, choice: CheckOptions, *, as_json: bool) -> int:
    """Audits a dataset, prints the result, and returns the exit code."""
    try:
        with redirect_stdout(sys.stderr), ExitStack() as stack:
            viewer = None
            if choice.html is not None:
                from robomill.report.viewer import open_viewer  # it is slow to import

                viewer = stack.enter_context(open_viewer(choice.html, source))
            verdict = _check(source, choice, viewer)
    except (RobomillError, OSError) as error:
        print(f"Error: {as_text(str(error))}", file=sys.stderr)
        if as_json:
            print(_json(CheckResult(findings=[Finding("cannot_open", "error", str(error))])))
        return NOT_CHECKED
    except Exception:  # Python's own exit code would blame the data
        traceback.print_exc()
        return NOT_CHECKED
    if as_json:
        print(_json(verdict))
    else:
        print_verdict(source, verdict)
    return HAS_ERRORS if verdict.has_errors else CLEAN


def _check(source: str, choice: CheckOptions, viewer: "EpisodeViewer | None") -> CheckResult:
    listing, reader_of = open_source(source, choice.format, choice.keys)
    streams = _streams(listing, choice)
    entries = [listing.entries[episode] for episode in _episodes(listing, choice.episodes)]
    reader = reader_of(entry.limited_to([*streams.cameras, *listing.columns]) for entry in entries)
    audits = audit_all(
        reader, entries, streams, listing.reading, usable_cores(), proxies=viewer is not None
    )
    with TemporaryDirectory(prefix="robomill-check-") as folder, closing(audits):
        audited = _with_progress(audits, len(entries))
        if choice.cameras is None:
            audited = (_with_own_cameras(episode, len(streams.cameras)) for episode in audited)
        if viewer:
            audited = (viewer.add(episode, streams) for episode in audited)
        shards: list[Path] = []
        noted: list[tuple[int, Finding]] = []
        while episodes := list(islice(audited, SHARD_SIZE)):
            shards.append(Path(folder, str(len(shards))))
            shards[-1].mkdir()
            write_staged(shards[-1], episodes, streams.staged_columns, reader.root, MAIN)
            noted += [(episode.id, own) for episode in episodes for own in episode.findings]
        staged = _Staged(shards, noted)
        checked = {
            episode: CheckedEpisode(episode, rows) for episode, rows in staged.frames.items()
        }
        findings = all_findings(staged, streams.action, streams.state)
        for episode, finding in findings:
            checked[episode].findings.append(finding)
        if isinstance(reader, VideoFolderReader):
            listing = _with_rate(listing, staged)
        losses = default_losses(staged, findings, streams.columns, ((e.id, e) for e in entries))
    columns = {"action": streams.action, "state": streams.state}
    names = {role: column_channels(listing.channels, own or "") for role, own in columns.items()}
    verdict = CheckResult(
        channels={role: own for role, own in names.items() if any(own)},
        format=listing.format,
        fps=listing.fps,
        cameras=listing.cameras,
        streams=streams,
        findings=[
            advised(replace(finding, message=finding.message.replace(f"{reader.root}/", "")))
            for finding in listing.findings
        ],
        episodes=list(checked.values()),
        stop=next(excessive_losses(losses, None), None),
    )
    if viewer is None:
        return verdict
    viewer.publish(listing, streams, verdict.channels, verdict.findings, findings)
    return replace(verdict, viewer=[viewer.page, viewer.folder])


class _Staged(Staged):
    """Reads staged shards, but keeps the audit's own findings, whose places no table stores."""

    def __init__(self, shards: list[Path], findings: list[tuple[int, Finding]]) -> None:
        super().__init__(shards)
        self._findings = findings

    def findings(self) -> list[tuple[int, Finding]]:
        return list(self._findings)


def _with_rate(listing: Listing, staged: Staged) -> Listing:
    """Adds the rate of a folder's videos, or a finding if they have no single one."""
    shards = (staged.videos(shard, Path()).values() for shard in range(len(staged.shards)))
    timings = video_timings(video for videos in shards for video in videos)
    if (fps := common_clock(timings.values())) or not timings:
        return replace(listing, fps=fps)
    message = f"The videos have no single frame rate: {describe(timings)}."
    return replace(
        listing, findings=[*listing.findings, Finding("mixed_rates", "warning", message)]
    )


def _streams(listing: Listing, choice: CheckOptions) -> Streams:
    known = listing.cameras + listing.depths
    cameras = known if choice.cameras is None else list(filter(None, choice.cameras.split(",")))
    named = [("--cameras", name, known) for name in cameras]
    named += [("--action", choice.action or "", listing.columns)]
    named += [("--state", choice.state or "", listing.columns)]
    for option, name, choices in named:
        if name and name not in choices:
            raise ConfigError(f"{option}: the source has no {name}. {suggest(name, choices)}")
    return Streams(
        cameras=cameras,
        action=choice.action or listing.usual_column("action"),
        state=choice.state or listing.usual_column("state"),
    )


def _episodes(listing: Listing, words: str | None) -> list[int]:
    known = sorted(listing.entries)
    if words is None:
        return known
    chosen: set[int] = set()
    for word in words.split(","):
        if not (match := re.fullmatch(r"(\d{1,19})(?::(\d{1,19}))?", word.strip())):
            raise ConfigError(
                f"--episodes {words}: give ids and half-open ranges, as in 0,3,10:20."
            )
        span = range(int(match[1]), int(match[2] or int(match[1]) + 1))
        if not (found := [episode for episode in known if episode in span]):
            raise ConfigError(
                f"--episodes: the source has no episode {word}. "
                f"Its {len(known)} ids run from {known[0]} to {known[-1]}."
            )
        chosen.update(found)
    return sorted(chosen)


def _with_progress(audits: Iterator[AuditedEpisode], total: int) -> Iterator[AuditedEpisode]:
    # Draw from this thread, since the audit forks.
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task("Auditing episodes", total=total)
        for episode in audits:
            progress.update(task, advance=1, refresh=True)
            yield episode


def _with_own_cameras(episode: AuditedEpisode, cameras: int) -> AuditedEpisode:
    """Downgrades a missing camera to a warning, if the episode has any other camera."""
    lacking = [finding for finding in episode.findings if finding.code == "missing_camera"]
    if len(lacking) == cameras:
        return episode
    remedy = "An experiment that uses this camera drops the episode; dataset.cameras picks others."
    findings = [
        Finding(own.code, "warning", f"{own.message} {remedy}") if own in lacking else own
        for own in episode.findings
    ]
    return replace(episode, findings=findings)


def _json(verdict: CheckResult) -> str:
    episodes = [
        {
            "id": episode.id,
            "frames": episode.frames,
            "usable": episode.usable,
            "findings": [finding.as_plain() for finding in episode.findings],
        }
        for episode in verdict.episodes
    ]
    facts: dict[str, object] = {
        "format": verdict.format,
        "fps": verdict.fps,
        "cameras": verdict.cameras,
    }
    facts |= {"channels": verdict.channels}
    findings = [finding.as_plain() for finding in verdict.findings]
    stop = {"stop": verdict.stop} if verdict.stop else {}
    return json.dumps(facts | {"findings": findings, "episodes": episodes} | stop, indent=1)
