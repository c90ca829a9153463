"""Chooses the files of a pretrained model, and pins their exact versions."""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, Protocol

from robomill.artifacts.manifest import MANIFEST, RECEIPT
from robomill.artifacts.memos import read_pin
from robomill.artifacts.remotes import asking_hub, asking_s3, describe_object, s3_client
from robomill.artifacts.results import Results
from robomill.config.base import plain, section
from robomill.config.encoders import Pretrained
from robomill.config.model import BLUEPRINT
from robomill.config.step_settings import (
    MODEL_CONFIG,
    TORCH_BIN,
    HubFiles,
    LocalFiles,
    S3Files,
    file_names,
    is_weights,
)
from robomill.data.io.fingerprint import fingerprints
from robomill.pipeline.plan import PlanBuilder
from robomill.steps import fetch as fetch_step
from robomill.utils.errors import ConfigError, format_list, suggest
from robomill.utils.files import unless_read_only, write_json

FOLDER_SUFFIXES = (".json", ".model", ".safetensors", ".jinja", "merges.txt")
"""Torch files are left out, since Cosmos keeps a VAE in the folder of its T5 tokenizer."""


class Lister(Protocol):
    """Lists the files of a local, Hub or S3 source."""

    def __call__(self, folder: PurePosixPath, deep: bool = False) -> Iterable[str]:
        """Returns the files directly in `folder`, or with `deep` the paths of all below it."""


class Selection(NamedTuple):
    """Chooses other files than a pretrained model's usual ones. They keep their folders."""

    name: str
    choose: Callable[[Lister], list[str]]


def choose_files(
    key: str, model: Pretrained, lister: Lister, *, has_weights: bool = True
) -> list[str]:
    """Returns the paths to fetch. They go into one folder, so their names must all differ."""
    folders = model.folders or ([] if model.files else ["."])
    paths = {path for folder in folders for path in _of_folder(key, model, folder, lister)}
    paths |= {path for pattern in model.files for path in _matching(key, model, pattern, lister)}
    if has_weights and not any(is_weights(path.name) for path in paths):
        others = (
            PurePosixPath(f, name) for f in folders for name in visible(lister(PurePosixPath(f)))
        )
        paths |= {path for path in others if fnmatchcase(path.name, TORCH_BIN)}
    by_name: dict[str, PurePosixPath] = {}
    for path in sorted(paths):
        if by_name.setdefault(path.name, path) != path:
            raise ConfigError(
                f"{key}: {by_name[path.name]} and {path} would both be fetched as {path.name}. "
                f"Leave one's folder out of {key}.folders, and name what is needed in {key}.files."
            )
    return sorted(map(str, paths))


def require_weights(key: str, model: Pretrained, paths: list[str]) -> None:
    """Raises a ConfigError unless one of the paths is a weights file."""
    names = [PurePosixPath(path).name for path in paths]
    if not any(map(is_weights, names)):
        raise ConfigError(
            f"{key}.source={model.source} gives no weights, only {format_list(names)}. "
            f"{key}.folders takes the .safetensors of subfolders, and {key}.files names a .pt or "
            ".pth file."
        )


def require_no_choice(key: str, model: Pretrained) -> None:
    """Raises a ConfigError if `folders` or `files` is set for a source that is one file."""
    if model.folders or model.files:
        raise ConfigError(
            f"{key}.source={model.source} is one file, so there is nothing to choose from. "
            f"Set {key}.folders=[] and {key}.files=[], or name its folder as the source."
        )


def _of_folder(key: str, model: Pretrained, folder: str, lister: Lister) -> list[PurePosixPath]:
    path = _within(f"{key}.folders", folder)
    names = visible(lister(path))
    if taken := [path / name for name in names if name.lower().endswith(FOLDER_SUFFIXES)]:
        return taken
    raise ConfigError(
        f"{key}.source={model.source} has no {format_list(FOLDER_SUFFIXES)} file in {path}/ (its "
        f"files: {format_list(names)}). {key}.folders names subfolders, or is []; {key}.files "
        "names any file."
    )


def _matching(key: str, model: Pretrained, pattern: str, lister: Lister) -> list[PurePosixPath]:
    path = _within(f"{key}.files", pattern)
    names = visible(lister(path.parent))
    if path.name in names:  # which may have brackets in it
        return [path]
    if taken := [path.parent / name for name in names if fnmatchcase(name, path.name)]:
        return taken
    advice = suggest(path.name, names) if names else f"It has no files in {path.parent}/."
    raise ConfigError(f"{key}.files: {model.source} has no {pattern}. {advice}")


def _within(key: str, name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ConfigError(f"{key} has {name}. Give a path within the source.")
    return path


def visible(names: Iterable[str]) -> list[str]:
    """Drops hidden files, and a manifest and receipt that would be mistaken for the fetch's."""
    return sorted(n for n in names if "/." not in f"/{n}" and n not in (MANIFEST, RECEIPT))


_Chooser = Callable[[Lister], list[str]]
_FLAT = {"Delimiter": "/"}


@dataclass(frozen=True)
class PinnedModel:
    """Describes a pretrained model whose files are pinned and whose fetch is planned."""

    label: str
    fetch: list[str]
    config: dict[str, Any] | None
    """Its blueprint, or else its `config.json`, if it has either."""
    files: list[str]
    size: int | None = None
    """The bytes of its files, if the host has told them."""


@section
class _Pin:
    format: Literal[1] = 1
    files: HubFiles | S3Files | LocalFiles
    config: dict[str, Any] | None
    size: int | None = None


def plan_pretrained(
    steps: PlanBuilder,
    results: Results,
    key: str,
    model: Pretrained,
    *,
    has_weights: bool = True,
    selection: Selection | None = None,
) -> PinnedModel:
    """Pins the files of the model that the config names as `key`, and plans their fetch.

    The Hub or S3 is asked once. After that planning works offline, and `main` does not move.
    """
    path, is_s3 = Path(model.source).expanduser(), model.source.startswith("s3://")
    is_local = not is_s3 and (
        path.exists() or is_weights(path.name) or model.source.startswith(("/", ".", "~"))
    )
    if (is_local or is_s3) and model.revision != "main":
        raise ConfigError(
            f"{key}.revision={model.revision} is for the Hub, not for {model.source}. "
            f"Set {key}.revision=main."
        )
    saved = results.pin([model, selection.name] if selection else model)
    choose = (
        selection.choose
        if selection
        else partial(choose_files, key, model, has_weights=has_weights)
    )
    if is_local:
        pin = _pin_local(results, key, model, choose, path.absolute())
    elif saved.exists():
        pin = read_pin(saved, _Pin)
    else:
        pin = (_pin_s3 if is_s3 else _pin_hub)(key, model, choose)
    if has_weights:
        require_weights(key, model, file_names(pin.files))
    if not (is_local or saved.exists()):
        with unless_read_only():
            write_json(saved, plain(pin))
    label = _label(pin.files)
    settings = fetch_step.Settings(
        files=pin.files,
        keeps_folders=bool(selection),
        key=key,
        pin=None if is_local else str(saved),
    )
    fetch = steps.add(f"fetch/{key}", label, settings, {})
    steps.pretrained[key] = PinnedModel(label, fetch, pin.config, file_names(pin.files), pin.size)
    return steps.pretrained[key]


def plan_pinned(
    steps: PlanBuilder, key: str, files: HubFiles | S3Files | LocalFiles
) -> PinnedModel:
    """Plans the fetch of files that an earlier plan has pinned. Their config is not read."""
    settings = fetch_step.Settings(files=files, key=key)
    fetch = steps.add(f"fetch/{key}", _label(files), settings, {})
    return PinnedModel(_label(files), fetch, None, file_names(files))


def _pin_local(results: Results, key: str, model: Pretrained, choose: _Chooser, path: Path) -> _Pin:
    def lister(folder: PurePosixPath, deep: bool = False) -> list[str]:
        found = (path / folder).glob("**/*" if deep else "*")
        return [p.relative_to(path / folder).as_posix() for p in found if not p.is_dir()]

    if path.is_dir():
        root, names = path, choose(lister)
    elif path.exists() and is_weights(path.name):
        require_no_choice(key, model)
        root, names = path.parent, [path.name]
    else:
        raise ConfigError(
            f"{key}.source={model.source}: there is no folder at {path}. Only a .safetensors, .pt "
            "or .pth file can be named by itself."
        )
    found = fingerprints(results, root, names)
    if broken := [name for name in names if found[name] is None]:
        raise ConfigError(f"{key}.source: {root / broken[0]} links to nothing. Copy it again.")
    config = _config(key, names, lambda name: (root / name).read_bytes())
    size = sum((root / name).stat().st_size for name in names)
    return _Pin(files=LocalFiles(root=str(root), fingerprints=found), config=config, size=size)


def _pin_hub(key: str, model: Pretrained, choose: _Chooser) -> _Pin:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url

    def lister(folder: PurePosixPath, deep: bool = False) -> list[str]:
        within = (p for p in paths if folder in (p.parents if deep else [p.parent]))
        return [str(path.relative_to(folder)) for path in within]

    repository = model.source
    with asking_hub(key, repository, model.revision):
        info = HfApi().model_info(repository, revision=model.revision, files_metadata=True)
        commit = str(info.sha)
        paths = [PurePosixPath(file.rfilename) for file in info.siblings or []]
        names = choose(lister)
        sizes = {file.rfilename: file.size for file in info.siblings or []}
        # A gated repository shows its list of files to anyone, and a mirror's may lack the sizes.
        asked = {_main(names).as_posix(), *(name for name in names if sizes[name] is None)}
        urls = (hf_hub_url(repository, name, revision=commit) for name in asked)
        with ThreadPoolExecutor() as threads:
            answers = threads.map(get_hf_file_metadata, urls)
            sizes |= {name: answer.size for name, answer in zip(asked, answers, strict=True)}
        config = _config(
            key, names, lambda n: Path(hf_hub_download(repository, n, revision=commit)).read_bytes()
        )
    known = [size for name in names if (size := sizes[name]) is not None]
    size = sum(known) if len(known) == len(names) else None
    files = HubFiles(repository=repository, commit=commit, names=names)
    return _Pin(files=files, config=config, size=size)


def _pin_s3(key: str, model: Pretrained, choose: _Chooser) -> _Pin:
    bucket, _, path = model.source.removeprefix("s3://").partition("/")
    last = path.rpartition("/")[2]
    with asking_s3(key, model.source):
        client = s3_client()

        def lister(folder: PurePosixPath, deep: bool = False) -> list[str]:
            start = prefix + "".join(f"{part}/" for part in folder.parts)
            paginator = client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=bucket, Prefix=start, **({} if deep else _FLAT))
            keys = (item["Key"] for page in pages for item in page.get("Contents", []))
            return [found.removeprefix(start) for found in keys if not found.endswith("/")]

        if is_weights(last):
            require_no_choice(key, model)
            prefix, names = path.removesuffix(last), [last]
        else:
            prefix = f"{path}/" if last else path
            names = choose(lister)
        objects = {}
        for name in names:
            if not (found := describe_object(client, bucket, prefix + name)):
                raise ConfigError(f"{key}.source: there is no s3://{bucket}/{prefix}{name}.")
            objects[name] = found
        config = _config(
            key, names, lambda n: client.get_object(Bucket=bucket, Key=prefix + n)["Body"].read()
        )
    files = S3Files(bucket=bucket, prefix=prefix, objects=objects)
    return _Pin(files=files, config=config, size=sum(own.size for own in objects.values()))


def _config(key: str, names: list[str], read: Callable[[str], bytes]) -> dict[str, Any] | None:
    configs = (name for name in names if PurePosixPath(name).name == MODEL_CONFIG)
    name = BLUEPRINT if BLUEPRINT in names else next(configs, None)
    if name is None:
        return None
    content = read(name)
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key}.source: its {name} is no JSON object: {error}") from None


def _main(names: list[str]) -> PurePosixPath:
    """Returns the first weights file, or else the first file."""
    return max(map(PurePosixPath, names), key=lambda path: is_weights(path.name))


def _label(files: HubFiles | S3Files | LocalFiles) -> str:
    if not isinstance(files, HubFiles):  # identified by content, not by location
        return files.kind
    words = [files.repository.rpartition("/")[2], *_main(files.names).parent.parts]
    return re.sub(r"[^\w.]+", "-", "-".join(words)).lower()
