"""Converts a robot's request, which uses the client's keys, into a call of the model."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.base import plain
from robomill.config.data import Flip
from robomill.config.export import LimitStatistics, TrialFormat
from robomill.config.language import SUBTASK, TASK
from robomill.config.limits import DEFAULT_LIMITS, LimitsConfig
from robomill.data.episode_view import FLIPPED_AXES, combined_flip
from robomill.data.rotations import Values, into_range
from robomill.data.transforms.actions import own_channels
from robomill.inference.continuation import UnderWay
from robomill.inference.export import ExportedModel
from robomill.inference.input_checks import require_in_range, rotations_of
from robomill.inference.limits import ActionLimits, speedup_of
from robomill.inference.motion import motion_in
from robomill.inference.observations import Input, TrustedObservation
from robomill.inference.predictor import EpisodeMemory, Predictor
from robomill.inference.protocol import (
    DELAY,
    FLIP,
    PREVIOUS_ACTION,
    PROMPT,
    RATE,
    RESERVED,
    RESET,
    SEED,
    UNDER_WAY,
    read_column,
)
from robomill.utils.errors import RobomillError, format_list, suggest
from robomill.utils.numbers import as_numbers

PICTURES = ("camera", "control")
MOST_PROMPTS = 100  # that the metadata lists
MOST_TEXT_LENGTH = 2**14
PLAIN_CAMERA = [1, 1, *np.eye(3).flat, *np.eye(4).flat]
BASELINES = {"hold_still": "holding still", "mean_action": "always giving the mean action"}
Request = Mapping[str, Any]


class ServedPolicy:
    """Answers decoded requests with action chunks, mapping the client's keys to the dataset's."""

    def __init__(
        self,
        model: Predictor,
        keys: Sequence[str] = (),
        prompt: str | None = None,
        fps: float | None = None,
        flip: Flip | None = None,
        limits: LimitsConfig | None = DEFAULT_LIMITS,
    ) -> None:
        """`keys` holds `--key` values. `prompt` and `flip` are defaults for requests."""
        pipeline = model.pipeline
        if "actions" not in pipeline.generates:
            raise RobomillError(
                f"This export generates {format_list(pipeline.generates)}, and no actions. Serve "
                "a policy, or export with sampling.tasks=[policy]. For video, use robomill "
                "generate."
            )
        if prompt is not None and not model.prompts:
            raise RobomillError("This model reads no text. Leave out --prompt.")
        self._model, self._prompt, self._fps = model, prompt, fps
        self._flip, self._limits = flip, limits
        self._export = model if isinstance(model, ExportedModel) else None
        self._inputs, samples = model.processor.inputs, model.processor.samples
        assert samples.actions
        self._column = samples.actions.column
        self._has_past_states = len(samples.clip.window.offsets.seen_states) > 1
        self._parts = {key: samples.joined.get(key, []) for key in self._inputs}
        self._kinds = {
            name: own.kind for key, own in self._inputs.items() for name in (key, *self._parts[key])
        }
        self._statistics = (self._export and self._export.limit_statistics()) or LimitStatistics(
            motion=motion_in(model.processor.blueprint, model.checks.recordings.actions),
            state=samples.actions.state,
        )
        if state := self._statistics.state:  # the limits may read a state that the model does not
            self._kinds |= dict.fromkeys([state, *samples.joined.get(state, [])], "state")
        self._texts = [TASK] if model.prompts else []
        if samples.language:
            branches = samples.language.recipe.branches.values() if samples.language.recipe else []
            self._texts = sorted({TASK, SUBTASK, *(slot for b in branches for slot in b.bindings)})
        self._renamed = self._parsed(keys)

    @property
    def metadata(self) -> dict[str, Any]:
        """Describes the model's inputs and actions, for a connection's first message."""
        model, tasks = self._model, self._model.checks.tasks
        actions, sampling = model.checks.recordings.actions, model.pipeline.sampling
        steps, channels = model.processor.actions_shape
        return {
            "format": 1,
            "inputs": {
                key: {
                    "keys": self._renamed.get(key, [key]),
                    "dtype": "uint8" if own.kind in PICTURES else "float",
                    "shape": own.shape[1:]
                    if own.kind in PICTURES and own.shape[0] == 1
                    else own.shape,
                }
                | ({"offsets": list(own.offsets)} if own.offsets else {})
                | ({"ways": self._ways(key)} if self._parts[key] else {})
                | self._recorded(key)
                for key, own in self._inputs.items()
            },
            "fit": model.processor.samples.clip.frames.fit,
            "training_flip": model.checks.recordings.flip,
            "flip": self._flip,
            "needs_flip": self.flip_question is not None,
            "reads_prompt": bool(model.prompts),
            "prompt_key": self._renamed.get(TASK, [PROMPT])[0],
            "needs_prompt": bool(tasks and tasks.only is None and not self._prompt),
            "prompts": model.prompts.tasks[:MOST_PROMPTS] if model.prompts else [],
            "action_horizon": sampling.answered_steps(steps),
            "chunk_steps": steps,
            "action_dim": channels,
            "action_names": (actions and actions.names) or None,
            "action_min": actions and actions.min,
            "action_max": actions and actions.max,
            "fps": self._fps,
            "needs_reset": model.pipeline.first_memory is not None or bool(sampling.ensemble),
            "limits": plain(self._limits),
            "motion": plain(self._statistics.motion),
            "state_keys": self._ways(state) if (state := self._statistics.state) else [],
            "state": self._state_facts(),
            "warnings": self.warnings,
            "trials": plain(self._trial_format),
        }

    @property
    def _trial_format(self) -> TrialFormat | None:
        trials = self._export.trial_format if self._export else None
        return trials and replace(trials, only_task=self._prompt or trials.only_task)

    @property
    def warnings(self) -> list[str]:
        """Says whether the model lost to a baseline that needs no model, or was never scored."""
        errors = self._export.settings.action_errors if self._export else {}
        found = [
            f"This model lost to {what} when it was evaluated: its squared action error is "
            f"{errors['model']:.3g}, against {errors[baseline]:.3g}. It may need more training or "
            "more data."
            for baseline, what in BASELINES.items()
            if baseline in errors and errors[baseline] <= errors["model"]
        ]
        unscored = "This model has no stored score, so it may be worse than holding still."
        return found if errors else [unscored]

    @property
    def limit_gaps(self) -> list[str]:
        """Says what the limits do not cover."""
        if not self._limits:
            return ["The limits are off: actions are sent as the model gives them."]
        recorded = self._model.checks.recordings.actions
        return ActionLimits(self._statistics.motion, self._limits).gaps(
            recorded.names if recorded else None
        )

    @property
    def flip_question(self) -> str | None:
        """Explains why a flip must be named, if the orientation of a client's images is unknown."""
        recordings = self._model.checks.recordings
        trained = recordings.flip or "none"
        if self._flip or (trained == "none" and recordings.format != "libero"):
            return None
        turned = combined_flip("both", trained)
        return (
            f"The model was trained with dataset.flip={trained}, and clients differ in how they "
            f"orient images. Serve with --flip {trained} if yours sends them as they were "
            f"recorded, --flip {turned} if it turns them by 180° as openpi's LIBERO client does, "
            "or --flip none if it flips them as training did. A request may give `flip` instead."
        )

    def warm_up(self) -> None:
        """Predicts on dummy input, without and with actions under way. On a GPU, that compiles.

        It does each twice, since a CUDA graph is captured at the second call.
        """
        stand_ins = {key: _stand_in(own) for key, own in self._inputs.items()}
        observation = TrustedObservation(stand_ins | {TASK: self._prompt})

        def predict() -> None:
            for _ in range(2):
                chunk = self._model.predict(observation)[self._column]
                self._model.predict(observation, under_way=UnderWay(chunk, 1))

        self._model.pipeline.warm_up(predict)

    def answer(self, request: Request, memory: EpisodeMemory | None = None) -> dict[str, Any]:
        """Returns the actions, what was limited, any subtask, and the seed, by default a new one.

        `memory` is that of the client's episode. A request with `reset` starts a new one.
        """
        if not isinstance(resets := _scalar(request.get(RESET, False)), bool | np.bool_):
            raise RobomillError(f"reset is {type(resets).__name__}, not true or false.")
        if memory and resets:
            memory.clear()
        seed = request.get(SEED)
        seed = secrets.randbits(53) if seed is None else _scalar(seed)  # a double holds 53 bits
        if type(seed) is not int:
            raise RobomillError(f"The seed is {type(seed).__name__}, not a whole number.")
        found = self._model.predict(
            self._observation(request), seed=seed, memory=memory, under_way=_under_way(request)
        )
        subtask = {SUBTASK: found[SUBTASK]} if SUBTASK in found else {}
        return self._limited(found[self._column], request) | {SEED: seed} | subtask

    def remarks(self, request: Request) -> list[str]:
        """Returns warnings about a valid request: keys that are not read, or a missing prompt."""
        read = {key for name in (*self._kinds, *self._texts) for key in self._keys(name, request)}
        unread = [key for key in request if key not in read | RESERVED]
        remarks = [f"The model does not read: {format_list(unread)}."] if unread else []
        if self._model.prompts and not (task := self._task(request)):
            default = self._model.checks.task(task) or self._model.prompts.config.default
            remarks.append(f"With no prompt, it gets {default!r}.")
        state = self._statistics.state
        if self._limits and state and self._state(request) is None:
            remarks.append(
                f"Without {state}, only the range limits a chunk's first action. Send it, or serve "
                f"with --key CLIENT_KEY={state}."
            )
        return remarks

    def _limited(self, asked: Values, request: Request) -> dict[str, Any]:
        """Returns a reply's actions. Its arrays all have a row a step, as openpi's broker needs."""
        if not self._limits:
            return {"actions": asked}
        rate = _scalar(request.get(RATE))
        if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
            raise RobomillError(f"The rate {rate!r:.40} is no number of steps a second above 0.")
        limits = ActionLimits(self._statistics.motion, self._limits, speedup_of(rate, self._fps))
        found = limits(asked, self._state(request), request.get(PREVIOUS_ACTION))
        limited = {"range": found.range, "speed": found.speed, "asked": asked}
        return {"actions": found.actions, "limited": limited}

    def _state(self, request: Request) -> Values | None:
        """Returns the state that the limits start from, and checks it if the model has not."""
        key, recorded = self._statistics.state, self._statistics.state_range
        if not key:
            return None
        has_past = key in self._inputs and bool(self._inputs[key].offsets)
        row = read_column(request, self._ways(key), has_past=has_past)
        if row is None or not recorded or key in self._inputs:
            return row
        if len(row) <= max(recorded.checked, default=0):
            raise RobomillError(
                f"{key} has {len(row)} channels, and the recordings have {len(recorded.min)}."
            )
        if not np.isfinite(row[recorded.checked]).all():
            raise RobomillError(f"{key}: not all values are finite.")
        if self._model.checks.strict:
            low, high = np.array([recorded.min, recorded.max])
            require_in_range(
                key, into_range(row[None], low, high, rotations_of(recorded, [])), recorded
            )
        return row

    def _ways(self, column: str) -> list[list[str]]:
        """Returns each list of the client's keys that may give a column, the preferred first."""
        parts = self._model.processor.samples.joined.get(column, [])
        in_parts = [key for part in parts for key in self._renamed.get(part, [part])]
        if column in self._renamed or not parts:
            return [self._renamed.get(column, [column])]
        return [in_parts] if self._renamed.keys() & set(parts) else [[column], in_parts]

    def _state_facts(self) -> dict[str, Any] | None:
        """Returns the state's width, its names, and the channels that the model or limits read."""
        samples = self._model.processor.samples
        widths = [own.shape[-1] for own in self._inputs.values() if own.kind == "state"]
        read = list(self._statistics.motion.anchors) if self._statistics.state else []
        if samples.state:
            read += own_channels(samples.state) or range(widths[0])
        if samples.actions and samples.actions.state:
            read += samples.actions.anchors or range(widths[0])
        channels = sorted({channel for channel in read if channel is not None})
        if not (channels or widths):
            return None
        recorded = self._model.checks.recordings.state or self._statistics.state_range
        width = len(recorded.min) if recorded else max([*widths, *(at + 1 for at in channels)])
        names = (recorded and recorded.names) or samples.names.get("state")
        return {"width": width, "names": names, "read": channels or [0]}

    def _recorded(self, key: str) -> dict[str, Any]:
        """Returns what the recordings tell of an input: its shapes or names, and its range."""
        checks = self._model.checks
        if camera := checks.recordings.cameras.get(key):
            shapes = [(*shape, 3) for shape in camera.shapes]
            return {"recorded_shapes": shapes, "min": camera.min, "max": camera.max}
        column = checks.column(key)
        if not column:
            return {}
        return {"names": column.names or None, "min": column.min, "max": column.max}

    def _flipped_axes(self, request: Request) -> list[int]:
        """Returns the axes of the request's images to reverse, counted from the last."""
        flip = _scalar(request.get(FLIP))
        if flip is None and (question := self.flip_question):
            raise RobomillError(question)
        if flip is not None and not (isinstance(flip, str) and flip in FLIPPED_AXES):
            raise RobomillError(f"The flip {flip!r:.40} is none of: {format_list(FLIPPED_AXES)}.")
        return [axis - 3 for axis in FLIPPED_AXES[flip or self._flip or "none"]]

    def _parsed(self, words: Sequence[str]) -> dict[str, list[str]]:
        """Parses `--key` values into a map from each dataset key to the client's keys."""
        known = [*self._kinds, *self._texts]
        renamed: dict[str, list[str]] = {}
        for word in words:
            theirs, _, own = word.rpartition("=")
            if not all(keys := theirs.split(",")):
                raise RobomillError(f"--key {word}: write CLIENT=DATASET, or A,B=DATASET.")
            if own not in known:
                raise RobomillError(
                    f"--key {word}: the model reads no {own}. {suggest(own, known)}"
                )
            if any(own == other or self._overlap(own, other) for other in renamed):
                raise RobomillError(f"--key {word}: an earlier one gives {own}. Join as A,B={own}.")
            if len(keys) > 1 and self._kinds.get(own) not in ("state", "actions"):
                raise RobomillError(f"--key {word}: only a column can be joined from several keys.")
            renamed[own] = keys
        return renamed

    def _overlap(self, one: str, other: str) -> bool:
        return one in self._parts.get(other, []) or other in self._parts.get(one, [])

    def _keys(self, name: str, request: Request) -> list[str]:
        usual = PROMPT if name == TASK and PROMPT in request else name
        return self._renamed.get(name, [usual])

    def _observation(self, request: Request) -> dict[str, Any]:
        observation: dict[str, Any] = {}
        for key, parts in self._parts.items():
            has_parts = key not in request and any(part in request for part in parts)
            in_parts = key not in self._renamed and (has_parts or self._renamed.keys() & set(parts))
            for name in parts if in_parts else [key]:
                observation[name] = self._values(name, request)
        for name in self._texts:
            observation[name] = self._task(request) if name == TASK else self._text(name, request)
        return observation

    def _values(self, name: str, request: Request) -> NDArray[Any]:
        keys, kind = self._keys(name, request), self._kinds[name]
        for key in keys:
            if key not in request:
                fix = "" if name in self._renamed else f" Or serve with --key CLIENT_KEY={name}."
                raise RobomillError(
                    f"The request has no {key!r}. It has: {format_list(request, 24)}. Send that "
                    f"key.{fix}"
                )
        if kind in PICTURES:
            image, axes = _picture(keys[0], request[keys[0]]), self._flipped_axes(request)
            return np.flip(image, tuple(axes)) if image.ndim >= 3 else image
        parts = [as_numbers(key, request[key]) for key in keys]
        if len(parts) == 1:
            return parts[0]
        is_one_row = kind == "state" and not self._has_past_states
        try:
            return np.hstack([p.squeeze() for p in parts]) if is_one_row else np.column_stack(parts)
        except ValueError:
            shapes = format_list(
                f"{key} {part.shape}" for key, part in zip(keys, parts, strict=True)
            )
            raise RobomillError(f"{name} cannot be joined from {shapes}.") from None

    def _task(self, request: Request) -> str | None:
        task = self._text(TASK, request)
        return task if task or not self._prompt else self._prompt

    def _text(self, name: str, request: Request) -> str | None:
        (key,) = self._keys(name, request)
        text = _scalar(request.get(key))
        if not isinstance(text, str | bytes | None):
            raise RobomillError(f"{key} is {type(text).__name__}, not text.")
        if text and len(text) > MOST_TEXT_LENGTH:
            raise RobomillError(f"{key} is longer than the limit of {MOST_TEXT_LENGTH:,}.")
        try:
            return text.decode() if isinstance(text, bytes) else text
        except UnicodeDecodeError:
            raise RobomillError(f"{key} is not UTF-8.") from None


def _under_way(request: Request) -> UnderWay | None:
    actions, delay = request.get(UNDER_WAY), _scalar(request.get(DELAY, 0))
    if actions is None and delay:
        raise RobomillError(f"A {DELAY} needs {UNDER_WAY}: the actions that run meanwhile.")
    return None if actions is None else UnderWay(actions, delay)


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _picture(key: str, value: Any) -> NDArray[Any]:
    """Returns an image with its channels last. ALOHA's clients send them first."""
    if not isinstance(value, np.ndarray):
        raise RobomillError(f"{key} is {type(value).__name__}. Send a picture as a uint8 array.")
    is_first = value.ndim >= 3 and value.shape[-3] == 3 != value.shape[-1]
    return np.moveaxis(value, -3, -1) if is_first else value


def _stand_in(own: Input) -> NDArray[Any]:
    if own.kind == "calibration":
        return np.broadcast_to(PLAIN_CAMERA, own.shape)
    return np.zeros(own.shape, np.uint8)
