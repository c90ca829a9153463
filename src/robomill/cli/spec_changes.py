"""Says how two specs of one step differ, by the user's keys, and what caused that upstream."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from robomill.artifacts.registry import find_step
from robomill.artifacts.spec import Spec, reachable
from robomill.cli.catalog import dag_order, overlap, shard_of, step_of
from robomill.cli.terminal import contrasted
from robomill.config.data import MAIN
from robomill.data.shard import SOURCE
from robomill.utils.errors import format_list

Difference = tuple[str, Any, Any]
"""A dotted path, with the old and the new value."""
_FILE = re.compile(r"(?:shard\.fingerprints|files\.(?:fingerprints|objects|files))\.(.+)", re.S)
_WHOLE_FILE = re.compile(r"files\.objects\..+", re.S)

ROLE_KEYS = {
    "latents": "codec.cache_latents",
    "weights": "init",
    "init": "init",
    "negative": "sampling.guidance",
    "frames": "frames.store",
    "videos": "frames.store",
    "descriptions": "captions.describe",
    "published": "language.fast.published",
    "action_tokenizer": "language.fast",
    "lpips_trunk": "validation.metrics.lpips",
    "validation_prompts": "validation.sets",
    "rollouts": "rollouts.environment",
    "trials": "a source rollouts://",
    "horizon": "horizon.frames",
    "dream": "dream.world",
}
"""The key that decides whether a step has an input at all."""


@dataclass(frozen=True)
class SpecChange:
    """Describes one difference between two specs of a step."""

    kind: str
    """One of key, derived, file, metadata, episodes, shard, version and input."""
    name: str
    old: Any
    new: Any
    step: str
    hashed: bool = True

    def __str__(self) -> str:
        match self.kind:
            case "file":
                verb = "is new" if self.old is None else "changed" if self.new else "is gone"
                return f"{self.name} {verb}"
            case "episodes" | "shard":
                whose = "the shard" if self.kind == "shard" else self.name
                parts = {"gains": self.new, "loses": self.old}
                told = (f"{verb} episodes {format_list(ids)}" for verb, ids in parts.items() if ids)
                return f"{whose} {' and '.join(told)}"
            case "input" if self.old and self.new:
                return f"its input {self.name} changes"
            case "input":
                key = f" ({ROLE_KEYS[self.name]})" if self.name in ROLE_KEYS else ""
                return f"{self.step} {'now' if self.new else 'no longer'} reads {self.name}{key}"
        return f"{self.name}: {contrasted(self.old, self.new)}"


@dataclass(frozen=True)
class Pair:
    """Pairs an artifact with the one that has replaced it."""

    old: str
    new: str
    use: str
    """The artifact's link, or its role as an input."""
    hashed: bool = True
    """False if it is an unhashed input, as the frames of a training on cached latents are."""


class Comparer:
    """Compares the specs of pairs of artifacts, and follows their differences upstream."""

    def __init__(self, spec_of: Callable[[str], Spec | None]) -> None:
        self._spec_of = spec_of
        self._known: dict[Pair, tuple[list[SpecChange], list[Pair]]] = {}

    def own(self, pair: Pair) -> list[SpecChange]:
        """Returns the changes in the pair's keys, files, version and set of input roles."""
        return self._compare(pair)[0]

    def inputs(self, pair: Pair) -> list[Pair]:
        """Returns the pairs of inputs that differ."""
        return self._compare(pair)[1]

    def with_upstream(self, pairs: Iterable[Pair]) -> list[Pair]:
        """Returns the pairs, and all that differ upstream of them, in DAG order."""
        given = list(pairs)
        found = dict.fromkeys([*given, *reachable(given, self.inputs)])
        return sorted(found, key=lambda pair: dag_order(pair.new))

    def roots(self, pairs: Iterable[Pair]) -> list[SpecChange]:
        """Returns the root causes: each change once, at the earliest step that has it."""
        pairs = self.with_upstream(pairs)
        changes = (change for pair in pairs for change in self.own(pair))
        if any(not shard_of(pair.new) and "stage" in self._roles(pair) for pair in pairs):
            # Reported per source.
            changes = (change for change in changes if change.kind != "shard")
        return distinct(changes)

    def _roles(self, pair: Pair) -> list[str]:
        return list(spec.inputs) if (spec := self._spec_of(pair.new)) else []

    def _compare(self, pair: Pair) -> tuple[list[SpecChange], list[Pair]]:
        if pair not in self._known:
            old, new = self._spec_of(pair.old), self._spec_of(pair.new)
            if old and new and old.step == new.step:
                changes, inputs = _inputs(old, new)
                changes = [*_own(old, new, pair.use), *self._episodes(old, new), *changes]
            else:  # a spec is gone, or another step now does the work, as for a codec
                step = step_of(pair.new)
                changes, inputs = [SpecChange("derived", pair.use, pair.old, pair.new, step)], []
            if not pair.hashed:
                changes = [replace(change, hashed=False) for change in changes]
                inputs = [replace(other, hashed=False) for other in inputs]
            self._known[pair] = changes, inputs
        return self._known[pair]

    def _episodes(self, old: Spec, new: Spec) -> Iterator[SpecChange]:
        """Yields the episodes that are added or removed, for a step that reads all shards."""
        stages = [set(spec.inputs.get("stage", [])) for spec in (old, new)]
        if shard_of(new.id) or not all(stages):
            return
        gone, added = stages[0] - stages[1], stages[1] - stages[0]
        specs = [list(map(self._spec_of, side)) for side in (gone, added)]
        if not all(specs[0] + specs[1]):
            return
        before, after = (_episodes_by_source(filter(None, side)) for side in specs)
        for source in before | after:
            if change := _moved("episodes", source, before[source], after[source], new.step):
                yield change
        if before == after and len(gone) != len(added):
            name = "the number of shards (dataset.shard_size)"
            yield SpecChange("derived", name, len(stages[0]), len(stages[1]), new.step)


def distinct(changes: Iterable[SpecChange]) -> list[SpecChange]:
    """Removes duplicate changes. One counts as hashed if it is hashed in any step."""
    found: dict[str, SpecChange] = {}
    for change in changes:
        values = [change.old, change.new]
        if change.kind == "input":  # each shard has its own
            values = list(map(bool, values))
        key = json.dumps([change.kind, change.name, values])
        if key not in found or (change.hashed and not found[key].hashed):
            found[key] = change
    return list(found.values())


def _own(old: Spec, new: Spec, use: str) -> Iterator[SpecChange]:
    step = new.step
    if old.version != new.version:
        yield SpecChange("version", f"robomill's version of {step}", old.version, new.version, step)
    unhashed = {*old.unhashed_keys, *new.unhashed_keys}
    if old.id.split("/")[2:] != new.id.split("/")[2:]:  # a target is in the id, though unhashed
        unhashed -= {"train.steps", "train.epochs"}
    before, after = _comparable(old, new), _comparable(new, old)
    if "shard" in new.config:
        episodes = (set(spec.config["shard"]["episodes"]) for spec in (old, new))
        if moved := _moved("shard", source_key(new), next(episodes), next(episodes), step):
            yield moved
    for path, was, now in _differences("", before, after):
        kind, name, _ = find_step(step).name_setting(new, path, use)
        if kind == "repeated":
            continue
        if file := _FILE.fullmatch(path):
            yield SpecChange("file", file[1], was, now, step)
        elif episode := re.fullmatch(r"shard\.entries\.(\d+)\.(?:parts\.)?(.*)", path, re.S):
            part = episode[2].replace(".details", "").strip(".")
            yield SpecChange("metadata", f"episode {episode[1]}'s {part}", was, now, step)
        else:
            hashed = not any(f"{path}.".startswith(f"{key}.") for key in unhashed)
            yield SpecChange(kind, name.replace(SOURCE, source_key(new)), was, now, step, hashed)


def _comparable(spec: Spec, other: Spec) -> dict[str, Any]:
    """Returns the spec's config, without details that one larger difference implies."""
    config, theirs = dict(spec.config), other.config
    if "shard" in config:
        config["shard"] = _shared_part(config["shard"], theirs["shard"])
    if "model" in config and config["model"]["type"] != theirs["model"]["type"]:
        config["model"] = config["model"]["type"]
    return find_step(spec.step).comparable(config, theirs)


def _shared_part(shard: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Limits a shard to the episodes and streams that `other` has too, with their files."""
    theirs = {entry["id"]: entry["parts"] for entry in other["entries"]}
    entries = {
        str(entry["id"]): entry
        | {"parts": {k: part for k, part in entry["parts"].items() if k in theirs[entry["id"]]}}
        for entry in shard["entries"]
        if entry["id"] in theirs
    }
    parts = (part for entry in entries.values() for part in entry["parts"].values())
    files = {name for part in parts for name in part["files"]}
    fingerprints = {name: own for name, own in shard["fingerprints"].items() if name in files}
    return shard | {"episodes": None, "entries": entries, "fingerprints": fingerprints}


def _episodes_by_source(stages: Iterable[Spec]) -> dict[str, set[int]]:
    episodes = defaultdict(set)
    for spec in stages:
        episodes[source_key(spec)].update(spec.config["shard"]["episodes"])
    return episodes


def _moved(kind: str, source: str, old: set[int], new: set[int], step: str) -> SpecChange | None:
    return (
        SpecChange(kind, source, sorted(old - new), sorted(new - old), step) if old != new else None
    )


def _differences(path: str, old: Any, new: Any) -> Iterator[Difference]:
    if old == new:
        return
    if _are_records(old, new):
        old, new = ({str(place): own for place, own in enumerate(side)} for side in (old, new))
    if path.endswith("clip.codec") and old["kind"] != new["kind"]:  # the rest follows from that
        yield f"{path}.kind", old["kind"], new["kind"]
    elif isinstance(old, dict) and isinstance(new, dict) and not _WHOLE_FILE.fullmatch(path):
        for key in old | new:
            yield from _differences(f"{path}.{key}" if path else key, old.get(key), new.get(key))
    else:
        yield path, old, new


def _are_records(old: Any, new: Any) -> bool:
    are_lists = isinstance(old, list) and isinstance(new, list)
    return are_lists and all(isinstance(item, dict) for item in old + new)


def _inputs(old: Spec, new: Spec) -> tuple[list[SpecChange], list[Pair]]:
    changes, pairs = [], []
    for role in old.inputs | new.inputs:
        before, after = old.inputs.get(role, []), new.inputs.get(role, [])
        counted = [[] if role in s.unhashed_roles else s.inputs.get(role, []) for s in (old, new)]
        if bool(counted[0]) != bool(counted[1]):
            changes.append(SpecChange("input", role, counted[0], counted[1], new.step))
        elif bool(before) != bool(after):
            changes.append(SpecChange("input", role, before, after, new.step, hashed=False))
        if before and after and before != after:
            pairs += [Pair(*ids, role, all(counted)) for ids in _matched(before, after)]
    return changes, pairs


def _matched(before: list[str], after: list[str]) -> list[tuple[str, str]]:
    """Pairs the ids that differ: a shard with one of the same label, or else one it overlaps."""
    if len(before) == len(after) == 1:
        return [(before[0], after[0])]
    by_shard = {shard_of(artifact): artifact for artifact in before}
    pairs = []
    for new in after:
        same = by_shard.get(shard_of(new))
        old = same or next((artifact for artifact in before if overlap(artifact, new)), None)
        if old and old != new:
            pairs.append((old, new))
    return pairs


def source_key(spec: Spec) -> str:
    """Returns the config key of the source that a spec's shard belongs to."""
    name = spec.config.get("shard", {}).get("dataset", MAIN)
    return "dataset" if name == MAIN else f"dataset.others.{name}"
