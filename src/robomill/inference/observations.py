"""Between an observation, under the dataset's own keys and in its units, and a batch of one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.errors import RobomillError, some
from robomill.scoring.generator import Generator
from robomill.sources.episode import CALIBRATION, CALIBRATION_VALUES
from robomill.transforms.actions import ActionTransform, Values
from robomill.transforms.edges import edges
from robomill.transforms.images import resize
from robomill.transforms.layout import lay_out, robots_own
from robomill.transforms.rays import rays
from robomill.transforms.states import StateTransform

Observation = Mapping[str, Any]
Sample = dict[str, NDArray[Any]]


class Translator:
    """It asks for what the model is given, and fills the rest of a sample with zeros."""

    def __init__(self, generator: Generator, source: str) -> None:
        blueprint = generator.blueprint.of(source)
        self._joined = blueprint.samples.joined
        self._generator = generator
        self._clip, self._control = blueprint.samples.clip, blueprint.samples.control
        self._action_channels = blueprint.action_channels or 0
        actions, stats = blueprint.samples.actions, blueprint.action_stats
        self._transform = (
            ActionTransform(actions, stats, self._action_channels) if actions and stats else None
        )
        state, stats = blueprint.samples.state, blueprint.state_stats
        self._proprio = (
            StateTransform(state, stats, blueprint.state_channels) if state and stats else None
        )

    def sample(self, observation: Observation) -> Sample:
        roles, control, cameras = self._generator.roles, self._control, self._clip.cameras
        seen = self._generator.sees("video")
        if control and control.canny:
            seen = seen | roles["control_video"].given
        sample: Sample = {"video": self._views(observation, cameras, seen.sum(1).tolist())}
        if control and control.canny:
            maps = [[edges(frame, control.canny) for frame in view] for view in sample["video"]]
            sample["control_video"] = np.array(maps)
        elif control and control.cameras:
            counts = roles["control_video"].given.sum(1).tolist()
            sample["control_video"] = self._views(observation, control.cameras, counts)
        if "rays" in roles:
            sample["rays"] = self._rays(observation)
        if self._transform:
            sample["actions"] = self._actions(observation, self._transform)
        if self._proprio:
            sample["state"] = self._proprio(self._row(observation, self._proprio.config.column))
        for key in sample.keys() & {"actions", "state"}:
            if not np.isfinite(sample[key]).all():
                raise RobomillError(f"The observation's {key}: not all values are finite.")
        return sample

    def answer(self, generated: Sample, observation: Observation) -> Sample:
        cameras, control = self._clip.cameras, self._control
        answer: Sample = {}
        keys = {
            "video": cameras,
            "control_video": (control and control.cameras) or [f"{c}.edges" for c in cameras],
        }
        for key, values in generated.items():
            if key in keys:
                masks = self._generator.roles[key].generated.numpy()
                views = zip(keys[key], values, masks, strict=True)
                answer |= {name: view[mask] for name, view, mask in views if mask.any()}
            elif key == "rays":
                answer |= {f"{c}.rays": view for c, view in zip(cameras, values, strict=True)}
            elif transform := self._transform:
                state = self._state(observation, transform)
                answer[transform.config.column] = robots_own(
                    transform.restore(values, state), transform.config.layout
                )
        return answer

    def _views(
        self, observation: Observation, cameras: list[str], counts: list[int]
    ) -> NDArray[Any]:
        size = self._clip.frames
        shape = (len(cameras), self._generator.frames, size.height, size.width, 3)
        views = np.zeros(shape, np.uint8)
        for view, camera, count in zip(views, cameras, counts, strict=True):
            if not count:
                continue
            frames = _entry(observation, camera)
            clip = frames[None] if frames.ndim == 3 else frames
            if clip.dtype != np.uint8 or clip.ndim != 4 or (len(clip), clip.shape[3]) != (count, 3):
                raise RobomillError(
                    f"{camera} is {frames.dtype} {frames.shape}, not uint8 ({count}, H, W, 3)."
                )
            view[:count] = [resize(picture, size) for picture in clip]
        return views

    def _rays(self, observation: Observation) -> NDArray[np.float32]:
        clip, given = self._clip, self._generator.roles["rays"].given
        if not given.any():
            return np.zeros((len(clip.cameras), 6, *clip.latent_shape[1:]), np.float32)
        shape = (clip.window.frames if given.all() else clip.window.given, CALIBRATION_VALUES)
        views = []
        for key in (CALIBRATION.format(camera=camera) for camera in clip.cameras):
            values = _entry(observation, key).astype(np.float64)
            if values.shape != shape:
                raise RobomillError(f"{key} is {values.shape}, not {shape}.")
            views.append(np.pad(values, [(0, clip.window.frames - shape[0]), (0, 0)], mode="edge"))
        return rays(np.stack(views), clip)

    def _actions(self, observation: Observation, transform: ActionTransform) -> NDArray[np.float32]:
        column, steps = transform.config.column, self._clip.window.action_steps
        if not self._generator.roles["actions"].given:
            return np.zeros((steps, self._action_channels), np.float32)
        parts = self._parts(observation, column)
        for name, part in parts.items():
            if part.shape[:1] != (steps,):
                raise RobomillError(f"{name} is {part.shape}, not {steps} steps.")
        actions = np.hstack([part.reshape(steps, -1) for part in parts.values()])
        state = self._state(observation, transform)
        return transform(lay_out(actions, transform.config.layout), state)

    def _state(self, observation: Observation, transform: ActionTransform) -> Values | None:
        column = transform.config.state
        return self._row(observation, column) if column else None

    def _row(self, observation: Observation, column: str) -> Values:
        parts = self._parts(observation, column)
        for name, part in parts.items():
            if part.squeeze().ndim > 1:
                raise RobomillError(f"{name} is {part.squeeze().shape}, not one row.")
        return np.concatenate([part.reshape(-1) for part in parts.values()])

    def _parts(self, observation: Observation, column: str) -> dict[str, Values]:
        """A column that was joined from several may be given as those, or whole."""
        names = self._joined.get(column, [column])
        if column in observation and not all(name in observation for name in names):
            names = [column]
        return {name: _entry(observation, name).astype(np.float64) for name in names}


def _entry(observation: Observation, key: str) -> NDArray[Any]:
    if key not in observation:
        raise RobomillError(f"The observation has no {key!r}. It has: {some(observation)}.")
    return np.asarray(observation[key])
