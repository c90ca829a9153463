"""Forcing a step moves what it replaces to `trash/`. Nothing is deleted."""

import shutil
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from robomill.artifacts.locks import lock_all
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.spec import STEP_VERSIONS, is_untrained, own_folder
from robomill.files import timestamp


def discard(results: Results, forced: Collection[str]) -> Path | None:
    """Move the artifacts and what was made from them: all, or none if one is in use."""
    doomed = _with_dependents(results, forced)
    names = set(map(own_folder, forced))
    names |= {artifact for artifact in doomed if own_folder(artifact) not in names}
    present = {name for name in names if results.folder(name).exists()}
    if not present:
        return None
    folders = sorted(present, key=lambda name: list(STEP_VERSIONS).index(name.partition("/")[0]))
    trash = results.root / "trash" / timestamp()
    with lock_all([results.folder(name) for name in {*doomed, *folders}], wait=False):
        # Last steps first, so that a kill leaves nothing finished on top of a discarded input.
        for name in reversed(folders):
            (trash / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(results.folder(name), trash / name)
    return trash


def was_discarded(results: Results, artifact: str) -> bool:
    return any(results.root.glob(f"trash/*/{artifact}"))


def _with_dependents(results: Results, forced: Collection[str]) -> list[str]:
    """A step that is redone may come out otherwise, so what read it must go too, in whatever
    experiment. Only a training is too dear for that: it goes if it is itself forced."""
    folders = set(map(own_folder, forced))
    artifacts = list(results.artifacts()) if forced else []
    doomed = [artifact for artifact in artifacts if own_folder(artifact) in folders]
    readers: dict[str, list[str]] = defaultdict(list)
    for artifact in artifacts if doomed else []:
        is_dear = artifact.startswith("train/") and not is_untrained(artifact)
        if results.is_finished(artifact) and not is_dear:
            for source in read_manifest(results.folder(artifact)).spec.upstream:
                readers[source].append(artifact)
    for artifact in doomed:  # which grows meanwhile
        doomed += readers.pop(artifact, [])
    return list(dict.fromkeys(doomed))
