"""Brings files into the results, so that later jobs need no network."""

import shutil
from pathlib import Path
from typing import Any

from robomill.artifacts.job import Job
from robomill.config.fetch import MODEL_FILES, DemoRecording, Fetched, HubFiles, LocalFiles
from robomill.errors import RobomillError
from robomill.files import share
from robomill.sources.fingerprint import require_unchanged


def run(job: Job) -> None:
    any_kind: Any = Fetched
    match job.config("files", any_kind):
        case HubFiles() as files:
            _download(files, job.out)
        case LocalFiles(root=root, fingerprints=fingerprints):
            for name in fingerprints:  # copied, since their owner may write to them again
                shutil.copyfile(Path(root, name), job.out / Path(name).name)
            require_unchanged(job.results, Path(root), fingerprints)
        case DemoRecording() as recording:
            _record(recording, job.out, job.threads)


def _download(files: HubFiles, out: Path) -> None:
    from huggingface_hub import snapshot_download

    folders = [f"{folder}/" for folder in files.folders] or [""]
    patterns = [folder + pattern for folder in folders for pattern in MODEL_FILES]
    try:
        snapshot = snapshot_download(
            files.repository,
            revision=files.commit,
            allow_patterns=patterns,
            ignore_patterns=[f"{folder}*/*" for folder in folders],
        )
    except OSError as error:
        raise RobomillError(f"{files.repository} could not be fetched: {error}") from None
    for pattern in patterns:
        for path in Path(snapshot).glob(pattern):
            share(path, out / path.name)
    if not any(out.glob("*.safetensors")):
        raise RobomillError(
            f"{files.repository} has no .safetensors weights at {files.commit}, "
            "and pickled ones are not loaded. Name a revision that has them."
        )


def _record(recording: DemoRecording, out: Path, workers: int) -> None:
    try:
        from robomill.demo.record import record_pusht
    except ImportError as error:
        raise RobomillError(
            f"The demo needs gym-pusht, which `make demo` installs: {error}"
        ) from None
    record_pusht(out, episodes=recording.episodes, seed=recording.seed, workers=workers)
