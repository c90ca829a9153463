"""Converts observations in the dataset's keys and units to model samples, and predictions back."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.config.data import CannyConfig
from robomill.data.episode import CALIBRATION, CALIBRATION_VALUES
from robomill.data.transforms.actions import ActionTransform, Values
from robomill.data.transforms.images import EDGES, edges, rays, resize, sized_edges
from robomill.data.transforms.sample import SampleTransform
from robomill.data.transforms.two_arm_layout import lay_out, robots_own
from robomill.inference.pipeline import InferencePipeline
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.numbers import as_numbers

Observation = Mapping[str, Any]
Sample = dict[str, NDArray[Any]]
Counts = list[tuple[str, int]]
"""For each view, its observation key and the number of frames that are read."""


class TrustedObservation(dict[str, Any]):
    """An observation that is not compared with the recordings.

    It has passed that check, or it comes from a closed loop, whose later observations follow from
    a model's own output and may stray from anything that was recorded.
    """


class Input(NamedTuple):
    """An entry that an observation must have."""

    kind: Literal["camera", "control", "calibration", "actions", "state"]
    shape: tuple[int, ...]
    """Images may have another size. A state that only anchors actions may be wider."""
    offsets: Sequence[int] = ()
    """The steps that its first axis holds, if those include any before the present one, 0."""


class ObservationProcessor:
    """Converts between one data source's observations and the model's samples.

    An observation needs only what the model is conditioned on. The rest is filled with zeros.
    """

    def __init__(self, pipeline: InferencePipeline, source: str) -> None:
        blueprint = pipeline.blueprint.of(source)
        self.blueprint = blueprint
        """The blueprint, with this source's names and statistics."""
        self.samples = blueprint.samples
        """The sample config, with this source's camera and column names."""
        self._pipeline = pipeline
        self._clip, self._control = blueprint.samples.clip, blueprint.samples.control
        self._action_channels = blueprint.action_channels or 0
        self._views_at_hand = self._clip.views_of(source)
        self._offsets = self._clip.window.offsets
        self._sample = SampleTransform(pipeline.blueprint, source)
        self.action_transform = self._sample.actions
        self._state_channels = len(blueprint.state_stats.mean) if blueprint.state_stats else 0

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """Returns the entries that an observation must have, by key.

        If edge maps are computed from a camera, its entry covers the whole clip.
        """
        size, roles = self._clip.frames, self._pipeline.roles
        picture = (size.height, size.width, 3)
        frames, states = self._offsets.seen_frames, self._offsets.seen_states
        past = frames if len(frames) > 1 else ()
        found = {key: Input("camera", (n, *picture), past) for key, n in self._cameras({}) if n}
        found |= {key: Input("control", (n, *picture)) for key, n in self._controls() if n}
        if rows := self._calibration_rows():
            shape = Input("calibration", (rows, CALIBRATION_VALUES))
            found |= {CALIBRATION.format(camera=camera): shape for camera in self._clip.cameras}
        if transform := self.action_transform:
            config = transform.config
            if roles["actions"].given:
                found[config.column] = Input("actions", self.actions_shape)
            if config.state and any(roles["actions"]):
                read = [anchor + 1 for anchor in config.anchors or [] if anchor is not None]
                width = max(read, default=1) if config.anchors else len(transform.stats.mean)
                found[config.state] = Input("state", (width,))
        if state := self.samples.state:
            row = Input("state", (self._state_channels,))
            has_past = len(states) > 1
            found[state.column] = (
                Input("state", (len(states), *row.shape), states) if has_past else row
            )
        return found

    @property
    def actions_shape(self) -> tuple[int, int]:
        """Returns the number of action steps in a window, and of the robot's action channels."""
        assert self.action_transform
        layout, stats = self.action_transform.config.layout, self.action_transform.stats
        return self._clip.window.action_steps, layout.channels if layout else len(stats.mean)

    def sample(self, observation: Observation) -> Sample:
        """Returns one unbatched sample, with resized frames and normalized actions and state."""
        roles, control = self._pipeline.roles, self._control
        sample: Sample = dict(self._sample.masks)
        if self._clip.cameras:
            sample["video"] = self._views(observation, self._cameras(observation))
        if control and control.canny:
            sample["control_video"] = self._edges(observation, sample["video"], control.canny)
        elif control and control.cameras:
            sample["control_video"] = self._views(observation, self._controls())
        if "rays" in roles:
            sample["rays"] = self._rays(observation)
        if self.action_transform:
            shape = (self._clip.window.action_steps, self._action_channels)
            sample["actions"] = np.zeros(shape, np.float32)
            sample |= self._sample(self._recorded(observation, self.action_transform))
        for key in sample.keys() & {"actions", "state", "past_states", "rays"}:
            if not np.isfinite(sample[key]).all():
                raise RobomillError(f"The observation's {key}: not all values are finite.")
        return sample

    def answer(self, generated: Sample, observation: Observation) -> Sample:
        """Converts one sample's predictions to the dataset's keys and the robot's units.

        Conditioning frames are left out. `observation` supplies the state for relative actions.
        """
        cameras, control = self._clip.cameras, self._control
        answer: Sample = {}
        keys = {
            "video": cameras,
            "control_video": (control and control.cameras)
            or [EDGES.format(camera=c) for c in cameras],
        }
        for key, values in generated.items():
            if key in keys:
                masks = self._pipeline.roles[key].generated.numpy()
                views = zip(keys[key], values, masks, strict=True)
                answer |= {name: view[mask] for name, view, mask in views if mask.any()}
            elif key == "rays":
                answer |= {f"{c}.rays": view for c, view in zip(cameras, values, strict=True)}
            elif transform := self.action_transform:
                actions = transform.restore(values, self.anchor(observation))
                if not np.isfinite(actions).all():
                    raise RobomillError("The observation's state: not all values are finite.")
                answer[transform.config.column] = robots_own(actions, transform.config.layout)
        return answer

    def anchor(self, observation: Observation) -> NDArray[Any] | None:
        """Returns the state that actions are relative to, or None if they are absolute."""
        column = self.action_transform and self.action_transform.config.state
        return self._states(observation, column)[-1] if column else None

    def _cameras(self, observation: Observation) -> Counts:
        """Counts the frames that the model sees, or that missing edge maps are computed from."""
        if not self._clip.cameras:
            return []
        seen = self._pipeline.sees("video").clone()
        seen[[view for view in range(len(seen)) if view not in self._views_at_hand]] = False
        if self._control and self._control.canny:
            for view, camera in enumerate(self._clip.cameras):
                if EDGES.format(camera=camera) not in observation:
                    seen[view] |= self._pipeline.roles["control_video"].given[view]
        return list(zip(self._clip.cameras, seen.sum(1).tolist(), strict=True))

    def _controls(self) -> Counts:
        if not (self._control and self._control.cameras):
            return []
        counts = self._pipeline.roles["control_video"].given.sum(1).tolist()
        return list(zip(self._control.cameras, counts, strict=True))

    def _calibration_rows(self) -> int:
        role, window = self._pipeline.roles.get("rays"), self._clip.window
        if role is None or not role.given.any():
            return 0
        return window.frames if role.given.all() else window.given

    def _edges(
        self, observation: Observation, video: NDArray[np.uint8], canny: CannyConfig
    ) -> NDArray[np.uint8]:
        maps = np.zeros_like(video)
        counts = self._pipeline.roles["control_video"].given.sum(1).tolist()
        for view, (camera, count) in enumerate(zip(self._clip.cameras, counts, strict=True)):
            if (key := EDGES.format(camera=camera)) not in observation:
                maps[view] = [edges(frame, canny) for frame in video[view]]
            elif count:
                ready = _clip(observation, key, count)
                maps[view, :count] = [sized_edges(own, self._clip.frames, key) for own in ready]
        return maps

    def _views(self, observation: Observation, counts: Counts) -> NDArray[Any]:
        size = self._clip.frames
        shape = (len(counts), self._pipeline.frames, size.height, size.width, 3)
        views = np.zeros(shape, np.uint8)
        for view, (camera, count) in zip(views, counts, strict=True):
            if count:
                frames = _clip(observation, camera, count, self._offsets.seen_frames)
                view[:count] = [resize(own, size) for own in frames]
        return views

    def _rays(self, observation: Observation) -> NDArray[np.float32]:
        clip, shape = self._clip, (self._calibration_rows(), CALIBRATION_VALUES)
        if not shape[0]:
            return np.zeros((len(clip.cameras), 6, *clip.latent_shape[1:]), np.float32)
        views = []
        for key in (CALIBRATION.format(camera=camera) for camera in clip.cameras):
            values = _numbers(observation, key)
            if values.shape != shape:
                raise RobomillError(f"{key} is {values.shape}, not {shape}.")
            views.append(np.pad(values, [(0, clip.window.frames - shape[0]), (0, 0)], mode="edge"))
        try:
            with np.errstate(all="ignore"):  # `sample` refuses what is not finite
                return rays(np.stack(views), clip)
        except (ValueError, OverflowError):
            raise RobomillError(
                "The observation's calibration describes no camera. A row has the height, the "
                "width, 3 x 3 intrinsics and a 4 x 4 pose, and both matrices need an inverse."
            ) from None

    def _recorded(self, observation: Observation, transform: ActionTransform) -> dict[str, Values]:
        """Returns the given actions and states in the robot's units, by the keys of a batch."""
        recorded, config = {}, transform.config
        is_given = bool(self._pipeline.roles["actions"].given)
        if is_given:
            steps, parts = self._clip.window.action_steps, self._parts(observation, config.column)
            for name, part in parts.items():
                if part.shape[:1] != (steps,):
                    raise RobomillError(f"{name} is {part.shape}, not {steps} steps.")
            actions = np.hstack([part.reshape(steps, -1) for part in parts.values()])
            recorded["actions"] = lay_out(actions, config.layout)
        state = self.samples.state
        if column := state.column if state else is_given and config.state:
            rows = self._states(observation, column)
            recorded |= {"state": rows[-1:]} | (
                {"past_states": rows[:-1]} if rows[:-1].size else {}
            )
        return recorded

    def _states(self, observation: Observation, column: str) -> Values:
        """Returns the state at each offset up to the present one, as (offsets, channels)."""
        parts, entry = self._parts(observation, column), self.inputs[column]
        count, width = len(entry.offsets) or 1, entry.shape[-1]
        for name, part in parts.items():
            if count == 1 and part.squeeze().ndim > 1:
                raise RobomillError(f"{name} is {part.squeeze().shape}, not one row.")
            if count > 1 and (part.ndim != 2 or len(part) != count):
                hint = _history_hint(entry.offsets)
                raise RobomillError(f"{name} is {part.shape}, not ({count}, channels).{hint}")
        rows = np.hstack([part.reshape(count, -1) for part in parts.values()])
        actions = self.samples.actions
        may_be_wider = actions and actions.anchors and not self.samples.state
        if rows.shape[1] < width or (rows.shape[1] > width and not may_be_wider):
            found = f"{column} has {rows.shape[1]} channels, and the model reads {width}."
            if self.samples.state and self.samples.state.channels:
                found += " It uses only `state.channels`: give the whole row, with 0 in the others."
            raise RobomillError(found)
        return rows

    def _parts(self, observation: Observation, column: str) -> dict[str, Values]:
        """Reads a column. One that was joined from several may come as its parts, or whole."""
        names = self.samples.joined.get(column, [column])
        if column in observation and not all(name in observation for name in names):
            names = [column]
        return {name: _numbers(observation, name) for name in names}


def _clip(
    observation: Observation, key: str, count: int, offsets: Sequence[int] = ()
) -> NDArray[np.uint8]:
    frames = np.asarray(_entry(observation, key))
    clip = frames[None] if frames.ndim == 3 else frames
    fits = clip.ndim == 4 and clip.size and (len(clip), clip.shape[3]) == (count, 3)
    if clip.dtype != np.uint8 or not fits:
        raise RobomillError(
            f"{key} is {frames.dtype} {frames.shape}, not uint8 ({count}, H, W, 3)."
            + _history_hint(offsets)
        )
    return clip


def _history_hint(offsets: Sequence[int]) -> str:
    if len(offsets) < 2:
        return ""
    return (
        f" The model reads the steps {list(offsets)}, where 0 is the present one. Before an "
        "episode's start, repeat its first step."
    )


def _numbers(observation: Observation, key: str) -> Values:
    return as_numbers(key, _entry(observation, key))


def _entry(observation: Observation, key: str) -> Any:
    if key not in observation:
        raise RobomillError(f"The observation has no {key!r}. It has: {format_list(observation)}.")
    return observation[key]
