"""Finds an export, in a folder or on the Hub, and checks it before anything is built from it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from robomill.artifacts.integrity import damaged
from robomill.artifacts.remotes import LOG_IN
from robomill.config.base import parse
from robomill.config.export import FORMAT, LOADED, SETTINGS, TRAINED_ON, ExportSettings, is_hub_id
from robomill.config.model import BLUEPRINT, Blueprint, require_known_type
from robomill.utils.errors import ConfigError, RobomillError, format_list
from robomill.utils.files import read_json


def names_repository(export: str | os.PathLike[str]) -> bool:
    """Returns whether `export` is a Hub id. An existing path of the same name takes precedence."""
    return isinstance(export, str) and is_hub_id(export) and not Path(export).exists()


def local_export(export: str | os.PathLike[str]) -> Path:
    """Returns the folder, after checking that it is an export and no link leads out of it."""
    folder = Path(export).expanduser()
    if not folder.is_dir() and (members := sorted(folder.parent.glob("*=*/export"))):
        raise RobomillError(
            f"{folder.parent} is a sweep. Name a member's: {format_list(members, 4)}."
        )
    if not folder.is_dir():
        raise RobomillError(
            f"{os.fspath(export)} is no folder. Name an export's, such as "
            "results/experiments/NAME/export, or its repository on the Hub as owner/name. A "
            "checkpoint's folder works too, and so does a run that `robomill runs` lists."
        )
    if not (folder / SETTINGS).exists():
        raise RobomillError(f"{folder} is no export: it has no {SETTINGS}.")
    _require_contained(folder)
    return folder


def downloaded_export(repository: str, revision: str | None) -> Path:
    """Downloads an export to the Hub cache, which also works offline, and returns its folder.

    The weights are downloaded only if this version can read the settings and knows the model.
    """
    from huggingface_hub import hf_hub_download, snapshot_download

    with _asking(repository, revision):
        folder = Path(hf_hub_download(repository, SETTINGS, revision=revision)).parent
        commit = folder.name  # so that a push meanwhile cannot mix two exports
        read_settings(folder)
        require_known_model(Path(hf_hub_download(repository, BLUEPRINT, revision=commit)).parent)
        patterns = [pattern for name in (*LOADED, TRAINED_ON) for pattern in (name, f"{name}/*")]
        return Path(snapshot_download(repository, revision=commit, allow_patterns=patterns))


def read_settings(folder: Path) -> ExportSettings:
    """Reads an export's settings. Raises if they are damaged or have a newer format."""
    stored = _read_object(folder / SETTINGS, FORMAT)
    try:
        return parse(ExportSettings, stored)
    except ConfigError as error:
        raise damaged(folder / SETTINGS, error) from None


def require_known_model(folder: Path) -> None:
    """Raises if the export's blueprint has a newer format or an unknown model type."""
    path = folder / BLUEPRINT
    require_known_type(_read_object(path, Blueprint.format), str(path))


def _read_object(path: Path, newest: int) -> dict[str, Any]:
    """Reads a JSON file and checks its format number, since a copied export has no manifest."""
    try:
        stored = dict(read_json(path))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, error) from None
    if isinstance(version := stored.get("format"), int) and version > newest:
        raise RobomillError(
            f"{path} has format {version}, and this robomill reads up to {newest}. "
            "Upgrade robomill."
        )
    return stored


def _require_contained(folder: Path) -> None:
    home = folder.resolve()
    if home.parent.name == "snapshots" and home.parents[1].name.startswith("models--"):
        home = home.parents[2]  # the Hub's cache, where every file is a link
    for name in LOADED:
        for path in [folder / name, *(folder / name).rglob("*")]:
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(home):
                raise RobomillError(
                    f"{path} is a link that leads out of the export. If you trust it, load a copy "
                    "that `cp -rL` makes."
                )


@contextmanager
def _asking(repository: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except RobomillError:
        raise
    except errors.GatedRepoError:
        raise RobomillError(
            f"{repository} is gated. Accept its terms on the Hub, then run {LOG_IN}."
        ) from None
    except errors.RevisionNotFoundError:
        raise RobomillError(
            f"{repository} has no revision {revision}. Name a branch, tag or commit of it."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise RobomillError(
            f"{repository} is no export: it lacks {SETTINGS} or {BLUEPRINT}."
        ) from None
    except Exception as error:  # the Hub's versions differ in their HTTP library's errors
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 404):
            raise RobomillError(
                f"{repository} is no folder, and no repository that the Hub shows you. "
                f"Check the name; for a private one, run {LOG_IN}."
            ) from None
        raise RobomillError(
            f"{repository} is no folder, and the Hub did not give it. "
            f"Check the name and the network. ({error})"
        ) from None
