import json
import os
import shutil

from support import datasets
from support.project import PROGRAMS

from robomill.artifacts.locks import lock


def test_run_ends_with_the_reports_path(finished):
    outcome = finished.robomill("run", "experiment=demo", *finished.overrides())
    assert not outcome.built
    assert outcome.stdout.splitlines()[-1] == f"Report: {finished.latest}/report/index.html"


def test_run_passes_any_text_and_snakemakes_flags(project):
    name = "a b, é $(touch gone) ${HOME} 'q\" #1: x"
    source, results = datasets.write_v2(project.folder / name), "out put; $(touch gone) 'é"
    words = project.overrides(f"dataset.source={source}", f"results={results}")
    assert list(project.robomill("run", *words, "--", "--until", "stage").built_steps) == ["stage"]
    assert len(list((project.folder / results).glob("stage/*/manifest.json"))) == 2
    assert not (project.folder / "gone").exists()


def test_run_fails_with_the_cause(project):
    outcome = project.robomill("run", "dataset.source=nowhere", succeeds=False)
    assert f"Error: The dataset {project.folder}/nowhere does not exist" in outcome.output


def test_ls_lists_every_artifact(original):
    rows = json.loads(original.robomill("ls", "--json").stdout)
    assert sorted(row["id"] for row in rows) == sorted(original.first_run.built)
    assert {(row["state"], *row["experiments"]) for row in rows} == {("finished", "demo")}
    table = original.robomill("ls", f"results={original.results}").stdout
    assert all(row["id"] in table for row in rows)


def test_ls_tells_a_running_job_from_a_dead_one(finished):
    target = (finished.latest / "train").resolve()
    (target / "manifest.json").unlink()
    shutil.rmtree(target.parent / "checkpoints/step-00000006")
    assert "unfinished (step 3 saved)" in finished.robomill("ls").stdout
    with lock(target):
        assert "running (step 3 saved)" in finished.robomill("ls").stdout


def test_show_takes_an_id_a_part_of_one_or_a_path(original):
    links = original.plan().links
    for name in (links["filter"], links["filter"][-6:], "results/experiments/demo/filter"):
        facts = json.loads(original.robomill("show", name, "--json").stdout)
        assert facts["id"] == links["filter"]
    assert facts["inputs"]["stage"][0] == links["stage/000000-000001"]
    assert "val_fraction: 0.1" in original.robomill("show", "filter").stdout
    assert "fits 2 artifacts" in original.robomill("show", "stage", succeeds=False).output


def test_run_refuses_a_config_that_would_drop_its_overrides(project):
    outcome = project.robomill("run", "seed=1", "--", "--config", "experiment=demo", succeeds=False)
    assert "would replace all overrides" in outcome.output


def test_help_imports_no_model(project):
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    outcome = project.call([PROGRAMS / "robomill", "--help"], env=profiled)
    assert "serve" in outcome.stdout and "generate" in outcome.stdout
    imported = {line.rpartition("|")[2].strip() for line in outcome.output.splitlines()}
    assert imported & {"typer", "torch", "numpy", "websockets"} == {"typer"}
