"""`robomill run`: Snakemake, with the Snakefile and the overrides filled in."""

import sys
from pathlib import Path

from robomill.cli.monitor import monitoring
from robomill.cli.screen import Screen
from robomill.cli.terminal import as_text, cell, heading, say, say_table
from robomill.pipeline.snakemake.launcher import Launcher, project_snakefile
from robomill.steps.comparison import MEANS, read_means
from robomill.utils.errors import ConfigError

MOST_MEANS = 40


def run_experiment(overrides: list[str], flags: list[str]) -> None:
    """Runs the project's Snakefile, or else robomill's, and prints the report's path."""
    if early := [word for word in overrides if word.startswith("-")]:
        raise ConfigError(f"Snakemake's flags follow `--`: robomill run KEY=VALUE -- {early[0]}")
    if page := run_snakemake(project_snakefile(), overrides, flags):
        _print_means(page.parent)
        say(f"Report: {page}")


def run_snakemake(snakefile: str, overrides: list[str], flags: list[str]) -> Path | None:
    """Runs Snakemake with the progress on stderr, and exits if it fails.

    Returns the report's path if there is one. Nothing is written to stdout, unless the flags ask
    for Snakemake's own output, as `--dag` does. Then it returns None.
    """
    launcher = Launcher(snakefile, overrides, flags)
    if launcher.keeps_own_output or not (sys.stdout and sys.stderr):  # one may be closed
        has_succeeded, page = launcher.run(), None
    else:
        try:
            with monitoring(Screen(colored="--nocolor" not in flags)) as monitor:
                has_succeeded, page = launcher.run(monitor), launcher.caller.page
        except SystemExit as ending:
            if isinstance(ending.code, str):  # the planner's error, which may quote a dataset
                sys.exit("\n".join(map(as_text, ending.code.split("\n"))))
            raise
    if not has_succeeded:
        sys.exit(1)
    return page if page and page.exists() else None


def _print_means(folder: Path) -> None:
    """Prints the mean and spread of each score, after a sweep over seeds."""
    means = read_means(folder)
    if not (rows := means.scores[:MOST_MEANS]):
        return
    are_alike = all(row["group"] == 1 for row in means.scores)
    blank = {"group": ""} if are_alike else {}  # an empty column is not printed
    heading("Over the seeds")
    say_table(
        [
            {key: cell(value) for key, value in row.items()} | {"best": "*" * row["best"]} | blank
            for row in rows
        ]
    )
    if others := len(means.scores) + len(means.tasks) - len(rows):
        say(f"... and {others} more in {folder / MEANS}")
    if not are_alike:
        say("Compare only the means of one group. The page says what differs between the groups.")
    say(*means.cautions)
