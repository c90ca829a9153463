"""What a preview holds, and how it opens an artifact's inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robomill.artifacts.job import Job
from robomill.cli.inspection.catalog import UNREADABLE
from robomill.errors import RobomillError


@dataclass
class Preview:
    """Its parts are described in docs/inspecting.md."""

    facts: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    """Videos, plots and pages."""
    picture: bytes | None = None
    """A PNG."""
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """What cannot be read becomes a note, and the rest is still shown."""
        try:
            yield
        except (*UNREADABLE, KeyError) as error:  # a key, in what an older version wrote
            self.notes.append(f"Left out {name}: {error}")


def require_inputs(job: Job, *roles: str) -> None:
    """Raise unless those that it has in these roles are whole."""
    for artifact in (a for role in roles for a in job.spec.inputs.get(role, [])):
        if not job.results.is_finished(artifact):
            raise RobomillError(f"its input {artifact} has been deleted.")
        job.results.verify(artifact)
