"""A plan, and the builder that collects its steps."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from robomill.artifacts.registry import find_step
from robomill.artifacts.results import Results
from robomill.artifacts.spec import Spec, identify, reachable
from robomill.config.experiment import Experiment
from robomill.config.plugin_sources import PluginSource

if TYPE_CHECKING:
    from robomill.pipeline.pretrained import PinnedModel
    from robomill.pipeline.source import Source

Inputs = dict[str, list[str]]
"""Artifact ids by their role. An empty list is no input."""


def with_upstream(artifacts: Iterable[str], specs: Mapping[str, Spec]) -> set[str]:
    """Returns the artifacts and all that they depend on. `specs` must be in DAG order."""
    needed = set(artifacts)
    for artifact, spec in reversed(list(specs.items())):
        if artifact in needed:
            needed.update(spec.upstream)
    return needed


@dataclass(frozen=True)
class Plan:
    """Holds the specs, links and targets of one experiment or sweep."""

    name: str
    config: Experiment
    """The experiment's config, or for a sweep its first member's."""
    results: Results
    specs: dict[str, Spec]
    """The specs by id, in DAG order."""
    links: dict[str, str]
    targets: list[str]
    notes: list[str]
    borrowed: frozenset[str]
    """The ids that belong only to upstream experiments and runs."""
    earlier: list["Plan"]
    """The plans of the upstream experiments, such as that of `init`, recursively."""
    members: dict[str, "Plan"] = field(default_factory=dict)
    """The plans of a sweep's members, by their `key=value,...` names."""
    overrides: list[str] | None = None
    """The `KEY=VALUE` words with which `robomill run` asks for it. None puts nothing on record."""
    sources: dict[str, "Source"] = field(default_factory=dict)
    """The dataset's sources by name, or for a sweep its first member's."""
    pretrained: dict[str, "PinnedModel"] = field(default_factory=dict)
    """The pretrained models by their config keys, or for a sweep its first member's."""

    @property
    def experiments(self) -> list["Plan"]:
        """The plans of a sweep's members, or else just this plan."""
        return list(self.members.values()) or [self]

    @cached_property
    def trainings(self) -> list[str]:
        """The ids of the trainings that are planned from a recipe, this experiment's last."""
        plans = [*reversed(self.earlier), *self.experiments]
        return list(dict.fromkeys(plan.links["train"] for plan in plans if "train" in plan.links))

    @property
    def verified_at_start(self) -> list[str]:
        """The ids to verify up front, since no job may read them and so verify them."""
        return [*self.targets, *self.trainings]

    def unfinished(self) -> list[str]:
        """Returns the jobs that would run, in DAG order. A finished one needs nothing upstream."""
        is_finished = cache(self.results.is_finished)
        awaited = reachable(self.targets, lambda a: [] if is_finished(a) else self.waits_for(a))
        wanted = {*self.targets, *awaited}
        return [a for a in self.specs if a in wanted and not is_finished(a)]

    def waits_for(self, artifact: str) -> list[str]:
        """Returns the ids that must finish before this job starts, including a filter gate."""
        spec = self.specs[artifact]
        if not find_step(spec.step).waits_for_filter:
            return spec.upstream
        links = self.owner(artifact).links
        return spec.upstream + [links[gate] for gate in ("filter", "match") if gate in links]

    def owner(self, artifact: str) -> "Plan":
        """Returns the plan whose config decides how this artifact's job is run."""
        return self._owners.get(artifact, self)

    def earlier_name(self, artifact: str) -> str:
        """Returns the name of the upstream experiment of an artifact, told apart from ours."""
        name = self.owner(artifact).name
        return f"the earlier {name}" if name == self.name else name

    @cached_property
    def _owners(self) -> dict[str, "Plan"]:
        plans = [*self.earlier, *reversed(self.experiments)]  # the last one wins
        return {a: plan for plan in plans for a in plan.specs if a not in plan.borrowed}


class PlanBuilder:
    """Collects the specs and links of a plan as its steps are added."""

    def __init__(self) -> None:
        self.specs: dict[str, Spec] = {}
        """The specs by id, in DAG order."""
        self.links: dict[str, str] = {}
        """Ids by their name in the experiment's folder."""
        self.borrowed: set[str] = set()
        self.pretrained: dict[str, PinnedModel] = {}
        self._source_of = cache(PluginSource.of)

    def adopt(self, link: str, target: str, specs: Mapping[str, Spec]) -> None:
        """Adds another experiment's `target`, and those of `specs` that it depends on."""
        needed = with_upstream([target], specs)
        new = {a: spec for a, spec in specs.items() if a in needed and a not in self.specs}
        self.specs |= new
        self.borrowed.update(new)
        self.links[link] = target

    def add(
        self,
        link: str,
        label: str,
        settings: object,
        inputs: Inputs,
        *,
        after: Sequence[str] = (),
        target: str | None = None,
        unhashed: Mapping[str, Any] | None = None,
        unhashed_inputs: Inputs | None = None,
        plugins: Sequence[type] = (),
    ) -> list[str]:
        """Plans a job and returns its id. `link` is `step`, `step/shard` or `step-variant`.

        `plugins` are the classes that the job runs and that may be a user's own.
        """
        step = re.split("[/-]", link)[0]
        spec = identify(
            step,
            label,
            settings,
            inputs,
            after=after,
            target=target,
            unhashed=unhashed,
            unhashed_inputs=unhashed_inputs,
        )
        sources = {own: self._source_of(own) for own in plugins}
        if hashed := {f"{c.__module__}.{c.__name__}": own for c, own in sources.items() if own}:
            spec = replace(spec, plugins=hashed)
        self.specs[spec.id] = spec
        self.borrowed.discard(spec.id)
        self.links[link] = spec.id
        return [spec.id]
