"""`robomill rm` and `robomill gc`, on results of stand-in steps."""

import json
import os
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

from robomill.artifacts.job import Job, execute
from robomill.artifacts.locks import HeldError, forget_lock, lock
from robomill.artifacts.results import Results
from robomill.artifacts.run import Run
from robomill.artifacts.spec import identify, own_folder
from robomill.artifacts.trash import discard
from robomill.cli.main import app
from robomill.errors import RobomillError
from robomill.files import write_link


class Shelf:
    def __init__(self, root):
        self.root, self.results = root, Results(root)

    def plan(self, step, label, *inputs, target=None):
        spec = identify(step, label, {"label": label}, {"read": inputs}, target=target)
        return Job.read(self.results.write_spec(spec))

    def add(self, step, label, *inputs):
        job = self.plan(step, label, *inputs)
        execute(job, lambda job: (job.out / "file").write_bytes(bytes(10_000)))
        return job.spec.id

    def train(self, label, steps, *inputs):
        def save(job):
            checkpoint = Run(job.out.parent).checkpoint(steps)
            checkpoint.mkdir(parents=True)
            (checkpoint / "model.safetensors").write_bytes(bytes(10_000))
            write_link(job.out / "checkpoint", checkpoint)

        job = self.plan("train", label, *inputs, target=f"steps-{steps}")
        execute(job, save, in_place=True)
        return job.spec.id

    def call(self, *words, input=None):
        words = [*map(str, words), f"results={self.root}"]
        done = CliRunner().invoke(app, words, input=input, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    def json(self, *words):
        return json.loads(self.call(*words, "--json"))

    @property
    def present(self):
        return set(self.results.artifacts())


@pytest.fixture
def shelf(tmp_path):
    shelf = Shelf(tmp_path / "results")
    shelf.stage = shelf.add("stage", "shard")
    shelf.frames = shelf.add("frames", "shard", shelf.stage)
    shelf.short, shelf.long = (shelf.train("model", steps, shelf.frames) for steps in (6, 60))
    shelf.run = own_folder(shelf.long)
    shelf.export = shelf.add("export", "model", shelf.long)
    return shelf


@pytest.fixture
def slurm(shelf, tmp_path, monkeypatch):
    """Puts jobs for these artifacts into the queue of a stand-in."""
    from robomill.cluster.queue import job_prefix

    def queue(*artifacts):
        comments = (a.replace("/", "_wildcards_", 1).replace("/", "_") for a in artifacts)
        lines = (f"echo '{job_prefix(shelf.results)}|7|PENDING|rule_{c}'\n" for c in comments)
        (tmp_path / "squeue").write_text("#!/bin/sh\n" + "".join(lines))
        (tmp_path / "squeue").chmod(0o755)

    shelf.results.planner_file("submitters").mkdir(parents=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    return queue


def test_rm_takes_only_what_is_named_and_says_what_was_made_from_it(shelf):
    before = shelf.present
    answer = shelf.json("rm", shelf.frames)
    assert answer["moved"] == [shelf.frames]
    assert answer["left"] == [shelf.short, shelf.long, shelf.export]
    assert shelf.present == before - {shelf.frames}
    assert Path(answer["trash"], shelf.frames, "file").stat().st_size == 10_000
    assert shelf.export in shelf.call("rm", shelf.long)


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text('{"form')])
def test_rm_needs_no_manifest(shelf, damage):
    for artifact in (shelf.frames, shelf.export):
        damage(shelf.root / artifact / "manifest.json")
    assert shelf.json("rm", shelf.root / shelf.frames)["moved"] == [shelf.frames]
    assert shelf.add("frames", "shard", shelf.stage) in shelf.present


def test_rm_of_a_target_leaves_its_run_and_that_of_a_run_leaves_nothing(shelf):
    shelf.call("rm", shelf.long)
    assert Run(shelf.root / shelf.run).saved_steps() == [6, 60]
    assert shelf.short in shelf.present
    answer = shelf.json("rm", shelf.run, shelf.short)
    assert not (shelf.root / shelf.run).exists()
    assert Path(answer["trash"], shelf.short, "checkpoint/model.safetensors").exists()


@pytest.mark.parametrize(
    "name",
    [
        "{run}/checkpoints/step-00000060",
        "{run}/checkpoints/step-60",
        "{root}/{run}/checkpoints/step-00000060/",
        "{root}/{run}/steps-60/checkpoint",
    ],
)
def test_rm_of_a_checkpoint_takes_the_targets_that_link_it(shelf, name):
    answer = shelf.json("rm", name.format(**vars(shelf)))
    assert answer["moved"] == [f"{shelf.run}/checkpoints/step-00000060", shelf.long]
    assert answer["left"] == [shelf.export]
    assert Run(shelf.root / shelf.run).saved_steps() == [6]
    assert shelf.short in shelf.present


def test_rm_does_not_guess(shelf):
    shelf.call("rm", shelf.short)
    before = shelf.present
    for word, message in {
        "shard": "fits 2 artifacts",
        shelf.run[-12:]: "fits the run",
        shelf.short: "no artifact",  # which begins the id of steps-60
        f"{shelf.run}/checkpoints/step-7": "no artifact",
        "..": "no artifact",
        "": "Name what to remove",
    }.items():
        with pytest.raises(RobomillError, match=message):
            shelf.call("rm", shelf.export, word)
    assert shelf.present == before


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("{frames}", "{frames}"),
        ("{run}", "{short}"),
        ("{run}/checkpoints/step-60", "{run}"),
        ("{run}/checkpoints/step-6", "{long}"),
    ],
)
def test_rm_takes_nothing_if_a_job_holds_any_of_it(shelf, name, held):
    before = shelf.present
    with lock(shelf.root / held.format(**vars(shelf)), shared=True), pytest.raises(HeldError):
        shelf.call("rm", shelf.export, name.format(**vars(shelf)))
    assert shelf.present == before


def test_rm_refuses_what_is_queued_or_may_be(shelf, slurm):
    with pytest.raises(RobomillError, match="squeue could not be run"):
        shelf.call("rm", shelf.run)
    slurm(f"{shelf.run}/steps-90")
    with pytest.raises(RobomillError, match="scancel 7"):
        shelf.call("rm", shelf.run)
    assert shelf.json("rm", shelf.export)["moved"] == [shelf.export]


def test_forcing_what_was_removed_still_discards_what_was_made_from_it(shelf):
    shelf.call("rm", shelf.run)
    discard(shelf.results, [shelf.long])
    assert shelf.present == {shelf.stage, shelf.frames}


def test_whoever_waited_for_a_lock_that_was_deleted_holds_the_new_one(tmp_path, monkeypatch):
    waits, holds, done = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr("builtins.print", lambda *words, **keys: waits.set())

    def wait():
        with lock(tmp_path / "a"):
            holds.set()
            done.wait()

    with lock(tmp_path / "a"):
        threading.Thread(target=wait, daemon=True).start()
        waits.wait()
        forget_lock(tmp_path / "a")
    holds.wait()
    with pytest.raises(HeldError), lock(tmp_path / "a", wait=False):
        pass
    done.set()
