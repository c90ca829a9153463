"""Downloads a model's pinned files. `key` is where the config names the model."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from robomill.artifacts.remotes import (
    ChangedError,
    asking_hub,
    asking_s3,
    describe_object,
    s3_client,
)
from robomill.config.fetch import HubFiles, S3Files


def from_hub(key: str, files: HubFiles, threads: int = 1) -> list[Path]:
    """Their places in the Hub's cache, in the order of `files.names`."""
    from huggingface_hub import hf_hub_download

    def download(name: str) -> Path:
        return Path(hf_hub_download(files.repository, name, revision=files.commit))

    with asking_hub(key, files.repository, files.commit), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(download, files.names))


def from_s3(key: str, files: S3Files, place: Callable[[str], Path]) -> None:
    """Raises ChangedError for an object that is not as pinned, before or after its download."""
    url = f"s3://{files.bucket}/{files.prefix}"
    with asking_s3(key, url):
        client = s3_client()

        def require_as_pinned(name: str) -> None:
            if describe_object(client, files.bucket, files.prefix + name) != files.objects[name]:
                raise ChangedError(url + name)

        for name in files.objects:
            require_as_pinned(name)
        for name in files.objects:
            client.download_file(files.bucket, files.prefix + name, str(place(name)))
            require_as_pinned(name)
