"""`robomill doctor`: decides which checks to run and where, and prints the outcomes."""

import sys
from contextlib import ExitStack, redirect_stderr
from dataclasses import asdict, replace
from io import StringIO
from pathlib import Path
from typing import Any

import snakemake.cli
from snakemake.settings.types import DeploymentMethod

import robomill
from robomill.cli.terminal import say, say_json, say_table
from robomill.config.compose import Composed, compose_experiment
from robomill.config.experiment import Experiment
from robomill.doctor.dispatch import PartitionCheck, temporary_folder, visit_here, visit_partitions
from robomill.doctor.exam import (
    CPUS,
    NO_GPU,
    CheckOutcome,
    CheckRequest,
    exit_on_signals,
    last_words,
)
from robomill.doctor.host_checks import HELD_FILE, fingerprint
from robomill.launch.gpus import DRIVERS
from robomill.pipeline.snakemake.apptainer import plan_container
from robomill.pipeline.snakemake.launcher import with_own_profile
from robomill.pipeline.snakemake.resources import place_of
from robomill.utils.errors import ConfigError

HERE = "here"
MOST_GPUS = 2  # on each node: enough to try the links between them, and quick to schedule
PLACE_OPTIONS = {"slurm_partition": "partition", "slurm_account": "account", "qos": "qos"}
VERDICTS = ["A run can work.", "A run cannot work yet.", "Not everything could be tried."]


def examine(overrides: list[str], flags: list[str], wait_seconds: int, *, as_json: bool) -> int:
    """Runs the checks, prints them, and returns the exit status, an index into VERDICTS."""
    exit_on_signals()
    composed = compose_experiment(overrides)
    with redirect_stderr(StringIO()) as complaints:  # it also names each profile that it reads
        try:
            arguments = snakemake.cli.parse_args(with_own_profile(flags))[1]
        except SystemExit:
            raise ConfigError(f"Snakemake: {last_words(complaints.getvalue(), 1)}") from None
    if arguments.executor not in (None, "local", "slurm"):
        raise ConfigError(f"doctor tries this machine or Slurm, not {arguments.executor}.")
    methods = set(arguments.software_deployment_method)
    if arguments.use_apptainer:
        methods.add(DeploymentMethod.APPTAINER)
    container = plan_container([composed.experiment], methods, arguments.apptainer_args)
    with ExitStack() as held:
        try:
            exam = replace(_exam(composed, held), container=container)
        except OSError as error:
            fix = "Work in a folder that you may write to, and check results= and dataset.source=."
            found = {HERE: [CheckOutcome("paths", "failed", str(error), fix)]}
        else:
            found = _visit(composed, exam, arguments, wait_seconds)
    return report(found, as_json=as_json)


def _exam(composed: Composed, held: ExitStack) -> CheckRequest:
    config = composed.experiment
    folder = held.enter_context(temporary_folder(composed.results))
    paths = {
        "results": folder / HELD_FILE,
        "project": held.enter_context(temporary_folder(Path.cwd())) / HELD_FILE,
        "robomill": Path(robomill.__file__),
    }
    for name, source in config.dataset.sources.items():
        if "://" not in source.source:  # else it is fetched into the results
            paths[f"dataset {name}"] = Path(source.source).expanduser().absolute()
    return CheckRequest(
        folder=str(folder),
        paths={name: (str(path), fingerprint(path)) for name, path in paths.items()},
        scratch=config.site.scratch,
        connect_seconds=config.parallel.connect_seconds,
        env=config.resources.env,
    )


def _visit(
    composed: Composed, exam: CheckRequest, arguments: Any, wait: int
) -> dict[str, list[CheckOutcome]]:
    config = composed.experiment
    if arguments.executor == "slurm":
        visits = plan_visits(composed, exam, arguments.default_resources)
        print(f"Waiting for a short job in: {', '.join(visits)}", file=sys.stderr)
        found = visit_partitions(visits, wait)
        if not any(visit.exam.gpus for visit in visits.values()) and config.train.device != "cpu":
            fix = "To try the GPUs too, set site.gpu_partition, or name a recipe that needs them."
            found[next(iter(found))].append(
                CheckOutcome("gpus", "note", "none were asked for", fix)
            )
        return found
    # Even a recipe for CPUs takes a GPU if it sees one, but it does not need it.
    has_driver = any(driver.exists() for driver in DRIVERS)
    needed = config.resources.gpus or int(config.train.device == "cuda")
    findings = visit_here(_with_gpus(composed, exam, needed or int(has_driver)))
    if has_driver and not needed and (faults := [f for f in findings if _is_gpu_fault(f)]):
        notes = [replace(fault, status="note") for fault in faults]
        findings = visit_here(_with_gpus(composed, exam, 0)) + notes
    return {HERE: findings}


def _is_gpu_fault(finding: CheckOutcome) -> bool:
    return finding.status == "failed" and finding.detail.startswith(NO_GPU)


def _with_gpus(composed: Composed, exam: CheckRequest, gpus: int) -> CheckRequest:
    """Sets the GPUs to check. On a GPU it also checks compiling, unless the user disabled it."""
    train = composed.experiment.train
    gpus = 0 if train.device == "cpu" else gpus
    is_chosen = "train.compile" in composed.typed | composed.written
    return replace(exam, gpus=gpus, compiles=train.compile or (gpus > 0 and not is_chosen))


def plan_visits(composed: Composed, exam: CheckRequest, defaults: Any) -> dict[str, PartitionCheck]:
    """Returns a check job for the data steps' partition, and one with GPUs if any are used.

    `defaults` are the profile's default resources, which stand in for what the site leaves out.
    """
    config = composed.experiment
    site, wanted = config.site, config.resources
    gpus = min(wanted.gpus, MOST_GPUS) or int(site.gpu_partition is not None)
    visits: dict[str, PartitionCheck] = {}
    for count in sorted({0, gpus}):
        place = _place(config, defaults, on_gpus=count > 0)
        options = [f"--{name}={value}" for name, value in place.items() if value]
        # Slurm grants as many of a range as it can without delay, unless tasks are counted too.
        needs_two = wanted.nodes > 1 and count == gpus
        options += ["--nodes=2" if needs_two else "--nodes=1-2", f"--cpus-per-task={CPUS}"]
        name, own = place["partition"] or "default", _with_gpus(composed, exam, count)
        if count:
            typed = f"{site.gpu_type}:{count}" if site.gpu_type else count
            options += [f"--gpus-per-node={typed}", "--mem=8G"]
            name += " with GPUs" if name in visits else ""
        else:
            options.append("--mem=4G")
            own = replace(own, compiles=own.compiles and not wanted.gpus)  # only a training does
        visits[name] = PartitionCheck(own, options)
    return visits


def _place(config: Experiment, defaults: Any, *, on_gpus: bool) -> dict[str, str]:
    """Returns sbatch's options for where a step's job would go."""
    any_job: dict[str, object] = {"wildcards": None, "input": [], "attempt": 1, "threads": 1}
    any_job |= {"rulename": "train", "async_run": None}
    given = {
        name: resource.evaluate(**any_job).value
        for name, resource in (defaults or {}).items()
        if name in PLACE_OPTIONS
    }
    given |= place_of(config.site, int(on_gpus))
    return {option: str(given.get(name) or "") for name, option in PLACE_OPTIONS.items()}


def report(found: dict[str, list[CheckOutcome]], *, as_json: bool) -> int:
    """Prints the outcomes, merging nodes that agree, then the fixes. Returns the exit status."""
    statuses = {finding.status for findings in found.values() for finding in findings}
    code = 1 if "failed" in statuses else 2 if "unknown" in statuses else 0
    if as_json:
        checks = [{"place": place} | asdict(f) for place, told in found.items() for f in told]
        say_json({"fit": [True, False, None][code], "checks": checks})
        return code
    rows, fixes = [], list[str]()
    for place, findings in found.items():
        alike: dict[tuple[str, str, str], set[str]] = {}
        for finding in findings:
            alike.setdefault((finding.check, finding.status, finding.detail), set()).add(
                finding.node
            )
            if finding.fix:
                fixes.append(f"{finding.check}: {finding.fix}")
        for (check, status, detail), nodes in alike.items():
            where = {"partition": "", "nodes": ""}
            if place != HERE:
                where = {"partition": place, "nodes": ",".join(sorted(nodes))}
            result = "FAILED" if status == "failed" else status
            rows.append(where | {"check": check, "result": result, "found": detail})
    say_table(rows)
    if fixes:
        say("", "What to do:", *(f"  {fix}" for fix in dict.fromkeys(fixes)))
    say("", VERDICTS[code], style="bold")
    return code
