"""`robomill show`: an artifact's spec, its lineage and a look at what it holds."""

import textwrap
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from robomill.artifacts.invocations import read_invocation
from robomill.artifacts.job import Job
from robomill.artifacts.registry import STEP_NAMES, find_step
from robomill.artifacts.results import Results
from robomill.artifacts.spec import Spec
from robomill.cli.catalog import Catalog, shard_of, step_of
from robomill.cli.ls import age, fault_of, told_state, told_users
from robomill.cli.terminal import at_most, cell, heading, more, say, say_json, say_table, typed
from robomill.config.base import plain
from robomill.report.preview import Preview
from robomill.utils.errors import RobomillError
from robomill.utils.files import write_bytes

LOG_LINES = 20
MOST_ROWS = 20
MOST_VALUES = 40  # of one section of a config, such as a shard's files
WIDTH = 100
TO_OPEN = (".mp4", ".png", ".html", "README.md")
REPORTED = ("train", "evaluate")  # their previews also name the pages that were made from them


def show_artifact(results: Results, name: str, out: Path | None, *, as_json: bool) -> None:
    """Prints an artifact's state, spec, lineage and preview, and saves the preview's image."""
    catalog = Catalog(results)
    artifact = catalog.find(name)
    picture = _picture_file(results, artifact, out)
    manifest, spec = catalog.manifest(artifact), catalog.spec(artifact)
    preview, log = _preview(catalog, artifact), catalog.log(artifact)
    facts: dict[str, Any] = catalog.summary(artifact) | {
        "folder": str(results.folder(artifact)),
        "log": str(log) if log.exists() else None,
        "log_tail": _tail(log) if log.exists() and not manifest else [],
        "command": (asked := read_invocation(results, artifact)) and asked.command,
        "spec": plain(spec),
        "manifest": manifest and {k: v for k, v in vars(manifest).items() if k != "spec"},
        "upstream": {other: catalog.state(other) for other in catalog.upstream(artifact)},
        "downstream": catalog.downstream(artifact),
        "preview": {
            "picture": _save(preview, picture, is_asked_for=out is not None),
            "facts": preview.facts,
            "tables": preview.tables,
            "files": list(map(str, preview.files)),
            "notes": preview.notes,
        },
    }
    if as_json:
        say_json(facts)
        return
    _print_summary(facts)
    if spec:
        heading("Spec" + "  († is no part of the id)" * bool(spec.unhashed_keys))
        say(*_outline(spec.config, "", set(spec.unhashed_keys)))
        _print_lineage(catalog, spec, facts)
    _print_preview(facts["preview"])
    if facts["log_tail"]:
        heading("The end of the log")
        say(*(f"  {line}" for line in facts["log_tail"]))


def _preview(catalog: Catalog, artifact: str) -> Preview:
    """Asks the step for a preview. An unfinished artifact has one only if it is built in place."""
    folder = catalog.results.folder(artifact)
    preview, spec, manifest = Preview(folder), catalog.spec(artifact), catalog.manifest(artifact)
    if not spec or spec.step not in STEP_NAMES or catalog.damage(artifact):
        return preview
    if manifest:
        preview.files += [folder / name for name in manifest.files if name.endswith(TO_OPEN)]
    if spec.step in REPORTED:
        pages = (catalog.results.folder(own) / "index.html" for own in catalog.downstream(artifact))
        preview.files += filter(Path.exists, pages)
    if (step := find_step(spec.step)).builds_in_place or manifest:
        with preview.part("the preview"):
            preview.facts |= step.summary(folder)
            step.preview(Job(folder, spec, catalog.results, folder), preview)
    return preview


def _picture_file(results: Results, artifact: str, out: Path | None) -> Path:
    if out is None:
        return results.root / "previews" / f"{artifact}.png"
    if out.suffix.lower() != ".png":
        raise RobomillError(f"--out {out}: the image is a PNG. Name a .png file.")
    if any(out.resolve().is_relative_to((results.root / s).resolve()) for s in STEP_NAMES):
        raise RobomillError(f"--out {out} lies among the artifacts, which must not change.")
    return out


def _save(preview: Preview, path: Path, *, is_asked_for: bool) -> str | None:
    if preview.picture is None:
        if is_asked_for:
            preview.notes.append(f"There is no image to write to {path}.")
        return None
    try:
        write_bytes(path, preview.picture)
    except OSError as error:  # the results may be another user's
        if is_asked_for:
            raise
        preview.notes.append(f"{path} cannot be written: {error.strerror}. Use --out FILE.png.")
        return None
    return str(path)


def _tail(log: Path) -> list[str]:
    with log.open(errors="replace") as lines:
        return [line.rstrip("\n") for line in deque(lines, LOG_LINES)]


def _print_summary(facts: dict[str, Any]) -> None:
    made = facts["manifest"]
    values = {
        "state": told_state(facts),
        "size": facts["bytes"] and decimal(facts["bytes"]),
        "made": made
        and f"{age(made['finished'])} ago on {made['host']}, in {made['seconds']:.1f} s, "
        f"with up to {decimal(made['peak_memory_bytes'])} of memory",
        "by": made and f"robomill {made['commit'] or made['packages'].get('robomill', '')}",
        "command": facts["command"],
        "tags": ", ".join(facts["tags"]),
        "used by": told_users(facts),
        "folder": facts["folder"],
        "log": facts["log"],
    }
    say(facts["id"], style="bold")
    say(*(f"  {name:<9}{value}" for name, value in values.items() if value))
    say(*(fault_of(facts) or "").splitlines(), style="red")


def _outline(section: dict[str, Any], path: str, unhashed: set[str]) -> Iterator[str]:
    """Yields a line of `key=value` pairs for each section."""
    inner = {k: v for k, v in section.items() if isinstance(v, dict) and 0 < len(v) <= MOST_VALUES}
    # Blanks within a value must not break the line.
    words = [
        f"{key}{'†' * (path + key in unhashed)}={typed(value)}".replace(" ", "\0")
        for key, value in section.items()
        if key not in inner
    ]
    if words:
        title = f"  {path[:-1]}{'†' * _is_within(path, unhashed)}: " if path else "  "
        lines = textwrap.wrap(
            " ".join(words),
            WIDTH,
            initial_indent=title,
            subsequent_indent=" " * 6,
            break_long_words=False,
            break_on_hyphens=False,
        )
        yield from (line.replace("\0", " ") for line in lines)
    for key, values in inner.items():
        yield from _outline(values, f"{path}{key}.", unhashed)


def _is_within(path: str, keys: set[str]) -> bool:
    return any(path.startswith(f"{key}.") for key in keys)


def _print_lineage(catalog: Catalog, spec: Spec, facts: dict[str, Any]) -> None:
    if spec.upstream:
        heading("Made from")
        say(*_tree(catalog, spec, facts["upstream"]))
    if facts["downstream"]:
        heading("Made from it")
        groups = defaultdict(list)
        for artifact in facts["downstream"]:
            groups[step_of(artifact) if shard_of(artifact) else artifact].append(artifact)
        say(*(f"  {line}" for line in at_most(map(_named, groups.values()), MOST_ROWS)))


def _tree(catalog: Catalog, spec: Spec, states: dict[str, str]) -> Iterator[str]:
    """Returns the lineage as a tree, with each artifact once, as near the top as it is read."""
    nodes: list[tuple[list[Spec], list[int], str]] = [([spec], [], "")]
    seen: set[str] = set()
    for specs, children, _ in nodes:  # which grows meanwhile
        roles: dict[str, list[str]] = defaultdict(list)
        for own in specs:
            for role, ids in (own.inputs | {"after": own.after}).items():
                roles[role] += (new := [artifact for artifact in ids if artifact not in seen])
                seen.update(new)
        for role, ids in roles.items():
            if ids:
                children.append(len(nodes))
                label = f"{role}: " * (role != step_of(ids[0])) + _named(ids) + _odd(ids, states)
                nodes.append((list(filter(None, map(catalog.spec, ids))), [], label))

    def lines(node: int, indent: str) -> Iterator[str]:
        for child in (children := nodes[node][1]):
            fork, trunk = ("└─ ", "   ") if child == children[-1] else ("├─ ", "│  ")
            yield indent + fork + nodes[child][2]
            yield from lines(child, indent + trunk)

    return lines(0, "  ")


def _named(ids: list[str]) -> str:
    return ids[0] if len(ids) == 1 else f"{step_of(ids[0])}/ ({len(ids)} shards)"


def _odd(ids: list[str], states: dict[str, str]) -> str:
    """Formats the states of the artifacts that are not finished."""
    counts = Counter(states[artifact] for artifact in ids if states[artifact] != "finished")
    told = (f"{count} {state}" if ids[1:] else state for state, count in counts.items())
    return f"  [{', '.join(told)}]" if counts else ""


def _print_preview(preview: dict[str, Any]) -> None:
    if facts := {name: text for name, value in preview["facts"].items() if (text := cell(value))}:
        heading("Preview")
        width = max(map(len, facts))
        say(*(f"  {name:<{width}}  {value}" for name, value in facts.items()))
    for name, rows in preview["tables"].items():
        if rows:
            heading(name.capitalize())
            columns = dict.fromkeys(column for row in rows for column in row)
            say_table([{c: cell(row.get(c)) for c in columns} for row in rows[:MOST_ROWS]], "  ")
            if rows[MOST_ROWS:]:
                say(f"  {more(len(rows) - MOST_ROWS)}")
    paths = [*at_most(preview["files"], MOST_ROWS), *filter(None, [preview["picture"]])]
    if paths:
        heading("To open")
        say(*(f"  {path}" for path in paths))
    if preview["notes"]:
        say("", *preview["notes"])
