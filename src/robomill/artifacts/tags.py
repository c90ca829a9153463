"""Maintains `tags/<name>`, the links by which a user names trainings."""

import os
from pathlib import Path

from robomill.artifacts.results import Results

TAGS = "tags"


def tag_link(results: Results, tag: str) -> Path:
    """Returns the path of a tag's link."""
    return results.root / TAGS / tag


def read_tags(results: Results) -> dict[str, str]:
    """Returns the id of the training's target that each tag names, whether or not it exists."""
    links = filter(Path.is_symlink, sorted((results.root / TAGS).glob("[!.]*")))
    return {
        link.name: os.path.relpath(link.parent / link.readlink(), results.root) for link in links
    }
