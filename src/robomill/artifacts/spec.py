"""A step's spec, which holds all that its job needs to know, and the id of the artifact."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal, TypeVar

from pydantic_core import PydanticSerializationError, to_json

from robomill.artifacts.registry import find_step
from robomill.config.base import plain, section
from robomill.config.plugin_sources import PluginSource

HASH_DIGITS = 12
HASH = f"[0-9a-f]{{{HASH_DIGITS}}}"
FOLDER = rf"[^./][^/]*-{HASH}"
TARGET = r"(?:steps|epochs)-\d+"
Node = TypeVar("Node", bound=Hashable)


def digest(data: Any) -> str:
    """Returns a short hash of JSON data."""
    text = json.dumps(data, sort_keys=True, separators=(",", ":"), check_circular=False)
    return digest_bytes(text.encode())


def digest_bytes(content: bytes) -> str:
    """Returns a short SHA-256 hash of `content`, in hex."""
    return hashlib.sha256(content).hexdigest()[:HASH_DIGITS]


def own_folder(artifact: str) -> str:
    """Returns the id without its target, which for a training is the id of the whole run."""
    return "/".join(artifact.split("/")[:2])


def target_length(target: str) -> int:
    """Returns the number of steps or epochs in the id of a training's target."""
    return int(target.rpartition("-")[2])


def is_untrained(artifact: str) -> bool:
    """Returns whether it is the `train.steps=0` target, which is cheap and is never resumed."""
    return artifact.endswith("/steps-0")


@section
class Spec:
    """Holds everything that one job needs: its artifact's id, its settings and its inputs."""

    format: Literal[1] = 1
    id: str
    """The artifact's folder within the results: `<step>/<label>-<hash>[/<target>]`."""
    version: int
    config: dict[str, Any]
    inputs: dict[str, list[str]]
    """Ids of the artifacts that it reads, by their role."""
    after: list[str]
    """Ids of artifacts that must be finished first, but do not shape the result."""
    unhashed_keys: list[str] = field(default_factory=list)
    """The dotted paths in `config` that are not part of the id."""
    unhashed_roles: list[str] = field(default_factory=list)
    plugins: dict[str, PluginSource] = field(default_factory=dict)
    """The user's classes that the job runs, by dotted name. They are not part of the id."""

    @property
    def step(self) -> str:
        """The name of the step that builds the artifact."""
        return self.id.partition("/")[0]

    def as_json(self, indent: int | None = None) -> bytes:
        """Serializes the spec with pydantic, since `json` takes seconds on a large dataset's."""
        data = vars(self) | {"plugins": plain(self.plugins)}
        if not self.plugins:  # a spec's file is named by its content, which must stay as it was
            del data["plugins"]
        try:
            return to_json(data, indent=indent)
        except PydanticSerializationError:  # a path or a text that is not UTF-8
            return json.dumps(data, indent=indent).encode()

    @property
    def upstream(self) -> list[str]:
        """The ids of all artifacts that must be finished first: `inputs` and `after`."""
        read = [artifact for ids in self.inputs.values() for artifact in ids]
        return list(dict.fromkeys(read + self.after))


def identify(
    step: str,
    label: str,
    settings: object,
    inputs: Mapping[str, Sequence[str]],
    *,
    after: Sequence[str] = (),
    target: str | None = None,
    unhashed: Mapping[str, Any] | None = None,
    unhashed_inputs: Mapping[str, Sequence[str]] | None = None,
) -> Spec:
    """Returns the spec of a job, with the id that its settings and inputs give it.

    `label` must follow from what is hashed, or equal work gets two names. `unhashed` are values
    that the job gets for some settings, while the id has those in `settings`.
    """
    version = find_step(step).version
    roles = {role: list(ids) for role, ids in inputs.items() if ids}
    watched = {role: list(ids) for role, ids in (unhashed_inputs or {}).items() if ids}
    hashed = plain(settings, hashed_only=True)
    whole = plain(settings, for_spec=True) | plain(dict(unhashed or {}), for_spec=True)
    folder = f"{step}/{label}-{digest([step, version, hashed, roles])}"
    return Spec(
        id=f"{folder}/{target}" if target else folder,
        version=version,
        config=whole,
        inputs=watched | roles,
        after=list(after),
        unhashed_keys=list(_left_out(whole, hashed)),
        unhashed_roles=[role for role in watched if role not in roles],
    )


def _left_out(whole: Any, part: Any) -> Iterator[str]:
    """Lists the paths in `whole` that `part` lacks, or for which it has a fixed value."""
    if isinstance(whole, list):
        whole, part = dict(enumerate(whole)), dict(enumerate(part))
    for key, value in whole.items():
        if key in part and value == part[key]:
            continue
        if key in part and isinstance(value, dict | list):
            yield from (f"{key}.{inner}" for inner in _left_out(value, part[key]))
        else:
            yield str(key)


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Returns the nodes that are one edge or more from `starts`, in breadth-first order."""
    found: dict[Node, None] = {}
    queue = list(starts)
    for node in queue:  # which grows meanwhile
        new = dict.fromkeys(other for other in neighbours(node) if other not in found)
        found |= new
        queue += new
    return list(found)
