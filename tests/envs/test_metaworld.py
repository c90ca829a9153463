"""Meta-World's adapter, its images, and the recordings of its experts."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
from support.metaworld import require_metaworld

import robomill
from robomill.envs.metaworld import ACTION, CAMERA, STATE, Framing
from robomill.envs.metaworld.adapter import MetaWorldEnvironment
from robomill.envs.metaworld.record import find_success, record_metaworld
from robomill.envs.metaworld.tasks import TASKS, Demonstration
from robomill.utils.errors import ConfigError

ACTIONS = np.random.default_rng(0).uniform(-1, 1, (8, 4))


@pytest.fixture(scope="module", autouse=True)
def simulator_is_installed():
    require_metaworld()


@pytest.fixture
def environment():
    with closing(MetaWorldEnvironment()) as environment:
        yield environment


def start(environment, task, seed):
    environment.select_task(task)
    environment.reset(seed)
    return environment.observe().cameras[CAMERA]


def play(environment, task, seed):
    first = start(environment, task, seed)
    outcomes = [environment.step(action) for action in ACTIONS]
    last = environment.observe()
    return first, outcomes, last.cameras[CAMERA], last.state


def test_the_tasks_are_meta_world_s_in_the_usual_groups(environment):
    from metaworld.env_dict import MT50_V3

    tasks = environment.tasks
    assert sorted(f"{task.name}-v3" for task in tasks) == sorted(MT50_V3)
    groups = Counter(task.group for task in tasks)
    assert groups == {"easy": 28, "medium": 11, "hard": 6, "very_hard": 5}
    assert len({task.text for task in tasks}) == 50


def test_an_episode_depends_on_its_task_and_seed_alone(environment):
    alone = play(environment, "soccer", 3)
    with closing(MetaWorldEnvironment(image_size=64, crop=1)) as neighbor:
        play(environment, "soccer", 4)
        np.testing.assert_equal(play(environment, "soccer", 3), alone)
        play(environment, "door-open", 3)
        play(neighbor, "hammer", 0)
        environment.picture()
    np.testing.assert_equal(play(environment, "soccer", 3), alone)
    assert not np.array_equal(start(environment, "soccer", 4), alone[0])


def test_a_task_is_compiled_once_for_its_episodes(environment):
    start(environment, "soccer", 0)
    with patch("mujoco.MjModel.from_xml_path") as compile_model:
        start(environment, "soccer", 1)
    assert not compile_model.called


def test_the_state_is_the_hand_s_position_and_the_gripper(environment):
    start(environment, "reach", 0)
    before = environment.observe().state
    assert before == pytest.approx([0, 0.6, 0.2, 1], abs=0.01)
    for _ in range(20):
        environment.step(np.array([0.5, 0, 0, 1]))
    after = environment.observe().state
    assert after[0] > before[0] + 0.05 and after[3] < 0.5


def test_the_caller_decides_how_long_an_episode_is(environment):
    start(environment, "reach", 0)
    assert not any(environment.step(np.zeros(4)).ended for _ in range(environment.max_steps + 1))


def test_the_image_is_upright_and_a_crop_of_meta_world_s_own(environment):
    import mujoco

    ours, simulation = start(environment, "drawer-open", 0), environment._simulation
    scene, pixels = mujoco.MjvScene(simulation.model, 1000), np.empty((192, 192, 3), np.uint8)
    view = mujoco.MjvCamera()  # Meta-World has a camera that is corner2 at the usual place
    view.type, view.fixedcamid = 2, simulation.model.camera("corner4").id
    mujoco.mjv_updateScene(
        simulation.model, simulation.data, mujoco.MjvOption(), None, view, 7, scene
    )
    scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
    scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
    viewport, buffers = mujoco.MjrRect(0, 0, 192, 192), environment._camera._buffers
    mujoco.mjr_render(viewport, scene, buffers)
    mujoco.mjr_readPixels(pixels, None, viewport, buffers)
    usual = np.rot90(np.flipud(pixels), 2)  # as Gymnasium gives it, and then turned
    assert np.abs(usual[32:-32, 32:-32].astype(int) - ours).mean() < 0.5
    red, green, _ = ours.astype(int).transpose(2, 0, 1)
    assert np.nonzero(red > 2 * green + 20)[0].mean() < 48  # the arm comes from above


@pytest.mark.parametrize("task", ["reach", "push", "soccer"])
def test_the_first_image_shows_the_marker_at_the_goal(environment, task):
    image, simulation = start(environment, task, 1), environment._simulation
    camera, model = simulation.data.camera("corner2"), simulation.model
    x, y, z = (simulation._env._target_pos - camera.xpos) @ camera.xmat.reshape(3, 3)
    focal_length = 64 / (2 / 3 * np.tan(np.radians(30)))
    expected = 63.5 + focal_length * np.array([y, -x]) / -z
    model.site("goal").rgba[3] = 0
    marker = np.argwhere((environment.observe().cameras[CAMERA] != image).any(-1))
    assert len(marker) >= 4 and marker.mean(0) == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 96.5}, "rollouts.options.image_size=96.5: give 16 to 2048"),
        ({"crop": 0}, "rollouts.options.crop=0: give a share"),
        ({"crop": "all"}, "rollouts.options.crop='all': give a share"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        MetaWorldEnvironment(**options)


NO_LIBRARIES = """
import ctypes
load = ctypes.CDLL.__init__
def without_gl(self, name, *arguments, **options):
    if "GL" in str(name):
        raise OSError(f"{name}: cannot open shared object file")
    load(self, name, *arguments, **options)
ctypes.CDLL.__init__ = without_gl
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "variables", "advice"),
    [
        (NO_LIBRARIES, {}, "apt-get install libegl1"),
        (NO_LIBRARIES, {"MUJOCO_GL": "egl"}, "apt-get install libegl1"),
        ("", {"__EGL_VENDOR_LIBRARY_FILENAMES": "no_driver.json"}, "apt-get install libegl1"),
        ("import sys; sys.modules['metaworld'] = None", {}, "robomill[metaworld]"),
    ],
    ids=["no library", "no library, though asked for", "no driver", "no extra"],
)
def test_what_is_missing_is_named(prelude, variables, advice):
    program = f"""{prelude}
from robomill.envs.metaworld.adapter import MetaWorldEnvironment
from robomill.utils.errors import RobomillError
try:
    MetaWorldEnvironment()
except RobomillError as error:
    print(error)
"""
    usual = {k: v for k, v in os.environ.items() if k not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=usual | variables, capture_output=True, text=True)
    assert advice in done.stdout and done.returncode == 0


@pytest.mark.slow
def test_a_recording_holds_what_rollouts_see(tmp_path):
    demonstrations = [Demonstration(64, "handle-press", 0), Demonstration(70, "coffee-button", 1)]
    record_metaworld(tmp_path, demonstrations, Framing(image_size=32))
    dataset = robomill.open_dataset(tmp_path)
    assert list(dataset) == [64, 70] and dataset.fps == 80 and not dataset.findings
    with closing(MetaWorldEnvironment(image_size=32)) as environment:
        for episode_id, task, number in demonstrations:
            episode, (seed, _) = dataset[episode_id], find_success(task, number)
            assert episode.task == TASKS[task].text and episode.attributes["success"]
            actions = episode.column(ACTION)
            assert seed >= 2**63 and np.abs(actions).max() == 1
            start(environment, task, seed)
            assert not any(environment.step(action).success for action in actions[:-1])
            view = environment.observe()
            assert np.array_equal(
                episode.frames(CAMERA, [len(actions) - 1])[0], *view.cameras.values()
            )
            assert np.array_equal(episode.column(STATE)[-1], view.state.astype(np.float32))
            assert environment.step(actions[-1]).success


@pytest.mark.slow
def test_every_expert_succeeds_and_every_task_s_start_varies():
    from robomill.envs.metaworld.simulator import Simulation

    for task in TASKS:
        seed, actions = find_success(task, 0)
        assert len(actions) > 10, task
        starts = (Simulation(task, own).data for own in (seed, 0))
        one, other = (np.vstack([data.xpos, data.site_xpos]) for data in starts)
        assert not np.allclose(one, other), task
