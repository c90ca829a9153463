"""Records what a model and its ancestors were trained on, and finds what is really held out.

Checkpoints, exports and init artifacts carry it. For those of earlier releases, it is rebuilt from
the specs and caches that are still in the results.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from robomill.artifacts.gc_roots import Lineage
from robomill.artifacts.job import Job
from robomill.artifacts.manifest import MANIFEST, read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINT, SPEC
from robomill.artifacts.spec import Spec, is_untrained
from robomill.config.base import parse, plain, section
from robomill.config.export import TRAINED_ON
from robomill.data.curation.duplicates import copied_videos, excerpt_pairs
from robomill.data.curation.filter_result import IDENTITIES, Filtered
from robomill.data.store.staged import read_table
from robomill.data.store.verdicts import Split, Verdict, read_verdicts
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import read_json, write_json

OVERLAP_FILE = "overlap.json"
CONTENT = ["frames", "keys", "sketch", "video"]
SCHEMA = pa.schema([*map(IDENTITIES.field, CONTENT), ("inherited", pa.bool_())])


@dataclass(frozen=True)
class TrainedOn:
    """A record of the episodes that a model and its ancestors were trained on."""

    episodes: pa.Table
    """The episodes' identities. `inherited` marks those that an ancestor was trained on."""
    is_complete: bool = True
    """False if the training data of the model or of an ancestor is unknown."""

    @classmethod
    def read(cls, folder: Path) -> "TrainedOn":
        """Reads the record from a checkpoint, an export or an init artifact."""
        table = read_table(folder / TRAINED_ON)
        return cls(table.cast(SCHEMA), table.schema.metadata[b"complete"] == b"true")

    def save(self, folder: Path) -> None:
        """Writes the record into `folder` as a Parquet file."""
        metadata = {"format": "1", "complete": str(self.is_complete).lower()}
        table = self.episodes.replace_schema_metadata(metadata)
        pq.write_table(table, folder / TRAINED_ON, compression="zstd", write_page_checksum=True)

    def without_pictures(self) -> "TrainedOn":
        """Keeps only the hashes, since a video's signature holds thumbnails of its frames."""
        nothing = pa.nulls(len(self.episodes), pa.binary())
        episodes = self.episodes.set_column(SCHEMA.get_field_index("video"), "video", nothing)
        return TrainedOn(episodes, self.is_complete)

    def __add__(self, other: "TrainedOn") -> "TrainedOn":
        episodes = pa.concat_tables([self.episodes, other.episodes])
        return TrainedOn(episodes, self.is_complete and other.is_complete)


NOTHING = TrainedOn(SCHEMA.empty_table())
UNKNOWN = TrainedOn(SCHEMA.empty_table(), is_complete=False)


def of_model(results: Results, folder: Path) -> TrainedOn:
    """Returns the record of a checkpoint or an export."""
    if (folder / TRAINED_ON).exists():
        return TrainedOn.read(folder)
    if (folder / SPEC).exists():
        return of_training(results, parse(Spec, read_json(folder / SPEC)))
    if not (folder / MANIFEST).exists():
        return UNKNOWN
    spec = read_manifest(folder).spec
    return _of_fetch(results, spec) if spec.step == "fetch" else _of_run(results, spec)


def of_training(results: Results, train: Spec) -> TrainedOn:
    """Returns the record of the checkpoints of a train step."""
    inherited = of_ancestors(results, train)
    if is_untrained(train.id):
        return inherited
    (kept,) = train.inputs["filter"]
    if not (results.is_finished(kept) and (filtered := Filtered.open(results, kept)).is_readable):
        return inherited + UNKNOWN
    return inherited + training_side(filtered)


def training_side(filtered: Filtered) -> TrainedOn:
    """Returns a record of the episodes that a filter gives to training."""
    return TrainedOn(_marked(filtered.identities.filter(pc.field("split") == "train"), False))


def of_ancestors(results: Results, train: Spec) -> TrainedOn:
    """Returns the record of the weights that a train or preflight step starts from.

    Published weights have none: robomill did not train them.
    """
    weights = train.inputs.get("weights", [""])[0]
    if not weights.startswith("init/"):
        return NOTHING
    if (results.folder(weights) / TRAINED_ON).exists():
        found = TrainedOn.read(results.folder(weights))
    else:
        specs = Lineage(results).specs(weights)
        found = of_init(results, specs[0]) if specs else UNKNOWN
    return TrainedOn(_marked(found.episodes, True), found.is_complete)


def of_init(results: Results, init: Spec) -> TrainedOn:
    """Returns the record of the model that an init step takes its weights from."""
    if "train" in init.inputs:
        return _of_run(results, init)
    (files,) = init.inputs["files"]
    if results.is_finished(files) and (results.folder(files) / TRAINED_ON).exists():
        return TrainedOn.read(results.folder(files))
    specs = Lineage(results).specs(files)
    return _of_fetch(results, specs[0]) if specs else UNKNOWN


def _of_run(results: Results, reader: Spec) -> TrainedOn:
    """Returns the record of the training that is an input of `reader`."""
    (train,) = reader.inputs["train"]
    if (checkpoint := results.folder(train) / CHECKPOINT).exists():
        return of_model(results, checkpoint)
    specs = Lineage(results).specs(train)
    return of_training(results, specs[0]) if specs else UNKNOWN


def _of_fetch(results: Results, fetch: Spec) -> TrainedOn:
    """Traces a fetched model without a record, in these results and in those that it came from."""
    copy, root = results.folder(fetch.id), fetch.config["files"].get("root")
    models = [copy] if (copy / SPEC).exists() else []
    homes = [results]
    if root and Path(root).is_dir():
        origin = Path(root).resolve()
        models = models or [origin]
        homes += [Results(folder) for folder in origin.parents if (folder / "specs").is_dir()]
    found = [of_model(home, model) for home in homes for model in models]
    return max(found, key=lambda own: (own.is_complete, len(own.episodes)), default=UNKNOWN)


def _marked(episodes: pa.Table, inherited: bool) -> pa.Table:
    marks = pa.repeat(inherited, len(episodes))
    return episodes.select(CONTENT).append_column("inherited", marks).cast(SCHEMA)


@section
class Overlap:
    """The validation episodes that a model or an ancestor saw in training, directly or replayed."""

    format: Literal[1] = 1
    episodes: list[int] = field(default_factory=list)
    is_complete: bool = True
    """False if an ancestor's training data is unknown."""

    @classmethod
    def read(cls, evaluation: Path) -> "Overlap":
        """Reads an evaluation's overlap, which is empty if the evaluation stored none."""
        path = evaluation / OVERLAP_FILE
        return parse(cls, read_json(path)) if path.exists() else cls()

    def save(self, evaluation: Path) -> None:
        """Writes `overlap.json` into an evaluation's folder."""
        write_json(evaluation / OVERLAP_FILE, plain(self))

    @property
    def caveat(self) -> str | None:
        """A warning to show beside the metrics, or None if none is needed."""
        sentences = []
        if self.episodes:
            sentences.append(
                f"Validation and scores leave out {len(self.episodes):,} of the split's validation "
                "episodes: this model, or one it started from, was trained on the same content."
            )
        if not self.is_complete:
            sentences.append(
                "A model that this one started from has no record of its training data, so it may "
                "have been trained on the episodes that are scored here."
            )
        return " ".join(sentences) or None

    def verdicts(self, kept: Path) -> list[Verdict]:
        """Reads a filter's verdicts, with these episodes marked as dropped."""
        reason = "the model or an ancestor was trained on it, or on a replay of it"
        seen = set(self.episodes)
        return [
            replace(verdict, kept=False, split=None, reason=reason, cause="trained_on")
            if verdict.episode in seen
            else verdict
            for verdict in read_verdicts(kept)
        ]

    def trusted(self, records: list[dict[str, Any]], checkpoint: Path) -> list[dict[str, Any]]:
        """Removes from a training log the validation metrics that include these episodes.

        Only a release that wrote no record into its checkpoints validated on them.
        """
        if not self.episodes or (checkpoint / TRAINED_ON).exists():
            return records
        return [
            {key: value for key, value in record.items() if not _is_of_validation(key)}
            for record in records
        ]


def find_overlap(job: Job) -> Overlap:
    """Compares the validation episodes with all that the job's models were trained on.

    That is the training side of the split, the data of the ancestors, and in a dream the data of
    the world model.
    """
    identities, earlier = _filtered(job).identities, _ancestors(job)
    if job.has("world"):
        earlier += of_model(job.results, job.input("world"))
    held_out = _side(identities, "val")
    seen = _replays(held_out, _side(identities, "train"), earlier.episodes)
    seen |= _sharing_videos(identities, earlier.episodes)
    episodes = sorted(seen.intersection(held_out["episode"].to_pylist()))
    return Overlap(episodes=episodes, is_complete=earlier.is_complete)


def find_trained_on(job: Job) -> Overlap:
    """Compares all kept episodes with what the job's `model` and its ancestors were trained on."""
    identities, trained = _filtered(job).identities, of_model(job.results, job.input("model"))
    seen = _replays(identities, trained.episodes) | _sharing_videos(identities, trained.episodes)
    return Overlap(episodes=sorted(seen), is_complete=trained.is_complete)


def require_replays_together(job: Job) -> None:
    """Refuses to train on a split that an earlier release made without regard for replays."""
    filtered = _filtered(job)
    if filtered.is_saved:
        return
    identities = filtered.identities
    replays = sorted(_replays(_side(identities, "val"), _side(identities, "train")))
    if replays and filtered.splits_otherwise_now():
        raise RobomillError(
            f"{filtered.folder} was made by an earlier robomill, and holds out replays of training "
            f"episodes: {format_list(replays)}. Run the same command with --forcerun filter, which "
            "splits them again and moves what was made from the old split to the trash."
        )


def _filtered(job: Job) -> Filtered:
    return Filtered.open(job.results, job.spec.inputs["filter"][0])


def _ancestors(job: Job) -> TrainedOn:
    if not job.has("train"):
        return of_ancestors(job.results, job.spec)
    checkpoint = job.input("train") / CHECKPOINT
    if not (checkpoint / TRAINED_ON).exists():
        return of_ancestors(job.results, parse(Spec, read_json(checkpoint / SPEC)))
    record = TrainedOn.read(checkpoint)
    return replace(record, episodes=record.episodes.filter(pc.field("inherited")))


def _side(identities: pa.Table, split: Split) -> pa.Table:
    return identities.filter(pc.field("split") == split)


def _replays(identities: pa.Table, *others: pa.Table) -> set[int]:
    """Returns the episodes of `identities` that repeat one of `others`, or a part of one."""
    episodes = identities["episode"].to_pylist()
    found = {episodes[row] for table in others for row in _rows_sharing("keys", identities, table)}
    sketches = identities["sketch"].to_pylist()
    for table in others:
        sketches += table["sketch"].take(_rows_sharing("sketch", table, identities)).to_pylist()
    for parts, wholes in excerpt_pairs(sketches, len(identities) + sum(map(len, others))):
        if max(places := parts + wholes) >= len(episodes):
            found.update(episodes[place] for place in places if place < len(episodes))
    return found


def _rows_sharing(column: str, table: pa.Table, other: pa.Table) -> NDArray[np.int64]:
    """Returns the rows of `table` that have a hash in common with `other`, in a column of lists."""
    lists, known = table[column].combine_chunks(), pc.list_flatten(other[column]).to_numpy()
    is_known = np.isin(lists.flatten().to_numpy(), known)
    return np.unique(pc.list_parent_indices(lists).to_numpy()[is_known])


def _sharing_videos(identities: pa.Table, others: pa.Table) -> set[int]:
    def by_length(rows: Iterable[dict[str, Any]]) -> dict[int, list[dict[str, Any]]]:
        groups: dict[int, list[dict[str, Any]]] = {}
        for row in rows:
            groups.setdefault(row["frames"], []).append(row)
        return groups

    has_video = pc.field("video").is_valid()
    theirs = by_length(others.filter(has_video).to_pylist())
    ours = by_length(identities.filter(has_video).to_pylist()) if theirs else {}
    seen = set()
    for frames in ours.keys() & theirs.keys():
        copies = copied_videos(*([row["video"] for row in side[frames]] for side in (theirs, ours)))
        seen |= {row["episode"] for row in ours[frames] if row["video"] in copies}
    return seen


def _is_of_validation(key: str) -> bool:
    return key.startswith("val_") or ("/" in key and not key.startswith("samples/"))
