"""`robomill diff`: what differs between two artifacts or experiments, and what came of it."""

from collections import defaultdict
from typing import Any

from robomill.artifacts.names import experiment_links, find_experiment
from robomill.artifacts.registry import find_step
from robomill.artifacts.results import Results
from robomill.cli.catalog import Catalog, shard_of, step_of
from robomill.cli.spec_changes import Comparer, Pair, SpecChange
from robomill.cli.terminal import at_most, cell, heading, more, say, say_json, say_table
from robomill.utils.errors import RobomillError, suggest

MOST_CHANGES = 30
MOST_ROWS = 12  # of one step


def print_diff(results: Results, first: str, second: str, *, as_json: bool) -> None:
    """Prints the differences between two artifacts or experiments."""
    catalog = Catalog(results)
    found = compare(catalog, first, second)
    if as_json:
        keys = [{"text": str(change)} | vars(change) for change in found["changes"]]
        say_json(found | {"changes": keys})
    else:
        _print(found)


def compare(catalog: Catalog, first: str, second: str) -> dict[str, Any]:
    """Returns the changed keys and the changed results between two artifacts or experiments."""
    names, (one, other) = _sides(catalog, first, second)
    # Within an experiment preflight only checks, so its keys change no result.
    pairs = [
        Pair(one[link], other[link], link, hashed=link != "preflight" or len(one) == 1)
        for link in one
        if other.get(link, one[link]) != one[link]
    ]
    comparer = Comparer(catalog.spec)
    shown = (p for p in comparer.with_upstream(pairs) if p in pairs or not shard_of(p.new))
    rows, notes = [], []
    for old, new in dict.fromkeys((pair.old, pair.new) for pair in shown):
        states = {artifact: catalog.state(artifact) for artifact in (old, new)}
        if lacking := [f"{a} is {state}" for a, state in states.items() if state != "finished"]:
            notes.append(f"Not compared by results: {', and '.join(lacking)}.")
        elif step_of(old) == step_of(new):
            rows += _results(catalog.results, old, new)
    return {
        "a": names[0],
        "b": names[1],
        "changes": comparer.roots(pairs),
        "only_a": [link for link in one if link not in other],
        "only_b": [link for link in other if link not in one],
        "results": rows,
        "notes": notes,
    }


def _sides(catalog: Catalog, *words: str) -> tuple[list[str], list[dict[str, str]]]:
    """Returns each side's name, and its artifacts by link. Shards are reached as inputs."""
    experiments = [find_experiment(catalog.results, word) for word in words]
    if all(experiments):
        names = list(filter(None, experiments))
        return names, [_own_links(catalog, name) for name in names]
    if any(experiments):
        (word,) = (word for word, name in zip(words, experiments, strict=True) if not name)
        raise RobomillError(
            f"{word!r} is no experiment, and one can only be compared with another. "
            + suggest(word, catalog.experiments)
        )
    names = list(map(catalog.find, words))
    if len(set(map(step_of, names))) > 1:
        raise RobomillError(f"{' and '.join(names)} are of different steps. Name two of one.")
    return names, [{step_of(artifact): artifact} for artifact in names]


def _own_links(catalog: Catalog, experiment: str) -> dict[str, str]:
    links = experiment_links(catalog.results, experiment)
    return {link: a for link, a in links.items() if not shard_of(a)}


def _results(results: Results, old: str, new: str) -> list[dict[str, Any]]:
    step = find_step(step_of(new))
    one, other = (
        step.summary(folder) | step.details(folder) for folder in map(results.folder, (old, new))
    )
    return [
        {"step": step_of(new), "name": name, "a": one.get(name), "b": other.get(name)}
        for name in one | other
        if one.get(name) != other.get(name)
    ]


def _print(found: dict[str, Any]) -> None:
    say(f"A: {found['a']}", f"B: {found['b']}")
    changes: list[SpecChange] = found["changes"]
    sections = {
        "From A to B": [str(change) for change in changes if change.hashed],
        "Cannot change a result": [str(change) for change in changes if not change.hashed],
        "Only in A": found["only_a"],
        "Only in B": found["only_b"],
    }
    for title, lines in sections.items():
        if lines:
            heading(title)
            say(*(f"  {line}" for line in at_most(lines, MOST_CHANGES)))
    by_step = defaultdict(list)
    for row in found["results"]:
        by_step[row["step"]].append(row)
    for step, rows in by_step.items():
        heading(f"Results of {step}")
        say_table(list(map(_line, rows[:MOST_ROWS])), "  ")
        if rows[MOST_ROWS:]:
            say(f"  {more(len(rows) - MOST_ROWS)}")
    if found["notes"]:
        say("", *found["notes"])
    if not (by_step or any(sections.values())):
        say("They are the same.")


def _line(row: dict[str, Any]) -> dict[str, str]:
    a, b = row["a"], row["b"]
    are_numbers = all(type(value) in (int, float) for value in (a, b))
    change = f"{b - a:+.3g}" if are_numbers else ""
    return {"name": row["name"], "A": cell(a) or "-", "B": cell(b) or "-", "B - A": change}
