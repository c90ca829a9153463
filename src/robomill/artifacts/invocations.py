"""Records how a training or a page was asked for, which its spec does not say.

The record is kept outside the artifact's folder, since it is written while the job is still queued.
"""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import Literal

from robomill.artifacts.integrity import UNREADABLE
from robomill.artifacts.locks import is_being_built
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.config.base import parse, plain, section
from robomill.utils.credentials import shown_value
from robomill.utils.files import read_json, write_json

INVOCATIONS = "invocations"
RECORDED_STEPS = ("train", "report", "comparison")
SCORING_STEPS = ("rollouts", "evaluate", "horizon", "dream")
_LEFT_OUT = re.compile(r"\+*(experiment=|results=|site[.=]|resources\.env[.=])")


@section
class Invocation:
    """Describes the command that asked for an artifact."""

    format: Literal[1] = 1
    experiment: str
    overrides: list[str] | None
    """The `KEY=VALUE` words as typed, without `experiment`, `results`, `site` and `resources.env`.
    A sweep's member has its own value of each swept key. None if they are not on record."""
    date: str
    """When it was asked for, in ISO format and UTC."""
    dataset: str | None = None
    """The sources' absolute paths or addresses, joined by ` + `."""
    scored_by: list[str] = field(default_factory=list)
    """The ids of the steps with which the command scores its training."""

    @property
    def command(self) -> str | None:
        """The shell command that asks for the same, or None if the overrides are not on record."""
        if self.overrides is None:
            return None
        return run_command(self.experiment, self.overrides)


def portable(overrides: Iterable[str]) -> list[str]:
    """Leaves out `experiment`, and the overrides that only say where the command ran.

    Environment variables are left out too, since they may be secrets. The credentials within other
    overrides are hidden, and those stay, since the rest of their value may change the result.
    """
    pairs = (word.partition("=") for word in overrides if not _LEFT_OUT.match(word))
    return [f"{key}={shown_value(key, value)}" for key, _, value in pairs]


def run_command(experiment: str, overrides: Iterable[str]) -> str:
    """Returns the shell command that runs an experiment with these overrides."""
    return shlex.join(["robomill", "run", f"experiment={experiment}", *overrides])


def read_invocation(results: Results, artifact: str) -> Invocation | None:
    """Returns how a training's target, a report or a comparison was asked for, if that is known.

    A finished training without a record still has its experiment, and the date on which it ended.
    """
    if recorded := recorded_invocation(results, artifact):
        return recorded
    with suppress(*UNREADABLE):
        manifest = read_manifest(results.folder(artifact))
        if experiment := manifest.spec.config.get("experiment"):
            return Invocation(experiment=experiment, overrides=None, date=manifest.finished)
    return None


def recorded_invocation(results: Results, artifact: str) -> Invocation | None:
    """Returns the artifact's record, or None if that is missing or damaged."""
    with suppress(*UNREADABLE):
        return parse(Invocation, read_json(_file(results, artifact)))
    return None


def record_invocation(results: Results, artifact: str, invocation: Invocation) -> None:
    """Records a command that asks for the artifact, unless an earlier one has built or builds it.

    So a run that failed is known by the command that then finishes it, and stays so.
    """
    folder, is_finished = results.folder(artifact), results.is_finished(artifact)
    if (is_finished or is_being_built(folder)) and recorded_invocation(results, artifact):
        return
    if is_finished:
        with suppress(*UNREADABLE):
            invocation = replace(invocation, date=read_manifest(folder).finished)
    write_json(_file(results, artifact), plain(invocation))


def _file(results: Results, artifact: str) -> Path:
    return results.root / INVOCATIONS / f"{artifact}.json"
