"""Plans a command: one experiment, or with `KEY=A,B` one for each combination, in one graph."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from itertools import islice, pairwise, product
from math import prod
from typing import TypeVar

from robomill.artifacts.spec import Spec, digest, own_folder
from robomill.config.compose import SCORED, compose_experiment
from robomill.config.overrides import key_and_text, swept_values
from robomill.pipeline.graph import plan_experiment
from robomill.pipeline.plan import Plan
from robomill.pipeline.scoring import plan_scoring
from robomill.pipeline.source_files import opening_folders_once
from robomill.steps.comparison import plan_comparison
from robomill.utils.errors import ConfigError, RobomillError, format_list

T = TypeVar("T")
U = TypeVar("U")
MOST_MEMBERS = 256
LONGEST_NAME = 200  # bytes; a member's name is a folder's
SHARED = ("results", "site")


@dataclass(frozen=True)
class Member:
    """Describes one experiment of a sweep by its overrides."""

    words: list[str]
    keys: dict[str, str]
    """The values of the swept keys, as typed."""

    @property
    def name(self) -> str:
        """The member's folder name, `key=value,...`, with a hash if it had to be changed."""
        typed = ",".join(f"{key}={value}" for key, value in self.keys.items())
        name = typed.replace("/", "_").encode()[:LONGEST_NAME].decode(errors="ignore")
        return name if name == typed else f"{name}-{digest(typed)}"


@opening_folders_once()
def plan_command(words: Sequence[str]) -> Plan:
    """Plans the experiment, or the sweep, that the overrides describe."""
    members = members_of(words)
    if any(key_and_text(word)[0] == SCORED for word in words):
        if len(members) > 1:
            raise ConfigError(
                f"robomill eval takes one value of {format_list(members[0].keys)}. Run it once for "
                "each; the runs share their data steps."
            )
        return plan_scoring(compose_experiment(members[0].words))
    if len(members) == 1:
        return plan_experiment(compose_experiment(members[0].words))
    composed = _for_each({member.name: member.words for member in members}, compose_experiment)
    hubs = {name: hub for name, own in composed.items() if (hub := own.experiment.export.hub)}
    if twins := _twins(hubs):
        raise ConfigError(
            f"{twins} would both be pushed to one export.hub. Sweep without it, and then run the "
            "best one with it."
        )
    if len(folders := {str(own.results) for own in composed.values()}) > 1:
        raise ConfigError(
            f"The members' recipes name the results {format_list(sorted(folders))}, but one DAG "
            "shares them. Choose with results=DIR."
        )
    plans = _for_each(composed, plan_experiment)
    _require_differences(members, plans)
    return _join(members, plans, list(words))


def members_of(words: Sequence[str]) -> list[Member]:
    """Expands overrides into members, the last key varying fastest. No sweep gives one member."""
    values: dict[str, list[str]] = {}
    for key, text in map(key_and_text, words):
        values.pop(key, None)  # a key's last override wins, and sets its position
        values[key] = list(islice(swept_values(key, text), MOST_MEMBERS + 1))
        if not values[key]:
            raise ConfigError(f"{key}={text} gives no value.")
    swept = {key: choices for key, choices in values.items() if len(choices) > 1}
    for key, choices in swept.items():
        if key.partition(".")[0] in SHARED:
            raise ConfigError(f"{key} cannot be swept: one DAG shares it.")
        if "" in choices or len(set(choices)) < len(choices):
            raise ConfigError(f"{key}={','.join(choices)} repeats a value, or has an empty one.")
    if prod(map(len, swept.values())) > MOST_MEMBERS:
        raise ConfigError(
            f"The sweep over {', '.join(swept)} has more than {MOST_MEMBERS} members. Run it in "
            "parts, which share their data steps all the same."
        )
    combinations = (dict(zip(values, row, strict=True)) for row in product(*values.values()))
    return [
        Member([f"{key}={value}" for key, value in row.items()], {key: row[key] for key in swept})
        for row in combinations
    ]


def _for_each(members: Mapping[str, T], work: Callable[[T], U]) -> dict[str, U]:
    done = {}
    for name, member in members.items():
        try:
            done[name] = work(member)
        except RobomillError as error:
            raise ConfigError(f"In the sweep's member {name}: {error}") from None
    return done


def _require_differences(members: list[Member], plans: dict[str, Plan]) -> None:
    """Raises if two values of a key give the same results, whatever the other keys are.

    A key may be idle in a part of the grid, whose members then share their artifacts.
    """
    made = {n: frozenset(p.links.values()) - {p.links["preflight"]} for n, p in plans.items()}
    for key in members[0].keys:
        by_value: dict[str, list[Hashable]] = defaultdict(list)
        for member in members:
            by_value[f"{key}={member.keys[key]}"].append(made[member.name])
        if twins := _twins({word: tuple(results) for word, results in by_value.items()}):
            raise ConfigError(
                f"{twins} would give the same results, so there is nothing to compare. "
                "docs/keys.md marks the keys that cannot change a result."
            )


def _twins(members: Mapping[str, Hashable]) -> str | None:
    """Names the first two members whose values are equal."""
    first_with: dict[Hashable, str] = {}
    for name, value in members.items():
        if (twin := first_with.setdefault(value, name)) != name:
            return f"{twin} and {name}"
    return None


def _join(members: list[Member], plans: dict[str, Plan], words: list[str]) -> Plan:
    experiments = list(plans.values())
    name = _name(members, experiments[0].name)
    # Specs with one id may differ in unhashed keys. The first member's spec wins.
    own = {a: s for p in reversed(experiments) for a, s in p.specs.items() if a not in p.borrowed}
    specs = {a: spec for plan in experiments for a, spec in plan.specs.items()} | own
    borrowed = frozenset(specs) - own.keys()
    for shorter, longer in _successive_targets(specs):
        _require_kept_checkpoints(shorter, specs)
        # Train the shorter target first, or its checkpoint would not be kept.
        specs[longer] = replace(specs[longer], after=[*specs[longer].after, shorter])
    comparison = plan_comparison(name, words, members, plans)
    specs[comparison.id] = comparison
    order = TopologicalSorter({artifact: spec.upstream for artifact, spec in specs.items()})
    links = {f"{n}/{link}": a for n, plan in plans.items() for link, a in plan.links.items()}
    return replace(
        experiments[0],
        name=name,
        specs={artifact: specs[artifact] for artifact in order.static_order()},
        links=links | {"comparison": comparison.id},
        targets=[*dict.fromkeys(a for plan in experiments for a in plan.targets), comparison.id],
        notes=_notes(plans),
        borrowed=borrowed,
        earlier=[earlier for plan in experiments for earlier in plan.earlier],
        members=plans,
        overrides=words,
    )


def _name(members: list[Member], recipe: str) -> str:
    return ",".join(dict.fromkeys(member.keys.get("experiment", recipe) for member in members))


def _successive_targets(specs: Mapping[str, Spec]) -> list[tuple[str, str]]:
    """Pairs each target of a run with its next longer one."""
    targets = [artifact for artifact, spec in specs.items() if spec.step == "train"]
    targets.sort(key=lambda target: (own_folder(target), int(target.rpartition("-")[2])))
    return [(a, b) for a, b in pairwise(targets) if own_folder(a) == own_folder(b)]


def _require_kept_checkpoints(shorter: str, specs: Mapping[str, Spec]) -> None:
    for spec in specs.values():
        candidates = spec.config.get("candidates")
        if candidates and candidates["keep_last"] and shorter in spec.upstream:
            raise ConfigError(
                f"{spec.step} needs the checkpoints of {shorter}, which the sweep's longer target "
                "would prune meanwhile. Set checkpoints.keep_last=null, or run the targets in turn."
            )


def _notes(plans: dict[str, Plan]) -> list[str]:
    """Merges the members' notes. One that all share is given once."""
    counts = Counter(note for plan in plans.values() for note in set(plan.notes))
    notes = (
        note if counts[note] == len(plans) else f"In {name}: {note}"
        for name, plan in plans.items()
        for note in plan.notes
    )
    return list(dict.fromkeys(notes))
