"""One `data/demo_N` of a robomimic or LIBERO file."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic_core import from_json

from robomill.errors import EpisodeError
from robomill.sources.episode import Frames
from robomill.sources.hdf5.episode import ArrayEpisode, stated_attributes, stated_rate, stated_text
from robomill.sources.hdf5.file import Array, arrays_in, attributes_of, find, members, opened, place
from robomill.sources.hdf5.pictures import ArrayDepth
from robomill.sources.reader import SHARED, Entry
from robomill.sources.records import Record

if TYPE_CHECKING:
    import h5py

ROBOSUITE = 1  # the `type` in env_args
LIBERO_FPS = 20.0
LIBERO_ARRAYS = ("obs/agentview_rgb", "obs/eye_in_hand_rgb", "obs/ee_states")
LIBERO_ATTRIBUTES = ("problem_info", "bddl_file_name", "macros_image_convention")
"""LIBERO's own script writes these. OpenVLA's, which replays its files, writes none."""
ARMS = [
    tuple(f"obs/robot{arm}_{part}" for part in ("eef_pos", "eef_quat", "gripper_qpos"))
    for arm in range(2)
]


class Demo(ArrayEpisode):
    joins: ClassVar[Mapping[str, Sequence[tuple[str, ...]]]] = {
        "state": [
            ARMS[0] + ARMS[1],
            ARMS[0],
            ("obs/ee_states", "obs/gripper_states"),
            ("obs/eef_pos", "obs/eef_quat", "obs/gripper_pos"),
            ("obs/state",),
        ]
    }

    def __init__(self, root: Path, entry: Entry) -> None:
        details = entry.parts[SHARED].details
        with opened(root / entry.files[0]) as file:
            data = find(file, "data")
            group, where = find(data, details["group"]), f"{place(data)}/{details['group']}"
            if not members(group):
                raise EpisodeError("no_rows", f"{where} holds no arrays.")
            arrays, own, shared = arrays_in(group), attributes_of(group), attributes_of(data)
            environment, scene = _parsed(data, shared, "env_args"), _parsed(group, own, "ep_meta")
            problem = _parsed(data, shared, "problem_info")
        settings = environment.get("env_kwargs")
        settings = settings if isinstance(settings, dict) else {}
        self.is_libero = any(name in arrays for name in LIBERO_ARRAYS)
        self.is_upside_down = self.is_libero and shared.get("macros_image_convention") != "opencv"
        self.observes_late = self.is_libero and any(key in shared for key in LIBERO_ATTRIBUTES)
        """Whether row t was observed after action t."""
        self.fps = stated_rate(settings.get("control_freq"))
        self._is_robosuite = environment.get("type") == ROBOSUITE and not self.is_libero
        text = stated_text(scene, own) or _instruction(problem) or stated_text(shared, environment)
        if self.is_libero:
            self.fps, text = self.fps or LIBERO_FPS, text or details.get("title", "")
        super().__init__(entry.id, where, arrays, text)
        if own.get("num_samples", len(self)) != len(self):
            self.warn("length", f"{where} has {len(self)} rows, not {own['num_samples']}.")
        known = {"env_name": environment.get("env_name"), **scene, **own}
        self.attributes = stated_attributes(known) | details["attributes"]
        if self._is_robosuite and settings.get("reward_shaping") is False:
            with suppress(EpisodeError):
                self._infer_success()

    def _infer_success(self) -> None:
        """Unshaped, robosuite's reward is 1 where the task is done, and parts of it give less."""
        rewards = self.column("rewards")
        # `dones` marks success, the last row or both, and the file does not say which.
        ends_early = "dones" in self.columns and self.column("dones")[:-1].any()
        if np.isin(rewards, (0, 1)).all() and (rewards.any() or not ends_early):
            self.attributes.setdefault("success", bool(rewards.any()))

    def _depth_unit(self, name: str, array: Array) -> float | None:
        """robomimic turns robosuite's depth buffer into metres. LIBERO does not."""
        return 1.0 if self._is_robosuite and array.dtype.kind == "f" else None

    def _open_camera(self, name: str) -> Frames:
        frames = super()._open_camera(name)
        if isinstance(frames, ArrayDepth):
            frames.require_distances()
        return frames


def libero_title(file_name: str) -> str:
    """The instruction in `KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5`, or empty."""
    match = re.fullmatch(r"(?:[A-Z_]+SCENE\d+_)?(.+)_demo\.\w+", file_name)
    return match[1].replace("_", " ") if match else ""


def _parsed(item: "h5py.Group", attributes: Record, key: str) -> Record:
    try:
        record = from_json(attributes.get(key, "{}"))
    except (ValueError, TypeError) as error:
        message = f"{place(item)}: the attribute {key} is not JSON ({error})."
        raise EpisodeError("corrupt_metadata", message) from None
    return record if isinstance(record, dict) else {}


def _instruction(problem: Record) -> str:
    """It may be in quotes, or a list of words."""
    text = problem.get("language_instruction")
    if isinstance(text, list):
        text = " ".join(map(str, text))
    return text.strip().strip('"') if isinstance(text, str) else ""
