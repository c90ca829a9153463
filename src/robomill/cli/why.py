"""`robomill why`: the steps that a command would run, each with its causes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from robomill.artifacts.links import links_of
from robomill.artifacts.registry import find_step
from robomill.artifacts.run import read_progress
from robomill.artifacts.spec import Spec, is_untrained
from robomill.cli.catalog import Catalog, overlap, shard_of, step_of
from robomill.cli.ls import MOST_UNFOLDED
from robomill.cli.spec_changes import Comparer, Pair, SpecChange, distinct
from robomill.cli.terminal import at_most, say, say_json
from robomill.config.base import parse
from robomill.config.training import TrainConfig
from robomill.pipeline.plan import Plan
from robomill.pipeline.sweeps import plan_command
from robomill.utils.errors import format_list

MOST_CAUSES = 8
STATES = {
    "never_built": "never built",
    "deleted": "deleted",
    "unfinished": "unfinished: starts anew",
    "running": "another job is at it, and is waited for",
    "resumes": "unfinished: resumes at step {}",
    "higher_target": "a higher target: continues from step {}",
    "kept_checkpoint": "the run has a checkpoint at step {}, so nothing is trained",
}


@dataclass(frozen=True)
class ExplainedStep:
    """Holds a job that would run, and the reasons why."""

    id: str
    link: str | None
    compared_with: str | None
    causes: list[dict[str, Any]]


def explain_command(words: list[str], *, as_json: bool) -> None:
    """Prints the jobs that `robomill run` would run with these overrides, and why."""
    plan = plan_command(words)
    explainer = _Explainer(plan)
    steps = list(map(explainer.explain, explainer.scheduled))
    notes = [*plan.notes, *explainer.obstacles()]
    if as_json:
        say_json({"experiment": plan.name, "steps": list(map(vars, steps)), "notes": notes})
        return
    for group in _folded(steps):
        first = group[0]
        title = first.id if len(group) == 1 else f"{step_of(first.id)}/ ({len(group)} shards)"
        members = [name for name, own in plan.members.items() if first.id in own.specs]
        is_shared = len(group) > 1 or len(members) in (0, len(plan.members))
        say(title + ("" if is_shared else f"  [{format_list(members, 3)}]"), style="bold")
        causes = dict.fromkeys(cause["text"] for step in group for cause in step.causes)
        say(*(f"  {line}" for line in at_most(causes, MOST_CAUSES)))
    for note in notes:
        say(*f"Note: {note}".splitlines())
    count = f"{len(steps)} of {len(plan.specs)} steps" if steps else "Nothing"
    say(f"{count} would run for experiment={plan.name}.", style="bold")


def _folded(steps: list[ExplainedStep]) -> Iterator[list[ExplainedStep]]:
    groups = defaultdict(list)
    for step in steps:
        groups[step_of(step.id) if shard_of(step.id) else step.id].append(step)
    for group in groups.values():
        yield from [group] if len(group) > MOST_UNFOLDED else ([step] for step in group)


class _Explainer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.scheduled = plan.unfinished()
        self._catalog = Catalog(plan.results)
        self._comparer = Comparer(self._spec)
        self._links = {artifact: link for link, artifact in reversed(plan.links.items())}
        self._compared: dict[str, str | None] = {}
        """The artifact that each explained job was compared with."""

    def explain(self, artifact: str) -> ExplainedStep:
        """Returns why a job would run. Its inputs must be explained first."""
        link, state = self._links.get(artifact), self._state(artifact)
        # A step that was begun before needs no change to explain it, unless the link has moved on.
        old = self._linked(link, artifact) or (None if state else self._nearest(artifact))
        changes = self._changes(Pair(old, artifact, link or "")) if old else []
        self._compared[artifact] = old
        causes = [_cause(c.kind, str(c), c.name, c.old, c.new) for c in changes]
        if state or not causes:
            kind, step = state or ("never_built", None)
            causes.insert(0, _cause(kind, STATES[kind].format(step), None, step, None))
        return ExplainedStep(artifact, link, old, causes)

    def obstacles(self) -> Iterator[str]:
        """Yields the errors of the damaged artifacts that would stop the command."""
        read = (a for artifact in self.scheduled for a in self._plan.specs[artifact].upstream)
        verified = dict.fromkeys([*read, *self._plan.verified_at_start])
        return filter(None, map(self._catalog.damage, verified))

    def _spec(self, artifact: str) -> Spec | None:
        """Returns an artifact's spec, from its manifest first: the plan may have only a stub."""
        if manifest := self._catalog.manifest(artifact):
            return manifest.spec
        return self._plan.specs.get(artifact) or self._catalog.spec(artifact)

    def _state(self, artifact: str) -> tuple[str, int | None] | None:
        """Returns the state of an earlier start, if any, with the step of its checkpoint."""
        state = self._catalog.state(artifact)
        if state not in ("planned", "deleted", "unfinished", "failed"):
            return "running", None
        run = self._catalog.run(artifact)
        if step_of(artifact) == "train" and not is_untrained(artifact) and run.saved_steps():
            config = parse(TrainConfig, self._plan.specs[artifact].config["train"])
            if step := run.reached(config):
                return "kept_checkpoint", step
            last = run.last_saved_step()
            targets = run.target_steps(read_progress(run.checkpoint(last)).steps_per_epoch)
            is_higher = targets and not self._plan.results.folder(artifact).exists()
            return "higher_target" if is_higher else "resumes", last
        if state == "planned":
            return None
        return "deleted" if state == "deleted" else "unfinished", None

    @cached_property
    def _old_links(self) -> dict[str, str]:
        return links_of(self._plan.results, self._plan.name)

    def _linked(self, link: str | None, artifact: str) -> str | None:
        """Returns the finished artifact that `link` points to, unless that is `artifact`."""
        old = self._old_links.get(link or "")
        return old if old and old != artifact and self._catalog.manifest(old) else None

    def _nearest(self, artifact: str) -> str | None:
        """Returns the finished artifact with the fewest differences, the newest among ties."""
        use, owner = self._links.get(artifact, ""), self._plan.owner(artifact)

        def distance(old: str) -> int:
            return sum(c.hashed for c in self._comparer.roots([Pair(old, artifact, use)]))

        # Others in the same plan have another purpose, such as the control frames.
        kin = [old for old in self._kin(artifact) if old not in owner.specs]
        return min(kin, key=distance, default=None)

    def _kin(self, artifact: str) -> list[str]:
        step, shard = step_of(artifact), shard_of(artifact)
        by_shard = self._finished[step]
        kin = by_shard.get(shard, [])
        if shard and not kin:
            kin = [a for same in by_shard.values() if overlap(same[0], artifact) for a in same]
        purpose = find_step(step).purpose
        wanted = purpose(self._plan.specs[artifact])
        return [old for old in kin if (spec := self._spec(old)) and purpose(spec) == wanted]

    @cached_property
    def _finished(self) -> dict[str, dict[object, list[str]]]:
        """The finished artifacts of the steps that would run, by step and shard, newest first."""
        steps = set(map(step_of, self.scheduled))
        manifests = (self._catalog.manifest(a) for a in self._catalog.begun if step_of(a) in steps)
        found: dict[str, dict[object, list[str]]] = defaultdict(dict)
        for manifest in sorted(filter(None, manifests), key=lambda m: m.finished, reverse=True):
            spec = manifest.spec
            found[spec.step].setdefault(shard_of(spec.id), []).append(spec.id)
        return found

    def _changes(self, pair: Pair) -> list[SpecChange]:
        """Returns a job's changes, with those of its inputs that are not reported elsewhere."""
        comparer, step = self._comparer, step_of(pair.new)
        inputs = [other for other in comparer.inputs(pair) if other.hashed]
        untold = [other for other in inputs if self._compared.get(other.new) != other.old]
        changes = [*comparer.own(pair), *comparer.roots(untold)]
        if not shard_of(pair.new):
            changes = [change for change in changes if change.kind != "shard"]
        old, new = self._spec(pair.old), self._plan.specs[pair.new]
        assert old
        changes += [
            SpecChange("input", role, old.inputs[role], ids, step)
            for role, ids in new.inputs.items()
            if old.inputs.get(role, ids) != ids
            and role not in (*old.unhashed_roles, *new.unhashed_roles)
        ]
        return [change for change in distinct(changes) if change.hashed]


def _cause(kind: str, text: str, name: str | None, old: Any, new: Any) -> dict[str, Any]:
    return {"kind": kind, "text": text, "name": name, "old": old, "new": new}
