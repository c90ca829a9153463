"""Matches a LeRobot robot's cameras and channels to a policy's, by name, or refuses the robot.

It imports neither LeRobot nor torch. The package lerobot_policy_robomill joins it to LeRobot.
"""

import json
import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.inference.protocol import FLIP, RATE
from robomill.utils.errors import RobomillError, format_list

log = logging.getLogger(__name__)

NAMELESS_CAMERAS = ("observation.image", "observation.images.image")
"""What lerobot-eval and lerobot-rollout call a simulator's only camera."""
RATE_TOLERANCE = 0.02
Metadata = Mapping[str, Any]


class RobotDescription(NamedTuple):
    """Describes a robot or simulator as LeRobot shows it to a policy."""

    cameras: list[str]
    """The keys of its images, after `--rename_map`."""
    state: list[str]
    actions: list[str]
    """The names of the channels of both, in LeRobot's order. They are empty if it gives none."""
    fps: float
    is_simulated: bool = False
    first_seed: int | None = None
    """The seed of the first episode, if each later one has the next."""


class RobotStep(NamedTuple):
    """One observation, in the robot's keys and order."""

    images: Mapping[str, NDArray[np.uint8]]
    state: NDArray[Any]
    task: str = ""


class WiringOptions(NamedTuple):
    """Holds the `--policy.*` options of these names."""

    state_names: list[str] | None = None
    action_names: list[str] | None = None
    fps: float | None = None
    flip: str | None = None


def lerobot_camera(camera: str) -> str:
    """Returns the key under which LeRobot gives a camera of this name."""
    return camera if camera.startswith("observation.image") else f"observation.images.{camera}"


class Wiring:
    """Converts a robot's observations to a policy's requests, and reorders the actions."""

    def __init__(self, metadata: Metadata, robot: RobotDescription, options: WiringOptions) -> None:
        """`metadata` is a server's first message. Raises one error with all that does not match."""
        self.robot, self._metadata, self._faults = robot, metadata, list[str]()
        inputs = metadata["inputs"]
        self._pictures = {k: own["keys"][0] for k, own in inputs.items() if own["dtype"] == "uint8"}
        self.cameras = self._match_cameras()
        """The robot's camera for each of the policy's."""
        state, width = metadata["state"], metadata["action_dim"]
        self.state_key = self._find_state_key()
        self._state = self._match("state", options.state_names, robot.state, state) if state else {}
        every = {"names": metadata["action_names"], "width": width, "read": range(width)}
        self._actions = list(
            self._match("action", options.action_names, robot.actions, every).values()
        )
        if len(robot.actions) != width:
            self._faults.append(
                f"The robot takes {len(robot.actions)} actions, and the policy gives {width}."
            )
        self._settings = self._checked_settings(options)
        if self._faults:
            finding = "The robot does not match the policy's training data."
            raise RobomillError("\n  ".join([finding, *self._faults]))

    @property
    def offsets(self) -> dict[str, Sequence[int]]:
        """The steps that the policy reads, for each key of a request that has earlier ones."""
        inputs = self._metadata["inputs"].values()
        return {own["keys"][0]: own["offsets"] for own in inputs if "offsets" in own}

    def request(self, step: RobotStep) -> dict[str, Any]:
        """Returns a request for one step. State channels that nothing reads are 0."""
        request: dict[str, Any] = {
            self._pictures[own]: step.images[theirs] for own, theirs in self.cameras.items()
        }
        if self.state_key:
            if step.state.shape != (len(self.robot.state),):
                raise RobomillError(
                    f"The state is {step.state.shape}, and the robot has named "
                    f"{len(self.robot.state)} channels."
                )
            state = np.zeros(self._metadata["state"]["width"], step.state.dtype)
            state[list(self._state)] = step.state[list(self._state.values())]
            request[self.state_key] = state
        if step.task and self._metadata["reads_prompt"]:
            request[self._metadata["prompt_key"]] = step.task
        return request | self._settings

    def for_robot(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Puts actions (..., channels) into the robot's order."""
        return actions[..., np.argsort(self._actions)]

    def for_policy(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Puts actions (..., channels) into the policy's order."""
        return actions[..., self._actions]

    def _match_cameras(self) -> dict[str, str]:
        offered, wanted = self.robot.cameras, {own: lerobot_camera(own) for own in self._pictures}
        is_only = len(offered) == len(wanted) == 1
        if is_only and self.robot.is_simulated and offered[0] in NAMELESS_CAMERAS:
            return dict.fromkeys(wanted, offered[0])
        if missing := [key for key in wanted.values() if key not in offered]:
            unused = [key for key in offered if key not in wanted.values()]
            is_plain = len(unused) == len(missing) == 1
            example = json.dumps({unused[0] if is_plain else "THE_ROBOTS": missing[0]})
            self._faults.append(
                f"The robot has no camera {format_list(missing, 24)}. It has: "
                f"{format_list(offered, 24) or 'none'}. If one of them shows the same view, add "
                f"{shlex.quote(f'--rename_map={example}')}."
            )
        return wanted

    def _find_state_key(self) -> str | None:
        inputs = self._metadata["inputs"]
        ways = [own["keys"] for key, own in inputs.items() if key not in self._pictures]
        ways = self._metadata["state_keys"] or ways
        if ways and len(ways[0]) > 1:
            self._faults.append(
                f"The server takes the state in parts ({format_list(ways[0])}), and LeRobot has it "
                "whole. Serve without --key for it."
            )
        return ways[0][0] if ways else None

    def _match(
        self, role: str, given: list[str] | None, offered: list[str], column: Metadata
    ) -> dict[int, int]:
        """Returns the robot's index for each of a column's channels that is read."""
        recorded, read, option = column["names"] or [], column["read"], f"--policy.{role}_names"
        names = given or (recorded if any(recorded) else [])
        # Like robomill's own rollouts, a simulator goes by the order if either side has no names.
        if not given and self.robot.is_simulated and not (names and any(offered)):
            if max(read) < len(offered) <= column["width"]:
                log.info(f"The simulator's {role} is taken in its order, for lack of names.")
                return {channel: channel for channel in read}
        elif max(read) < len(names) and all(offered.count(names[at]) == 1 for at in read):
            found = {channel: offered.index(names[channel]) for channel in read}
            if len(set(found.values())) == len(found):
                return found
        known = f"{option} has" if given else f"The policy's {role} has"
        known += f" the channels {format_list(names, 64)}" if names else " no channel names"
        self._faults.append(
            f"{known}, and the robot's has {format_list(offered, 64) or 'none'}. Give the robot's "
            f"name for each of the first {max(read) + 1} recorded channels, in the recorded order, "
            f"""as {option}='["NAME", "NAME"]'."""
        )
        return {}

    def _checked_settings(self, options: WiringOptions) -> dict[str, Any]:
        """Checks the frame rate and the flip, and returns them as a request's entries."""
        trained, rate = self._metadata["fps"], self.robot.fps
        meant = options.fps or trained
        if meant and not math.isclose(rate, meant, rel_tol=RATE_TOLERANCE):
            basis = "--policy.fps is" if options.fps else "the policy was trained at"
            self._faults.append(
                f"The robot runs at {rate:g} steps a second, and {basis} {meant:g}. Give "
                f"lerobot-rollout --fps={meant:g}, or if it is meant so, add --policy.fps={rate:g}."
            )
        if self._metadata["needs_flip"] and not options.flip:
            trained_flip = self._metadata["training_flip"] or "none"
            self._faults.append(
                f"The model was trained with dataset.flip={trained_flip}. Say how to flip the "
                f"robot's images: --policy.flip={trained_flip} if they come as they were recorded."
            )
        return {RATE: float(rate)} | ({FLIP: options.flip} if options.flip else {})
