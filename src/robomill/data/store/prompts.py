"""Stores the VLM's descriptions, the prompt of each row, and each prompt's embedding."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from robomill.artifacts.spec import Spec
from robomill.data.store.packed import PackedArray, write_packed
from robomill.data.store.staged import EPISODE, TASKS, Record, read_records
from robomill.utils.errors import RobomillError, format_list

DESCRIPTIONS = pa.schema([EPISODE, ("text", pa.string()), ("cut", pa.bool_())])
CAPTIONS = pa.schema([*TASKS, ("origin", pa.string()), ("prompt", pa.string())])
DTYPE = "float16"


def write_descriptions(folder: Path, descriptions: list[Record]) -> None:
    """Writes the VLM's description of each episode, as records of the DESCRIPTIONS schema."""
    table = pa.Table.from_pylist(descriptions, DESCRIPTIONS)
    pq.write_table(table, folder / "descriptions.parquet")


def read_descriptions(folder: Path) -> dict[int, str]:
    """Returns the VLM's description of each episode, by episode id."""
    return {row["episode"]: row["text"] for row in read_records(folder / "descriptions.parquet")}


def write_captions(folder: Path, captions: list[Record]) -> None:
    """Writes a CAPTIONS record for each run of rows that share a prompt."""
    pq.write_table(pa.Table.from_pylist(captions, CAPTIONS), folder / "captions.parquet")


class Captions:
    """Looks up the prompt of any row of an episode, across all shards."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._runs: dict[int, list[tuple[int, str]]] = defaultdict(list)
        self.described: set[int] = set()
        """The episodes whose text a vision-language model wrote."""
        for folder in shards:
            for run in read_records(folder / "captions.parquet"):
                self._runs[run["episode"]].append((run["start"], run["prompt"]))
                if run.get("origin") == "model":
                    self.described.add(run["episode"])

    def at(self, episode: int, row: int) -> str:
        """Returns the prompt that applies at `row`."""
        runs = self._runs[episode]
        return runs[bisect_right(runs, row, key=lambda run: run[0]) - 1][1]

    def runs(self, episode: int) -> list[tuple[int, str]]:
        """Returns (first row, prompt) for each run of rows that share a prompt."""
        return self._runs[episode]

    @property
    def prompts(self) -> set[str]:
        """The distinct prompts of all episodes."""
        return {prompt for runs in self._runs.values() for _, prompt in runs}


def write_embeddings(
    folder: Path, tokens: dict[str, int], embeddings: Iterator[NDArray[np.float16]]
) -> None:
    """Writes an embedding for each prompt in `tokens`, which has its untruncated token count."""
    table = pa.table({"prompt": list(tokens), "tokens": list(tokens.values())})
    pq.write_table(table, folder / "prompts.parquet")
    first = next(embeddings)
    write_packed(folder / "embeddings.zarr", chain([first], embeddings), first.shape, DTYPE)


def encoding_of(spec: Spec) -> tuple[object, ...]:
    """Returns what two text_embeddings jobs must share to embed a prompt alike."""
    return spec.version, spec.inputs["encoder"], spec.config["length"]


class Embeddings:
    """Looks up cached text embeddings by prompt."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        records = read_records(folder / "prompts.parquet")
        self.tokens: dict[str, int] = {record["prompt"]: record["tokens"] for record in records}
        self._items = {prompt: item for item, prompt in enumerate(self.tokens)}
        self._array = PackedArray(folder / "embeddings.zarr")
        self.length, self.channels = self._array.item_shape

    def __getitem__(self, prompt: str) -> NDArray[np.float16]:
        """Returns (length, channels), with zeros after the prompt's last token."""
        if prompt not in self._items:
            raise RobomillError(
                f"{self._folder} has no embedding of the prompt {prompt!r}. "
                f"It has: {format_list(map(repr, self._items))}."
            )
        return self._array.read([self._items[prompt]])[0]

    def alike_when_cut(self) -> list[list[str]]:
        """Returns the groups of prompts that differ only beyond the last token that is kept."""
        groups = defaultdict(list)
        for prompt, count in self.tokens.items():
            if count >= self.length:
                groups[sha256(self[prompt].tobytes()).digest()].append(prompt)
        return [
            group
            for group in groups.values()
            if len(group) > 1 and any(self.tokens[prompt] > self.length for prompt in group)
        ]
