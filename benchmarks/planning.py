"""How planning and the steps of a whole dataset grow with it: `python benchmarks/planning.py`.

Each dataset is generated, and taken through the real DAG until nothing is left to do. Every figure
is that of a new process, start-up included. The first run downloads google-t5/t5-small.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from recordings import VERSIONS, Content, fades, write_dataset

from robomill.artifacts.job import Job, execute
from robomill.artifacts.registry import find_step
from robomill.artifacts.results import Results
from robomill.artifacts.spec import own_folder
from robomill.config.compose import WORKFLOW, compose_experiment
from robomill.pipeline.graph import plan_experiment

SIDE = 16
TINY = Content(
    cameras=[f"observation.images.{name}" for name in ("left", "right", "wrist")],
    size=(SIDE, SIDE),
    rows=(10, 13),
    tasks=[f"put object {number} in the drawer" for number in range(50)],
    film=fades,
)
KEYS = [
    f"model.views={len(TINY.cameras)}",
    f"frames.height={SIDE}",
    f"frames.width={SIDE}",
    "codec.linear.patches=1000",
    "train.steps=2",
    "sampling.steps=2",
    "evaluate.clips=4",
    "evaluate.videos=1",
]
SHARD_STEPS = ("stage", "frames", "captions")
TIMED_STEPS = ("filter", "normalizer", "preflight", "train", "report")
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--dry-run"]
BARE_SNAKEFILE = """
import json
graph = json.load(open("graph.json"))
rule all:
    input: list(graph)
rule step:
    input: lambda wildcards: list(map(ancient, graph[f"{wildcards.folder}/done.json"]))
    output: "{folder}/done.json"
    shell: "false"
"""


class Cost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float
    load: float
    """The machine's, over the last minute."""


class Step(NamedTuple):
    artifact: str
    spec_file: Path
    upstream: list[str]

    @property
    def name(self) -> str:
        return self.artifact.partition("/")[0]

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "robomill.steps", str(self.spec_file)]


@dataclass(frozen=True)
class Case:
    folder: Path
    keys: list[str]

    @property
    def results(self) -> Results:
        return Results(self.folder / "results")

    def overrides(self, results: Results) -> list[str]:
        places = [f"dataset.source={self.folder / 'data'}", f"results={results.root}"]
        return [*places, *KEYS, *self.keys]

    def dry_run(self, results: Results) -> list[str]:
        config = f"overrides={shlex.join(self.overrides(results))}"
        return [*SNAKEMAKE, "--snakefile", str(WORKFLOW / "Snakefile"), "--config", config]

    def steps(self) -> list[Step]:
        plan = plan_experiment(compose_experiment(self.overrides(self.results)))
        return [
            Step(artifact, plan.results.write_spec(spec), spec.upstream)
            for artifact, spec in plan.specs.items()
        ]

    def run(self, command: list[str], expected: str = "") -> Cost:
        started = time.monotonic()
        with subprocess.Popen(
            command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status or expected not in output:
            sys.exit(f"{shlex.join(command)}\n{output[-4000:]}")
        wall, megabytes = time.monotonic() - started, usage.ru_maxrss * 1024 / 1e6
        return Cost(usage.ru_utime + usage.ru_stime, wall, megabytes, os.getloadavg()[0])


def build_quietly(spec_file: Path) -> None:
    job = Job.read(spec_file)
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        execute(job, find_step(job.spec.step).run)


def finish(case: Case) -> list[Step]:
    """Runs what is left to do. Shards share processes, which spares each one's start-up."""
    # Not in this process: a child's peak memory is never less than its parent's.
    with ProcessPoolExecutor() as pool:
        steps = pool.submit(case.steps).result()
        left = [step for step in steps if not case.results.is_finished(step.artifact)]
        for name in SHARD_STEPS:
            list(pool.map(build_quietly, [step.spec_file for step in left if step.name == name]))
    for step in left:
        if step.name not in SHARD_STEPS:
            case.run(step.command)
    return steps


def measure(
    case: Case, steps: list[Step], repeats: int, *, idle_only: bool
) -> Iterator[tuple[str, Cost]]:
    """Of each kind of work, the repeat with the median CPU time."""

    def median(costs: Iterator[Cost]) -> Cost:
        return sorted(costs)[repeats // 2]

    def first_plan() -> Cost:
        with tempfile.TemporaryDirectory(dir=case.folder) as folder:
            results = Results(Path(folder))
            pins = case.results.planner_file("revisions")  # so that the Hub is not asked
            shutil.copytree(pins, results.planner_file("revisions"))
            return case.run(case.dry_run(results), "This was a dry-run")

    def redo(step: Step) -> Cost:
        shutil.rmtree(case.results.folder(own_folder(step.artifact)))
        return case.run(step.command, f"Built {step.artifact}")

    rounds, idle = range(repeats), "Nothing to be done"
    peers = {
        "nothing to do": case.dry_run(case.results),
        "Snakemake alone": bare_dry_run(case, steps),
    }
    # They take turns, so that a change of the machine's speed meets both.
    turns = [{work: case.run(command, idle) for work, command in peers.items()} for _ in rounds]
    for work in peers:
        yield work, median(turn[work] for turn in turns)
    if idle_only:
        return
    yield "first plan", median(first_plan() for _ in rounds)
    for step in steps:
        if step.name in TIMED_STEPS:
            yield step.name, median(redo(step) for _ in rounds)


def bare_dry_run(case: Case, steps: list[Step]) -> list[str]:
    """The limit: the same jobs and edges, from a file and with no planner."""
    receipts = {step.artifact: str(case.results.receipt(step.artifact)) for step in steps}
    graph = {receipts[s.artifact]: [receipts[own] for own in s.upstream] for s in steps}
    (case.folder / "graph.json").write_text(json.dumps(graph))
    (case.folder / "bare.smk").write_text(BARE_SNAKEFILE)
    profile = WORKFLOW / "workflow/profiles/default"
    return [*SNAKEMAKE, "--snakefile", "bare.smk", "--workflow-profile", str(profile)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="such as frames.store=source")
    parser.add_argument("--episodes", type=int, nargs="+", default=[3_200, 32_000])
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, default=VERSIONS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--idle", action="store_true", help="time only the runs with nothing to do")
    parser.add_argument("--keep", type=Path, help="a folder in which data and results are reused")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # what Snakemake grants a job of one core
    print("| LeRobot | Episodes | Jobs | Work | CPU s | Wall s | Peak MB | Load |")
    print("|---" * 8 + "|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        home = (options.keep or Path(temporary)).absolute()
        for version in options.versions:
            for count in options.episodes:
                case = Case(home / f"{version}-{count}", options.keys)
                if not (case.folder / "data/meta/info.json").exists():
                    write_dataset(case.folder / "data", version, count, TINY)
                steps = finish(case)
                for work, cost in measure(case, steps, options.repeats, idle_only=options.idle):
                    figures = "{:.1f} | {:.1f} | {:.0f} | {:.1f}".format(*cost)
                    row = f"| {version} | {count:,} | {len(steps):,} | {work} | {figures} |"
                    print(row, flush=True)


if __name__ == "__main__":
    main()
