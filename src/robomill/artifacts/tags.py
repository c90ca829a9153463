"""Maintains `tags/<name>`, the links by which a user names trainings."""

import os
import re
from pathlib import Path

from robomill.artifacts.links import put_link
from robomill.artifacts.locks import lock
from robomill.artifacts.results import Results
from robomill.utils.errors import RobomillError, suggest

TAGS = "tags"
_TAG = re.compile(r"[^\W\d_][\w.-]{0,59}")
_LIKE_A_HASH = re.compile(r"(?=.*\d)[0-9a-f]{6,}")


def tag_link(results: Results, tag: str) -> Path:
    """Returns the path of a tag's link."""
    return results.root / TAGS / tag


def read_tags(results: Results) -> dict[str, str]:
    """Returns the id of the training's target that each tag names, whether or not it exists."""
    links = filter(Path.is_symlink, sorted((results.root / TAGS).glob("[!.]*")))
    return {
        link.name: os.path.relpath(link.parent / link.readlink(), results.root) for link in links
    }


def tagged(results: Results, name: str) -> str | None:
    """Returns the id that a tag names, or None for another word. Raises if it has two meanings."""
    if not (target := read_tags(results).get(name)):
        return None
    path, link = Path(name), tag_link(results, name)
    if path.exists() and path.resolve() != link.resolve():
        raise RobomillError(
            f"{name} is both a tag and a path. Write ./{name} for the path, or {link} for the tag."
        )
    if (home := results.experiment(name)).exists():
        raise RobomillError(f"{name} is both a tag and an experiment. Write {link} or {home}.")
    return target


def write_tag(results: Results, tag: str, target: str, *, force: bool = False) -> None:
    """Tags a training's target. Only with `force` is a tag taken from another."""
    if not _TAG.fullmatch(tag) or _LIKE_A_HASH.fullmatch(tag):
        raise RobomillError(
            f"{tag!r} cannot be a tag. Begin with a letter, go on with up to 59 letters, digits, "
            "`.`, `_` or `-`, and do not make it look like a hash."
        )
    if results.experiment(tag).exists() or Path(tag).exists():
        raise RobomillError(f"{tag} names an experiment or a path already, so choose another tag.")
    with lock(results.planner_file("planning"), shared=True, holder="gc"):
        if (other := read_tags(results).get(tag, target)) != target and not force:
            raise RobomillError(f"{tag} names {other} already. --force moves it.")
        put_link(results, tag_link(results, tag), results.folder(target))


def delete_tag(results: Results, tag: str) -> str:
    """Deletes a tag, and returns the id that it named."""
    tags = read_tags(results)
    if tag not in tags:
        raise RobomillError(
            f"There is no tag {tag!r}. {suggest(tag, tags) if tags else ''}".strip()
        )
    tag_link(results, tag).unlink()
    return tags[tag]
