"""What lerobot_policy_robomill does without LeRobot. A script in tests/peers runs it in LeRobot."""

from contextlib import chdir
from functools import partial

import numpy as np
import pytest
import torch
from support import datasets
from support.probe import ASKED, ProbeProject
from support.worlds import ACTION, STATE, pictures, random_world

import robomill
from robomill.config.export import RecordedColumn, Recordings
from robomill.inference.export import LoadedModel
from robomill.inference.lerobot_episodes import Episodes
from robomill.inference.lerobot_wiring import RobotDescription, RobotStep, Wiring, WiringOptions
from robomill.inference.local_policy import LocalPolicy
from robomill.utils.errors import RobomillError

FRONT, WRIST = pictures(2)
CAMERAS = ["observation.images.camera 0", "observation.images.camera 1"]
NAMES = ["pan.pos", "lift.pos"]
ARM = RobotDescription(CAMERAS[::-1], ["lift.pos", "base.vel", "pan.pos"], NAMES[::-1], fps=10)
STEP = RobotStep(dict(zip(CAMERAS, [FRONT, WRIST], strict=True)), np.array([-0.5, 99, 0.25]))
OBSERVATION = {"camera 0": FRONT, "camera 1": WRIST, STATE: [0.25, -0.5]}


class Watched(LocalPolicy):
    def infer(self, request):
        self.request, self.reply = request, super().infer(request)
        return self.reply


@pytest.fixture(scope="module")
def model():
    return LoadedModel(random_world(views=2, relative=True, tasks={"forecast": 0, "policy": 1}))


@pytest.fixture
def policy(model):
    return Watched(model)


def named(metadata):
    """Returns the metadata of a policy whose dataset had names and a frame rate."""
    state = metadata["state"] | {"names": NAMES}
    return metadata | {"state": state, "action_names": NAMES, "fps": 10}


def episodes_on(policy, robot=ARM, execute=None):
    episodes = Episodes(lambda: policy, execute)
    episodes.attach(Wiring(named(policy.metadata), robot, WiringOptions()))
    return episodes


def test_cameras_and_joints_are_matched_by_name(model, policy):
    episodes = episodes_on(policy, execute=3)
    episodes.observe([STEP])
    found = episodes.next_steps(np.array([[0.1, 0.2]], np.float32))
    expected = model.predict(OBSERVATION, seed=policy.reply["seed"])[ACTION]
    np.testing.assert_equal(policy.reply["limited"]["asked"], expected)
    np.testing.assert_allclose(found[0], policy.reply["actions"][:3, ::-1], rtol=1e-6)
    assert policy.request["previous_action"].tolist() == pytest.approx([0.2, 0.1])


@pytest.mark.parametrize(
    ("robot", "options", "fix"),
    [
        (
            {"cameras": ["observation.images.top", CAMERAS[0]]},
            {},
            '--rename_map={"observation.images.top": "observation.images.camera 1"}',
        ),
        ({"state": ["lift.pos", "yaw.pos"]}, {}, "--policy.state_names"),
        ({"state": ["x", "y"], "is_simulated": True}, {}, "--policy.state_names"),
        ({}, {"state_names": ["pan.pos"]}, "first 2 recorded channels"),
        ({}, {"action_names": ["pan.pos", "pan.pos"]}, "--policy.action_names"),
        ({"actions": [*NAMES, "base.vel"]}, {}, "takes 3 actions, and the policy gives 2"),
        ({"fps": 30}, {}, "--fps=10, or if it is meant so, add --policy.fps=30"),
        ({}, {"fps": 30}, "--policy.fps is 30"),
    ],
)
def test_a_robot_that_differs_is_refused_with_the_option(policy, robot, options, fix):
    with pytest.raises(RobomillError) as refusal:
        Wiring(named(policy.metadata), ARM._replace(**robot), WiringOptions(**options))
    _, fault = str(refusal.value).splitlines()
    assert fix in fault


def test_without_recorded_names_only_a_simulator_goes_by_the_order(policy):
    robot = ARM._replace(state=["b", "a"], actions=["b", "a"])
    step, action = STEP._replace(state=np.array([1.0, 2.0])), np.array([3, 4])
    with pytest.raises(RobomillError, match="has no channel names"):
        Wiring(policy.metadata, robot, WiringOptions())
    told = Wiring(policy.metadata, robot, WiringOptions(["a", "b"], ["a", "b"]))
    assert (told.request(step)[STATE].tolist(), told.for_robot(action).tolist()) == ([2, 1], [4, 3])
    same = Wiring(policy.metadata, robot._replace(is_simulated=True), WiringOptions())
    assert (same.request(step)[STATE].tolist(), same.for_robot(action).tolist()) == ([1, 2], [3, 4])


def test_a_blocked_arm_is_not_pushed_harder_in_the_middle_of_a_chunk(policy):
    episodes = episodes_on(policy)
    episodes.observe([STEP])  # its joints may lead the state by 1.5
    found = episodes.limited(np.array([[-0.4, 2.5]]), np.array([[-0.5, 1.0]]))
    np.testing.assert_allclose(found, [[-0.4, 1.75]], atol=1e-4)


def test_a_chunk_continues_all_that_is_left_of_the_last(policy):
    episodes = episodes_on(policy)
    episodes.observe([STEP])
    (first,) = episodes.next_chunks(None, 0)
    for given in (first[1:3], first[[1, 2, 3, 3, 3]]):  # LeRobot cuts them, or repeats the last
        episodes._last_chunk = first
        (second,) = episodes.next_chunks(given, 2)
        np.testing.assert_equal(policy.request["under_way"], first[1:, ::-1])
        np.testing.assert_equal(policy.request["previous_action"], first[0, ::-1])
        np.testing.assert_allclose(second[:2], first[1:3], atol=1e-5)


def test_the_state_has_the_names_of_the_export_which_may_be_newer_than_training():
    world = random_world(relative=True, tasks={"forecast": 0, "policy": 1})
    world.processor.samples.names["state"] = ["motor_0", "motor_1"]
    state = RecordedColumn(min=[-1, -1], max=[1, 1], example=[0, 0], checked=[0, 1], names=NAMES)
    world.checks.recordings = Recordings(state=state)
    facts = LocalPolicy(LoadedModel(world)).metadata["state"]
    assert facts == {"width": 2, "names": NAMES, "read": [0, 1]}


def test_too_many_steps_and_an_unknown_robot_are_refused(policy):
    with pytest.raises(RobomillError, match="n_action_steps=5 must be from 1 to 4"):
        Episodes(lambda: policy, 5)
    with pytest.raises(RobomillError, match="does not know the robot's cameras"):
        Episodes(lambda: policy).observe([STEP])


@pytest.mark.slow
def test_each_episode_of_a_batch_has_its_own_history_and_memory(tmp_path):
    project = ProbeProject.start(tmp_path)
    with chdir(project.folder):
        model = robomill.load(project.build("export").out)
    episodes = Episodes(partial(LocalPolicy, model))
    facts = episodes.metadata
    robot = RobotDescription(
        [datasets.CAMERA],
        [""] * facts["state"]["width"],
        [""] * facts["action_dim"],
        facts["fps"],
        is_simulated=True,
    )
    episodes.attach(Wiring(facts, robot, WiringOptions()))

    def step(episode, row):
        state = datasets.states(episode, row + 1)[row]
        return RobotStep({datasets.CAMERA: datasets.picture(episode, row)}, state)

    for _ in range(2):
        ASKED.clear()
        episodes.reset()
        for row in range(5):
            episodes.observe([step(0, row), step(1, row)])
            if row % 4 == 0:
                episodes.next_steps(None)
        assert [batch["memory"][0, 0].item() for batch in ASKED] == [0, 0, 1, 1]
    found = ASKED[-1]
    for row in range(5):
        images, state, _ = step(1, row)
        observation = model.observe({**images, "observation.state": state})
    model.predict(observation)
    assert all(torch.equal(found[key], ASKED[-1][key]) for key in ("latents", "past_states"))
