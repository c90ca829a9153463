"""Pins a pretrained model to its exact files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robomill.artifacts.results import Results
from robomill.artifacts.spec import digest
from robomill.config.features import Pretrained
from robomill.config.fetch import MODEL_FILES, HubFiles, LocalFiles
from robomill.errors import ConfigError
from robomill.files import read_json, write_json
from robomill.plan.steps import Steps
from robomill.sources.fingerprint import fingerprints


@dataclass(frozen=True)
class PinnedModel:
    label: str
    fetch: list[str]
    config: dict[str, Any]
    """Its `config.json`."""


def plan_pretrained(steps: Steps, results: Results, key: str, model: Pretrained) -> PinnedModel:
    """`key` is where the config names the model."""
    root = Path(model.source).expanduser()
    files: HubFiles | LocalFiles
    if root.is_dir():
        files, config = _pin_folder(results, key, root.absolute(), model.folders or ["."])
        label = "folder"
    else:
        files, config = _pin_hub(results, key, model)
        label = re.sub(r"[^\w.]+", "-", "-".join([root.name, *model.folders[:1]])).lower()
    return PinnedModel(label, steps.add(f"fetch/{key}", label, {"files": files}, {}), config)


def _pin_folder(
    results: Results, key: str, root: Path, folders: list[str]
) -> tuple[LocalFiles, dict[str, Any]]:
    paths = [p for name in folders for pattern in MODEL_FILES for p in (root / name).glob(pattern)]
    config = root / folders[0] / "config.json"
    if config not in paths or not any(path.suffix == ".safetensors" for path in paths):
        raise ConfigError(
            f"{key}.source={root}: {config.parent} needs a config.json and .safetensors weights. "
            f"{key}.folders names the subfolders to use; [] is the folder itself."
        )
    names = sorted(path.relative_to(root).as_posix() for path in paths)
    files = LocalFiles(root=str(root), fingerprints=fingerprints(results, root, names))
    return files, read_json(config)


def _pin_hub(results: Results, key: str, model: Pretrained) -> tuple[HubFiles, dict[str, Any]]:
    """The Hub is asked once. After that planning works offline, and `main` does not move."""
    name = "/".join([*model.folders[:1], "config.json"])
    saved = results.planner_file(f"revisions/{digest([model.source, model.revision, name])}.json")
    if not saved.exists():
        from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

        try:
            path = Path(hf_hub_download(model.source, name, revision=model.revision))
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{key}.source={model.source} is no folder, and the Hub did not give its {name} "
                f"at revision {model.revision}: {error}"
            ) from None
        commit = path.parents[name.count("/")].name  # the cache's snapshots/<commit>/
        pin = {"source": model.source, "revision": model.revision, "commit": commit}
        write_json(saved, pin | {"config": read_json(path)})
    pinned = read_json(saved)
    files = HubFiles(repository=model.source, commit=pinned["commit"], folders=model.folders)
    return files, pinned["config"]
