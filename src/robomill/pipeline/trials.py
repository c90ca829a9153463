"""Plans the recording of rollouts, and keeps a policy's scores off the seeds it learns from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from robomill.artifacts.gc_roots import Lineage
from robomill.artifacts.memos import remembered
from robomill.artifacts.spec import Spec, digest, reachable
from robomill.config.base import parse, plain
from robomill.config.data import MAIN
from robomill.config.evaluation import RECORDING_SEED, RolloutsConfig
from robomill.config.export import ENVIRONMENT, SEED, TrialFormat
from robomill.data.reader import SHARED
from robomill.envs.base import Environment, find_adapter
from robomill.envs.suite import chosen_tasks
from robomill.envs.vector import VectorEnv
from robomill.utils.errors import ConfigError

if TYPE_CHECKING:
    from robomill.pipeline.graph import Graph


class TrialPlanner:
    """Answers what the rollouts step must know of recordings: its own, and those in its data."""

    def __init__(self, graph: "Graph") -> None:
        self._graph = graph

    def format(self) -> TrialFormat:
        """Returns the names and the rate of the main source, for a recording that mixes with it."""
        if not self._graph.source.fps:
            raise ConfigError("Recording rollouts needs the dataset's frame rate. Set dataset.fps.")
        own = TrialFormat.of(
            self._graph.samples, policy="", fps=self._graph.source.fps
        )  # the job knows the policy
        return replace(
            own, state=self._graph.source.streams.state, names=self._graph.channel_names(MAIN)
        )

    def count_episodes(self) -> int:
        """Returns how many episodes are reported. A suite may have to be opened, once, to tell."""
        config = self._graph.config.rollouts
        name = str(config.environment)
        adapter = find_adapter(name, config.options)
        if adapter.tasks or adapter.select_task is Environment.select_task:
            return config.episodes * max(len(chosen_tasks(name, adapter.tasks, config.tasks)), 1)

        def count_tasks() -> int:
            with VectorEnv(config, workers=1) as simulators:
                return len(simulators.facts.tasks)

        question = [
            name,
            config.options,
            config.tasks,
            adapter.version,
            self._graph.simulator_packages,
        ]
        memo = self._graph.results.planner_file(f"tasks/{digest(plain(question))}.json")
        return config.episodes * max(remembered(memo, int, count_tasks), 1)

    def unseen_seed(self, first: int, *, is_users: bool) -> int:
        """Returns `first`, or a later seed if the policy learns from rollouts with those seeds.

        A seed that the user has chosen is not moved, but refused.
        """
        config = self._graph.config.rollouts
        seen = {seed for name, seed in self._trained_seeds() if name == config.environment}
        taken, free = seen.union(config.select.seeds), first
        while not taken.isdisjoint(range(free, free + config.episodes)):
            free += RECORDING_SEED
        if free != first and is_users:
            raise _seen_error("rollouts.first_seed", config.seeds, seen, free)
        if not seen.isdisjoint(seeds := config.select.seeds):
            beyond = max(*seen, free + config.episodes) + 1
            raise _seen_error("rollouts.select.first_seed", seeds, seen, beyond)
        if free != first:
            self._graph.notes.append(
                f"Training uses rollouts with seeds from {first} on, so this policy plays from "
                f"rollouts.first_seed={free}."
            )
        return free

    def _trained_seeds(self) -> Iterator[tuple[str, int]]:
        """Yields the environment and seed of each rollout in the policy's or an ancestor's data."""
        planned, stored = self._graph.steps.specs, Lineage(self._graph.results)

        def spec_of(artifact: str) -> Spec | None:
            spec = planned.get(artifact)  # that of a run which is named by its id has no inputs
            if spec and (spec.inputs or spec.step != "train"):
                return spec
            return next(iter(stored.specs(artifact)), None)

        def read_by(artifact: str) -> list[str]:
            inputs = spec.inputs if (spec := spec_of(artifact)) else {}
            return [
                own
                for role in ("stage", "source", "weights", "train")
                for own in inputs.get(role, [])
            ]

        for spec in filter(None, map(spec_of, reachable(self._graph["train"], read_by))):
            if spec.step == "rollouts":
                played = parse(RolloutsConfig, spec.config["rollouts"])
                yield from ((str(played.environment), seed) for seed in played.seeds)
            elif spec.step == "stage":  # a recording that is named by its folder
                for entry in spec.config["shard"]["entries"]:
                    own = entry["parts"].get(SHARED, {}).get("details", {}).get("attributes", {})
                    if ENVIRONMENT in own and SEED in own:
                        yield own[ENVIRONMENT], own[SEED]


def _seen_error(key: str, seeds: range, seen: set[int], free: int) -> ConfigError:
    shared = sorted(seen.intersection(seeds))
    return ConfigError(
        f"{key}={seeds.start}: the policy learns from recorded rollouts with the seeds {shared[0]} "
        f"to {shared[-1]}, so a score on those would flatter it. Use {key}={free}."
    )
