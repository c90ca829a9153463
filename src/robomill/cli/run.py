"""`robomill run`: Snakemake, with the Snakefile and the overrides filled in."""

import json

import snakemake.cli

from robomill.artifacts.results import Results
from robomill.errors import ConfigError
from robomill.plan.compose import WORKFLOW, compose_experiment


def run_experiment(overrides: list[str], snakemake_arguments: list[str]) -> None:
    if any(word.partition("=")[0] in ("--config", "-C") for word in snakemake_arguments):
        raise ConfigError("--config would replace all overrides. Put KEY=VALUE before the `--`.")
    composed = compose_experiment(overrides)
    # Snakemake reads the value as YAML, in which a JSON list keeps any text whole.
    config = f"overrides={json.dumps(overrides, ensure_ascii=False)}"
    arguments = ["--snakefile", str(WORKFLOW / "Snakefile"), "--config", config, "--cores", "all"]
    try:
        snakemake.cli.main(arguments + snakemake_arguments)
    except SystemExit as ending:
        if ending.code:
            raise
    if not snakemake_arguments:  # else the output may be Snakemake's own, such as a graph
        print(f"Report: {Results(composed.results).report_page(composed.name)}")
