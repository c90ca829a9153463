import zipfile
from collections import Counter

import pandas as pd
import pytest

from robomill.artifacts.links import experiments_using, link_experiment
from robomill.pipeline.snakemake.resources import requests_of
from robomill.pipeline.sweeps import members_of, plan_command
from robomill.utils.errors import ConfigError


def sweep(project, *changes):
    return plan_command(project.overrides(*changes))


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("train.lr=1e-4,3e-4", ["1e-4", "3e-4"]),
        ("train.ema=0.99, null", ["0.99", "null"]),
        ("seed=range(3)", ["0", "1", "2"]),
        ("seed=range(0,2)", ["0", "1"]),
        ("model=wan,cosmos_2b", ["wan", "cosmos_2b"]),
        ("normalizer.mode=min_max,z_score", ["min_max", "z_score"]),
        ("filter.exclude=[1,2],[]", ["[1,2]", "[]"]),
        ("split={seed:1,val_fraction:0.2},{seed:2}", ["{seed:1,val_fraction:0.2}", "{seed:2}"]),
        ("captions.default=choice('Go, now',Stop)", ["'Go, now'", "Stop"]),
        ("captions.default=choice(don't stop,don't go)", ["don't stop", "don't go"]),
        ("captions.default=Go, now", ["Go, now"]),
        ("dataset.source=a,b", ["a,b"]),
        ("filter.exclude=[1,2]", ["[1,2]"]),
    ],
)
def test_what_a_word_sweeps_over(word, values):
    key = word.partition("=")[0]
    assert [member.words for member in members_of([word])] == [[f"{key}={v}"] for v in values]


def test_members_are_named_as_typed_and_the_last_word_for_a_key_counts():
    members = members_of(["seed=5,6,7", "train.lr=1e-4,3e-4", "size=tiny", "seed=0,1"])
    names = [f"train.lr={lr},seed={seed}" for lr in ("1e-4", "3e-4") for seed in (0, 1)]
    assert [member.name for member in members] == names


def test_a_members_name_is_one_folder_of_its_own():
    members = members_of([f"dataset.source=choice(../a/b,.._a_b,{'é' * 300}1,{'é' * 300}2)"])
    names = {member.name for member in members}
    assert len(names) == 4
    assert all("/" not in name and len(name.encode()) < 240 for name in names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("seed=0,0", "repeats a value"),
        ("seed=0,", "has an empty one"),
        ("seed=range(0)", "gives no value"),
        ("seed=range(1000000000)", "more than 256 members"),
        ("seed=range(20) split.seed=range(20)", "more than 256 members"),
        ("dataset.episodes=0,1", r"for a list, write dataset.episodes=\[0,1\]"),
        ("train.betas=0.9,0.99", "for a list"),
        ("dataset.episodes=range(3)", "For a list"),
        ("seed=range(2),5", "several values where one is needed"),
        ("seed=range(0,3,0)", "several values where one is needed"),
        ("results=choice(a,b)", "results cannot be swept"),
        ("seed=0,1 train.workers=1,2", "^train.workers=1 and train.workers=2 would give the same"),
        ("train.lr=1e-4,0.0001", "would give the same results"),
        ("seed=0,1 export.hub=me/model", "would both be pushed"),
        ("train.lr=1e-4,-1", "In the sweep's member train.lr=-1: train.lr=-1"),
        ("train.lrr=1,2", "Did you mean train.lr?"),
    ],
)
def test_a_wrong_sweep_is_refused(project, words, message):
    with pytest.raises(ConfigError, match=message):
        sweep(project, *words.split())


def test_members_share_their_data_steps_and_are_the_runs_that_they_would_be_alone(project):
    plan = sweep(project, "train.lr=1e-4,3e-4", "seed=0,1")
    alone = project.plan("train.lr=3e-4", "seed=1")
    assert {link: plan.links[f"train.lr=3e-4,seed=1/{link}"] for link in alone.links} == alone.links
    counts, single = (Counter(spec.step for spec in p.specs.values()) for p in (plan, alone))
    assert counts - single == Counter(train=3, evaluate=3, export=3, report=3, comparison=1)
    order = list(plan.specs)
    assert all(order.index(u) < order.index(a) for a in order for u in plan.specs[a].upstream)


def test_the_targets_of_one_run_come_in_turn(project):
    plan = sweep(project, "train.steps=10,2")
    shorter, longer = (plan.links[f"train.steps={steps}/train"] for steps in (2, 10))
    assert shorter in plan.specs[longer].after
    assert longer not in plan.specs[shorter].upstream


def test_a_longer_target_may_not_prune_what_a_shorter_one_is_to_play(project):
    words = [*project.overrides()[:2], "experiment=pusht_flashwam", "size=tiny", "train.steps=4,8"]
    words += ["rollouts.environment=support.reach.ReachEnvironment", "rollouts.select.episodes=2"]
    with pytest.raises(ConfigError, match="would prune meanwhile"):
        plan_command([*words, "checkpoints.keep_last=2"])
    assert plan_command([*words, "checkpoints.keep_last=null"]).members


@pytest.fixture
def recipes(project, monkeypatch):
    """`fine` starts from `pre`. Gives the words that both share."""
    monkeypatch.chdir(project.folder)
    (home := project.folder / "config/experiment").mkdir(parents=True)
    shared = f"# @package _global_\nsize: tiny\ndataset: {{source: {project.data}}}\n"
    (home / "pre.yaml").write_text(shared)
    (home / "fine.yaml").write_text(f"{shared}init: pre\nresults: elsewhere")
    return ["experiment=pre,fine", f"results={project.results}"]


@pytest.mark.slow
def test_recipes_share_one_results_folder_and_put_borrowed_targets_in_turn(recipes):
    with pytest.raises(ConfigError, match="name the results elsewhere, results"):
        plan_command(recipes[:1])
    plan = plan_command([*recipes, "train.steps=2"])
    borrowed = plan.links["experiment=fine/train-init"]
    assert plan.links["experiment=pre/train"] in plan.specs[borrowed].after


@pytest.mark.slow
def test_until_train_goes_on_to_a_member_that_starts_from_another(project, recipes):
    outcome = project.robomill("run", *recipes, "--", "-n", "--until", "train")
    assert outcome.scheduled_steps["train"] == 2 and outcome.scheduled_steps["init"] == 1


def test_seeds_share_their_split_and_are_scored_alike(project):
    plan = sweep(project, "model=flashwam", "rollouts.environment=pusht", "seed=0,1")
    assert plan.links["seed=0/filter"] == plan.links["seed=1/filter"]
    for step in ("evaluate", "rollouts"):
        first, second = (plan.specs[plan.links[f"seed={seed}/{step}"]] for seed in (0, 1))
        assert first.config == second.config
        assert [r for r in first.inputs if first.inputs[r] != second.inputs[r]] == ["train"]


@pytest.mark.slow
def test_a_key_may_be_idle_in_a_part_of_the_grid(project):
    policy = ["model=flashwam", "rollouts.environment=pusht", "rollouts.execute=1"]
    plan = sweep(project, *policy, "rollouts.delay=0,1", "rollouts.continue_chunks=false,true")
    played = [own.links["rollouts"] for own in plan.members.values()]
    assert played[0] == played[1] and len(set(played)) == 3


def test_each_member_asks_for_its_own_resources(project):
    plan = plan_command([*project.overrides()[:2], "size=tiny,small"])
    requests = requests_of(plan)
    assert (requests["train"].gpus, requests[plan.links["size=small/train"]].gpus) == (0, 1)


def test_the_links_are_those_of_the_latest_command(project):
    for plan in (sweep(project, "seed=0,1"), sweep(project, "seed=1,2")):
        link_experiment(plan.results, plan.name, plan.links)
    assert {path.name for path in project.latest.iterdir()} == {"seed=1", "seed=2", "comparison"}
    users = experiments_using(plan.results)
    assert users[plan.links["seed=2/train"]] == ["demo/seed=2"]
    assert users[plan.links["seed=2/stage/000000-000001"]] == ["demo/seed=1", "demo/seed=2"]
    assert users[plan.links["comparison"]] == ["demo"]
    alone = project.plan()
    link_experiment(alone.results, alone.name, alone.links)
    assert not list(project.latest.glob("*=*"))


@pytest.mark.slow
def test_a_sweep_is_one_dag_that_ends_in_a_comparison(finished):
    """Step 2 is no checkpoint of the schedule, so it is lost if the longer target comes first."""
    words = ["run", *finished.overrides("seed=1", "train.steps=4,2")]
    trained = finished.robomill(*words, "--", "--until", "train")
    assert trained.built_steps == Counter(preflight=2, train=2)
    outcome = finished.robomill(*words)
    assert outcome.built_steps == Counter(evaluate=2, export=2, report=2, comparison=1)
    assert outcome.stdout.splitlines()[-1] == f"Report: {finished.latest}/comparison/index.html"
    assert len(pd.read_parquet(finished.latest / "comparison/scores.parquet")) == 2
    assert finished.read("train.steps=2/train/checkpoint/progress.json")["step"] == 2
    assert not finished.robomill(*words, "--", "--report", "all.zip", "--report-after-run").built
    with zipfile.ZipFile(finished.folder / "all.zip") as report:
        assert sum(name.endswith("/index.html") for name in report.namelist()) == 3
        assert "train.steps=4" in report.read("all/report.html").decode()
