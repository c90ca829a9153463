"""Gathers the files of an export's text encoder in one folder, as the fetch step does."""

from pathlib import Path, PurePosixPath

from robomill.artifacts.remotes import asking_hub, asking_s3, describe_object, s3_client
from robomill.config.export import PinnedFiles
from robomill.config.fetch import HubFiles, LocalFiles, S3Files, file_names
from robomill.errors import RobomillError, some
from robomill.sources.fingerprint import fingerprint

KEY = "text.encoder"


def gather(files: PinnedFiles, copy: Path | None, out: Path) -> None:
    """From `copy` if it is given, or else from where the export says. Local files are linked."""
    names = file_names(files)
    if strays := [n for n in names if n.startswith("/") or ".." in PurePosixPath(n).parts]:
        raise RobomillError(f"The export names {some(strays)}, outside its text encoder's source.")
    if copy:
        _link(_in_folder(files, copy), out)
    elif isinstance(files, HubFiles):
        _link(_from_hub(files), out)
    elif isinstance(files, LocalFiles) and files.root:
        _link(_in_folder(files, Path(files.root)), out)
    elif isinstance(files, S3Files) and files.bucket:
        _from_s3(files, out)
    else:
        raise RobomillError(f"The export does not say where its files are: {some(names)}.")


def _link(paths: list[Path], out: Path) -> None:
    for path in paths:
        (out / path.name).symlink_to(path.absolute())


def _in_folder(files: PinnedFiles, folder: Path) -> list[Path]:
    """It is laid out like the source, or is flat like a fetched one."""
    paths = {
        name: folder / (name if (folder / name).exists() else Path(name).name)
        for name in file_names(files)
    }
    if missing := [name for name, path in paths.items() if not path.is_file()]:
        raise RobomillError(f"{folder} has no {some(missing)}.")
    pinned = files.fingerprints if isinstance(files, LocalFiles) else {}
    if changed := [name for name in pinned if fingerprint(paths[name]) != pinned[name]]:
        raise RobomillError(f"{folder} has another {some(changed)} than training had.")
    return list(paths.values())


def _from_hub(files: HubFiles) -> list[Path]:
    from huggingface_hub import hf_hub_download

    repository, commit = files.repository, files.commit
    with asking_hub(KEY, repository, commit):
        return [Path(hf_hub_download(repository, name, revision=commit)) for name in files.names]


def _from_s3(files: S3Files, out: Path) -> None:
    url = f"s3://{files.bucket}/{files.prefix}"
    with asking_s3(KEY, url):
        client = s3_client()
        for name, pinned in files.objects.items():
            if describe_object(client, files.bucket, files.prefix + name) != pinned:
                raise RobomillError(f"{url}{name} has changed or gone since training.")
        for name in files.objects:
            client.download_file(files.bucket, files.prefix + name, str(out / Path(name).name))
