"""Gathers the files of an export's text encoder in one folder, as the fetch step does."""

from pathlib import Path, PurePosixPath

from robomill.config.export import PinnedFiles
from robomill.config.fetch import HubFiles, LocalFiles, S3Files, file_names
from robomill.errors import RobomillError, some
from robomill.sources.fingerprint import fingerprint
from robomill.sources.remote.model_files import from_hub, from_s3

KEY = "text.encoder"


def gather(files: PinnedFiles, copy: Path | None, out: Path) -> None:
    """From `copy` if it is given, or else from where the export says. Local files are linked."""
    names = file_names(files)
    if strays := [n for n in names if n.startswith("/") or ".." in PurePosixPath(n).parts]:
        raise RobomillError(f"The export names {some(strays)}, outside its text encoder's source.")
    if copy:
        _link(_in_folder(files, copy), out)
    elif isinstance(files, HubFiles):
        _link(from_hub(KEY, files), out)
    elif isinstance(files, LocalFiles) and files.root:
        _link(_in_folder(files, Path(files.root)), out)
    elif isinstance(files, S3Files) and files.bucket:
        from_s3(KEY, files, lambda name: out / Path(name).name)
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
