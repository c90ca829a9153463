"""The recipe metaworld_mt50 and its source: what is planned, and a run from recording to report."""

import pandas as pd
import pytest
from support.metaworld import require_metaworld
from support.project import CHECKOUT, PROGRAMS, Project

import robomill
from robomill.config.compose import compose_experiment
from robomill.envs.metaworld.tasks import TASKS
from robomill.pipeline.costs.estimate import Estimate
from robomill.pipeline.graph import plan_experiment
from robomill.steps import record
from robomill.utils.errors import ConfigError


@pytest.fixture(scope="module", autouse=True)
def simulator_is_installed():
    require_metaworld()


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    usual = ["experiment=metaworld_mt50", f"results={tmp_path_factory.mktemp('results')}"]
    return lambda *words: plan_experiment(compose_experiment([*usual, *words]))


def recordings(plan):
    return [spec for spec in plan.specs.values() if spec.step == "record"]


def ids(plan):
    return [spec.id for spec in recordings(plan)]


def test_each_shard_is_recorded_by_a_job_of_its_own(plan):
    whole = plan()
    jobs = recordings(whole)
    recorded = [tuple(own[1:]) for spec in jobs for own in spec.config["demonstrations"]]
    assert sorted(recorded) == sorted((task, n) for task in TASKS for n in range(50))
    stages = [spec for spec in whole.specs.values() if spec.step == "stage"]
    assert len(jobs) == 40 and [spec.inputs["source"] for spec in stages] == [[j.id] for j in jobs]
    assert ids(plan("dataset.source=demo://metaworld/5"))[:3] == ids(whole)[:3]


def test_its_needs_are_estimated_before_anything_is_recorded(plan):
    measured = plan("model.encoder=conv", "model.head=regression")
    rows = {row.step: row for row in Estimate(measured, None).steps}
    assert rows["train"].gpu_gib == pytest.approx(11176 / 1024, rel=0.1)  # measured on an H100
    # One demonstration of each task took 0.083 GB as recorded, and 0.091 GB as frames.
    assert rows["record"].disk_gb == pytest.approx(50 * 0.083, rel=0.1)
    assert rows["frames"].disk_gb == pytest.approx(50 * 0.091, rel=0.1)


def test_a_recording_s_id_holds_its_tasks_its_images_and_the_simulator(plan, monkeypatch):
    def of(address):
        return ids(plan(f"dataset.source=demo://metaworld/{address}", "rollouts.environment=null"))

    usual = of("2/reach+push")
    assert usual == of("2/push+reach?image_size=128")
    assert usual not in (of("2/reach+soccer"), of("2/reach+push?crop=1"))
    versions = record.installed_versions()
    monkeypatch.setattr(record, "installed_versions", lambda: versions | {"mujoco": "3.4.0"})
    assert usual != of("2/reach+push")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("dataset.source=demo://metaworld/0", "write demo://metaworld/N"),
        ("dataset.source=demo://metaworld/1/socer", "no task 'socer'.*soccer"),
        ("dataset.source=demo://metaworld/1?size=64", "'size=64' is no option"),
        ("dataset.source=demo://metaworld/1?crop=2", "crop=2: give a share"),
        ("dataset.source=demo://metaworld/1?crop=1", r"Set rollouts.options.crop=1\.0"),
        ("rollouts.options.image_size=96", r"give the source the option \?image_size=96"),
    ],
)
def test_a_wrong_source_is_refused_while_planning(plan, word, message):
    with pytest.raises(ConfigError, match=message):
        plan(word, "size=tiny")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["flashwam", "pi05"])
def test_the_other_policies_share_the_recordings_and_the_episodes(plan, model):
    usual, other = plan(), plan(f"model={model}")
    assert other.config.model.needs.text and ids(other) == ids(usual)
    assert other.config.rollouts == usual.config.rollouts and "rollouts" in other.links


@pytest.mark.slow
def test_two_tasks_go_from_recording_to_report(tmp_path):
    project, tasks = Project(tmp_path, "metaworld_mt50"), ["door-close", "drawer-close"]
    words = ["experiment=metaworld_mt50", "size=tiny"]
    outcome = project.robomill("run", *words)
    assert outcome.built_steps["record"] == 2
    assert "Episodes: 8 kept, 0 dropped" in outcome.output
    scores = project.read("rollouts/metrics.json")
    assert list(scores["tasks"]) == tasks and list(scores["groups"]) == ["easy"]
    assert scores["episodes"] == 4 and all(scores["tasks"].values())
    assert [own["text"] for own in scores["suite"].values()] == [TASKS[t].text for t in tasks]
    page = (project.latest / "report/index.html").read_text()
    assert all(task in page for task in tasks) and "<video" in page
    recorded = robomill.open_dataset(project.latest / "record/000004-000007")
    assert [episode.task for episode in recorded.values()] == [TASKS[t].text for t in tasks * 2]


@pytest.mark.slow
def test_one_call_trains_plays_and_trains_again_on_the_successes(tmp_path):
    project = Project(tmp_path, "metaworld_trials")
    brief = "overrides=size=tiny train.steps=100 train.schedule.length=100 rollouts.videos=0"
    command = [str(PROGRAMS / "snakemake"), "--snakefile", str(CHECKOUT / "Snakefile"), "--cores=2"]
    command += ["--config", "experiment=metaworld_trials", brief]
    built = project.call(command).built_steps
    assert (built["record"], built["train"], built["rollouts"]) == (2, 2, 3)
    recorded, first, second = (
        project.read(f"rollouts{link}/metrics.json")
        for link in ("-dataset.others.trials", "-baseline-dataset.others.trials", "")
    )
    assert [own["first_seed"] for own in (recorded, first, second)] == [1_000_000, 100_000, 100_000]
    kept = pd.read_parquet(project.latest / "filter/episodes.parquet").groupby("dataset").kept.sum()
    assert kept.to_dict() == {"main": 6, "trials": recorded["successes"]}
    table = (project.latest / "report/index.html").read_text().partition("was trained on</h2>")[2]
    for name, scores in {"trials: rollouts://self": first, "This one": second}.items():
        assert f"{scores['success']:.1%}" in table.partition(name)[2].partition("</tr>")[0]
