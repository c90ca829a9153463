"""The folder of a training run, which all of its targets share, and the record of each attempt."""

import json
import logging
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import Any, Final, Literal, get_args

from robomill.artifacts.integrity import damaged, mended_by, verify_checksums
from robomill.artifacts.locks import lockable_in
from robomill.config.base import parse, plain, section
from robomill.config.training import TrainLength
from robomill.utils.errors import ConfigError, RobomillError, format_list
from robomill.utils.files import BrokenJsonError, read_json, timestamp, write_json

log = logging.getLogger(__name__)

PROGRESS = "progress.json"
SPEC = "spec.json"
METRICS = "metrics.jsonl"
ORIGIN = "origin.json"
CHECKPOINTS = "checkpoints"
CHECKPOINT = "checkpoint"
"""A target's link to its checkpoint."""
CHECKPOINT_FILE = re.compile(
    r"(model|ema|optimizer|frozen)(-\d+-of-\d+)?\.safetensors|codec(/codec\.safetensors)?"
    r"|(blueprint|checksums|progress|spec)\.json|trained_on\.parquet"
)
WITH_FROZEN: Final = 2
"""The format of a checkpoint whose frozen weights have files of their own."""
RECORD = "attempt.json"
BLOCK = 4096  # bytes of a log that are read at first, from its end
OwnError = Literal["out of memory", "not finite", "bad data", "error", "killed", "hung"]
Interruption = Literal["time limit", "cancelled", "preempted", "requeued", "node failure"]
"""`requeued` means by Slurm, which does not distinguish preemption, a lost node or a request."""
Cause = Literal[OwnError, "lost contact", Interruption, "finished"]
CAUSES_BY_PRIORITY = get_args(Cause)
"""Ordered by priority: if processes report several causes, the first has led to the others."""
_RECORDS = json.JSONDecoder(parse_constant=lambda _: None)


@section
class Progress:
    """Records a checkpoint's step, which also determines the position in the data."""

    format: Literal[1, 2] = 1
    step: int
    steps_per_epoch: int
    parameters: int
    shards: int = 1
    scheduled: bool = True
    """False for the early trial save and a save on stopping, which the next checkpoint replaces."""


def read_progress(checkpoint: Path) -> Progress:
    """Reads a checkpoint's `progress.json`, and raises if it is damaged."""
    try:
        return parse(Progress, read_json(checkpoint / PROGRESS))
    except (OSError, ValueError, ConfigError) as error:
        raise damaged(checkpoint / PROGRESS, error) from None


def verify_checkpoint(checkpoint: Path) -> None:
    """Raises if a file is cut short, or if any but the large tensor files fails its checksum.

    Those are checked when they are loaded. A missing file is left for its reader to report.
    """
    for path in sorted([*checkpoint.glob("[!.]*"), *checkpoint.glob("[!.]*/[!.]*")]):
        try:
            with suppress(FileNotFoundError):  # a running training prunes its checkpoints
                if path.suffix == ".json":
                    read_json(path)
                elif path.suffix == ".safetensors":
                    _verify_length(path)
        except ValueError as error:
            raise damaged(path, error) from None
    verify_checksums(checkpoint, lambda name: "/" in name or not name.endswith(".safetensors"))


def _verify_length(path: Path) -> None:
    """Raises unless a safetensors file has the length that its header implies."""
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, 8 + int.from_bytes(file.read(8), "little")
        if size < start:
            raise ValueError(f"it ends within its header, after {size} bytes.")
        header = json.loads(file.read(start - 8))
    try:
        ends = [entry["data_offsets"][1] for entry in header.values() if "data_offsets" in entry]
        written = start + max(ends, default=0)
    except (AttributeError, LookupError, TypeError):
        raise ValueError("its header is not that of a safetensors file.") from None
    if size != written:
        raise ValueError(f"it has {size} bytes, not the {written} that were written.")


def read_backwards(metrics: Path, key: str = "step", most: float = inf) -> Iterator[dict[str, Any]]:
    """Yields the records of a `metrics.jsonl` that have `key`, the last one first.

    It reads only as far as asked, and no more than about `most` bytes. It passes over incomplete
    and damaged lines. NaN and infinity become None.
    """
    quoted = json.dumps(key).encode()
    with suppress(FileNotFoundError), metrics.open("rb", buffering=0) as file:
        end, size, rest = file.seek(0, os.SEEK_END), BLOCK, b""
        while end and size <= most:
            start = file.seek(max(end - size, 0))
            lines = (file.read(end - start) + rest).split(b"\n")
            rest = lines.pop(0) if start else b""
            for line in (line for line in reversed(lines) if quoted in line):
                with suppress(ValueError):
                    record = _RECORDS.decode(line.decode())
                    if isinstance(record, dict) and record.keys() >= {"step", key}:
                        yield record
            end, size = start, 2 * size


def _steps_of(targets: Iterable[Path], steps_per_epoch: int) -> list[int]:
    matches = (re.fullmatch(r"(steps|epochs)-(\d+)", path.name) for path in targets)
    names = (match.groups() for match in matches if match)
    return [int(count) * (steps_per_epoch if unit == "epochs" else 1) for unit, count in names]


@dataclass(frozen=True)
class Run:
    """Locates the checkpoints, metrics and other files in a training run's folder."""

    folder: Path

    @property
    def metrics(self) -> Path:
        return self.folder / METRICS

    @property
    def checkpoints(self) -> Path:
        return self.folder / CHECKPOINTS

    @property
    def videos(self) -> Path:
        return self.folder / "videos"

    @property
    def tensorboard(self) -> Path:
        return self.folder / "tensorboard"

    @property
    def attempts(self) -> Path:
        return self.folder / "attempts"

    @property
    def diagnostics(self) -> Path:
        return self.folder / "diagnostics"

    @property
    def compiled(self) -> Path:
        return self.folder / "compiled"

    @property
    def origin(self) -> str | None:
        """The time at which the run began, which tells a forced rerun apart in S3 and W&B."""
        path = self.folder / ORIGIN
        try:
            return read_json(path)["origin"] if path.exists() else None
        except (BrokenJsonError, KeyError) as error:
            finding = error if isinstance(error, BrokenJsonError) else f"{path} names no origin."
            raise RobomillError(f"{finding}\n{mended_by('rm', path.absolute())}") from None

    def set_origin(self, origin: str | None = None) -> None:
        """Records the run's origin, by default the current time."""
        write_json(self.folder / ORIGIN, {"format": 1, "origin": origin or timestamp()})

    def target_steps(self, steps_per_epoch: int) -> list[int]:
        """Lists the steps of all targets that a job has begun, finished or not."""
        return _steps_of(self.folder.iterdir(), steps_per_epoch)

    def awaited_steps(self, steps_per_epoch: int) -> list[int]:
        """Lists the steps of the targets that a job or a Snakemake is waiting for."""
        return _steps_of(lockable_in(self.folder), steps_per_epoch)

    def metrics_until(self, step: int) -> str:
        """Returns the lines of `metrics.jsonl` up to a step, without an incomplete last one."""
        *lines, _ = (self.metrics.read_bytes() if self.metrics.exists() else b"").split(b"\n")
        kept = []
        for number, line in enumerate(lines, start=1):
            try:
                if json.loads(line)["step"] <= step:
                    kept.append(f"{line.decode()}\n")
            except (ValueError, KeyError, TypeError):
                raise RobomillError(
                    f"Line {number} of {self.metrics} is damaged. Delete that line, which only "
                    "leaves a gap in the curves, and run the same command again."
                ) from None
        return "".join(kept)

    def checkpoint(self, step: int) -> Path:
        """Returns the folder of the checkpoint at `step`."""
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        """Lists the steps that have a checkpoint. Saves are atomic, so each is complete."""
        names = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def last_saved_step(self) -> int:
        """Returns the step of the latest checkpoint, or 0 if there is none."""
        return max(self.saved_steps(), default=0)

    def reached(self, train: TrainLength) -> int | None:
        """Returns the step of the target's checkpoint, or None if the run has not reached it.

        Raises if that checkpoint, or the one to resume from, is damaged.
        """
        saved = self.saved_steps()
        if not saved:
            return None
        target = train.last_step(read_progress(self.checkpoint(saved[-1])).steps_per_epoch)
        if target in saved:
            verify_checkpoint(self.checkpoint(target))
            return target
        if target > saved[-1]:
            verify_checkpoint(self.checkpoint(saved[-1]))
            return None
        raise ConfigError(
            f"train.{train.target.replace('-', '=')}: {self.folder} is already at step "
            f"{saved[-1]} and has no checkpoint at step {target}. Ask for a kept one "
            f"({format_list(saved, 24)}) or a later step, or begin another run with another seed. "
            "--forcerun train also starts anew, but moves this run to the trash."
        )


@section
class ExitStatus:
    """Describes how an attempt ended."""

    cause: Cause
    message: str = ""
    rank: int | None = None
    step: int | None = None

    def __str__(self) -> str:
        step = "" if self.step is None else f" at step {self.step}"
        rank = "" if self.rank is None else f" on rank {self.rank}"
        return f"{self.cause}{step}{rank}"

    @property
    def is_failure(self) -> bool:
        """Whether the attempt failed, rather than finished or was interrupted from outside."""
        return self.cause not in (*get_args(Interruption), "finished")


@section
class Record:
    """Defines the content of an attempt's `attempt.json`."""

    format: Literal[1] = 1
    target: str
    started: str
    host: str
    job: str | None
    """The Slurm job id, which a requeue keeps."""
    from_step: int
    ending: ExitStatus | None = None


@section
class _Report:
    format: Literal[1] = 1
    ending: ExitStatus
    order: float

    @property
    def priority(self) -> tuple[int, float]:
        return CAUSES_BY_PRIORITY.index(self.ending.cause), self.order


@dataclass(frozen=True)
class Attempt:
    """Reads and writes the records of one attempt to train a run."""

    folder: Path

    @classmethod
    def begin(cls, run: Run, target: str, job: str | None) -> "Attempt":
        """Records the start of a new attempt. The caller holds the run's lock."""
        number = max((int(folder.name) for folder in _folders(run)), default=0) + 1
        attempt = cls(run.attempts / f"{number:04d}")
        record = Record(
            target=target,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            host=socket.gethostname(),
            job=job,
            from_step=run.last_saved_step(),
        )
        write_json(attempt.folder / RECORD, plain(record))
        return attempt

    @property
    def record(self) -> Record:
        """The attempt's record, read from disk."""
        return parse(Record, read_json(self.folder / RECORD))

    def end(self, ending: ExitStatus) -> None:
        """Records how the attempt ended."""
        write_json(self.folder / RECORD, plain(replace(self.record, ending=ending)))

    def report(self, witness: str, ending: ExitStatus, order: float = 0) -> None:
        """Records how one process ended. Among equal causes, the lowest `order` wins."""
        report = _Report(ending=ending, order=order)
        try:
            write_json(self.folder / f"reports/{witness}.json", plain(report))
        except OSError as error:  # a full disk may be the very thing to report
            with suppress(OSError):
                log.info(f"{ending}. {ending.message}\nNot on record: {error}")

    def first_cause(self) -> ExitStatus | None:
        """Returns the root cause among the processes' reports, or None if there are none."""
        paths = sorted(self.folder.glob("reports/[!.]*.json"))
        reports = [parse(_Report, read_json(path)) for path in paths]
        if not reports:
            return None
        first = min(reports, key=lambda report: report.priority)
        if first.ending.cause == "hung" and [r.priority for r in reports].count(first.priority) > 1:
            return replace(first.ending, rank=None)  # no one rank is behind the others
        return first.ending


def attempts(run: Run) -> list[Attempt]:
    """Lists a run's attempts in order, without those whose record is missing or damaged."""
    return list(filter(_is_on_record, map(Attempt, _folders(run))))


def _folders(run: Run) -> list[Path]:
    folders = (path for path in run.attempts.glob("*") if path.name.isdecimal())
    return sorted(folders, key=lambda path: int(path.name))


def _is_on_record(attempt: Attempt) -> bool:
    try:
        return bool(attempt.record)
    except (FileNotFoundError, BrokenJsonError, ConfigError):
        return False


def last_ending(
    run: Run, *, target: str | None = None, job: str | None = None
) -> ExitStatus | None:
    """Returns how the last attempt at this target, or by this job, ended."""
    for attempt in reversed(attempts(run)):
        record = attempt.record
        if record.target == target or (job and record.job == job):
            return record.ending
    return None
