"""A model gets the rows that it names, in training and wherever it is asked for actions."""

import shutil
from contextlib import chdir
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from support import datasets
from support.datasets import CAMERA
from support.loops import REACH
from support.probe import ASKED, ProbeProject
from support.project import MICRO
from support.robots import RefusalError, Robot, listening

import robomill
from robomill.data.transforms.sample import TRAINING_ONLY
from robomill.inference.export import open_export
from robomill.inference.served_policy import ServedPolicy
from robomill.utils.errors import ConfigError, RobomillError

STATE = "observation.state"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    project = ProbeProject.start(tmp_path_factory.mktemp("probe"))
    with chdir(project.folder):
        project.build("export")
    project.export = (project.latest / "export").resolve()
    return project


@pytest.fixture
def probe(exported, monkeypatch):
    monkeypatch.chdir(exported.folder)
    ASKED.clear()
    return exported


def in_units(values, stats):
    return (values.numpy() + 1) / 2 * np.subtract(stats.max, stats.min) + stats.min


def step_of(episode, row):
    return {CAMERA: datasets.picture(episode, row), STATE: datasets.states(episode, row + 1)[row]}


def counts():
    return [batch["memory"][:, 0].tolist() for batch in ASKED]


def test_the_loader_gives_the_named_rows_and_repeats_an_episodes_ends(probe):
    dataset = robomill.training_dataset(*probe.overrides())
    actions, states = dataset.blueprint.action_stats, dataset.blueprint.state_stats
    windows = list(map(dataset.window, range(len(dataset))))
    assert windows == [(e, row) for e in dict(windows) for row in range(datasets.LENGTHS[e])]
    for (episode, row), sample in zip(windows, dataset, strict=True):
        length = datasets.LENGTHS[episode]
        rows = {at: min(max(row + at, 0), length - 1) for at in range(-3, 4)}
        shown = datasets.numbers_in(sample["video"][0].numpy())
        assert shown == [(episode, rows[at]) for at in (-3, -1, 0)]
        for key, offsets, stats, scale in [
            ("past_actions", [-1], actions, 1),
            ("actions", [0, 1, 2, 3], actions, 1),
            ("past_states", [-2], states, 2),
            ("state", [0], states, 2),
            ("future_states", [1], states, 2),
        ]:
            found = scale * in_units(sample[key], stats).reshape(len(offsets), -1)[:, :2]
            np.testing.assert_allclose(found, [[episode, rows[at]] for at in offsets], atol=1e-4)
        assert sample["length"] == min(4, length - row)


def test_an_export_builds_the_batch_of_training_from_single_steps(probe):
    dataset, model = robomill.training_dataset(*probe.overrides()), robomill.load(probe.export)
    for number, sample in enumerate(dataset):
        episode, row = dataset.window(number)
        if row == 0:
            model.reset()
        model.predict(model.observe(step_of(episode, row)))
        served = {key: values[0] for key, values in ASKED[-1].items()}
        assert served.pop("memory") == row
        pixels = sample.pop("video").permute(0, 4, 1, 2, 3) / 127.5 - 1
        torch.testing.assert_close(served.pop("latents"), pixels)
        assert served.keys() == sample.keys() - set(TRAINING_ONLY)
        assert not served.pop("actions").any()
        assert all(torch.equal(served[key], sample[key]) for key in served.keys() - {"seed"})


def test_a_driver_may_reuse_its_buffers(probe):
    model, step = robomill.load(probe.export), step_of(1, 0)
    model.observe(step)
    for key, values in step_of(1, 1).items():
        step[key][:] = values
    stacked = model.observe(step)
    assert datasets.numbers_in(stacked[CAMERA]) == [(1, 0), (1, 0), (1, 1)]
    assert stacked[STATE][:, 1].tolist() == [0, 0.5]


@pytest.mark.parametrize(("key", "offsets"), [(CAMERA, "-3, -1, 0"), (STATE, "-2, 0")])
def test_a_step_without_its_history_is_refused(probe, key, offsets):
    model = robomill.load(probe.export)
    with pytest.raises(RobomillError, match=rf"{key} is .* reads the steps \[{offsets}\]"):
        model.predict(model.observe(step_of(1, 5)) | {key: step_of(1, 5)[key]})


def test_a_batch_of_observations_leaves_the_episode_alone(probe):
    model = robomill.load(probe.export)
    seen = model.observe(step_of(1, 5))
    model.predict(seen)
    model.predict_many([seen, seen], [0, 1])
    model.predict(seen)
    assert counts() == [[0], [0, 0], [1]]


def test_the_control_loop_keeps_the_history_and_starts_each_episode_anew(probe):
    model = robomill.load(probe.export)
    model.predict([model.observe(step_of(1, row)) for row in range(3)][-1])
    expected = ASKED[-1]
    for _ in range(2):
        sent = []
        observe = partial(lambda done: step_of(1, len(done)), sent)
        robomill.control(model, observe, sent.append, tuple, steps=3, rate=200, timeout=30)
        assert counts()[-2:] == [[0], [1]]  # asked at the steps 0 and 2
        assert all(torch.equal(ASKED[-1][key], expected[key]) for key in ("latents", "past_states"))


def test_each_client_of_the_server_has_its_own_episode(probe):
    model = robomill.load(probe.export)
    request = [model.observe(step_of(1, row)) for row in range(5)][-1]
    expected = [model.predict(request)["action"] for _ in range(2)]
    policy = ServedPolicy(open_export(probe.export))
    with listening(policy) as port, Robot(port) as one, Robot(port) as other:
        turns = [(one, {}), (other, {}), (one, {}), (one, {"reset": True}), (other, {})]
        replies = [robot.infer(request | extra)["actions"] for robot, extra in turns]
        with pytest.raises(RefusalError, match=r"reads the steps \[-3, -1, 0\]"):
            one.infer(step_of(1, 4))
    np.testing.assert_equal(replies, [expected[count] for count in (0, 0, 1, 0, 1)])
    assert (expected[0] != expected[1]).any()
    assert all(torch.equal(ASKED[-1][key], ASKED[0][key]) for key in ("latents", "past_states"))
    offsets = {key: entry["offsets"] for key, entry in one.metadata["inputs"].items()}
    assert offsets == {CAMERA: [-3, -1, 0], STATE: [-2, 0]} and one.metadata["needs_reset"]


@pytest.mark.parametrize("execute", [1, 4])
def test_a_rollout_shows_the_steps_that_the_simulator_took(probe, execute):
    keys = [f"rollouts.environment={REACH}", "rollouts.episodes=2", "rollouts.videos=0"]
    keys += ["rollouts.cpus=1", f"rollouts.execute={execute}"]
    probe.build("rollouts", *keys)
    stats = robomill.training_dataset(*probe.overrides()).blueprint.state_stats
    episodes = pd.read_parquet(probe.latest / "rollouts/episodes.parquet")
    samples = [
        {key: values[row] for key, values in batch.items()}
        for batch in ASKED
        for row in range(len(batch["seed"]))
    ]
    for seed, actions in zip(episodes.seed, episodes.actions, strict=True):
        start = np.random.default_rng(seed).uniform(1, 9, 2)
        moves = np.clip(np.stack(actions)[:, :2], -1, 1)
        path = np.cumsum([start, *moves], axis=0)
        for count, step in enumerate(range(0, len(moves), execute)):
            sample = next(
                own
                for own in samples
                if np.allclose(in_units(own["state"], stats), path[step], atol=1e-4)
            )
            assert sample["memory"] == count
            past = in_units(sample["past_states"][0], stats)
            np.testing.assert_allclose(past, path[max(step - 2, 0)], atol=1e-4)
            dots = [np.unravel_index(f.argmax(), f.shape) for f in sample["latents"][0, 0].numpy()]
            cells = [path[max(step + at, 0)].astype(int) + 0.5 for at in (-3, -1, 0)]
            np.testing.assert_allclose(np.array(dots) * 21 / 64, cells, atol=0.5)


@pytest.mark.slow
def test_a_dream_shows_the_frames_that_the_world_made(probe):
    world = [f"dataset.source={probe.data}", *MICRO, "model.text=false", "train.steps=0"]
    world = {word.partition("=")[0]: f"'{word}'" for word in world}.values()
    keys = ["dream.world=demo", f"dream.world.overrides=[{','.join(world)}]", "dream.episodes=1"]
    keys += ["dream.judge=support.judges.Brightness", "dream.max_steps=5", "dream.execute=1"]
    probe.build("dream", *keys)
    steps = [batch for batch in ASKED if len(batch["seed"]) == 1][-5:]
    assert [batch["memory"].item() for batch in steps] == [0, 1, 2, 3, 4]
    frames = torch.stack([batch["latents"][0, 0, :, -1] for batch in steps], dim=1)
    assert not torch.equal(frames[:, 0], frames[:, 1])
    for step, batch in enumerate(steps):
        rows = [max(step + at, 0) for at in (-3, -1, 0)]
        assert torch.equal(batch["latents"][0, 0], frames[:, rows])
        assert torch.equal(batch["past_states"][0, 0], steps[max(step - 2, 0)]["state"][0])


@pytest.mark.slow
def test_a_policy_without_a_camera_stores_no_frames_and_is_served(probe):
    assert "frames" not in {spec.step for spec in probe.plan("model.views=0").specs.values()}
    probe.build("export", "model.views=0")
    probe.build("report", "model.views=0")
    model = robomill.load(probe.latest / "export")
    assert model.predict(model.observe({STATE: [0.5, 1]}))["action"].shape == (4, 3)
    assert "latents" not in ASKED[-1]


@pytest.mark.slow
def test_future_frames_are_blank_in_their_places(probe):
    probe.build("export", "model.frames=[-1,0,2]")
    model = robomill.load(probe.latest / "export")
    assert list(model.predict(model.observe(step_of(1, 3)))) == ["action"]
    assert (ASKED[-1]["latents"][0, 0] == -1).all((0, 2, 3)).tolist() == [False, False, True]


def test_the_statistics_of_relative_actions_cover_past_ones(probe):
    keys = ["actions.mode=relative", "actions.anchors=[0,1,null]"]
    probe.build("preflight", *keys)
    samples = list(robomill.training_dataset(*probe.overrides(*keys)))
    moves = torch.cat([own[key][:, 1] for own in samples for key in ("past_actions", "actions")])
    assert (moves.min().item(), moves.max().item()) == pytest.approx((-1, 1))


def test_a_run_starts_only_from_one_with_the_same_history(probe):
    probe.plan(f"init={probe.export}", "model.state=[-2,0,5]")
    with pytest.raises(ConfigError, match="the steps up to 0 must be the same"):
        probe.plan(f"init={probe.export}", "model.frames=[-9,-5,0]")


@pytest.mark.slow
def test_masks_say_which_source_cameras_and_channels_are_real(probe, tmp_path):
    wrist = "observation.images.wrist"
    both = datasets.write_v2(tmp_path / "both")
    datasets.add_camera(both, wrist)
    one = datasets.write_v2(tmp_path / "one", (9, 10, 11))
    datasets.add_camera(one, wrist)
    shutil.rmtree(datasets.video_file(one, 0).parent)
    features = datasets.features_of(one)
    del features[CAMERA]
    datasets.edit_info(one, features=features | {"action": {"dtype": "float32", "shape": [2]}})
    for episode in range(3):
        datasets.edit_table(
            datasets.data_file(one, episode), action=lambda rows: [row[:2] for row in rows]
        )
    keys = [f"dataset.source={both}", f"dataset.others.lab.source={one}", "model.views=2"]
    keys += [f"dataset.cameras=[{CAMERA},{wrist}]"]
    probe.build("export", *keys)
    dataset = robomill.training_dataset(*probe.overrides(*keys))
    first, last = dataset[0], dataset[-1]
    masks = ("source", "camera_mask", "action_mask", "state_mask")
    assert [first[key].tolist() for key in masks] == [0, [True] * 2, [True] * 3, [True] * 2]
    assert [last[key].tolist() for key in masks] == [1, [False, True], [1, 1, 0], [True] * 2]
    assert last["video"][1].any() and not last["video"][0].any() and first["video"][0].any()
    invert = "train.augment.custom=[support.probe.Invert]"
    batch = robomill.training_dataset(
        *probe.overrides(*keys, invert, "train.batch_size=32")
    ).batch()
    assert torch.equal(batch["video"].flatten(2).any(2).bool(), batch["camera_mask"])
    assert not batch["camera_mask"].all()
    model, step = robomill.load(probe.latest / "export", dataset="lab"), step_of(1, 3)
    step[wrist] = step.pop(CAMERA)
    assert model.predict(model.observe(step))["action"].shape == (4, 2)
    assert all(torch.equal(ASKED[-1][key][0], last[key]) for key in masks)
    assert (ASKED[-1]["latents"][0, 0] == -1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.frames=[-2,-1]", "frames must be whole numbers that rise and include 0"),
        ("model.state=[0,-1]", "state must be whole numbers that rise"),
        ("model.actions=[0,2,4,6]", "must have no gaps"),
        ("window.chunk=8", "a chunk of 4 actions, not of window.chunk=8"),
        ("horizon.frames=4", "needs a video model"),
        ("export.diffusers=true", "is for Cosmos and Wan"),
    ],
)
def test_planning_refuses_what_cannot_work(probe, change, message):
    with pytest.raises(ConfigError, match=message):
        probe.plan(change)
