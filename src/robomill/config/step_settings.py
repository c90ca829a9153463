"""Settings that the planner derives for the fetch and report steps."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple

from robomill.config.base import DATASET_PLACE, Fps, added, code_version, derived, section, unhashed

MODEL_CONFIG = "config.json"
TORCH_BIN = "*pytorch_model*.bin"
"""What transformers and diffusers named their weights before safetensors."""
SOURCE_FACTS = derived("what is told of the sources", "rest")
_FILES_PLACE = derived("where the files lie")


def is_weights(name: str) -> bool:
    """Says whether a file holds tensors. The hidden `._` files that macOS leaves do not."""
    is_torch = name.lower().endswith((".pt", ".pth")) or fnmatchcase(name, TORCH_BIN)
    return (is_torch or name.lower().endswith(".safetensors")) and not name.startswith(".")


@section
class HubFiles:
    """Lists files at one commit of a Hugging Face repository."""

    kind: Literal["hub"] = "hub"
    repository: str
    commit: str
    names: list[str]


@section
class S3Object:
    """Identifies the content of an S3 object."""

    size: int
    etag: str


@section
class S3Files:
    """Lists objects under an S3 prefix."""

    kind: Literal["s3"] = "s3"
    bucket: Annotated[str, _FILES_PLACE] = unhashed("")
    prefix: Annotated[str, _FILES_PLACE] = unhashed("")
    """Empty, or with a slash at its end."""
    objects: dict[str, S3Object]


@section
class LocalFiles:
    """Lists files in a local folder, with their fingerprints."""

    kind: Literal["folder"] = "folder"
    root: Annotated[str, _FILES_PLACE] = unhashed("")
    fingerprints: dict[str, str | None]


def file_names(files: HubFiles | S3Files | LocalFiles) -> list[str]:
    """Returns the names of the listed files."""
    if isinstance(files, HubFiles):
        return files.names
    return list(files.objects if isinstance(files, S3Files) else files.fingerprints)


@section
class DemoRecording:
    """Describes the scripted Push-T episodes that the demo records."""

    kind: Literal["demo"] = "demo"
    version: Annotated[int, code_version("the version of the demo's recorder")]
    episodes: Annotated[int, derived("the demo's episodes (dataset.source)")]
    seed: int = 0


class RemoteFile(NamedTuple):
    """Identifies the content of one file of a remote dataset."""

    size: int
    checksum: str
    """`sha256:`, `git:` or `etag:`, and then what the listing gave."""


@section
class Location:
    """Locates a remote dataset on the Hub or on S3."""

    scheme: Literal["hf", "s3"]
    home: str
    """The repository or the bucket."""
    revision: str | None = None
    prefix: str = ""
    """Empty, or with a slash at its end."""

    def url(self, name: str = "") -> str:
        """Returns the URL of the dataset, or of its file `name`."""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.scheme}://{self.home}{revision}/{self.prefix}{name}".removesuffix("/")


@section
class ShardFiles:
    """Lists a shard's remote files without their location, so a new commit keeps its id."""

    kind: Literal["shard"] = "shard"
    entries: Annotated[str, derived("the hash of the episodes' metadata")]
    """A hash of the shard's episode metadata. It stands in for the metadata files, whose totals
    change with other shards."""
    files: dict[str, RemoteFile]


Fetched = HubFiles | S3Files | LocalFiles | DemoRecording | ShardFiles


@section
class Note:
    """Holds a finding about a source as a whole."""

    code: str
    message: str = unhashed("")
    """Not hashed, since it may contain the source's path."""


@section
class ChangedKey:
    """Describes a key that does not have the value which robomill's own files give it."""

    key: str
    value: str
    """Holds the value as it was written, so that `${oc.env:NAME}` does not reveal the variable."""
    origin: Literal["command", "recipe", "dataset"]


@section
class Request:
    """Says how a page was asked for, without credentials."""

    command: str
    keys: list[ChangedKey]


@section
class ScoredPage:
    """Holds the settings of the report step in `robomill eval`. Names are not in its id."""

    like: str
    name: str = unhashed()
    folder: str = unhashed()
    """The model as it was named, and the export or checkpoint that this stood for."""
    source: str = unhashed()
    notes: list[str] = unhashed()
    request: Request = unhashed()


@section
class ShownColumn:
    """Describes a column for the report."""

    name: str
    """The column's name in the source."""
    staged_as: str
    names: list[str] = added([])
    """The names of its channels, if they have any."""


@section
class ShownSource:
    """Describes a source for the report."""

    name: str
    path: Annotated[str, DATASET_PLACE] = unhashed("")
    format: str
    fps: Fps
    cameras: list[str]
    columns: dict[str, ShownColumn]
    """The columns by role, `action` or `state`."""
    notes: list[Note]
