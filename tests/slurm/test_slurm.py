"""`snakemake --profile slurm` on a real Slurm of two nodes, each with two stand-in GPUs."""

import json
import os
import pty
import shutil
import signal
import time
from collections import Counter
from dataclasses import replace

import pytest
from support.cluster import ON_SLURM, add_profile
from support.processes import DEADLINE, outcome_of, running, wait_for
from support.slurm_runs import (
    LONG,
    TWO_NODES,
    UNTIL_TRAIN,
    assert_as_unbroken,
    await_training,
    start,
)

from robomill.artifacts.locks import is_held, lock

pytestmark = pytest.mark.slurm


def test_a_recipe_goes_from_source_to_report(cluster, original, project):
    add_profile(project)
    (project.folder / "config").mkdir()
    (project.folder / "config/site.yaml").write_text(
        "gpu_partition: gpu\naccount: lab\ngpu_qos: high\ngpu_type: fake\n"
        f"scratch: {project.folder}/scratch/$SLURMD_NODENAME\n"
    )
    text = 'sampling.negative_prompt=it\'s "$(touch gone)" `touch gone`'
    changes = [
        *TWO_NODES,
        "parallel.context=2",
        "resources.copy_inputs=true",
        "resources.time=1h5m",
    ]
    outcome = project.snakemake(*changes, text, "sampling.guidance=2", flags=ON_SLURM)

    assert (project.latest / "report/index.html").exists()
    assert not (project.folder / "gone").exists()
    assert project.figures("loss") == pytest.approx(original.figures("loss"), rel=1e-4)
    assert set(outcome.built_steps) == {"fetch", "captions", "filter", "report"}  # run here
    jobs = cluster.jobs()
    assert {job["State"] for job in jobs} == {"COMPLETED"}
    assert {job["Account"] for job in jobs} == {"lab"}
    for job in jobs:
        has_gpu = job["rule"] in ("text_embeddings", "train", "evaluate")
        place = (job["Partition"], job["QOS"], "gres/gpu" in job["ReqTRES"])
        assert place == (("gpu", "high", True) if has_gpu else ("cpu", "normal", False))
    (train,) = [job for job in jobs if job["rule"] == "train"]
    assert {"cpu=4", "gres/gpu=4", "mem=12G", "node=2"} <= set(train["ReqTRES"].split(","))
    assert train["Timelimit"] == "01:05:00"
    log = project.training_log()
    assert "Training on 4 x cpu, 2 nodes" in log
    for node in ("n1", "n2"):
        assert f"Slurm job {train['JobID']} on {node}" in log
        assert f"inputs to {project.folder}/scratch/{node}/" in log
    assert not list(project.folder.glob("scratch/*/*/*/[!.]*"))


def test_a_sweeps_members_train_at_once_and_gc_spares_what_they_need(site, cluster):
    changes = [*LONG, f"resources.env.BRAKE={site.brake}"]
    for seed in (1, 2):
        site.prepare(*changes, f"seed={seed}")
    with running(site, site.command(*changes, "seed=1,2", flags=ON_SLURM)) as snakemake:
        wait_for(snakemake, lambda: len(cluster.trainings("running")) == 2, pause=0.2)
        shutil.rmtree(site.latest)
        collected = json.loads(site.robomill("gc", "--yes", "--json").stdout)
        site.brake.unlink()
        assert outcome_of(snakemake).built_steps == {"report": 2, "comparison": 1}
    freed = [item["path"] for item in collected["items"] if item["kind"] == "cache"]
    assert [path.partition("/")[0] for path in freed] == ["preflight"]  # the finished project's
    assert Counter(job["rule"] for job in cluster.jobs()) == {
        "train": 2,
        "evaluate": 2,
        "export": 2,
    }
    first, second = (replace(site, experiment=f"demo/seed={seed}") for seed in (1, 2))
    assert first.weights() != second.weights()
    assert (site.latest / "comparison/index.html").exists()


def test_a_job_that_is_preempted_before_it_can_act_is_requeued_by_snakemake(site, cluster):
    site.brake.unlink()
    with start(site, "site.partition=spot") as snakemake:
        with lock(site.run.folder):  # which keeps the job from beginning an attempt
            job = wait_for(snakemake, lambda: cluster.training("running"), pause=0.2)
            cluster.submit("true", "--partition=urgent", "--nodes=2", "--exclusive")
            wait_for(snakemake, lambda: "Restarts=1" in cluster.describe(job), pause=0.2)
        outcome_of(snakemake)
    assert [ending.cause for ending in site.endings()] == ["finished"]
    assert [own["JobID"] for own in cluster.jobs()] == [job]


def test_a_run_that_is_cancelled_within_its_grace_time_stays_cancelled(site, cluster):
    with start(site, "site.partition=grace", "resources.env.FAULT=hang 0 8") as snakemake:
        job = await_training(snakemake, site, cluster)
        cluster.submit("true", "--partition=urgent", "--nodes=2", "--exclusive")
        wait_for(snakemake, lambda: "PreemptTime=2" in cluster.describe(job), pause=0.2)
        time.sleep(5)  # into the grace time
        cluster.ask("scancel", job)
        outcome_of(snakemake, succeeds=False)
    # None of its processes is left, once Slurm's KillWait is over.
    wait_for(snakemake, lambda: not is_held(site.run.folder), pause=0.2, may_end=True)
    assert "Restarts=0" in cluster.describe(job)


def test_a_run_outlasts_a_failed_node(site, cluster):
    with start(site, *TWO_NODES) as snakemake:
        await_training(snakemake, site, cluster)
        cluster.ask("scontrol", "update", "nodename=n2", "state=down", "reason=test")
        wait_for(snakemake, lambda: cluster.training("pending"), pause=0.2)
        site.brake.unlink()
        cluster.resume_nodes()
        outcome_of(snakemake)
    assert [job["rule"] for job in cluster.jobs()] == ["train"]
    assert_as_unbroken(site, *TWO_NODES)


def test_an_error_of_its_own_is_recorded_and_not_retried(site, cluster):
    with start(site, *TWO_NODES, "resources.env.FAULT=kill 3 2") as snakemake:
        outcome_of(snakemake, succeeds=False)
    assert [job["State"] for job in cluster.jobs()] == ["FAILED"]
    assert "failed (killed at step 2 on rank 3)" in site.robomill("ls").stdout


def test_a_queued_job_outlives_its_terminal_and_an_edit_and_trains_once(original, site, cluster):
    recipe = site.folder / "config/experiment/mine.yaml"
    recipe.parent.mkdir(parents=True)
    text = "# @package _global_\nsize: tiny\nresources: {{nodelist: n2}}\ntrain: {{lr: {}}}\n"
    recipe.write_text(text.format("3e-3"))
    shutil.rmtree(site.results / "train")
    command = site.command("experiment=mine", flags=UNTIL_TRAIN)
    blocker = cluster.submit("sleep 1000", "--nodelist=n2", "--exclusive")

    terminal, line = pty.openpty()
    on_terminal = ["bash", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(line)]
    # Where the tests run under nohup, their children ignore a hang-up too.
    with running(site, ["env", "--default-signal=HUP", *on_terminal, *command]) as first:
        job = wait_for(first, lambda: cluster.training("pending"), pause=0.2)
        os.close(terminal)
        os.close(line)
        assert first.wait(DEADLINE) == -signal.SIGHUP
    rows = json.loads(site.robomill("ls", "--json").stdout)
    assert [(row["state"], row["job"]) for row in rows if row["job"]] == [("pending", job)]
    (row,) = json.loads(site.robomill("runs", "--json").stdout)
    assert (row["experiment"], row["state"], row["job"]) == ("mine", "pending", job)
    # Neither another run's end nor a user's own defaults for squeue may hurt it.
    site.robomill(
        "run", *site.overrides("split.seed=9"), "--", "--profile=slurm", "--until", "filter"
    )
    hiding = os.environ | {"SQUEUE_PARTITION": "urgent"}
    refusal = site.call([*command, "--forcerun", "train"], succeeds=False, env=hiding)
    assert f"cannot be forced while Slurm job {job}" in refusal.output

    with running(site, command, "second.log") as second:
        wait_for(second, lambda: f"Waiting for Slurm job {job}" in second.log.read_text(), 0.2)
        with running(site, command, "third.log") as third:
            wait_for(third, lambda: "Waiting for another Snakemake" in third.log.read_text(), 0.2)
            second.kill()
            wait_for(third, lambda: f"Waiting for Slurm job {job}" in third.log.read_text(), 0.2)
            recipe.write_text(text.format("0.5"))
            cluster.ask("scancel", blocker)
            assert outcome_of(third).scheduled_steps == Counter()
    site = replace(site, experiment="mine")
    assert [(j["JobID"], j["Partition"], j["NodeList"]) for j in cluster.jobs()] == [
        (job, "cpu", "n2")
    ]
    assert site.figures("lr") == original.figures("lr")
    assert site.figures("loss") == pytest.approx(original.figures("loss"), rel=1e-4)


def test_a_restarted_snakemake_waits_and_does_not_resubmit_what_is_then_cancelled(site, cluster):
    with start(site) as first:
        job = await_training(first, site, cluster)
    with running(site, first.args, "second.log") as second:
        wait_for(second, lambda: f"Slurm job {job} (running)" in second.log.read_text(), 0.2)
        cluster.ask("scancel", job)
        assert "cancelled at step" in outcome_of(second, succeeds=False).output
    assert [job["JobID"] for job in cluster.jobs()] == [job]
