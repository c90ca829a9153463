"""Tells a policy about the robot or simulator of the LeRobot command that loads it.

LeRobot gives a policy bare tensors. Where the names of the joints differ from the policy's, it
keeps the robot's order and says nothing. It has no hook that passes the names or the frame rate,
so they are read from the variables of the function that sets the command up.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from lerobot.configs import FeatureType
from lerobot.envs import env_to_policy_features
from lerobot.utils.constants import ACTION, OBS_STATE

from robomill.inference.lerobot_wiring import RobotDescription

Variables = Mapping[str, Any]


def attach_to_command() -> None:
    """Attaches the policy of lerobot-rollout or lerobot-eval, if one of them is the caller."""
    describers = {"build_rollout_context": _of_rollout, "eval_main": _of_eval}
    for call in inspect.stack(context=0):
        if describe := describers.get(call.function):
            variables = call.frame.f_locals
            variables["policy"].attach(describe(variables))
            return


def _of_rollout(variables: Variables) -> RobotDescription:
    features, config = variables["dataset_features"], variables["cfg"]
    cameras = [key for key, own in features.items() if own["dtype"] in ("image", "video")]
    return RobotDescription(
        cameras=[config.rename_map.get(key, key) for key in cameras],
        state=list(features.get(OBS_STATE, {}).get("names", [])),
        actions=list(variables["ordered_action_keys"]),
        fps=config.fps,
        is_simulated=config.robot.type == "sim",
    )


def _of_eval(variables: Variables) -> RobotDescription:
    config, descriptor = variables["cfg"], variables["descriptor"]
    features = env_to_policy_features(config.env)
    specs = [*descriptor.features, descriptor.action_feature] if descriptor else []
    names = {spec.name: list(spec.names) for spec in specs}

    def channels(key: str) -> list[str]:
        return names.get(key) or [""] * (features[key].shape[0] if key in features else 0)

    cameras = [key for key, own in features.items() if own.type is FeatureType.VISUAL]
    return RobotDescription(
        cameras=[config.rename_map.get(key, key) for key in cameras],
        state=channels(OBS_STATE),
        actions=channels(ACTION),
        fps=descriptor.fps if descriptor else config.env.fps,
        is_simulated=True,
        first_seed=config.seed,
    )
