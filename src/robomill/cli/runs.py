"""`robomill runs`."""

import json
import shlex
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

from rich.console import Console

from robomill.artifacts.results import Results
from robomill.artifacts.spec import HASH_DIGITS, own_folder
from robomill.cli.catalog import Catalog, step_of
from robomill.cli.differences import TOLD_ELSEWHERE
from robomill.cli.scores import Evaluation, Scores, most_telling, told_score
from robomill.cli.terminal import as_text, cut, duration, say, say_json, table_lines
from robomill.cli.trainings import Training, list_trainings

Line = tuple[str, str | None]
"""A line's text and style."""
WIDTH = 100  # where the output is no terminal
LEAST_ROOM = 24  # for the differences, which otherwise get a line of their own
MOST_LINES = 3  # of one training's differences
MOST_SCORES = 3
PAUSE = 2.0  # seconds between two looks
SLURM_PAUSE = 10.0  # as each look asks the cluster's controller
STYLES = {"running": "green", "failed": "red", "damaged": "red", "unfinished": "yellow"}
AT_REST = ("finished", "failed", "damaged", "unfinished")


def list_runs(results: Results, *, as_json: bool) -> None:
    """Prints every training."""
    trainings = list_trainings(Catalog(results))
    if as_json:
        say_json(list(map(_as_json, trainings)))
        return
    console = Console()
    _print(_lines(trainings, console.width if console.is_terminal else WIDTH))


def watch_runs(results: Results, *, as_json: bool) -> None:
    """Keeps the list up to date until Ctrl-C. Without a terminal, it is printed at each change."""
    from rich.live import Live
    from rich.text import Text

    console, shown = Console(), None
    with suppress(KeyboardInterrupt):
        if console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                while True:
                    lines = _fitting(list_trainings(catalog := Catalog(results)), *console.size)
                    texts = (Text(as_text(text), style or "") for text, style in lines)
                    live.update(Text("\n", no_wrap=True).join(texts), refresh=True)
                    _pause(catalog)
        while True:
            if (trainings := list_trainings(catalog := Catalog(results))) != shown:
                if as_json:
                    print(json.dumps(list(map(_as_json, trainings))))
                else:
                    _print([*_lines(trainings, WIDTH), ("", None)])
                sys.stdout.flush()
                shown = trainings
            _pause(catalog)


def _pause(catalog: Catalog) -> None:
    time.sleep(SLURM_PAUSE if catalog.uses_slurm else PAUSE)


def _as_json(training: Training) -> dict[str, Any]:
    inner = {"evaluations": list(map(asdict, training.evaluations))}
    return vars(training) | inner | {"ending": training.ending and asdict(training.ending)}


def _print(lines: list[Line]) -> None:
    for style, alike in groupby(lines, key=lambda line: line[1]):
        say(*(text for text, _ in alike), style=style)


def _fitting(trainings: list[Training], width: int, height: int) -> list[Line]:
    """Returns the lines of as many trainings as fit: those at work first, then the newest."""
    ranked = sorted(trainings, key=lambda own: (own.state == "running", own.state not in AT_REST))
    count = min(len(trainings), height)
    while True:
        chosen = {training.id for training in ranked[-count:]}
        lines = _lines(trainings, width, chosen)
        if len(lines) < height or count <= 1:
            return lines
        count -= 1


def _lines(trainings: list[Training], width: int, chosen: set[str] | None = None) -> list[Line]:
    """Returns a table for each experiment and dataset, the one that was used last at the end."""
    groups: dict[tuple[str | None, str | None], list[Training]] = {}
    for training in trainings:
        if chosen is None or training.id in chosen:
            key = training.experiment, training.dataset
            groups[key] = groups.pop(key, [])
            groups[key].append(training)
    names, lines = _short_names(trainings), list[Line]()
    for (experiment, dataset), group in groups.items():
        title = f"{experiment or 'An unknown experiment'} on "
        place = (dataset or "an unknown dataset").replace(f"{Path.cwd()}/", "./")
        lines.append((title + _tail(place, max(width - len(title), LEAST_ROOM)), "bold"))
        if shared := _shared_overrides(group):
            lines.append((cut(f"with {shlex.join(shared)}", width), "dim"))
        lines += [*_table(group, names, width), ("", None)]
    if not trainings:
        return [("No training has begun yet.", None)]
    states = Counter(training.state for training in trainings)
    total = ", ".join(f"{count} {state}" for state, count in states.most_common())
    left_out = len(trainings) - sum(map(len, groups.values()))
    return [*lines, (f"{total}." + f" {left_out} do not fit." * bool(left_out), "bold")]


def _shared_overrides(group: list[Training]) -> list[str]:
    """Returns the overrides that all have and that no row shows."""
    first, *others = group
    return [
        word
        for word in first.overrides or []
        if word.partition("=")[0] not in TOLD_ELSEWHERE
        and word not in first.differences
        and all(word in (other.overrides or []) for other in others)
    ]


def _short_names(trainings: list[Training]) -> dict[str, str]:
    """Names each training by its hash, and by its target too if the run has several."""
    targets = Counter(own_folder(training.id) for training in trainings)
    names = {}
    for artifact in (training.id for training in trainings):
        run = own_folder(artifact)
        names[artifact] = run[-HASH_DIGITS:] + artifact.removeprefix(run) * (targets[run] > 1)
    return names


def _table(group: list[Training], names: dict[str, str], width: int) -> list[Line]:
    scored = [training.scores for training in group]
    scored += [evaluation.scores for training in group for evaluation in training.evaluations]
    columns = most_telling(scored)[:MOST_SCORES]
    rows: list[tuple[dict[str, str], list[str], str | None]] = []
    for training in group:
        cells = {"run": names[training.id]} | _progress(training)
        style = STYLES.get(training.state)
        rows.append((cells | _cells(training.scores, columns), _remarks(training), style))
        for evaluation in training.evaluations:
            cells = dict.fromkeys(cells, "") | {"run": f" {evaluation.id[-HASH_DIGITS:]}"}
            cells |= {"state": step_of(evaluation.id)} | _cells(evaluation.scores, columns)
            rows.append((cells, _conditions(evaluation, training), "dim"))
    header, *texts = table_lines([cells for cells, _, _ in rows])
    start = max(map(len, [header, *texts])) + 2
    is_beside = width - start >= LEAST_ROOM
    if is_beside and any(remarks for _, remarks, _ in rows):
        header = f"{header:<{start}}differences"
    lines: list[Line] = [(header, "dim")]
    for text, (_, remarks, style) in zip(texts, rows, strict=True):
        indent = start if is_beside else 4
        wrapped = [""] * (not is_beside) + _wrapped(remarks, width - indent)
        pairs = zip_longest([text], wrapped, fillvalue="")
        lines += [(f"{left:<{indent}}{right}".rstrip(), style) for left, right in pairs]
    return lines


def _progress(training: Training) -> dict[str, str]:
    is_there = training.step == training.target
    return {
        "state": training.state,
        "step": str(training.step) if is_there else f"{training.step}/{training.target or '?'}",
        "loss": "" if training.loss is None else f"{training.loss:.4g}",
        "ETA": "" if training.eta_seconds is None else duration(training.eta_seconds),
    }


def _cells(scores: Scores, columns: list[str]) -> dict[str, str]:
    return {
        name.rpartition(".")[2]: told_score(name, scores[name]) if name in scores else ""
        for name in columns
    }


def _remarks(training: Training) -> list[str]:
    job = [f"(job {training.job})"] if training.job else []
    ending = [f"({training.ending})"] if training.ending and not training.job else []
    return [*(f"[{tag}]" for tag in training.tags), *training.differences, *job, *ending]


def _conditions(evaluation: Evaluation, training: Training) -> list[str]:
    source = evaluation.dataset or "an unknown dataset"
    data = [f"on {source if '://' in source else Path(source).name}"]
    data += [f"({evaluation.episodes} episode{'s' * (evaluation.episodes != 1)})"]
    step = [f"at step {evaluation.step}"] * (evaluation.step not in (None, training.step))
    return [*data * (not evaluation.is_own), *step, *evaluation.differences]


def _wrapped(words: list[str], width: int) -> list[str]:
    """Fills a few lines with whole words, and counts those that are left."""
    lines: list[list[str]] = []
    for word in (cut(as_text(word), width) for word in words):
        if lines and len(" ".join([*lines[-1], word])) <= width:
            lines[-1].append(word)
        else:
            lines.append([word])
    if len(lines) > MOST_LINES:
        count = f" +{sum(map(len, lines[MOST_LINES:]))} more"
        lines[MOST_LINES - 1 :] = [
            [cut(" ".join(lines[MOST_LINES - 1]), width - len(count)) + count]
        ]
    return [" ".join(line) for line in lines]


def _tail(text: str, length: int) -> str:
    return text if len(text) <= length else f"...{text[3 - length :]}"
