"""Checksums stored files with CRC-32C, and names the command that rebuilds a damaged one.

An artifact lists its checksums in its manifest. Checkpoints and exports are also used outside the
results, so each has a `checksums.json` of its own. What was stored without checksums is still read.
"""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import google_crc32c

from robomill.artifacts.registry import STEP_NAMES
from robomill.artifacts.spec import HASH_DIGITS
from robomill.config.base import parse, plain, section
from robomill.utils.errors import (
    ConfigError,
    NewerFormatError,
    RobomillError,
    raise_if_machine_fault,
)
from robomill.utils.files import CHECKSUMS, BrokenJsonError, read_json, write_json

BLOCK_BYTES = 2**20  # a larger block leaves the processor's cache before it is summed
UNREADABLE = (RobomillError, OSError, ValueError)
"""What reading a damaged artifact may raise."""
_NAME = rf"[^/]+-[0-9a-f]{{{HASH_DIGITS}}}"
_IN_RESULTS = re.compile(
    rf"(?P<root>.*)/(?P<id>train/{_NAME}/(checkpoints/step|steps|epochs)-\d+"
    rf"|(?!train/)({'|'.join(STEP_NAMES)})/{_NAME})(/.*)?",
    re.DOTALL,
)


@section
class _ChecksumFile:
    format: Literal[1] = 1
    crc32c: dict[str, str]
    """By the file's path within the folder."""


def checksum(content: bytes) -> str:
    """Returns the CRC-32C of `content`, in hex."""
    return f"{google_crc32c.value(content):08x}"


def file_checksum(path: Path) -> str:
    """Returns the CRC-32C of a file, in hex."""
    value = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(BLOCK_BYTES):
            value = google_crc32c.extend(value, block)
    return f"{value:08x}"


def model_id(folder: Path) -> str:
    """Returns the id of an export or checkpoint. A copy gets its name and its files' checksum."""
    folder = folder.resolve()
    if found := _IN_RESULTS.fullmatch(folder.as_posix()):
        return found["id"]
    listed = folder / CHECKSUMS
    return f"{folder.name}-{file_checksum(listed)}" if listed.exists() else folder.name


def require_checksum(path: Path, found: str, expected: str) -> None:
    """Raises a DamagedError for `path` unless the two checksums agree."""
    if found != expected:
        reason = f"its content has changed since it was written (CRC-32C {found}, not {expected})."
        raise damaged(path, reason, ChecksumError)


def write_checksums(folder: Path, known: Mapping[str, str] | None = None) -> None:
    """Writes `checksums.json` for all files in `folder`. Those in `known` are not read again."""
    listed = dict(known or {})
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if name != CHECKSUMS and name not in listed and path.is_file():
            listed[name] = file_checksum(path)
    write_json(folder / CHECKSUMS, plain(_ChecksumFile(crc32c=dict(sorted(listed.items())))))


def read_checksums(folder: Path) -> dict[str, str]:
    """Returns the checksums in `checksums.json` by file, or none if the folder lacks it."""
    try:
        return parse(_ChecksumFile, read_json(folder / CHECKSUMS)).crc32c
    except FileNotFoundError:
        return {}
    except (BrokenJsonError, ConfigError) as error:
        raise damaged(folder / CHECKSUMS, error) from None


def verify_checksums(folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
    """Checks the files in `checksums.json` whose names `wanted` accepts.

    A missing file is left for its reader to report, since a copy may hold only some of them.
    """
    listed = read_checksums(folder)
    for name in filter(wanted, listed):
        if name.startswith("/") or ".." in name.split("/"):
            raise DamagedError(f"{folder / CHECKSUMS} names {name}, outside its folder.", folder)
        try:
            found = file_checksum(folder / name)
        except FileNotFoundError:
            continue
        require_checksum(folder / name, found, listed[name])


class DamagedError(RobomillError):
    """Reports a stored file that has changed, and ends with the command to rebuild it.

    `others` are the ids of artifacts that must be rebuilt along with the one that has `path`.
    Creating one while a fault of the machine is being handled raises a MachineError instead.
    """

    def __init__(self, finding: str, path: Path, others: Sequence[str] = ()) -> None:
        raise_if_machine_fault(path)
        super().__init__(finding, path, others)
        self.finding = finding
        self.path = path
        self.others = others

    def __str__(self) -> str:
        for spelling in (_past_its_target(self.path).absolute(), self.path.resolve()):
            found = _IN_RESULTS.fullmatch(str(spelling))
            if found and Path(found["root"], "specs").is_dir():
                words = ["rm", found["id"], *self.others]
                if "/checkpoints/" in found["id"] and self.path.name.startswith("frozen"):
                    words = ["mend", found["id"]]  # since the earlier checkpoints share the file
                command = mended_by("robomill", *words, f"results={found['root']}")
                return f"{self.finding}\n{command}"
        return self._outside_results()

    def _outside_results(self) -> str:
        return self.finding


class ChecksumError(DamagedError):
    """Reports a file that fails its checksum, perhaps in a copy of an export or a checkpoint."""

    def _outside_results(self) -> str:
        return (
            f"{self.finding} Copy or download it again. If you changed an export or a checkpoint "
            f"on purpose, delete its {CHECKSUMS}."
        )


def damaged(path: Path, error: object, kind: type[DamagedError] = DamagedError) -> RobomillError:
    """Returns the error for an unreadable file of an artifact or a checkpoint."""
    if isinstance(error, NewerFormatError):
        return NewerFormatError(f"{path} cannot be read. {error}")
    reason = error.reason if isinstance(error, BrokenJsonError) else error
    return kind(f"{_past_its_target(path)} cannot be read: {reason}", path)


def mended_by(*command: object) -> str:
    """Returns advice to run `command`, which is on its own line so that it can be copied."""
    line = shlex.join(map(str, command))
    return f"To rebuild it, run this and then the same command again:\n  {line}"


def _past_its_target(path: Path) -> Path:
    """Follows a target's link to its checkpoint, but no link that leads into the results."""
    for link in path.parents:
        if link.name == "checkpoint" and link.is_symlink():
            return Path(os.path.normpath(link.parent / link.readlink() / path.relative_to(link)))
    return path
