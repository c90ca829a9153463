"""A working folder with a dataset, on which the DAG runs at the smallest size that works."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from robomill.artifacts.job import Job, execute
from robomill.artifacts.links import link_experiment
from robomill.artifacts.registry import find_step
from robomill.artifacts.run import Run, attempts
from robomill.config.compose import compose_experiment
from robomill.data.inputs import PreparedInputs, new_blueprint
from robomill.pipeline.graph import plan_experiment
from support import preloading

CHECKOUT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
MICRO = [
    "dataset.shard_size=2",
    "frames.height=16",
    "frames.width=16",
    "codec.linear.channels=8",
    "codec.linear.patches=500",
    "model.width=24",
    "model.heads=2",
    "model.layers=1",
    "model.ffn_width=32",
    "train.steps=6",
    "train.batch_size=4",
    "train.schedule.warmup=2",
    "train.schedule.length=6",
    "train.checkpoint_every=3",
    "train.log_every=1",
    "sampling.steps=2",
    "evaluate.clips=4",
    "evaluate.videos=1",
]


@dataclass
class Outcome:
    code: int
    stdout: str
    output: str
    logged: str = ""
    """What the jobs of `robomill run` added to their logs, of which it prints only a part."""

    @property
    def built(self):
        """The ids of the artifacts that were really computed."""
        return re.findall(r"^Built (\S+) in", f"{self.output}\n{self.logged}", re.MULTILINE)

    @property
    def built_steps(self):
        return Counter(artifact.partition("/")[0] for artifact in self.built)

    @property
    def scheduled_steps(self):
        rules = re.findall(r"^(?:local)?rule (\w+):", self.output, re.MULTILINE)
        return Counter(rule for rule in rules if rule != "all")


@dataclass
class Project:
    folder: Path
    experiment: str = "demo"

    @property
    def data(self):
        return self.folder / "data"

    @property
    def results(self):
        return self.folder / "results"

    @property
    def latest(self):
        return self.results / "experiments" / self.experiment

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder, symlinks=True, copy_function=_copy, dirs_exist_ok=True)
        return Project(folder)

    def overrides(self, *changes):
        return [f"dataset.source={self.data}", f"results={self.results}", *MICRO, *changes]

    def command(self, *changes, flags=()):
        config = ["experiment=demo", f"overrides={shlex.join(self.overrides(*changes))}"]
        snakemake = [str(PROGRAMS / "snakemake"), "--snakefile", str(CHECKOUT / "Snakefile")]
        cores = [] if "--profile" in flags else ["--cores", "1"]
        return [*snakemake, "--config", *config, *cores, *flags]

    def snakemake(self, *changes, flags=(), succeeds=True):
        return self.call(self.command(*changes, flags=flags), succeeds)

    def robomill(self, *words, succeeds=True):
        return self.call([str(PROGRAMS / "robomill"), *words], succeeds)

    def call(self, command, succeeds=True, env=None):
        """Run a command to its end. Given `env`, it does its own imports, as for a user."""
        if env is None and Path(command[0]).parent == PROGRAMS:
            env = preloading.environment()
        sizes = {log: log.stat().st_size for log in self._logs_of(command)}
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, env=env)
        added = (log.read_bytes()[sizes.get(log, 0) :].decode() for log in self._logs_of(command))
        logged = "" if "\nBuilt " in f"\n{done.stdout}" else "".join(added)  # as with --verbose
        outcome = Outcome(done.returncode, done.stdout, done.stdout + done.stderr, logged)
        assert (done.returncode == 0) == succeeds, outcome.output
        return outcome

    def _logs_of(self, command):
        starts_jobs = Path(command[0]).name == "robomill" and {"run", "eval"} & set(command[1:2])
        logs = self.folder.rglob("*.log.all") if starts_jobs else []
        return sorted(logs, key=lambda log: log.stat().st_mtime)

    def plan(self, *changes):
        return plan_experiment(compose_experiment(self.overrides(*changes)))

    def build(self, until, *changes):
        """Run a step and what it needs in this process, which spares each one's imports."""
        plan = self.plan(*changes)
        link_experiment(plan.results, plan.name, plan.links)
        needed = {artifact for artifact, spec in plan.specs.items() if spec.step == until}
        for artifact, spec in reversed(plan.specs.items()):
            if artifact in needed:
                needed.update(spec.upstream)
        for spec in [spec for artifact, spec in plan.specs.items() if artifact in needed]:
            job = Job.read(plan.results.write_spec(spec))
            if spec.step == "train":  # it takes over the signals of its process
                self.call([sys.executable, "-m", "robomill.steps", str(job.spec_file)])
            else:
                execute(job, find_step(spec.step).run)
        return job

    def prepare(self, *changes):
        """Build all that comes before training. Gives the command of the train job."""
        self.build("preflight", *changes)
        plan = self.plan(*changes)
        spec = plan.results.write_spec(plan.specs[plan.links["train"]])
        return [sys.executable, "-m", "robomill.steps", str(spec)]

    @property
    def run(self):
        return Run((self.latest / "train").resolve().parent)

    def training_log(self):
        target = (self.latest / "train").resolve().relative_to(self.results.resolve())
        return (self.results / f"logs/{target}.log.all").read_text()

    def endings(self):
        return [attempt.record.ending for attempt in attempts(self.run)]

    def logged_steps(self):
        return len(self.run.metrics_until(10**9).splitlines())

    def figures(self, key):
        return [line[key] for line in self.metrics() if key in line]

    def read(self, name):
        return json.loads((self.latest / name).read_text())

    def metrics(self):
        lines = (self.latest / "train/metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def weights(self):
        """The bytes of all that a resumed run depends on."""
        checkpoint = self.latest / "train/checkpoint"
        files = {path.name: path.read_bytes() for path in checkpoint.glob("*.safetensors")}
        kinds = {name.partition("-")[0].partition(".")[0] for name in files}
        assert kinds - {"frozen"} == {"model", "ema", "optimizer"}
        return files


def _copy(source, destination):
    if "/fetch/" in str(source) and str(source).endswith(".safetensors"):
        Path(destination).hardlink_to(source)
    else:
        shutil.copy2(source, destination)


def blueprint_of(job):
    """The blueprint of the model that a preflight or train job would build."""
    return new_blueprint(job.settings(find_step(job.spec.step).settings), PreparedInputs.of(job))
