"""Counts the texts of a source's kept episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from robomill.sources.episode import has_words
from robomill.store.selection import Split, Verdict
from robomill.store.staged import Record, Staged, read_records

MOST_TEXTS = 20


@dataclass(frozen=True)
class Texts:
    are_prompts: bool
    """Otherwise they are the source's tasks, which the model does not take."""
    distinct: int
    commonest: list[tuple[str, int, int]]
    """Each with the training and the held-out episodes that have it."""
    lacking: int
    """Episodes with no text of their own."""
    described: int
    """Episodes with the VLM's."""


def count_texts(staged: Staged, captions: Sequence[Path], kept: Sequence[Verdict]) -> Texts:
    """`captions` has a folder for each shard, or none."""
    counts: dict[Split | None, Counter[str]] = defaultdict(Counter)
    worded = described = 0
    for shard, group in groupby(kept, key=lambda verdict: staged.places[verdict.episode].shard):
        own = staged.shards[shard] / "tasks.parquet"
        table = captions[shard] / "captions.parquet" if captions else own
        for verdict, runs in _runs_left(read_records(table), group):
            spoken = [run for run in runs if has_words(run["text"])]
            worded += bool(spoken)
            described += any(run.get("origin") == "model" for run in spoken)
            texts = [r["prompt"] for r in runs] if captions else [r["text"] for r in spoken]
            counts[verdict.split].update(dict.fromkeys(texts, 1))
    total = counts["train"] + counts["val"]
    commonest = [
        (text, counts["train"][text], counts["val"][text])
        for text, _ in total.most_common(MOST_TEXTS)
    ]
    return Texts(bool(captions), len(total), commonest, len(kept) - worded, described)


def _runs_left(
    records: Iterable[Record], kept: Iterable[Verdict]
) -> Iterator[tuple[Verdict, list[Record]]]:
    """Each episode's texts that hold in a row that trimming leaves."""
    runs = defaultdict(list)
    for record in records:
        runs[record["episode"]].append(record)
    for verdict in kept:
        begun = [run for run in runs[verdict.episode] if run["start"] < verdict.stop]
        outlived = sum(run["start"] <= verdict.start for run in begun[1:])
        yield verdict, begun[outlived:]
