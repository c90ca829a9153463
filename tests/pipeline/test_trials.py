"""Rollouts as a source: what is planned, which seeds are scored, and what is recorded."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import datasets
from support.channels import waves, write_robot
from support.corners import CORNERS, TASKS, Corners
from support.project import MICRO

import robomill
from robomill.artifacts.gc import GarbageFinder
from robomill.config.compose import compose_experiment
from robomill.envs.tape import png
from robomill.pipeline.graph import plan_experiment
from robomill.utils.errors import ConfigError, RobomillError

PLAYER = ["experiment=pusht_human", "dataset.source=demo://pusht/2", "size=tiny"]
OWN = "dataset.others.own"


@pytest.fixture
def plan(tmp_path):
    def planned(*words, theirs=""):
        source = [f"{OWN}.source=rollouts://pusht_human", f"{OWN}.overrides={PLAYER[1]} {theirs}"]
        return plan_experiment(
            compose_experiment([*PLAYER, f"results={tmp_path}", *source, *words])
        )

    return planned


def first_seeds(plan):
    played = (spec for spec in plan.specs.values() if spec.step == "rollouts")
    return [spec.config["rollouts"]["first_seed"] for spec in played]


def test_a_png_holds_its_image():
    image = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)[::-1]
    assert np.array_equal(Image.open(io.BytesIO(png(image))), image)


def test_the_recording_is_an_edge_with_seeds_of_its_own(plan):
    mixed = plan(f"{OWN}.where.success=true")
    recording = mixed.links[f"rollouts-{OWN}"]
    stage = mixed.specs[mixed.links["stage/own-000000-000007"]]
    assert stage.inputs == {"source": [recording]} and recording in mixed.borrowed
    assert first_seeds(mixed) == [1_000_000, 100_000]
    assert mixed.config.dataset.normalizers["own"] == "main"
    assert mixed.specs[mixed.links["filter"]].config["filter"]["source_where"] == {
        "own": {"success": ["1"]}
    }
    assert first_seeds(plan(theirs="rollouts.record=true")) == [100_000, 1_100_000]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("rollouts.first_seed=999995", "seeds 1000000 to 1000002.*first_seed=1999995"),
        ("rollouts.select.first_seed=1000007", "Use rollouts.select.first_seed=1000008"),
        (f"{OWN}.source=rollouts://pusht_humam", "is no experiment.*pusht_human"),
        (f"{OWN}.source=demo://pusht/2", "overrides is for a source rollouts://"),
        ("dataset.source=rollouts://self", "its first policy would have no data"),
        (f"{OWN}.flip=both", "recorded as their policy saw them"),
        (f"{OWN}.where.succes=true", "no attribute succes.*success"),
        (f"{OWN}.overrides={PLAYER[1]} rollouts.environment=null", "Set rollouts.environment"),
    ],
)
def test_a_wrong_use_is_refused_while_planning(plan, word, message):
    with pytest.raises(ConfigError, match=message):
        plan(word)


@pytest.mark.slow
def test_an_experiment_s_own_rollouts_follow_its_keys_and_both_policies_play_alike(plan):
    own = [f"{OWN}.source=rollouts://self", f"{OWN}.overrides=rollouts.episodes=3"]
    usual = plan(*own, "train.batch_size=5")
    scoring = ["rollouts.episodes=7", "rollouts.first_seed=5", "rollouts.delay=1"]
    rescored = plan(*own, "train.batch_size=5", *scoring)
    first, second = rescored.trainings
    assert [first, second] == usual.trainings
    assert usual.earlier_name(first) == "the earlier pusht_human"
    assert first == plan(f"{OWN}=null", "train.batch_size=5").links["train"]
    recording, before, after = (
        rescored.specs[rescored.links[link]]
        for link in (f"rollouts-{OWN}", f"rollouts-baseline-{OWN}", "rollouts")
    )
    assert [spec.inputs["train"] for spec in (recording, before)] == [[first], [first]]
    assert recording.config["recorded_episodes"] == 3
    assert before.config == after.config and after.config["rollouts"]["first_seed"] == 5
    assert rescored.specs[rescored.links["report"]].inputs["trials"] == [before.id]


@pytest.fixture
def arm(tmp_path):
    """The keys of an arm whose state has three channels, of which its simulator gives two."""
    write_robot(tmp_path / "arm", waves([0, 5, 9], 1, lead=1), waves([0, 5, 9], 1))
    return [f"dataset.source={tmp_path}/arm", f"rollouts.environment={CORNERS}"]


def plan_arm(*words):
    return plan_experiment(compose_experiment(["experiment=my_arm", "size=tiny", *words]))


@pytest.mark.slow
def test_a_state_that_cannot_be_pooled_is_refused_while_planning(arm):
    words = [*arm, "state.channels=[0,1]", f"{OWN}.source=rollouts://self"]
    with pytest.raises(ConfigError, match=rf"state of 2 channels.* has 3.*{OWN}.normalizer=own"):
        plan_arm(*words)
    plan_arm(*words, f"{OWN}.normalizer=own")
    with pytest.raises(ConfigError, match="gives 1 of its state's 2 channels"):
        plan_arm(*arm, "state.channels=[0]", "rollouts.record=true", "rollouts.options.fault=hide")


@pytest.mark.slow
def test_what_follows_from_the_data_holds_for_a_policy_s_trials_too(arm):
    first = plan_arm(*arm, "rollouts.episodes=1").config
    mixed = plan_arm(*arm, f"{OWN}.source=rollouts://self", f"{OWN}.overrides=rollouts.episodes=1")
    overrides = json.dumps([*arm, "rollouts.episodes=100"])
    alone = plan_arm("dataset.source=rollouts://my_arm", f"dataset.overrides={overrides}")
    assert first.actions.mode == "relative"
    for config in mixed.config, alone.config:
        assert (config.actions, config.frames) == (first.actions, first.frames)
    assert alone.config.train.steps > first.train.steps


@pytest.mark.slow
def test_each_generation_plays_seeds_that_no_ancestor_learned_from(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = tmp_path / "config/experiment/second.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text(
        "# @package _global_\ndefaults: [pusht_human, _self_]\n"
        f"dataset: {{source: 'rollouts://pusht_human', overrides: ['{PLAYER[1]}']}}\n"
    )
    third = [f"{OWN}.source=rollouts://second", f"{OWN}.overrides=[]"]
    assert first_seeds(plan(*third)) == [1_000_000, 2_000_000, 100_000]
    with pytest.raises(ConfigError, match="would flatter it"):
        plan(f"{OWN}=null", "init=second", "rollouts.first_seed=1000000")
    with pytest.raises(ConfigError, match="would wait for itself"):
        recipe.write_text(
            recipe.read_text()
            .replace("rollouts://pusht_human", "rollouts://second")
            .replace(f"'{PLAYER[1]}'", "")
        )
        plan(*third)


@pytest.mark.slow
def test_a_suite_is_recorded_as_played_and_trains_a_world_model(project):
    player = [f"dataset.source={project.data}", *MICRO, "train.steps=0", "model.given_as=tokens"]
    player += ["model.tasks={forecast:0.5,world_model:0.5,policy:0.5}", "sampling.tasks=[policy]"]
    player += [f"rollouts.environment={CORNERS}", "rollouts.episodes=2", "rollouts.flip=vertical"]
    player += ["rollouts.delay=1", "rollouts.execute=2", "rollouts.limits=true"]
    player += ["rollouts.margins.range_margin=0"]
    words = ["dataset.source=rollouts://demo", f"dataset.overrides={json.dumps(player)}"]
    words += ["window.frames=5", "train.steps=0", "filter.drop=[]"]
    project.build("filter", *words)

    folder = (project.latest / "rollouts-dataset").resolve()
    played = pd.read_parquet(folder / "episodes.parquet").set_index(["seed", "task"])
    recorded = robomill.open_dataset(folder / "dataset")
    assert played.limited_steps.any()
    assert (len(recorded), recorded.fps, recorded.findings) == (6, 10, [])
    for number, episode in recorded.items():
        task, seed, simulator = TASKS[number % 3], 1_000_000 + number // 3, Corners()
        own, actions = played.loc[seed, task.name], episode.column("action")
        assert episode.attributes.pop("policy").startswith("train/") and episode.task == task.text
        assert episode.attributes == {
            "robomill_trial": True,
            "success": own.success,
            "environment": CORNERS,
            "seed": seed,
            "task_name": task.name,
        }
        assert np.array_equal(actions, np.float32(list(own.actions)))
        simulator.select_task(task.name)
        simulator.reset(seed)
        for row, action in enumerate(own.actions):
            cameras, state = simulator.observe()
            assert np.array_equal(episode.frames(datasets.CAMERA, [row])[0], cameras["front"][::-1])
            assert np.allclose(episode.column("observation.state")[row], state)
            simulator.step(action)
    assert len(pd.read_parquet(project.latest / "filter/episodes.parquet")) == 6

    # What a source's `where` leaves out is no loss, though it is more than half.
    kept = project.build("filter", *words, "dataset.where.task_name=near").out / "episodes.parquet"
    assert list(pd.read_parquet(kept).query("kept").episode) == [0, 3]

    project.build("filter", *words)
    results = project.plan(*words).results
    garbage = GarbageFinder(results, [], trashed_weights=False).garbage()
    assert [item.path for item in garbage if item.kind == "cache"] == [f"filter/{kept.parent.name}"]
    # By its folder, the recording is a source like any other, and its seeds are still known.
    copy = shutil.copytree(folder / "dataset", project.folder / "copy")
    with pytest.raises(ConfigError, match="would flatter it"):
        project.plan(*player, f"dataset.source={copy}", "rollouts.first_seed=1000001")
    with pytest.raises(ConfigError, match=rf"set {OWN}\.normalizer=main"):
        project.plan(f"{OWN}.source={copy}")
    with pytest.raises(ConfigError, match="it failed in all 4 usable trials"):
        project.build("filter", *words, "dataset.where.success=true")

    (data,) = (folder / "dataset/data").glob("*/*")
    content = data.read_bytes()
    data.write_bytes(content[:50] + bytes([content[50] ^ 1]) + content[51:])
    with pytest.raises(RobomillError, match="its content has changed"):
        project.build("frames", *words)
