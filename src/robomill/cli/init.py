"""`robomill init`: a project folder."""

import shlex
from pathlib import Path

from robomill.config.compose import WORKFLOW
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import write_bytes, write_link

IGNORED = b"/results/\n/.snakemake/\n__pycache__/\n"


def make_project(folder: Path) -> None:
    """Writes a project's files to `folder`, keeping any that already exist."""
    files = _files_in(WORKFLOW / "workflow/project", Path())
    files |= _files_in(WORKFLOW / "profiles", Path("profiles"))
    files[Path(".gitignore")] = IGNORED
    snakefile = folder / "Snakefile"
    if snakefile.exists() and b"from robomill import SNAKEFILE" not in snakefile.read_bytes():
        raise RobomillError(
            f"{snakefile} is another workflow's. Choose another folder, or add robomill to it as "
            "a module, as docs/projects.md shows."
        )
    link = Path("slurm")  # `--profile slurm` does not look in profiles/
    kept = [name for name in [*files, link] if _is_taken(folder / name)]
    for name, content in files.items():
        if name not in kept:
            write_bytes(folder / name, content)
    if link not in kept:
        write_link(folder / link, folder / "profiles/slurm")
    if kept:
        print(f"Kept as they are: {format_list(kept)}")
    print(
        f"Made a project in {folder}. Next:\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  robomill run                                        # the demo\n"
        "  robomill run experiment=my_arm dataset.source=PATH  # a policy for your recordings\n"
        "  robomill run experiment=mine dataset.source=PATH    # config/experiment/mine.yaml"
    )


def _files_in(folder: Path, place: Path) -> dict[Path, bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {place / path.relative_to(folder): path.read_bytes() for path in paths}


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()
