"""File operations that a kill at any moment cannot leave half done."""

import json
import os
import shutil
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _unique_draft(path)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_link(path: Path, target: Path) -> None:
    """Point `path` at `target`, relatively, so that the folder above both can be moved."""
    relative = Path(os.path.relpath(target, path.parent))
    if path.is_symlink() and path.readlink() == relative:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _unique_draft(path)
    draft.symlink_to(relative)
    draft.replace(path)


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.draft")


def fresh_draft(folder: Path) -> Path:
    """An empty hidden folder beside `folder`, to fill and `publish`. The caller holds a lock."""
    draft = draft_of(folder)
    if draft.exists():
        shutil.rmtree(draft)
    draft.mkdir(parents=True)
    return draft


def publish(draft: Path, folder: Path) -> None:
    """Put a filled draft in place, whole even after a power cut."""
    for path in [*draft.rglob("*"), draft]:
        flush(path)
    draft.replace(folder)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(folder: Path) -> None:
    """It is hidden first, so that half a folder never shows under its name."""
    draft = fresh_draft(folder)
    folder.replace(draft)
    shutil.rmtree(draft)


def timestamp() -> str:
    """A name that sorts by time."""
    return datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")


def share(source: Path, destination: Path) -> None:
    """Give a file that never changes a second name; across file systems, copy it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, destination)


def _unique_draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")
