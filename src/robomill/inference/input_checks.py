"""Makes an observation match what training saw, or refuses it with the cause and the fix."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.config.action_layout import RotationChannels
from robomill.config.data import FrameSize
from robomill.config.export import RecordedCamera, RecordedColumn, RecordedTasks, Recordings
from robomill.config.language import TASK, has_words
from robomill.config.model import Blueprint, ChannelStats
from robomill.config.samples import SampleConfig
from robomill.data.episode import CALIBRATION
from robomill.data.rotations import evident_rotations, into_range
from robomill.data.transforms.actions import own_channels
from robomill.data.transforms.images import EDGES, resize
from robomill.inference.image_checks import (
    MATCH,
    THINNEST_BARS,
    WHOLE,
    Box,
    Clip,
    Shape,
    black_shares,
    centered_box,
    describe,
    find_letterbox,
    inside_black_bars,
    same_aspect,
    similarity,
    view_fault,
)
from robomill.inference.observations import Input, Observation
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.numbers import as_numbers

SMALLEST_SIDE = 8  # pixels
MOST_ENLARGEMENT = 8
THREADED_FROM = 2**19  # bytes, which Pillow takes about a millisecond to resize, without the GIL
MANY_ASPECTS = 3  # with so many in the recordings, those between them are accepted too
DARK_BAR = 48  # mean gray level; a model's own frames have bars that are only near black
MOST_GROWTH = 8  # as a multiple of a channel's largest magnitude; degrees are 57 times radians
MOST_SPANS = 20  # how many widths of its channel's range a value may lie outside that range
# Ranges count as at least this share of the largest channel's magnitude, since a channel that
# hardly moved in training may well move later. It is less if several channels are out at once.
NARROWEST_SPAN, NARROWEST_OF_SEVERAL = 0.02, 0.002
MOST_SHRINKAGE = 15
# A channel of at least this magnitude, such as an angle beside millimeters, is no mere noise.
CLEAR_MAGNITUDE, MOST_GROWTH_OF_CLEAR = 0.5, 20
OVERRIDE = "If it is meant so, use --no-strict, or robomill.load(..., strict=False)."


class UnlikeRecordingsError(RobomillError):
    """An input is well formed, and unlike what the model was trained on."""

    def __init__(self, finding: str, advice: str = "") -> None:
        self.finding, self.cause = finding, f"{finding} {advice}".strip()
        super().__init__(f"{self.cause} {OVERRIDE}")


class InputChecks:
    """Compares observations with the recordings of one source.

    A check is left out where the export lacks what it needs. Without `strict`, bars are still cut
    off, and no image or value is refused for being unlike the recordings.
    """

    def __init__(
        self,
        samples: SampleConfig,
        inputs: dict[str, Input],
        recordings: Recordings,
        tasks: RecordedTasks | None = None,
        rotations: Mapping[str, Sequence[RotationChannels]] | None = None,
        *,
        strict: bool = True,
    ) -> None:
        """`rotations` lists the rotation channels known in training, for `actions` and `state`."""
        self.recordings, self.tasks, self.strict = recordings, tasks, strict
        self._samples, self._inputs = samples, inputs
        self._rotations = {
            key: rotations_of(column, (rotations or {}).get(entry.kind, []))
            for key, entry in inputs.items()
            if (column := self.column(key))
        }

    def __call__(self, observation: Observation) -> Observation:
        """Returns the observation with its images at the model's size, without a client's bars.

        Rotations are rewritten as in the recordings. Streams may have any length. Missing or
        malformed entries are left for `ObservationProcessor` to report.
        """
        checked = dict(observation) | self._all_images(observation)
        for key in self._inputs:
            if recorded := self.column(key):
                checked |= self._numbers(observation, key, recorded)
        for camera in self._samples.clip.cameras:
            key = EDGES.format(camera=camera)
            if (maps := _as_clip(observation.get(key))) is not None:
                checked[key] = maps[:, *self.content_box(camera, maps, are_edges=True)]
        return checked

    def task(self, task: str | None) -> str | None:
        """Returns the task to prompt with. If training had only one task, that is the default."""
        if not self.tasks or (task and has_words(task)):
            return task
        if self.tasks.only is not None:
            return self.tasks.only
        if task is None or not self.tasks.has_default:
            raise RobomillError(
                f"No task is given, and the model learned from {self.tasks.count:,} different "
                f"prompts. Name one: as `{TASK}` in an observation, as `prompt` in a request, or "
                "with --prompt."
            )
        return task

    def column(self, key: str) -> RecordedColumn | None:
        """Returns the recorded ranges of an input, if it is the actions or the state."""
        columns = {"actions": self.recordings.actions, "state": self.recordings.state}
        return columns.get(self._inputs[key].kind)

    def content_box(self, camera: str, clip: Clip, *, are_edges: bool = False) -> Box:
        """Returns the part of a camera's images to resize, which leaves out a client's bars."""
        size, recorded = self._samples.clip.frames, self.recordings.cameras.get(camera)
        shape, probes = _shape(clip), clip[:: max(1, len(clip) // 2)]
        if self.strict:
            _require_detail(camera, shape, size, recorded)
        if not recorded:
            return WHOLE
        is_resized = shape == (size.height, size.width) and (are_edges or size.fit != "pad")
        # Cropping distorts nothing, and without actions no position in the image has a meaning.
        is_any_shape_right = size.fit == "crop" and not self._samples.actions
        is_usable = is_resized or is_any_shape_right or has_recorded_aspect(shape, recorded)
        trained_box = client_box = None
        if not are_edges:  # they are mostly black, so bars cannot be told from them
            trained_box = _padded_as_trained(probes, size, recorded)
            client_box = None if trained_box else _inside_bars(probes, recorded, is_usable)
        if self.strict:
            if not (content := trained_box or client_box or (WHOLE if is_usable else None)):
                key = EDGES.format(camera=camera) if are_edges else camera
                raise _other_aspect(key, shape, size, recorded)
            if not are_edges:
                _require_no_other_bars(camera, probes[:, *content], recorded)
        return client_box or WHOLE

    def _all_images(self, observation: Observation) -> dict[str, Clip]:
        """Checks and resizes each camera's images. Large ones get a thread for each camera."""
        keys = (key for key, entry in self._inputs.items() if entry.kind in ("camera", "control"))
        clips = {key: clip for key in keys if (clip := _as_clip(observation.get(key))) is not None}
        if sum(clip.size >= THREADED_FROM for clip in clips.values()) < 2:
            return {key: self._images(key, clip, observation) for key, clip in clips.items()}
        with ThreadPoolExecutor(len(clips)) as threads:
            done = threads.map(self._images, clips, clips.values(), repeat(observation))
            return dict(zip(clips, done, strict=True))

    def _images(self, camera: str, clip: Clip, observation: Observation) -> Clip:
        recorded = self.recordings.cameras.get(camera)
        if self.strict:
            _require_lit(camera, clip, recorded)
        box = self.content_box(camera, clip)
        if box != WHOLE:
            _require_unpadded_calibration(camera, _shape(clip), observation)
        if self.strict and recorded and recorded.view:
            first, mirrored = describe(clip[0, *box]), self.recordings.mirrored
            if fault := view_fault(first, recorded.view, mirrored=mirrored):
                raise UnlikeRecordingsError(
                    f"Compared with the training frames, {camera} is {fault}."
                )
        return np.stack([resize(image, self._samples.clip.frames) for image in clip[:, *box]])

    def _numbers(self, observation: Observation, key: str, recorded: RecordedColumn) -> Observation:
        """Checks a column, and returns it anew if a rotation in it had to be rewritten."""
        names, entry = self._samples.joined.get(key, [key]), self._inputs[key]
        if not all(name in observation for name in names):
            names = [key] if key in observation else []
        given = parts = [as_numbers(name, observation[name]) for name in names]
        if (
            entry.kind == "state"
            and not entry.offsets
            and all(part.squeeze().ndim <= 1 for part in parts)
        ):
            parts = [part.reshape(1, -1) for part in parts]
        if len({part.shape[:1] for part in parts}) != 1 or any(
            not (p.ndim and p.size) for p in parts
        ):
            return {}
        parts = [part.reshape(len(part), -1) for part in parts]
        rows = np.hstack(parts)
        if rows.shape[1] < entry.shape[-1] or rows.shape[1] <= max(recorded.checked, default=0):
            return {}
        low, high = np.array([recorded.min, recorded.max])
        rotations = self._rotations[key] if np.isfinite(rows).all() else []
        written = into_range(rows, low, high, rotations)
        if self.strict:
            require_in_range(key, written, recorded)
        if np.array_equal(written, rows):
            return {}
        pieces = np.hsplit(written, np.cumsum([part.shape[1] for part in parts])[:-1])
        return {n: own.reshape(old.shape) for n, own, old in zip(names, pieces, given, strict=True)}


def rotations_of(
    column: RecordedColumn, known: Sequence[RotationChannels]
) -> list[RotationChannels]:
    """Adds the rotations that never wrapped in the recordings, since they may on the robot."""
    taken = {channel for rotation in known for channel in rotation.channels}
    peaks = np.abs([column.min, column.max]).max(0)
    evident = evident_rotations(column.names, np.array(column.example), peaks)
    return [*known, *(own for own in evident if taken.isdisjoint(own.channels))]


def recordings_in(blueprint: Blueprint, known: Recordings | None = None) -> Recordings:
    """Completes the `known` recordings with the ranges of the columns in a blueprint's statistics.

    It serves checkpoints, and older exports, of which only the state is checked.
    """

    def ranges(stats: ChannelStats, channels: Sequence[int] | None, role: str) -> RecordedColumn:
        return RecordedColumn(
            min=stats.min,
            max=stats.max,
            example=stats.mean,
            checked=[c for c in channels or range(len(stats.min)) if not stats.constant[c]],
            names=blueprint.samples.names.get(role, []) if known else [],
        )

    found, state, actions = (
        known or Recordings(),
        blueprint.samples.state,
        blueprint.samples.actions,
    )
    if blueprint.state_stats and state and not found.state:
        found = replace(found, state=ranges(blueprint.state_stats, own_channels(state), "state"))
    are_as_recorded = actions and not (actions.state or actions.layout)
    if known and blueprint.action_stats and are_as_recorded and not found.actions:
        found = replace(found, actions=ranges(blueprint.action_stats, None, "action"))
    return found


def is_blank(images: NDArray[np.uint8]) -> bool:
    """Returns whether the images look like floats in 0 to 1, or around 0, cast to uint8."""
    if (peak := images.max()) < 254:
        return bool(peak <= 1)
    signed = images.view(np.int8)
    return bool(signed.min() >= -2 and 1 <= signed.max() <= 2)


def require_in_range(key: str, rows: NDArray[np.float64], recorded: RecordedColumn) -> None:
    """Refuses rows that are too far from the recorded ones to have the same units."""
    if not recorded.checked:
        return
    channels = recorded.checked
    values, low, high = rows[:, channels], *np.array([recorded.min, recorded.max])[:, channels]
    if not np.isfinite(values).all():  # ObservationProcessor reports this
        return
    magnitude = np.maximum(np.abs(low), np.abs(high))
    outside = np.maximum(low - values, values - high)
    wrong = np.abs(values) > np.maximum(MOST_GROWTH * magnitude, 2 * magnitude.max())
    wrong |= (magnitude >= CLEAR_MAGNITUDE) & (np.abs(values) > MOST_GROWTH_OF_CLEAR * magnitude)
    wrong |= outside > MOST_SPANS * np.maximum(high - low, NARROWEST_SPAN * magnitude.max())
    far = outside > MOST_SPANS * np.maximum(high - low, NARROWEST_OF_SEVERAL * magnitude.max())
    wrong |= far & (far.sum(axis=1, keepdims=True) >= 3)
    if not wrong.any():
        norms = np.linalg.norm(values, axis=1, keepdims=True)
        wrong = (outside > 0) & (norms > 0) & (norms < recorded.min_norm / MOST_SHRINKAGE)
    if wrong.any():
        row, at = np.argwhere(wrong)[0]
        name = f" ({recorded.names[channels[at]]})" if recorded.names else ""
        raise UnlikeRecordingsError(
            f"{key} is {values[row, at]:.4g} in channel {channels[at]}{name}, where the recordings "
            f"have {low[at]:.4g} to {high[at]:.4g}.",
            "Send it in their units and channel order, and not normalized.",
        )


def _as_clip(value: Any) -> Clip | None:
    images = np.asarray(value)
    clip = images[None] if images.ndim == 3 else images
    is_clip = clip.dtype == np.uint8 and clip.ndim == 4 and clip.size and clip.shape[3] == 3
    return clip if is_clip else None


def _shape(clip: Clip) -> Shape:
    return clip.shape[1], clip.shape[2]


def _sizes(shapes: Iterable[Shape]) -> str:
    return format_list((f"{height} x {width}" for height, width in shapes), 4)


def has_recorded_aspect(shape: Shape, recorded: RecordedCamera) -> bool:
    """Returns whether the shape has an aspect ratio of the recordings."""
    ratios = {round(width / height, 1) for height, width in recorded.shapes}
    is_between = len(ratios) >= MANY_ASPECTS and min(ratios) <= shape[1] / shape[0] <= max(ratios)
    return is_between or any(same_aspect(shape, own) for own in recorded.shapes)


def _require_detail(
    camera: str, shape: Shape, size: FrameSize, recorded: RecordedCamera | None
) -> None:
    trained = min(size.height, size.width, *map(min, recorded.shapes if recorded else []))
    least = max(min(SMALLEST_SIDE, trained), trained // MOST_ENLARGEMENT if recorded else 0)
    if min(shape) < least:
        raise UnlikeRecordingsError(
            f"{camera} is only {_sizes([shape])} pixels, and the model sees {size.height} x "
            f"{size.width}. Send the camera's whole image."
        )


def _require_lit(camera: str, clip: Clip, recorded: RecordedCamera | None) -> None:
    # An export that knows no recordings has a card whose example sends black images.
    is_suspect = not recorded.has_blank_frames if recorded else clip.any()
    if is_suspect and is_blank(clip):
        seen = f" The recordings have {recorded.min} to {recorded.max}." if recorded else ""
        raise UnlikeRecordingsError(
            f"{camera} has only the values {format_list(np.unique(clip))}: it is blank, or floats "
            f"were cast to uint8.{seen} Scale an image to 0-255 before you cast it."
        )


def _require_no_other_bars(camera: str, clip: Clip, recorded: RecordedCamera) -> None:
    if inner := inside_black_bars(clip, recorded.black_bars):
        raise UnlikeRecordingsError(
            f"{camera} has black bars around an image of {_sizes([inner])}, and the recordings "
            f"are {_sizes(recorded.shapes)}. Set the camera to their aspect ratio."
        )


def _padded_as_trained(clip: Clip, size: FrameSize, recorded: RecordedCamera) -> Box | None:
    """Returns the box of an image that already has the size and the bars of `frames.fit=pad`."""
    if size.fit != "pad" or _shape(clip) != (size.height, size.width):
        return None
    boxes = (centered_box(_shape(clip), shape) for shape in recorded.shapes)
    for box in sorted(boxes, key=lambda box: clip[:, *box].size):
        content = clip[:, *box]
        if clip.sum() - content.sum() <= DARK_BAR * (clip.size - content.size):
            return box
    return None


def _inside_bars(clip: Clip, recorded: RecordedCamera, is_usable: bool) -> Box | None:
    """Returns the recorded image between a client's bars, if there are any.

    If the image `is_usable` as it is, what looks like bars may be the scene, so the test is
    stricter.
    """

    def is_likelier(box: Box) -> bool:
        """Returns whether the part looks like the training frames, and the whole does not."""
        if not (view := recorded.view):
            return False
        part, whole = (similarity(describe(clip[0, *b]).edges, view.edges) for b in (box, WHOLE))
        return part >= max(MATCH, 2 * whole)

    found = filter(None, (find_letterbox(clip, own) for own in recorded.shapes))
    for box, axis, is_black, is_sharp in sorted(found, key=lambda own: not own.is_sharp):
        if is_black and (usual := recorded.black_bars[axis]):  # the recordings have such bars too
            excess = black_shares(clip)[axis] - usual
            is_lit_between = is_sharp and inside_black_bars(clip, (0, 0)) is not None
            is_added = excess > THINNEST_BARS or (excess < -THINNEST_BARS and is_lit_between)
        else:
            is_added = is_sharp and (is_black or not recorded.has_flat_edges)
        if not is_usable or is_added or is_likelier(box):
            return box
    return None


def _other_aspect(
    key: str, shape: Shape, size: FrameSize, recorded: RecordedCamera
) -> UnlikeRecordingsError:
    return UnlikeRecordingsError(
        f"{key} is {_sizes([shape])} (height x width), and the recordings are "
        f"{_sizes(recorded.shapes)}, so with frames.fit={size.fit} the model would see the scene "
        "otherwise than in training. Send it in their aspect ratio, at any size."
    )


def _require_unpadded_calibration(camera: str, padded: Shape, observation: Observation) -> None:
    key = CALIBRATION.format(camera=camera)
    described = as_numbers(key, observation.get(key, [])).ravel()[:2]
    if described.tolist() == list(padded):
        raise RobomillError(
            f"{key} describes the padded image of {_sizes([padded])}, whose bars are cut off. "
            "Give the calibration of the camera's own image."
        )
