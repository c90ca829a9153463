"""Simulates one episode of a Meta-World task. It renders nothing, and so needs no EGL."""

import sys
import warnings
from copy import copy
from functools import lru_cache

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP

from robomill.envs.base import Outcome, Values


@lru_cache(maxsize=8)  # of 20 MiB each; a worker has that many simulators by default
def _compiled_model(path: str) -> mujoco.MjModel:
    return mujoco.MjModel.from_xml_path(path)


class _CopiesItsModel:
    """Makes a Gymnasium environment copy its model, which is ten times as fast as compiling it."""

    fullpath: str

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = copy(_compiled_model(self.fullpath))
        return model, mujoco.MjData(model)


_ENVIRONMENTS = {
    name: type(own.__name__, (_CopiesItsModel, own), {})
    for name, own in ALL_V3_ENVIRONMENTS.items()
}


class Simulation:
    """One episode, which depends on its task and seed alone.

    It builds the task anew, since an episode changes both the model and Meta-World's attributes.
    """

    def __init__(self, task: str, seed: int) -> None:
        self.task = task
        self._expert = ENV_POLICY_MAP[f"{task}-v3"]()  # type: ignore[abstract]
        self._env = env = _ENVIRONMENTS[f"{task}-v3"]()
        self.model, self.data = env.model, env.data
        # In place of `set_task`, which fixes one layout, draw the layout from the seed.
        env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
        env._partially_observable = False  # the expert reads the goal
        del env.sawyer_observation_space  # it is cached, and would clip the goal to zero
        env.max_path_length = sys.maxsize  # the caller counts the steps
        env.seed(seed)
        env.reset()
        # A reset moves the goal markers and some objects only in the model. Without this, the
        # first image would show them at their earlier places.
        mujoco.mj_kinematics(self.model, self.data)
        self._observation = env._get_obs()

    @property
    def state(self) -> Values:
        """The hand's position in meters, and the gripper's opening from 0 to 1."""
        return self._observation[:4].copy()

    def step(self, action: Values) -> Outcome:
        """Applies one action, clipped to ±1. Only a success or a time limit ends an episode."""
        action = np.clip(action, -1, 1).astype(np.float32)
        self._observation, reward, _, _, info = self._env.step(action)
        return Outcome(float(reward), bool(info["success"]), False, {})

    def expert_action(self) -> Values:
        """Returns the action of Meta-World's scripted expert, clipped to ±1."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Constant\(s\) may be too high")
            # Some experts add offsets to the observation in place.
            return np.clip(self._expert.get_action(self._observation.copy()), -1, 1)
