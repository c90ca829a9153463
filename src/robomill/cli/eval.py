"""`robomill eval`: scores a trained model on all episodes of a dataset."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from robomill.cli.run import run_snakemake
from robomill.cli.terminal import cell, heading, say, say_json, say_table
from robomill.config.class_lookup import find_module
from robomill.config.compose import SCORED, SNAKEFILE
from robomill.config.overrides import key_and_text
from robomill.evaluation.labels import MAKERS, cautions, shortfalls
from robomill.pipeline.sweeps import plan_command
from robomill.utils.errors import ConfigError, format_list
from robomill.utils.files import read_json


def score_model(
    model: str,
    source: str,
    overrides: list[str],
    flags: list[str],
    module: str | None,
    *,
    as_json: bool,
) -> None:
    """Runs the steps that score `model` on `source`, and prints the scores."""
    if module:
        find_module(f"--import {module}", module)
    named = {SCORED: model, "dataset.source": source}
    for key, _ in map(key_and_text, overrides):
        if key in named:
            raise ConfigError(f"{key} is already given, as {named[key]}. Leave the key out.")
    words = [f"{key}={value}" for key, value in named.items()] + overrides
    plan = plan_command(words)
    with _stdout_to_stderr() if as_json else nullcontext():
        page = run_snakemake(SNAKEFILE, words, flags)
    if not plan.results.is_finished(scores := plan.links["evaluate"]):  # as after a dry run
        if as_json:
            sys.exit(f"{scores} has not been built, so there are no scores to print.")
        return
    folder = plan.results.folder(scores)
    metrics = read_json(folder / "metrics.json")
    if as_json:
        say_json(metrics)
    elif page:
        _print_scores(metrics)
        # The links in experiments/eval/ move with the next call, and these paths last.
        page = plan.results.folder(plan.links["report"]).absolute() / page.name
        say("", f"Predictions: {folder.absolute() / 'predictions.parquet'}", f"Report: {page}")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects the file descriptor, since with some flags Snakemake's jobs write to it."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _print_scores(metrics: dict[str, Any]) -> None:
    for name, scores in metrics["sets"].items():
        whose = f"{name}: " * (len(metrics["sets"]) > 1)
        clips, episodes = (
            f"{scores[key]:,} {key.removesuffix('s') if scores[key] == 1 else key}"
            for key in ("clips", "episodes")
        )
        heading(f"{whose}{clips} of {episodes}")
        table = {k: own for k, own in scores.items() if isinstance(own, dict) and "model" in own}
        say_table(
            [
                {"method": method} | {key: _shown(own, method) for key, own in table.items()}
                for method in MAKERS
                if any(method in own for own in table.values())
            ]
        )
        say(*cautions(scores), *shortfalls(scores))
    if dropped := [own["episode"] for own in metrics["dropped"]]:
        say(f"Some episodes were not scored ({format_list(dropped)}). The report says why.")


def _shown(by_method: dict[str, float | None], method: str) -> str:
    """Formats a score. In metrics.json, null means infinity."""
    return "" if method not in by_method else cell(by_method[method]) or "inf"
