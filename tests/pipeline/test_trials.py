"""Rollouts as a source: what is planned, which seeds are scored, and what is recorded."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import datasets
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
        (f"{OWN}.flip=both", "recorded as their policy saw them"),
        (f"{OWN}.where.succes=true", "no attribute succes.*success"),
        (f"{OWN}.overrides={PLAYER[1]} rollouts.environment=null", "Set rollouts.environment"),
    ],
)
def test_a_wrong_use_is_refused_while_planning(plan, word, message):
    with pytest.raises(ConfigError, match=message):
        plan(word)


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
    words = ["dataset.source=rollouts://demo", f"dataset.overrides={json.dumps(player)}"]
    words += ["window.frames=5", "train.steps=0", "filter.drop=[]"]
    project.build("filter", *words)

    folder = (project.latest / "rollouts-dataset").resolve()
    played = pd.read_parquet(folder / "episodes.parquet").set_index(["seed", "task"])
    recorded = robomill.open_dataset(folder / "dataset")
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
    with pytest.raises(ConfigError, match=r"dataset\.where matches none of the 4"):
        project.build("filter", *words, "dataset.where.success=true")

    (data,) = (folder / "dataset/data").glob("*/*")
    content = data.read_bytes()
    data.write_bytes(content[:50] + bytes([content[50] ^ 1]) + content[51:])
    with pytest.raises(RobomillError, match="its content has changed"):
        project.build("frames", *words)
