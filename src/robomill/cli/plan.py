"""`robomill plan`: what a command would run, and the GPUs, memory, disk and time that it needs."""

import math
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import yaml

from robomill.cli.terminal import as_text, say, say_json, say_table
from robomill.config.base import plain
from robomill.launch.gpu_card import GIB, Card, largest_card
from robomill.pipeline.costs.estimate import GB, Estimate, StepCost, format_gb
from robomill.pipeline.plan import Plan
from robomill.pipeline.sweeps import plan_command
from robomill.utils.errors import ConfigError, format_list
from robomill.utils.files import writing_elsewhere

UNKNOWN = "?"
MOST_NOTES, MOST_PROBLEMS = 12, 4  # a sweep may have some for each member
DECIMALS = {"gpu_gib": 3, "host_gib": 3, "disk_gb": 6, "seconds": 1}


def print_plan(
    words: list[str], gpu_gib: float | None, *, only_config: bool, as_json: bool
) -> None:
    """Prints each step's needs, or the resolved config. It leaves the results folder as it is."""
    if gpu_gib is not None and not 0 < gpu_gib < math.inf:
        raise ConfigError(f"--gpu-memory {gpu_gib:g}: give one GPU's memory in GiB, such as 80.")
    with writing_elsewhere():
        plan = plan_command(words)
        if only_config:
            _print_config(plan, as_json)
            return
        card, why_no_card = _card(plan, gpu_gib)
        estimate = Estimate(plan, card)
        rows = estimate.steps
    if as_json:
        steps = [_rounded(asdict(row)) for row in rows]
        say_json(
            _rounded({"steps": steps, "disk_gb": estimate.disk_bytes() / GB, "fits": estimate.fits})
        )
        for problem in estimate.problems:
            print(*map(as_text, problem.splitlines()), sep="\n", file=sys.stderr)
        return
    for note in plan.notes:
        say(*f"Note: {note}".splitlines())
    say_table(list(map(_cells, rows)))
    say("", *_summary(plan, estimate), *_at_most(estimate.notes(), MOST_NOTES))
    for problem in _at_most(estimate.problems, MOST_PROBLEMS):
        say("", *problem.splitlines(), style="bold")
    needs_card = any(row.step == "train" and row.gpu_gib != 0 for row in rows)
    if needs_card and not card:
        say(f"{why_no_card} To check the training against a GPU, give --gpu-memory GIB.")
    elif estimate.fits and any(row.to_run for row in rows):
        say(f"What is known fits {f'{card} and ' if needs_card else ''}the disk.", style="bold")


def _card(plan: Plan, gpu_gib: float | None) -> tuple[Card | None, str]:
    """Returns the GPU that would train, or else why that is not known."""
    if gpu_gib:
        return Card("the GPU", gpu_gib * GIB), ""
    configs = [experiment.config for experiment in plan.experiments]
    if shutil.which("sbatch") or any(config.resources.nodes > 1 for config in configs):
        return None, "On Slurm, this machine does not tell which GPUs a job gets."
    return largest_card(), "No GPU was found on this machine."


def _print_config(plan: Plan, as_json: bool) -> None:
    configs = {name: plain(member.config) for name, member in plan.members.items()}
    if as_json:
        say_json(configs or plain(plan.config))
    else:
        print(yaml.safe_dump(configs or plain(plan.config), sort_keys=False), end="", flush=True)


def _rounded(values: dict[str, Any]) -> dict[str, Any]:
    amounts = {key: value for key, value in values.items() if key in DECIMALS and value}
    return values | {key: round(value, DECIMALS[key]) for key, value in amounts.items()}


def _cells(row: StepCost) -> dict[str, str]:
    def gib(amount: float | None) -> str:
        return UNKNOWN if amount is None else f"{amount:.1f} GiB" if amount else ""

    disk = UNKNOWN if row.disk_gb is None else format_gb(row.disk_gb)
    time = UNKNOWN if row.seconds is None else _duration(row.seconds)
    return {
        "step": row.step,
        "jobs": str(row.jobs),
        "to run": str(row.to_run),
        "GPUs": str(row.gpus or ""),
        "GPU memory": gib(row.gpu_gib),
        "host memory": gib(row.host_gib or 0),
        "disk": disk if row.to_run else "",
        "time": time if row.to_run else "",
    }


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def _summary(plan: Plan, estimate: Estimate) -> Iterator[str]:
    rows = estimate.steps
    if not (to_run := sum(row.to_run for row in rows)):
        yield f"Nothing would run for experiment={plan.name}."
        return
    yield f"{to_run} of {len(plan.specs)} jobs would run for experiment={plan.name}."
    for disk in estimate.disks:
        room = "" if disk.free is None else f", which has {format_gb(disk.free / GB)} free"
        yield f"They add {format_gb(estimate.disk_bytes(disk) / GB)} to {disk.folder}{room}."
    if unknown := [row.step for row in rows if row.disk_gb is None]:
        yield f"That leaves out what is unknown of {format_list(unknown, len(unknown))}."
    if any(row.seconds is None for row in rows):
        yield "A step's time is known once a job like it has run in these results."


def _at_most(lines: Iterable[str], limit: int) -> list[str]:
    lines = list(lines)
    return lines[:limit] + [f"... and {len(lines) - limit} more"] * (len(lines) > limit)
