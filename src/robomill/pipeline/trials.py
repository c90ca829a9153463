"""Plans the recording of rollouts, and keeps a policy's scores off the seeds it learns from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from robomill.artifacts.gc_roots import Lineage
from robomill.artifacts.memos import remembered
from robomill.artifacts.spec import Spec, digest, reachable
from robomill.config.base import parse, plain, section
from robomill.config.data import MAIN, OWN_ROLLOUTS
from robomill.config.evaluation import RECORDING_SEED, RolloutsConfig
from robomill.config.export import ENVIRONMENT, SEED, TrialFormat
from robomill.data.channels import column_channels
from robomill.data.reader import SHARED
from robomill.envs.base import Environment, find_adapter
from robomill.envs.suite import chosen_tasks
from robomill.envs.tape import require_recordable, revealed_channels
from robomill.envs.vector import VectorEnv
from robomill.utils.errors import ConfigError, RobomillError

if TYPE_CHECKING:
    from robomill.pipeline.graph import Graph


@section
class _Simulator:
    """Holds what only opening a simulator tells."""

    tasks: int
    revealed: list[bool]


class TrialPlanner:
    """Answers what the rollouts step must know of recordings: its own, and those in its data."""

    def __init__(self, graph: "Graph") -> None:
        self._graph = graph

    def format(self) -> TrialFormat:
        """Returns the names and the rate of the main source, for a recording that mixes with it."""
        graph = self._graph
        if not graph.source.fps:
            raise ConfigError("Recording rollouts needs the dataset's frame rate. Set dataset.fps.")
        own = TrialFormat.of(graph.samples, policy="", fps=graph.source.fps)  # the job names it
        return replace(own, state=graph.source.streams.state, names=graph.channel_names(MAIN))

    def state_width(self) -> int:
        """Returns the width of the recorded state, or 0 if there is none or it cannot be known.

        Raises if the simulator's state cannot be recorded.
        """
        graph, source = self._graph, self._graph.source
        if not (column := source.streams.state):
            return 0
        if graph.samples.state and not graph.samples.state.channels:  # preflight requires all
            parts = source.reading.joined.get(column)
            return len(column_channels(source.listing.channels, column, parts))
        try:
            revealed = self._simulator().revealed
        except RobomillError:  # it may open only on a compute node, where the job checks it
            return 0
        require_recordable(graph.config.rollouts.name, column, revealed)
        return len(revealed)

    def count_episodes(self) -> int:
        """Returns how many episodes are reported. A suite may have to be opened, once, to tell."""
        config = self._graph.config.rollouts
        name = str(config.environment)
        adapter = find_adapter(name, config.options)
        if adapter.tasks or adapter.select_task is Environment.select_task:
            return config.episodes * max(len(chosen_tasks(name, adapter.tasks, config.tasks)), 1)
        return config.episodes * max(self._simulator().tasks, 1)

    def _simulator(self) -> _Simulator:
        graph, config = self._graph, self._graph.config.rollouts

        def look() -> _Simulator:
            with VectorEnv(config, workers=1) as simulators:
                facts = simulators.facts
            return _Simulator(tasks=len(facts.tasks), revealed=revealed_channels(facts.view))

        versions = [graph.adapter_version, graph.simulator_packages]
        question = [config.environment, config.options, config.tasks, versions]
        memo = graph.results.planner_file(f"simulators/{digest(plain(question))}.json")
        return remembered(memo, _Simulator, look)

    def player_scores(self) -> list[str]:
        """Returns, for each `rollouts://` source, the rollouts with its policy's score.

        The policy of `rollouts://self` also plays our episodes, so that the two can be compared.
        """
        graph, scores = self._graph, []
        for name, config in graph.config.dataset.sources.items():
            source = graph.sources[name]
            player = source.origin.player
            if config.source == OWN_ROLLOUTS and graph["rollouts"]:
                ours = graph.steps.specs[graph["rollouts"][0]].config["rollouts"]
                player = graph.finder.baseline(source.key, config, ours["first_seed"])
            scores += player.targets if player else []
        return scores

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
