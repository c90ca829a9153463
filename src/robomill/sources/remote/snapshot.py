"""The state of a remote dataset at one time: its files, with their sizes and checksums."""

import re
from dataclasses import replace
from itertools import islice
from typing import Literal
from urllib.parse import unquote

from robomill.config.base import section
from robomill.config.fetch import Location, RemoteFile
from robomill.errors import SourceError
from robomill.sources.remote.hosts import open_host

MOST_FILES = 5_000_000
HUB_ADDRESS = re.compile(
    r"hf://(?:datasets/)?+(?P<home>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
S3_ADDRESS = re.compile(r"s3://(?P<home>[^/]+)(?:/(?P<path>.*))?")


@section
class Address:
    location: Location
    path: str
    """Of a folder or of one file."""


@section
class Snapshot:
    format: Literal[1] = 1
    location: Location
    root: str
    """The name of the file, if the dataset is one file. Empty for a folder."""
    files: dict[str, RemoteFile]


def is_remote(source: str) -> bool:
    return source.startswith(("hf://", "s3://"))


def parse_address(source: str) -> Address:
    if match := HUB_ADDRESS.fullmatch(source):
        revision = unquote(match["revision"] or "main")
        location = Location(scheme="hf", home=match["home"], revision=revision)
    elif match := S3_ADDRESS.fullmatch(source):
        location = Location(scheme="s3", home=match["home"])
    else:
        raise SourceError(
            f"{source} is neither hf://OWNER/NAME[@REVISION][/SUBFOLDER] nor s3://BUCKET/PREFIX."
        )
    return Address(location=location, path=(match["path"] or "").strip("/"))


def take_snapshot(address: Address) -> Snapshot:
    path, url = address.path, address.location.url(address.path)
    location = open_host(address.location).resolved()
    host = open_host(location)
    found = dict(islice(host.files(path), MOST_FILES + 1))
    if not found:
        raise SourceError(f"{url} does not exist, or holds no files. Check the path.")
    if len(found) > MOST_FILES:
        raise SourceError(f"{url} has over {MOST_FILES:,} files, the limit. Name a subfolder.")
    root = path.rpartition("/")[2] if path in found else ""
    prefix = path.removesuffix(root) if root else path and f"{path}/"
    files = _as_folder(url, {name.removeprefix(prefix): file for name, file in found.items()})
    # The largest, since even a gated repository gives its README to anyone.
    host.require_access(prefix + max(files, key=lambda name: files[name].size))
    return Snapshot(location=replace(location, prefix=prefix), root=root, files=files)


def _as_folder(url: str, files: dict[str, RemoteFile]) -> dict[str, RemoteFile]:
    """A host allows names that a file system does not."""
    folders = set()
    for name in files:
        if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise SourceError(
                f"{url} lists {name!r}, which is no plain path within the dataset. "
                "Remove that file, or name a subfolder without it."
            )
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    for name in folders & files.keys():
        if files[name].size:  # an empty one only marks the folder
            raise SourceError(f"{url} has {name} both as a file and as a folder. Rename one.")
    return {name: files[name] for name in sorted(files.keys() - folders)}
