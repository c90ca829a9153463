"""The manifest, whose presence makes a folder a finished artifact."""

import resource
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal

from robomill.artifacts.damage import damaged
from robomill.artifacts.spec import Spec
from robomill.config.base import parse, plain, section
from robomill.errors import ConfigError
from robomill.files import BrokenJsonError, is_leftover, read_json, write_json

MANIFEST = "manifest.json"
RECEIPT = "done.json"
PACKAGES = ("robomill", "torch", "numpy", "pyarrow", "av", "pillow", "transformers", "diffusers")


@section
class Manifest:
    format: Literal[1] = 1
    """The version of the artifact's whole layout."""
    spec: Spec
    finished: str
    seconds: float
    peak_memory_bytes: int
    """Of the job's largest process."""
    host: str
    commit: str | None
    packages: dict[str, str]
    files: dict[str, int]
    """Sizes in bytes."""


def write_manifest(folder: Path, spec: Spec, started: float) -> None:
    """`started` is a reading of `time.monotonic`."""
    paths = (path for path in folder.rglob("*") if path.name != RECEIPT and not is_leftover(path))
    files = sorted(path for path in paths if path.is_file())
    manifest = Manifest(
        spec=spec,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - started, 2),
        peak_memory_bytes=_peak_memory(),
        host=socket.gethostname(),
        commit=_commit(),
        packages=_package_versions(),
        files={path.relative_to(folder).as_posix(): path.stat().st_size for path in files},
    )
    write_json(folder / MANIFEST, plain(manifest))


def read_manifest(folder: Path) -> Manifest:
    try:
        return parse(Manifest, read_json(folder / MANIFEST))
    except (BrokenJsonError, ConfigError) as error:
        raise damaged(folder / MANIFEST, error) from None


def _peak_memory() -> int:
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in whose)
    return peak if sys.platform == "darwin" else peak * 1024


def _commit() -> str | None:
    """The commit of robomill's own checkout, if it runs from one."""
    checkout = Path(__file__).parents[3]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        answer = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return answer.stdout.strip() or None


def _package_versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
