"""`robomill runs`, `tag` and `gc --thin`, on copies of one real run."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import robomill
from robomill.artifacts.job import Job, execute
from robomill.artifacts.links import link_experiment, links_of
from robomill.artifacts.locks import lock
from robomill.artifacts.manifest import write_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.run import Attempt, ExitStatus, Run, read_backwards
from robomill.artifacts.spec import own_folder
from robomill.cli.main import app
from robomill.launch.queue import job_prefix
from robomill.pipeline.invocations import record_invocations
from robomill.pipeline.sweeps import plan_command
from robomill.utils.errors import RobomillError
from robomill.utils.files import write_json

POLICY = ("model.given_as=tokens", "model.residual=false", "model.tasks.policy=0.5")


class Lab:
    def __init__(self, project, data):
        self.project, self.results = project, Results(project.results)
        self.data = data
        self.links = links_of(self.results, "demo")
        self.target = self.links["train"]
        self.run = Run(self.results.folder(own_folder(self.target)))

    def text(self, *words):
        words = [*map(str, words), f"results={self.results.root}"]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    def json(self, *words):
        return json.loads(self.text(*words, "--json"))

    def row(self, target):
        return {row["id"]: row for row in self.json("runs")}[target]

    def ask(self, *changes, records=True):
        """Does what a command does before its first job."""
        plan = plan_command(self.project.overrides(f"dataset.source={self.data}", *changes))
        for spec in plan.specs.values():
            plan.results.write_spec(spec)
        link_experiment(plan.results, plan.name, plan.links)
        if records:
            record_invocations(plan, plan.specs)
        return plan

    def begin(self, *changes, records=True):
        target = self.ask(*changes, records=records).links["train"]
        self.results.folder(target).mkdir(parents=True)
        return target

    def copy(self, plan, step):
        """Finishes a step of the plan with the files of the real run's."""
        spec, folder = plan.specs[plan.links[step]], self.results.folder(plan.links[step])
        source, copy = (self.results.folder(own_folder(a)) for a in (self.links[step], spec.id))
        shutil.copytree(source, copy, symlinks=True)
        (folder / "manifest.json").unlink()
        write_manifest(folder, spec, time.monotonic())
        return folder

    def thin(self):
        """Returns the checkpoints that `gc --thin` deleted, and why it spared the others."""
        found = self.json("gc", "--thin", "--yes")
        gone = [item["path"] for item in found["items"] if item["kind"] == "checkpoint"]
        return gone, {own["path"].rpartition("/")[2]: own["reason"] for own in found["spared"]}


@pytest.fixture
def lab(finished, original):
    return Lab(finished, original.data)


@contextmanager
def training(folder):
    """Holds the folder as a job does, in a process that is killed in the end."""
    script = (
        "import sys, pathlib; from robomill.artifacts.locks import lock\n"
        "with lock(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command, pipe = [sys.executable, "-c", script, folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as job:
        job.stdout.readline()
        try:
            yield
        finally:
            job.kill()


# runs


def test_a_run_keeps_its_name_and_overrides_when_the_links_move_on(lab, original):
    scores, last = lab.project.read("evaluate/metrics.json"), lab.project.metrics()[-1]
    typed = [word for word in original.overrides() if not word.startswith("results=")]
    other = lab.begin("train.lr=3e-4", "train.workers=1", "resources.env.TOKEN=secret")
    assert list(lab.row(lab.target).items())[:10] == [
        ("id", lab.target),
        ("experiment", "demo"),
        ("overrides", typed),
        ("dataset", str(original.data)),
        ("state", "finished"),
        ("step", 6),
        ("target", 6),
        ("loss", last["loss"]),
        ("eta_seconds", None),
        (
            "scores",
            {k: scores[k]["model"] for k in ("psnr", "ssim")} | {"val_loss": last["val_loss"]},
        ),
    ]
    assert lab.row(lab.target)["differences"] == ["train.lr=0.003"]
    assert lab.row(other)["differences"] == ["train.lr=3e-4"]
    assert "secret" not in lab.text("runs", "--json")
    assert f"demo (psnr {scores['psnr']['model']:.2f}) train.lr=0.003" in lab.text("ls")


def test_what_no_override_on_record_explains_is_told_too(lab):
    """As after an edit of the recipe, or with runs of an earlier release."""
    first = lab.begin("filter.exclude=[2]", records=False)
    second = lab.begin("train.betas=[0.8,0.9]", records=False)
    assert lab.row(first)["differences"] == ["filter.exclude=[2]"]
    assert lab.row(second)["differences"] == ["train.betas=[0.8,0.9]"]
    assert lab.row(second)["overrides"] is None


def test_a_dataset_that_was_edited_sets_its_runs_apart(lab):
    lab.data = lab.project.data
    before = lab.begin("seed=1")
    tasks = lab.project.data / "meta/tasks.jsonl"
    tasks.write_text(tasks.read_text().replace('"task": "', '"task": "then '))
    one, other = (lab.row(target)["differences"] for target in (before, lab.begin("seed=1")))
    assert one != other
    assert any(word.startswith("data=#") for word in other)


def test_a_run_is_running_only_while_its_job_lives(lab):
    target = lab.begin("train.steps=106")
    records = ({"step": step, "loss": 0.5, "step_seconds": 2.0} for step in range(7, 37))
    with lab.run.metrics.open("a") as log:
        log.write("".join(f"{json.dumps(record)}\n" for record in records) + '{"step": 37, "lo')
    with training(lab.results.folder(target)):
        row, table = lab.row(target), lab.text("runs")
    assert (row["state"], row["step"], row["target"], row["loss"]) == ("running", 36, 106, 0.5)
    assert row["eta_seconds"] == 140
    assert "running   36/106  0.5    2 min" in table
    row = lab.row(target)
    assert (row["state"], row["eta_seconds"], row["saved_step"]) == ("unfinished", None, 6)
    assert lab.row(lab.target)["step"] == 6
    Attempt.begin(lab.run, "steps-106", None).end(ExitStatus(cause="out of memory", step=37))
    assert lab.row(target)["state"] == "failed"
    assert "(out of memory at step 37)" in lab.text("runs")


def test_a_target_in_epochs_is_given_in_steps(lab):
    per_epoch = lab.project.read("train/checkpoint/progress.json")["steps_per_epoch"]
    assert lab.row(lab.begin("train.steps=null", "train.epochs=3"))["target"] == 3 * per_epoch


def test_queued_and_waiting_runs_are_listed_with_one_call_of_squeue(lab, tmp_path, monkeypatch):
    plan = lab.ask("seed=1,2")
    queued, waiting = plan.trainings
    comment = "rule_" + queued.replace("/", "_wildcards_", 1).replace("/", "_")
    line = f"{job_prefix(lab.results)}|7|PENDING|{comment}"
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho >>{tmp_path}/calls\necho '{line}'\n")
    (tmp_path / "squeue").chmod(0o755)
    lab.results.planner_file("submitters").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path))
    write_json(lab.results.planner_file("jobs/plan.json"), {"specs": dict.fromkeys(plan.specs)})
    with lock(lab.results.planner_file("running/plan"), shared=True):
        rows = {row["id"]: row for row in lab.json("runs")}
    assert (tmp_path / "calls").read_text() == "\n"
    assert [(rows[a]["state"], rows[a]["job"], rows[a]["differences"]) for a in plan.trainings] == [
        ("pending", "7", ["seed=1"]),
        ("waiting", None, ["seed=2"]),
    ]
    assert waiting not in lab.text("runs", "--json")  # once its Snakemake has ended


def test_scores_under_other_keys_get_a_row_of_their_own(lab):
    own = lab.row(lab.target)["scores"]
    folder = lab.copy(lab.ask("sampling.steps=3"), "evaluate")
    write_json(folder / "metrics.json", {"psnr": {"model": None}})
    row = lab.row(lab.target)
    (other,) = row["evaluations"]
    assert (row["scores"], other["scores"]) == (own, {"psnr": None})
    assert other["differences"] == ["sampling.steps=3"]
    assert "∞" in lab.text("runs")


def test_the_table_fits_100_columns_and_text_stays_text(lab):
    keys = ["train.lr=3e-4", "seed=5", "train.weight_decay=0.5", "train.clip=2", "train.ema=0.9"]
    lab.begin(*keys, f"captions.default=[red]\x1b[2J{'long ' * 40}", "train.steps=1000000")
    table = lab.text("runs")
    assert max(map(len, table.splitlines())) <= 100
    assert "\x1b" not in table
    assert "train.lr=3e-4" in table
    assert " more" in table


def test_damage_hides_no_run(lab):
    other = lab.begin("seed=1")
    lab.results.folder(f"{lab.target}/manifest.json").write_text("{")
    (lab.results.root / f"invocations/{other}.json").write_text("{")
    assert (lab.row(lab.target)["state"], lab.row(other)["experiment"]) == ("damaged", "demo")
    shutil.rmtree(lab.results.folder(lab.target))
    bare = lab.row(own_folder(lab.target))
    assert (bare["experiment"], bare["step"], bare["target"]) == ("demo", 6, None)


def test_watching_prints_each_change(lab, monkeypatch):
    pauses = iter([lambda: None, lambda: lab.begin("seed=1"), Mock(side_effect=KeyboardInterrupt)])
    monkeypatch.setattr("robomill.cli.runs._pause", lambda catalog: next(pauses)())
    lines = lab.text("runs", "--watch", "--json").splitlines()
    assert [len(json.loads(line)) for line in lines] == [1, 2]


def test_a_long_log_is_read_backwards(tmp_path):
    records = [{"step": step} | ({"val_loss": 1} if step == 3 else {}) for step in range(3000)]
    (log := tmp_path / "log").write_text("".join(f"{json.dumps(own)}\n" for own in records))
    assert list(read_backwards(log)) == records[::-1]
    assert list(read_backwards(log, "val_loss")) == [records[3]]
    assert list(read_backwards(log, "val_loss", 10_000)) == []


# tag


def test_a_tag_names_its_run_in_every_command(lab):
    assert lab.json("tag", "demo", "best") == {"best": lab.target}
    other = lab.begin("train.lr=3e-4")
    assert lab.row(lab.target)["tags"] == lab.json("show", "best")["tags"] == ["best"]
    assert "train.lr: 0.003 -> 0.0003" in lab.text("diff", "best", other)
    assert lab.project.plan("init=best").links == lab.project.plan(f"init={lab.target}").links
    with pytest.raises(RobomillError, match="Did you mean the tag best"):
        robomill.load("bset", results=lab.project.results)
    with pytest.raises(RobomillError, match="--force moves it"):
        lab.text("tag", other, "best")
    assert lab.json("tag", other, "best", "--force") == {"best": other}
    removed = lab.text("rm", "best")
    assert "The tag best now names nothing" in removed and "its checkpoints stay" in removed
    assert "(gone)" in lab.text("tag")
    assert lab.json("tag", "--delete", "best") == {}


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["demo", "../up"], "cannot be a tag"),
        (["demo", "abc123"], "cannot be a tag"),
        (["demo", "random"], "has a meaning already"),
        (["nothing", "best"], "has no run 'nothing'"),
        (["wan/steps-7", "best"], "has not begun"),
        (["wan/checkpoints/step-3", "best"], "is a checkpoint"),
        (["demo"], "Name a run and its tag"),
        (["--delete", "best"], "There is no tag"),
    ],
)
def test_a_wrong_tag_is_refused(original, words, error):
    with pytest.raises(RobomillError, match=error):
        Lab(original, original.data).text("tag", *words)


def test_gc_keeps_all_of_a_tagged_run(lab):
    before = set(lab.results.artifacts())
    lab.text("tag", "demo", "best")
    shutil.rmtree(lab.project.latest)
    gone, spared = lab.thin()
    assert (gone, spared["checkpoints"]) == ([], "tagged")
    assert set(lab.results.artifacts()) == before


# gc --thin


def test_only_thinning_deletes_checkpoints(lab):
    lab.text("gc", "--yes")
    lab.text("gc", "--thin")
    assert lab.run.saved_steps() == [3, 6]
    gone, spared = lab.thin()
    assert gone == [f"{own_folder(lab.target)}/checkpoints/step-00000003"]
    assert (lab.run.saved_steps(), spared["step-00000006"]) == ([6], "target")
    assert list(lab.run.checkpoints.iterdir()) == [lab.run.checkpoint(6)]


@pytest.mark.slow
def test_thinning_reruns_nothing_and_the_run_goes_on(lab):
    assert lab.thin()[0]
    assert not lab.project.snakemake().scheduled_steps
    assert lab.project.snakemake("train.steps=7", "train.schedule.length=6").built_steps["train"]
    assert [record["step"] for record in lab.project.metrics()] == list(range(1, 8))


def test_thinning_spares_a_checkpoint_that_is_named_or_has_other_files(lab):
    (note := lab.run.checkpoint(3) / "notes.txt").touch()
    assert lab.thin()[1]["step-00000003"] == "foreign files"
    note.unlink()
    plan = lab.ask(f"init={lab.run.checkpoint(3)}")
    assert lab.thin()[1]["step-00000003"] == "read"
    job = Job.read(lab.results.spec_file(plan.specs[plan.links["fetch/init"]]))
    execute(job, lambda job: None)
    shutil.copytree(lab.run.checkpoint(3), lab.run.checkpoint(2))
    assert len(lab.thin()[0]) == 1
    assert lab.run.saved_steps() == [3, 6]


def test_thinning_waits_for_a_choice_and_keeps_what_was_chosen(lab):
    plan = lab.ask(*POLICY, "evaluate.select=true")
    run = Run(lab.copy(plan, "train").parent)
    shutil.copytree(run.checkpoint(3), run.checkpoint(2))
    for _ in ("linked", "only on record", "and with its spec collected"):
        lab.thin()
        assert run.saved_steps() == [2, 3, 6]
        link_experiment(lab.results, "demo", lab.links)
    write_json(lab.copy(plan, "evaluate") / "metrics.json", {"step": 2})
    assert lab.thin()[1]["step-00000002"] == "chosen"
    assert run.saved_steps() == [2, 6]


def test_thinning_leaves_a_run_that_is_in_use_unfinished_or_damaged(lab):
    with lock(lab.results.folder(lab.target), shared=True):
        assert lab.thin()[1]["step-00000003"] == "held"
    lab.ask("train.steps=3")
    assert lab.thin()[1]["checkpoints"] == "unfinished"
    lab.ask()
    os.truncate(lab.run.checkpoint(6) / "model.safetensors", 100)
    assert lab.thin()[1]["checkpoints"] == "damaged"
    assert lab.run.saved_steps() == [3, 6]


def test_thinning_keeps_the_multiples_of_keep_every(lab):
    plan = lab.ask("seed=1", "checkpoints.keep_last=1", "checkpoints.keep_every=3")
    run = Run(lab.copy(plan, "train").parent)
    lab.thin()
    assert (run.saved_steps(), lab.run.saved_steps()) == ([3, 6], [6])


def test_a_record_goes_with_its_run(lab):
    other = lab.begin("seed=1")
    lab.ask()
    lab.text("gc", "--yes")
    assert [path.name for path in lab.results.root.glob("invocations/train/*")] == [
        lab.run.folder.name
    ]
    assert not lab.results.folder(other).exists()
