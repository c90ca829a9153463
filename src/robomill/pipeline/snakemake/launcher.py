"""Starts Snakemake in this process, for robomill's own commands."""

import io
import json
import os
import re
import sys
from argparse import Namespace
from contextlib import redirect_stderr
from itertools import pairwise
from pathlib import Path

import snakemake.cli
from snakemake.common import SNAKEFILE_CHOICES
from snakemake.exceptions import print_exception

from robomill.config.compose import SNAKEFILE, WORKFLOW
from robomill.pipeline.snakemake import logger_plugin
from robomill.pipeline.snakemake.workflow import Caller, caller
from robomill.utils.errors import ConfigError

_NO_RUN = """
    archive cleanup_metadata cleanup_shadow conda_cleanup_envs conda_create_envs_only
    container_cleanup_images containerize d3dag dag delete_all_output delete_temp_output
    detailed_summary dryrun filegraph generate_unit_tests lint list_changes list_conda_envs
    list_input_changes list_params_changes list_rules list_target_rules list_untracked
    print_compilation report reporter rulegraph summary touch unlock
"""
_ABOUT_OUTPUT = """
    debug debug_dag draft_notebook edit_notebook logger printshellcmds quiet show_failed_logs
    verbose
"""
OWN_OUTPUT = (_NO_RUN + _ABOUT_OUTPUT).split()
"""The options with which Snakemake keeps its own output."""


class Launcher:
    """Runs Snakemake on a Snakefile, with overrides and Snakemake's own flags."""

    def __init__(self, snakefile: str, overrides: list[str], flags: list[str]) -> None:
        names = {word.partition("=")[0] for word in flags}
        if {"--config", "-C"} & names:
            raise ConfigError(
                "--config would replace all overrides. Put KEY=VALUE before the `--`."
            )
        # Snakemake reads the value as YAML, in which a JSON list keeps any text whole.
        words = ["--config", f"overrides={json.dumps(overrides, ensure_ascii=False)}"]
        words += ["--snakefile", snakefile]
        if not {"--profile", "--executor", "-e"} & names and "SNAKEMAKE_PROFILE" not in os.environ:
            # Not on a cluster, where it would cap every job at the login node's cores.
            words += ["--cores", "all"]
        self._parser, self._options = _parse(words + with_own_profile(flags))
        self.caller = Caller(overrides)

    @property
    def keeps_own_output(self) -> bool:
        """Whether the flags ask for Snakemake's own output, as `--dag` and `--verbose` do."""
        return any(getattr(self._options, option) for option in OWN_OUTPUT)

    def run(self, observer: logger_plugin.Observer | None = None) -> bool:
        """Returns whether Snakemake succeeded. An observer replaces its output and its jobs'."""
        if observer:
            logger_plugin.register(observer)
            self._options.logger = [logger_plugin.NAME]
        self.caller.follows_logs = observer is not None
        token = caller.set(self.caller)
        try:
            return snakemake.cli.args_to_api(self._options, self._parser)
        except Exception as error:
            print_exception(error)
            return False
        finally:
            caller.reset(token)


def _parse(words: list[str]) -> tuple[object, Namespace]:
    """Parses Snakemake's flags, without the line in which it names the profiles."""
    printed = io.StringIO()
    try:
        with redirect_stderr(printed):
            return snakemake.cli.parse_args(words)
    except Exception as error:
        raise ConfigError(str(error)) from None
    finally:
        sys.stderr.write(re.sub(r"(?m)^Using .*profile.*\n", "", printed.getvalue()))


def project_snakefile() -> str:
    """Returns the working directory's Snakefile if it imports robomill's, or else that one."""
    found = next((path for path in SNAKEFILE_CHOICES if path.is_file()), None)
    is_project = found and re.search(rb"\brobomill\b.*\bSNAKEFILE\b", found.read_bytes())
    return str(found) if is_project else SNAKEFILE


def with_own_profile(arguments: list[str]) -> list[str]:
    """Points `--profile slurm` at robomill's profile, unless the working directory has one."""
    if any(Path("slurm").glob("config*.yaml")) or any(Path("slurm").glob("profile*.yaml")):
        return arguments
    own = str(WORKFLOW / "profiles/slurm")
    return [
        word.removesuffix("slurm") + own
        if word == "--profile=slurm" or (before, word) == ("--profile", "slurm")
        else word
        for before, word in pairwise(["", *arguments])
    ]
