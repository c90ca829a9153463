"""robomill's Snakefile as a module: in a project of `robomill init`, and in someone else's."""

import base64
import json
import shutil
from collections import Counter

import pytest
from support.project import PROGRAMS

from robomill.cli.init import make_project
from robomill.config.compose import compose_experiment
from robomill.launch.queue import COMMENT
from robomill.utils.errors import ConfigError, RobomillError

THEIRS = """
from robomill import SNAKEFILE

rule everything:
    input: "size.txt"

module robomill:
    snakefile: SNAKEFILE
    config: {"overrides": WORDS}
    PREFIX

use rule * from robomill as rm_*

use rule evaluate from robomill as rm_evaluate with:
    threads: 1

rule size:
    input: robomill.done("export")
    params: folder=subpath(input[0], parent=True)
    output: "size.txt"
    shell: "wc -c < {params.folder:q}/model.safetensors > {output}"

onstart:
    print("Their hook")
"""
# Snakemake marks an output as incomplete only after it has started the job, so the job waits.
KILLED = """
import os

rule half:
    input: robomill.done("export")
    output: "half.txt"
    params: snakemake=os.getpid()
    shell:
        "echo half > {output}; "
        "for _ in $(seq 600); do grep -rqs jobid .snakemake/incomplete && break; sleep 0.1; done; "
        "kill -KILL {params.snakemake}"
"""


def in_their_workflow(project, *flags, changes=(), prefix="", succeeds=True):
    """It has a config of its own, renames the rules, and has none of robomill's profiles."""
    words = json.dumps(project.overrides("results=results", *changes))
    text = THEIRS.replace("WORDS", words).replace("PREFIX", prefix)
    (project.folder / "Snakefile").write_text(text)
    config = ["--config", "samples=4", "overrides=theirs"]
    return project.call([PROGRAMS / "snakemake", *config, "--cores", "1", *flags], succeeds)


@pytest.mark.slow
def test_it_is_a_module_in_someone_elses_workflow(finished):
    outcome = in_their_workflow(finished, "--forcerun", "rm_export")
    assert outcome.built_steps == Counter(export=1)
    assert "Their hook" in outcome.stdout and "Report: " in outcome.output
    weights = finished.latest / "export/model.safetensors"
    assert int((finished.folder / "size.txt").read_text()) == weights.stat().st_size
    assert "Nothing to be done" in in_their_workflow(finished).output
    refused = in_their_workflow(finished, "-n", "rm_all", prefix="prefix: 'x'", succeeds=False)
    assert "without a `prefix`" in refused.output


@pytest.mark.slow
def test_snakemakes_own_rerun_triggers_hide_no_missing_step(finished):
    """Snakemake looks no further after a job that it reruns, up to a finished step like train."""
    in_their_workflow(finished, "--forcerun", "rm_preflight", "--until", "rm_preflight")
    shutil.copytree(finished.data, moved := finished.folder / "moved")
    changes = [f"dataset.source={moved}", "evaluate.clips=3"]
    before, after = (
        plan.specs[plan.links["preflight"]] for plan in (finished.plan(), finished.plan(*changes))
    )
    assert before.id == after.id and before != after
    outcome = in_their_workflow(finished, "-n", changes=changes)
    assert outcome.scheduled_steps == Counter(["rm_evaluate", "rm_export", "size", "everything"])


@pytest.mark.slow
def test_after_a_kill_only_the_users_own_outputs_are_distrusted(finished):
    make_project(finished.folder)
    with (finished.folder / "Snakefile").open("a") as snakefile:
        snakefile.write(KILLED)
    config = f"overrides={json.dumps(finished.overrides())}"
    command = [PROGRAMS / "snakemake", "half.txt", "--cores", "1", "--config", config]
    finished.call(command, succeeds=False)
    markers = finished.folder / ".snakemake/incomplete"
    (marker,) = markers.iterdir()
    receipt = str((finished.latest / "export").resolve() / "done.json")
    shutil.copy(marker, markers / base64.urlsafe_b64encode(receipt.encode()).decode())
    output = finished.call([*command, "-n"], succeeds=False).output
    assert "Incomplete files:\nhalf.txt\n" in output and receipt not in output


def test_a_project_plans_the_same_steps_and_finds_its_profiles(finished):
    finished.robomill("init", ".")
    config = f"overrides={json.dumps(finished.overrides('sampling.steps=3'))}"
    outcome = finished.call([PROGRAMS / "snakemake", "-n", "--config", config])
    assert set(outcome.scheduled_steps) == {"evaluate", "export", "report"}
    assert "profiles/default" in outcome.output
    assert "executor: slurm" in (finished.folder / "slurm/config.yaml").read_text()


def test_a_projects_recipe_needs_only_a_source(tmp_path, monkeypatch):
    make_project(tmp_path / "new folder")
    monkeypatch.chdir(tmp_path / "new folder")
    assert compose_experiment(["experiment=mine", "dataset.source=data"]).experiment.size == "tiny"
    with pytest.raises(ConfigError, match=r"dataset\.source has no value"):
        compose_experiment(["experiment=mine"])


def test_init_overwrites_nothing(tmp_path, capsys):
    make_project(tmp_path)
    (tmp_path / "config/site.yaml").write_text("account: lab")
    (tmp_path / "profiles/default/config.yaml").unlink()
    make_project(tmp_path)
    assert (tmp_path / "config/site.yaml").read_text() == "account: lab"
    assert (tmp_path / "profiles/default/config.yaml").exists()
    assert "Kept as they are: Snakefile" in capsys.readouterr().out
    (tmp_path / "Snakefile").write_text("rule a:")
    with pytest.raises(RobomillError, match="is another workflow's"):
        make_project(tmp_path)


@pytest.mark.parametrize("prefix", ["", "rm_", "my_train_"])
def test_slurms_queue_is_read_whatever_the_rules_prefix(prefix):
    for step, name, target in [("text_embeddings", "t5-1", None), ("train", "wan-1", "steps-6")]:
        comment = "_".join(filter(None, [f"rule_{prefix}{step}_wildcards", name, target]))
        assert COMMENT.fullmatch(comment).groups() == (step, name, target)
