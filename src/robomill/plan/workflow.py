"""Presents a plan to Snakemake. Only the main process knows which jobs are still to do."""

import os
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import ancient
from snakemake.logging import logger

from robomill.artifacts.links import link_experiment
from robomill.artifacts.results import Results
from robomill.artifacts.retention import kept_candidates
from robomill.artifacts.run import Run, read_progress
from robomill.artifacts.spec import digest, own_folder
from robomill.artifacts.startup import collect_garbage_rarely, making_lasting_objects
from robomill.artifacts.trash import discard
from robomill.cluster.slurm import JOB_VARIABLE
from robomill.config.base import parse, plain
from robomill.config.rollouts import Candidates
from robomill.config.training import TrainConfig
from robomill.errors import ConfigError, exiting_on_errors, some
from robomill.files import read_json, write_json
from robomill.plan.jobs import Jobs
from robomill.plan.overrides import words_from_snakemake
from robomill.plan.requests import Request, requests_of
from robomill.plan.steps import Plan, with_upstream
from robomill.plan.submitting import adapt_plugin, await_earlier_jobs, sole_submitter
from robomill.plan.sweeps import plan_command

JOBS_VARIABLE = "ROBOMILL_JOBS"
"""Names the file from which a compute node, parsing the Snakefile again, learns the specs."""
AFTER_FILTER = ("descriptions", "text_embeddings", "latents")
"""These ask for a GPU, so they wait for the filter to pass. It is not upstream of them in their
specs, where forcing it would discard them."""


class PlannedJobs(Jobs):
    """The rules' view in the main process."""

    def __init__(self, workflow: Any, plan: Plan, requests: dict[str, Request]) -> None:
        results = plan.results
        specs = {artifact: str(results.write_spec(spec)) for artifact, spec in plan.specs.items()}
        super().__init__(workflow, results, specs, requests)
        self._plan = plan
        self._receipts = {artifact: str(results.receipt(artifact)) for artifact in plan.specs}
        self._is_prepared = False
        self._held = ExitStack()  # until the process ends
        self._finished = {artifact for artifact in plan.specs if results.settle_receipt(artifact)}

    def targets(self, wildcards: Any) -> list[str]:
        """The inputs of `rule all`.

        Snakemake runs no hook when there is nothing to do, so the links are made here: a knob
        that is changed back must bring its artifacts back into view.
        """
        self._prepare()
        self._stop_at_own_jobs()
        with exiting_on_errors():
            for train in self._trainings:
                self._check_training(train)
            for experiment in self._plan.experiments:
                for loop in ("rollouts", "dream"):
                    self._check_candidates(experiment.links, loop)
            if self._workflow.executor_plugin is not None and not self._workflow.dryrun:
                link_experiment(self.results, self._plan.name, self._plan.links)
        # A finished training hides deleted caches, unless they are asked for.
        wanted = [*self._plan.targets, *self._named(self._workflow.dag_settings.until)]
        return [self._receipts[artifact] for artifact in dict.fromkeys(wanted)]

    def start(self) -> None:
        """Discard what is forced, now that the jobs are known."""
        if self._workflow.touch:
            return
        scheduled = {str(file) for job in self._workflow.dag.needrun_jobs() for file in job.output}
        forced = [a for a in self._forced if self._receipts[a] in scheduled]
        with exiting_on_errors():
            for train in self._trainings:
                nodes = self.request(train).resources.get("nodes", 1)
                if self._receipts[train] in scheduled and nodes != 1 and not self._submits:
                    raise ConfigError(f"resources.nodes={nodes} needs --profile slurm.")
            if lost := {a for a in forced if a.startswith("train/")} - set(self._trainings):
                raise ConfigError(f"{some(lost)} can be forced only by its own experiment.")
            if trash := discard(self.results, forced):
                logger.warning(f"Moved what is forced, and what was made from it, to {trash}")
        for train in set(self._trainings).intersection(forced):  # or it would resume its mirror
            Run(self.results.folder(train).parent).set_origin()

    def announce(self) -> None:
        # Again, since another run of this experiment may have begun meanwhile.
        link_experiment(self.results, self._plan.name, self._plan.links)
        page = self.results.report_page(self._plan.name)
        if page.exists():
            logger.info(f"Report: {page}")

    def _inputs_of(self, artifact: str) -> list[Any]:
        """A finished step asks for nothing that is gone, and ignores the times of the rest."""
        if artifact not in self._plan.specs:
            sys.exit(f"{artifact} is no step of the experiment {self._plan.name} as configured.")
        self._prepare()
        spec = self._plan.specs[artifact]
        upstream = [a for a in spec.upstream if a not in self._hidden]
        if artifact in self._finished and artifact not in self._forced:
            return [ancient(self._receipts[a]) for a in upstream if a in self._finished]
        if spec.step in AFTER_FILTER:
            upstream.append(self._plan.owner(artifact).links["filter"])
        return [self._receipts[a] for a in upstream]

    @cached_property
    def _trainings(self) -> list[str]:
        """Those that are planned from a recipe, this experiment's last."""
        plans = [*reversed(self._plan.earlier), *self._plan.experiments]
        return list(dict.fromkeys(plan.links["train"] for plan in plans))

    @cached_property
    def _hidden(self) -> set[str]:
        """Snakemake would force the jobs of an earlier experiment along with their rule."""
        spared = (self._plan.borrowed & self._finished) - self._forced
        return set(spared) if self._forced else set()

    @property
    def _submits(self) -> bool:
        return getattr(self._workflow.executor_plugin, "name", None) == "slurm"

    def _prepare(self) -> None:
        """Called by input functions, the first code to run once the executor is known."""
        if not self._submits or self._is_prepared:
            return
        self._is_prepared = True
        wanted = self._wanted()
        with exiting_on_errors():
            adapt_plugin(self._workflow, self.results)
            done = self._plan.borrowed & self._finished
            trainings = [t for t in self._trainings if t in wanted and t not in done]
            for run in dict.fromkeys(map(own_folder, trainings)):
                self._held.enter_context(sole_submitter(self.results, run))
            await_earlier_jobs(self.results, wanted, self._forced)
        unfinished = set(self._plan.specs) - self._finished
        self._finished.update(filter(self.results.settle_receipt, unfinished))

    def _stop_at_own_jobs(self) -> None:
        """Snakemake starts nothing after a job of an `--until` rule, so it would end, and report
        success, at that rule's job of an earlier experiment."""
        dag = self._workflow.dag
        shared = dag.untilrules & {self._plan.specs[a].step for a in self._plan.borrowed}
        if own := self._named(shared):
            dag.untilrules -= {self._plan.specs[artifact].step for artifact in own}
            dag.untilfiles.update(self._receipts[artifact] for artifact in own)

    def _wanted(self) -> set[str]:
        """The artifacts that this command is about."""
        settings = self._workflow.dag_settings
        named = self._named(settings.until or settings.targets)
        return with_upstream(named or self._plan.specs, self._plan.specs)

    @cached_property
    def _forced(self) -> set[str]:
        """What is forced, and all downstream. Snakemake knows only after parsing the rules."""
        settings = self._workflow.dag_settings
        named = [*settings.forcerun, *(settings.targets if settings.forcetargets else [])]
        borrowed = self._plan.borrowed
        forced = set(self._plan.specs) - borrowed if settings.forceall else set(self._named(named))
        for artifact, spec in self._plan.specs.items():
            is_spared = artifact in borrowed and spec.step == "train"
            if forced.intersection(spec.upstream) and not is_spared:
                forced.add(artifact)
        return forced

    def _named(self, rules_or_files: Any) -> list[str]:
        """A rule's name stands for this experiment's own jobs."""
        files = {Path(name).resolve() for name in rules_or_files if "/" in str(name)}
        return [
            artifact
            for artifact, spec in self._plan.specs.items()
            if (spec.step in rules_or_files and artifact not in self._plan.borrowed)
            or (files and self.results.receipt(artifact).resolve() in files)
        ]

    def _check_training(self, train: str) -> None:
        """Refuse a target that its run has passed with no checkpoint."""
        if train in self._finished | self._forced:
            return
        config = parse(TrainConfig, self._plan.specs[train].config["train"])
        if config.steps != 0:  # the start can always be made again
            Run(self.results.folder(train).parent).reached(config)
        if self._finished.issuperset(self._plan.targets):
            logger.warning(f"Note: {train} is gone, but not needed. --forcerun train redoes it.")

    def _check_candidates(self, links: dict[str, str], step: str) -> None:
        """Refuse to choose among checkpoints that the run has passed and does not have."""
        loop = links.get(step)
        if not loop or loop not in self._wanted() - (self._finished - self._forced):
            return
        run = Run(self.results.folder(links["train"]).parent)
        candidates = self._plan.specs[loop].config["candidates"]
        if candidates and run.saved_steps() and links["train"] not in self._forced:
            train = parse(TrainConfig, self._plan.specs[links["train"]].config["train"])
            epoch = read_progress(run.checkpoint(run.last_saved_step())).steps_per_epoch
            kept_candidates(run, parse(Candidates, candidates), train.last_step(epoch))


def connect(workflow: Any, config: dict[str, Any]) -> Jobs:
    """What the Snakefile calls, with Snakemake's own two globals."""
    if not workflow.is_main_process:
        listed = read_json(Path(os.environ[JOBS_VARIABLE]))
        if workflow.remote_exec and "SLURM_JOB_ID" in os.environ:
            os.environ[JOB_VARIABLE] = os.environ["SLURM_JOB_ID"]
        requests = parse(dict[str, Request], listed["requests"])
        return Jobs(workflow, Results(Path(listed["results"])), listed["specs"], requests)
    collect_garbage_rarely()
    with exiting_on_errors(), making_lasting_objects():
        plan = plan_command(words_from_snakemake(config, workflow.config_settings))
        if {"{", "}"} & set(root := str(plan.results.root)):
            raise ConfigError(f"results={root}: Snakemake takes braces for wildcards.")
        jobs = PlannedJobs(workflow, plan, requests_of(plan))
    for note in plan.notes:
        logger.warning(f"Note: {note}")
    listed = {
        "results": str(plan.results.root),
        "specs": jobs.specs,
        "requests": plain(jobs.requests),
    }
    path = plan.results.planner_file(f"jobs/{digest(listed)}.json")
    if not path.exists():
        write_json(path, listed)
    os.environ[JOBS_VARIABLE] = str(path.absolute())
    return jobs
