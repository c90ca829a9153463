"""Writes the episode viewer, and reads back what it holds without a browser."""

import base64
import io
import json
import re
from urllib.parse import unquote

import av
import numpy as np
from typer.testing import CliRunner

from robomill.cli.main import app
from support import datasets


def check(source, *words):
    return CliRunner().invoke(app, ["check", *map(str, (source, *words))], catch_exceptions=False)


def listed(page):
    """The page's episodes by id."""
    return {int(own["id"]): own for own in _dataset(page)["episodes"]}


def loaded(page, episode):
    """An episode's script, with `videos` as arrays of frames by camera."""
    script = page.parent / unquote(_dataset(page)["folder"]) / f"{episode}.js"
    content = json.loads(script.read_text().removeprefix("episodeLoaded(").removesuffix(");\n"))
    return content | {"videos": {own["camera"]: _frames(own) for own in content["videos"]}}


def renumber(root, old, new):
    """Gives an episode of `write_v2` another id. Its pictures keep the old number."""
    for place in (datasets.data_file, datasets.video_file):
        place(root, old).rename(place(root, new))
    datasets.edit_table(datasets.data_file(root, new), episode_index=lambda ids: [new] * len(ids))
    datasets.edit_info(root, chunks_size=2**63 - 1)
    lines = root / "meta/episodes.jsonl"
    lines.write_text(lines.read_text().replace(f'_index": {old},', f'_index": {new},'))


def _dataset(page):
    return json.loads(re.search('<script id="dataset"[^>]*>(.*?)</script>', page.read_text())[1])


def _frames(video):
    with av.open(io.BytesIO(base64.b64decode(video["content"]))) as container:
        return np.array([own.to_ndarray(format="rgb24") for own in container.decode(video=0)])
