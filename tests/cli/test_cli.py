import os
import shutil
import subprocess

import pytest
from support import datasets
from support.processes import DEADLINE
from support.project import PROGRAMS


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


def test_run_refuses_a_config_that_would_drop_its_overrides(project):
    outcome = project.robomill("run", "seed=1", "--", "--config", "experiment=demo", succeeds=False)
    assert "would replace all overrides" in outcome.output


def test_help_imports_no_model(project):
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    outcome = project.call([PROGRAMS / "robomill", "--help"], env=profiled)
    assert "serve" in outcome.stdout and "generate" in outcome.stdout
    assert "..." not in outcome.stdout.partition("Commands:")[2]  # no summary is cut short
    imported = {line.rpartition("|")[2].strip() for line in outcome.output.splitlines()}
    assert imported & {"typer", "torch", "numpy", "websockets"} == {"typer"}


def test_run_says_where_snakemakes_flags_go(project):
    outcome = project.robomill("run", "seed=1", "--dag", succeeds=False)
    assert "robomill run KEY=VALUE -- --dag" in outcome.output


@pytest.mark.slow
def test_a_job_that_fails_after_the_reader_has_gone_ends_the_run(project):
    with subprocess.Popen(
        project.command(), cwd=project.folder, stderr=subprocess.PIPE, start_new_session=True
    ) as snakemake:
        try:
            next(line for line in snakemake.stderr if line.startswith(b"Finished jobid"))
            snakemake.stderr.close()
            shutil.rmtree(project.data)
            assert snakemake.wait(DEADLINE) != 0
        finally:
            snakemake.kill()
