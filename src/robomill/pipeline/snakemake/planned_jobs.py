"""Presents a plan to Snakemake. Only the main process knows which jobs are still to do.

The workflow may be someone else's that has robomill as a module.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import ancient, report
from snakemake.logging import logger

from robomill.artifacts.links import link_experiment, main_page
from robomill.artifacts.locks import lock
from robomill.artifacts.registry import find_step
from robomill.artifacts.run import Run, read_progress
from robomill.artifacts.spec import digest, own_folder
from robomill.artifacts.trash import discard
from robomill.checkpoint.retention import kept_candidates
from robomill.config.base import parse, plain
from robomill.config.cluster import minutes
from robomill.config.evaluation import Candidates
from robomill.config.training import TrainConfig
from robomill.data.curation.filter_result import recheck_losses
from robomill.data.curation.large_videos import require_same_large_videos
from robomill.launch.gpu_card import largest_card
from robomill.pipeline.costs.estimate import require_room
from robomill.pipeline.invocations import record_invocations
from robomill.pipeline.plan import Plan, with_upstream
from robomill.pipeline.snakemake.apptainer import container_of
from robomill.pipeline.snakemake.jobs import JOBS_VARIABLE, JobList, Jobs
from robomill.pipeline.snakemake.patches import (
    end_at_files,
    excuse_receipts,
    follow_receipts,
    note_untested_versions,
    spare_read_only_folder,
)
from robomill.pipeline.snakemake.resources import TURN, Request, form_groups, is_large, requests_of
from robomill.pipeline.snakemake.slurm_executor import GROUP_LIMIT
from robomill.pipeline.snakemake.stopping import stopper
from robomill.pipeline.snakemake.submitting import adapt_plugin, await_earlier_jobs, sole_submitter
from robomill.utils.errors import ConfigError, exiting_on_errors, format_list
from robomill.utils.files import unless_read_only, write_json

MEDIA = {"plots/*": "Plots", "videos/*.mp4": "Videos"}  # of any step that has report files
_NO_WILDCARDS = str.maketrans("{}", "()")


class PlannedJobs(Jobs):
    """Extends `Jobs` in the main process, which has the plan and knows what is finished."""

    def __init__(self, workflow: Any, plan: Plan) -> None:
        results = plan.results
        self._held = ExitStack()  # until the process ends
        spec_files = {artifact: results.spec_file(spec) for artifact, spec in plan.specs.items()}
        listed = JobList(
            results=str(results.root),
            specs={artifact: str(path) for artifact, path in spec_files.items()},
            links=plan.links,
            requests=requests_of(plan),
            container=container_of(plan, workflow.deployment_settings),
        )
        super().__init__(workflow, listed)
        note_untested_versions()
        spare_read_only_folder(workflow)
        self._may_write = False  # a dry run does not need to
        # `robomill gc` must not delete a spec between its writing and the list's.
        with unless_read_only():
            with lock(results.planner_file("planning"), shared=True, holder="gc"):
                for artifact, spec in plan.specs.items():
                    results.write_spec(spec, spec_files[artifact])
                self._publish(listed)
            self._may_write = True
        self._plan = plan
        self._receipts = {artifact: str(results.receipt(artifact)) for artifact in plan.specs}
        self._first_dag: object = None
        self._groups: dict[str, str] = {}
        """The name of each grouped shard's group."""
        self._finished = {artifact for artifact in plan.specs if results.settle_receipt(artifact)}

    def targets(self, wildcards: Any) -> list[Any]:
        """Returns the inputs of `rule all`."""
        self._prepare()
        # Deleted caches upstream of a finished training are rebuilt only if they are named.
        wanted = [*self._plan.targets, *self._named(self._workflow.dag_settings.until)]
        receipts = [self._receipts[artifact] for artifact in dict.fromkeys(wanted)]
        return receipts if self._executes else receipts + report_files(self._plan)

    def group(self, step: str) -> Callable[[Any], str | None] | None:
        def group_of(wildcards: Any) -> str | None:
            self._prepare()
            return self._groups.get(f"{step}/{wildcards.artifact}")

        return group_of if is_large(self._plan, step) else None

    def resources(self, step: str) -> dict[str, Any]:
        def limit(wildcards: Any) -> str:
            config = self._plan.owner(f"{step}/{wildcards.artifact}").config
            return f"{minutes(config.resources.inference_time)}m"

        for_groups = {TURN: 1, GROUP_LIMIT: limit} if is_large(self._plan, step) else {}
        return super().resources(step) | for_groups

    def _inputs_of(self, artifact: str) -> list[Any]:
        """Returns a job's inputs. A finished one omits those that are gone, and ignores times."""
        if artifact in self._unplanned:
            sys.exit(self._unplanned[artifact])
        if artifact not in self._plan.specs:
            sys.exit(f"{artifact} is no step of the experiment {self._plan.name} as configured.")
        self._prepare()
        if self._is_settled(artifact):
            there = (a for a in self._plan.specs[artifact].upstream if a in self._finished)
            return [ancient(self._receipts[a]) for a in there if a not in self._hidden]
        return [self._receipts[a] for a in self._plan.waits_for(artifact) if a not in self._hidden]

    # The phases of a command

    def _publish(self, listed: JobList) -> None:
        """Writes the job list for compute nodes, and locks it so that `robomill gc` keeps it."""
        name = digest(data := plain(listed))
        running = self.results.planner_file(f"running/{name}")
        self._held.enter_context(lock(running, shared=True, holder=None))
        write_json(path := self.results.planner_file(f"jobs/{name}.json"), data)
        os.environ[JOBS_VARIABLE] = str(path.absolute())

    def _prepare(self) -> None:
        """Runs the checks once. Input functions call it, as they first see the parsed flags."""
        if self._first_dag is not None:
            return
        self._first_dag = self._workflow.dag
        receipts = set(self._receipts.values())
        excuse_receipts(self._workflow.dag, receipts)
        follow_receipts(self._workflow, receipts)
        with exiting_on_errors():
            if self._executes and not self._workflow.dryrun and not self._may_write:
                raise ConfigError(
                    f"You have no right to write to {self.results.root.absolute()}. Name another "
                    "folder as results=DIR, or only look with -n."
                )
            if self._submits:
                self._await_cluster()
            due = (a for a in self._plan.specs if not self._is_settled(a))
            self._groups = form_groups(self._workflow, self._plan, due)
            self._stop_at_own_jobs()
            self._check()
            if self._executes and not self._workflow.dryrun:
                add_hooks(self._workflow, self._start, self._announce)
                # Link now: no hook runs when there is nothing to do, and reverting a key must bring
                # its artifacts back into view.
                link_experiment(self.results, self._plan.name, self._plan.links)
                record_invocations(self._plan, self._wanted)

    def _await_cluster(self) -> None:
        wanted = self._wanted
        adapt_plugin(self._workflow, self.results)
        done = self._plan.borrowed & self._finished
        trainings = [t for t in self._plan.trainings if t in wanted and t not in done]
        for run in sorted(set(map(own_folder, trainings))):  # in a fixed order, or sweeps deadlock
            self._held.enter_context(sole_submitter(self.results, run))
        await_earlier_jobs(self.results, wanted, self._forced)
        unfinished = set(self._plan.specs) - self._finished
        self._finished.update(filter(self.results.settle_receipt, unfinished))

    def _stop_at_own_jobs(self) -> None:
        """Makes `--until` stop at this experiment's jobs of a rule.

        Otherwise Snakemake would end, and report success, at that rule's job of an earlier
        experiment or of a shorter target.
        """
        dag, specs = self._workflow.dag, self._plan.specs
        has_chains = self._plan.borrowed or self._plan.members
        if has_chains and (own := self._named(dag.untilrules)):
            awaited: set[str] = set()
            for artifact in reversed(specs):
                if (artifact in own or artifact in awaited) and not self._is_settled(artifact):
                    awaited.update(self._plan.waits_for(artifact))
            rules = {self._rules[specs[artifact].step] for artifact in own}
            end_at_files(dag, rules, [self._receipts[a] for a in own if a not in awaited])

    def _check(self) -> None:
        if self._forced and self._executes and self._workflow.execution_settings.no_hooks:
            raise ConfigError("Forcing cannot go with --no-hooks: a hook discards what is forced.")
        for artifact in self._plan.verified_at_start:
            if artifact in self._wanted and self._is_settled(artifact):
                self.results.verify(artifact)
        for artifact in self._wanted - self._plan.borrowed:
            if artifact.startswith("stage/") and self._is_settled(artifact):
                require_same_large_videos(self.results, self._plan.specs[artifact])
        for experiment in self._plan.experiments + self._plan.earlier:
            kept = experiment.links["filter"]
            if kept in self._wanted and self._is_settled(kept):
                recheck_losses(self.results, experiment.specs[kept])
        for train in self._plan.trainings:
            if train not in self._finished | self._forced:
                require_target(self._plan, train)
                if self._finished.issuperset(self._plan.targets):
                    logger.warning(
                        f"Note: {train} is gone, but not needed. --forcerun train redoes it."
                    )
        for experiment in self._plan.experiments:
            links = experiment.links
            for scores in (links[s] for s in ("evaluate", "rollouts", "dream") if s in links):
                is_due = scores in self._wanted and not self._is_settled(scores)
                if is_due and "train" in links and links["train"] not in self._forced:
                    require_candidates(experiment, scores)

    def _start(self) -> None:
        """Discards the forced artifacts, now that the jobs are known."""
        if self._workflow.touch:
            return
        scheduled = {str(file) for job in self._workflow.dag.needrun_jobs() for file in job.output}
        forced = [a for a in self._forced if self._receipts[a] in scheduled]
        with exiting_on_errors():
            trainings = [t for t in self._plan.trainings if self._receipts[t] in scheduled]
            if not self._submits:
                self._require_hardware(list(map(self.request, trainings)))
            # Another machine's GPUs are not known here.
            card = largest_card() if trainings and self._workflow.local_exec else None
            require_room(self._plan, trainings, card)
            if lost := {a for a in forced if a.startswith("train/")} - set(self._plan.trainings):
                raise ConfigError(f"{format_list(lost)} can be forced only by its own experiment.")
            if trash := discard(self.results, forced):
                logger.warning(f"Moved what is forced, and what was made from it, to {trash}")
                record_invocations(self._plan, forced)
        for train in set(self._plan.trainings) & set(forced):  # or it would resume its mirror
            Run(self.results.folder(train).parent).set_origin()

    def _require_hardware(self, trainings: list[Request]) -> None:
        """Stops before the first data step if this machine cannot run the trainings."""
        for request in trainings:
            if (nodes := request.resources.get("nodes", 1)) != 1:
                raise ConfigError(f"resources.nodes={nodes} needs --profile slurm.")
        if self._workflow.deployment_settings.deployment_method or not self._workflow.local_exec:
            return  # the job has another torch or another machine, and checks for itself
        if gpus := [request.gpus for request in trainings if request.needs_gpus]:
            # In a process of its own, since the planner does not load torch.
            check = [sys.executable, "-m", "robomill.launch.gpus", str(max(gpus))]
            if refusal := subprocess.run(check, stdout=subprocess.PIPE, text=True).stdout:
                raise ConfigError(refusal.strip())

    def _announce(self) -> None:
        # Again, since another run of this experiment may have begun meanwhile.
        link_experiment(self.results, self._plan.name, self._plan.links)
        page = main_page(self.results, self._plan.name, is_sweep=bool(self._plan.members))
        if page.exists():
            logger.info(f"Report: {page}")

    # What the flags ask for, which Snakemake knows only after parsing the rules.

    @property
    def _executes(self) -> bool:
        """Whether jobs are being run or dry-run, unlike with --report, --dag and the like."""
        return self._workflow.executor_plugin is not None and self._workflow.dag is self._first_dag

    @property
    def _submits(self) -> bool:
        return getattr(self._workflow.executor_plugin, "name", None) == "slurm"

    @cached_property
    def _wanted(self) -> set[str]:
        """The artifacts that this command is about."""
        settings = self._workflow.dag_settings
        named = self._named(settings.until or settings.targets)
        return with_upstream(named or self._plan.specs, self._plan.specs)

    @cached_property
    def _forced(self) -> set[str]:
        """The forced artifacts, and all that is downstream of them."""
        settings = self._workflow.dag_settings
        named = [*settings.forcerun, *(settings.targets if settings.forcetargets else [])]
        borrowed = self._plan.borrowed
        forced = set(self._plan.specs) - borrowed if settings.forceall else set(self._named(named))
        for artifact, spec in self._plan.specs.items():
            is_spared = artifact in borrowed and spec.step == "train"
            if forced.intersection(spec.upstream) and not is_spared:
                forced.add(artifact)
        return forced

    def _is_settled(self, artifact: str) -> bool:
        return artifact in self._finished and artifact not in self._forced

    @cached_property
    def _hidden(self) -> set[str]:
        """The upstream experiments' jobs to hide, or Snakemake would force them with their rule."""
        spared = (self._plan.borrowed & self._finished) - self._forced
        return set(spared) if self._forced else set()

    def _named(self, rules_or_files: Any) -> list[str]:
        """Returns the ids that rule names or files select. A rule means this experiment's jobs."""
        files = {Path(name).resolve() for name in rules_or_files if "/" in str(name)}
        return [
            artifact
            for artifact, spec in self._plan.specs.items()
            if (self._rules[spec.step] in rules_or_files and artifact not in self._plan.borrowed)
            or (files and self.results.receipt(artifact).resolve() in files)
        ]

    @cached_property
    def _rules(self) -> dict[str, str]:
        steps = {spec.step for spec in self._plan.specs.values()}
        return rule_names(self._workflow, {step: self.receipt(step) for step in steps})


def require_target(plan: Plan, train: str) -> None:
    """Raises if the run is past its target without that checkpoint, or has a damaged one."""
    config = parse(TrainConfig, plan.specs[train].config["train"])
    if config.steps != 0:  # the initial weights can always be rebuilt
        Run(plan.results.folder(train).parent).reached(config)


def require_candidates(plan: Plan, artifact: str) -> None:
    """Raises if the run has lost a checkpoint that `artifact` is to score."""
    run = Run(plan.results.folder(plan.links["train"]).parent)
    candidates = plan.specs[artifact].config.get("candidates")
    if candidates and run.saved_steps():
        epoch = read_progress(run.checkpoint(run.last_saved_step())).steps_per_epoch
        kept_candidates(run, parse(Candidates, candidates), plan.config.train.last_step(epoch))


def report_files(plan: Plan) -> list[Any]:
    """Lists the files of the finished steps that `snakemake --report` shows."""
    users: dict[str, list[str]] = {}
    for link, artifact in plan.links.items():
        member, _, step = link.rpartition("/")
        is_shown = step == plan.specs[artifact].step and find_step(step).report_files
        if is_shown and plan.results.is_finished(artifact):
            users.setdefault(artifact, []).append(member)
    return [file for artifact, names in users.items() for file in _files(plan, artifact, names)]


def _files(plan: Plan, artifact: str, members: list[str]) -> Iterator[Any]:
    step, folder = plan.specs[artifact].step, plan.results.folder(artifact)
    own = dict.fromkeys(find_step(step).report_files, find_step(step).report_category)
    is_shared = members == [""] or len(members) == len(plan.members)
    whose = {"member": "all" if is_shared else "; ".join(members)} if plan.members else {}
    for pattern, category in (own | MEDIA).items():
        for path in sorted(folder.glob(pattern)):
            labels = whose | {"step": step, "file": path.name}
            yield report(
                ancient(str(path)),
                category=category,
                labels={key: text.translate(_NO_WILDCARDS) for key, text in labels.items()},
            )


def rule_names(workflow: Any, receipts: Mapping[str, str]) -> dict[str, str]:
    """Returns the name of each step's rule, given the pattern of each step's output."""
    writers = {str(output): rule.name for rule in workflow.rules for output in rule.output}
    names = {step: writers.get(receipt, "") for step, receipt in receipts.items()}
    for step, name in sorted(names.items()):
        if not name:
            raise ConfigError(
                f"No rule writes {receipts[step]}. Use all of robomill's rules, without a "
                "`prefix`: results=DIR says where they write."
            )
        if name != step and not name.endswith(f"_{step}"):  # Slurm's queue is parsed by rule name
            raise ConfigError(f"The rule {name} must be named {step} or PREFIX_{step}.")
    return names


def add_hooks(workflow: Any, start: Callable[[], None], success: Callable[[], None]) -> None:
    """Adds `onstart` and `onsuccess` hooks that run before the workflow's own.

    Snakemake ignores a module's hooks, so these are set after parsing.
    """

    def listen_and_start() -> None:
        stopper.listen()
        start()

    for name, ours in {"onstart": listen_and_start, "onsuccess": success}.items():
        getattr(workflow, name)(_both(ours, workflow.globals.get(name)))


def _both(ours: Callable[[], None], theirs: Callable[..., None] | None) -> Callable[..., None]:
    def hook(log: object) -> None:
        ours()
        if theirs:
            theirs(log=log)

    return hook
