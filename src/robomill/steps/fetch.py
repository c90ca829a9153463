"""Brings files into the results, so that later jobs need no network."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from robomill.artifacts.job import Job
from robomill.artifacts.remotes import (
    ChangedError,
    asking_hub,
    asking_s3,
    describe_object,
    naming_pin,
    s3_client,
)
from robomill.config.fetch import (
    DemoRecording,
    Fetched,
    HubFiles,
    LocalFiles,
    Location,
    RemoteFile,
    S3Files,
    ShardFiles,
)
from robomill.errors import RobomillError
from robomill.files import share
from robomill.sources.fingerprint import require_unchanged
from robomill.sources.remote.downloads import FOLDER, bring


def run(job: Job) -> None:
    any_kind: Any = Fetched
    match job.config("files", any_kind):
        case HubFiles() as files:
            _from_hub(files, job)
        case S3Files() as files:
            _from_s3(files, job)
        case LocalFiles(root=root, fingerprints=fingerprints):
            for name in fingerprints:  # copied, since their owner may write to them again
                shutil.copyfile(Path(root, name), _place(job, name))
            require_unchanged(job.results, Path(root), fingerprints)
        case ShardFiles(files=own):
            wanted = job.config("metadata", dict[str, RemoteFile]) | own
            with naming_pin(job.config("pin", str)):
                bring(
                    job.config("location", Location),
                    wanted,
                    job.results.downloads,
                    job.out / FOLDER,
                )
        case DemoRecording() as recording:
            _record(recording, job.out, job.threads)
    _check(job.spec.config.get("key"), job.out)


def _place(job: Job, name: str) -> Path:
    path = job.out / (name if job.spec.config.get("keeps_folders") else Path(name).name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _check(key: str | None, folder: Path) -> None:
    """The GPU jobs that describe, embed and encode come before preflight."""
    if key == "text.encoder":
        from robomill.features.text_encoder import check_text_encoder

        check_text_encoder(folder)
    elif key == "codec.wan_vae":
        from robomill.features.wan_vae import WanVae

        WanVae(folder)
    elif key == "captions.vlm":
        from robomill.features.captioner import check_captioner

        check_captioner(folder)


def _from_hub(files: HubFiles, job: Job) -> None:
    from huggingface_hub import hf_hub_download

    def download(name: str) -> str:
        return hf_hub_download(files.repository, name, revision=files.commit)

    key = job.config("key", str)
    with asking_hub(key, files.repository, files.commit), ThreadPoolExecutor(job.threads) as pool:
        paths = [Path(path) for path in pool.map(download, files.names)]
    for name, path in zip(files.names, paths, strict=True):
        share(path, _place(job, name))


def _from_s3(files: S3Files, job: Job) -> None:
    key, url = job.config("key", str), f"s3://{files.bucket}/{files.prefix}"
    with naming_pin(job.config("pin", str)), asking_s3(key, url):
        client = s3_client()

        def require_as_pinned(name: str) -> None:
            if describe_object(client, files.bucket, files.prefix + name) != files.objects[name]:
                raise ChangedError(url + name)

        for name in files.objects:
            require_as_pinned(name)
        for name in files.objects:
            client.download_file(files.bucket, files.prefix + name, str(_place(job, name)))
            require_as_pinned(name)


def _record(recording: DemoRecording, out: Path, workers: int) -> None:
    try:
        from robomill.demo.record import record_pusht
    except ImportError as error:
        raise RobomillError(
            f"The demo needs gym-pusht, which `make demo` installs: {error}"
        ) from None
    record_pusht(out, episodes=recording.episodes, seed=recording.seed, workers=workers)
