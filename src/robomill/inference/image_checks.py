"""Recognizes images that a client has padded with bars, flipped, or sent as BGR.

An image is compared with the mean of the training frames by its edges, which other scenes do not
share by chance. Where the view varies too much to have such a mean, nothing is recognized.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from robomill.config.export import TypicalView
from robomill.data.episode import Picture
from robomill.data.episode_view import FLIPPED_AXES

Clip = NDArray[np.uint8]
"""T x H x W x 3."""
Shape = tuple[int, int]
Box = tuple[slice, slice]
"""The row slice and the column slice of a part of an image."""

WHOLE: Box = (slice(None), slice(None))
ROUNDING = 1.5  # pixels by which libraries differ in the size of a scaled image
ASPECT_TOLERANCE = 0.05  # sides are often rounded to multiples of 16 or 32, as 16:9 to 832 x 480
NEGLIGIBLE_BARS = 0.02  # as a share of the image
NOISE = 4  # gray levels by which a codec disturbs a flat bar
BAR_SHARE = 0.15  # a line with less than this share of the image's contrast belongs to the bar
FLATNESS = 0.02  # the share of that contrast by which a whole bar may differ from its color
THINNEST_BARS = 0.06  # as a share of the image; cameras leave thinner black edges by themselves
SAMPLED_PIXELS = 64  # along each line
CELLS = 18  # along each side, of which the outer ones are lost to the filter
MATCH = 0.4  # a correlation; frames of unrelated scenes stay near 0.2 or below
MARGIN = 0.2  # by which a flipped image must match better than any flipped training frame
NEARLY = 0.8  # a flipped image must reach this share of the training frames' median correlation
CLEAR_TINT = 0.08  # a weaker one can change its sign with the daylight
TINT_TOLERANCE = 0.02
FEWEST_FRAMES = 24  # from 8 episodes; with fewer, object positions are mistaken for the scene
FLIP_FAULTS = {
    "vertical": "upside down. Flip it with image[::-1]",
    "horizontal": "mirrored. Flip it with image[:, ::-1]",
    "both": "turned by 180°. Turn it with image[::-1, ::-1]",
}


class Letterbox(NamedTuple):
    """Where an image lies between the bars that pad it."""

    box: Box
    """The part of the image between the bars."""
    axis: int
    """0 if the bars are rows, and 1 if they are columns."""
    is_black: bool
    is_sharp: bool
    """Whether a bar ends exactly where expected. Otherwise the bars may be part of the scene."""


def same_aspect(shape: Shape, recorded: Shape, tolerance: float = ASPECT_TOLERANCE) -> bool:
    """Returns whether a recorded image would fill `shape`, up to a pixel or `tolerance`."""
    axis, length = _fitted(shape, recorded)
    return shape[axis] - length <= max(1, tolerance * shape[axis])


def centered_box(shape: Shape, recorded: Shape) -> Box:
    """Returns where openpi's `resize_with_pad` puts a recorded image in one of this shape."""
    axis, length = _fitted(shape, recorded)
    size = max(int(length), 1)
    return _box(axis, (shape[axis] - size) // 2, size)


def find_letterbox(clip: Clip, recorded: Shape) -> Letterbox | None:
    """Finds an image of the recorded aspect ratio between bars of one color, or beside one."""
    shape = clip.shape[1], clip.shape[2]
    if same_aspect(shape, recorded, NEGLIGIBLE_BARS):
        return None
    axis, length = _fitted(shape, recorded)
    centered = centered_box(shape, recorded)
    inside = centered[axis]
    for edge in filter(_is_flat, _edges(clip, axis)):
        color = np.median(edge, axis=0)
        contrast = np.abs(_lines(clip, axis) - color).mean(axis=(1, 2))
        content, is_black = _content(contrast), bool(color.max() <= NOISE)
        if not content:
            return None
        # The image's own edges may be as dark as the bars, or a codec may have blurred them.
        is_padded = is_black and _is_flat_around(contrast, inside)
        is_inside = inside.start <= content.start and content.stop <= inside.stop
        is_framed = abs(len(content) - length) <= ROUNDING and _is_flat_around(contrast, content)
        if is_framed and not (is_padded and is_inside):
            return Letterbox(_box(axis, content.start, len(content)), axis, is_black, is_sharp=True)
        if is_padded:
            gap = min(abs(content.start - inside.start), abs(content.stop - inside.stop))
            return Letterbox(centered, axis, is_black, is_sharp=gap <= 1)
    return None


def inside_black_bars(clip: Clip, usual_shares: tuple[float, float]) -> Shape | None:
    """Returns the shape of what lies between two equal black bars with sharp edges, if any.

    Bars that take no more than the `usual_shares` of rows and columns are ignored.
    """
    for axis in _black_axes(clip):
        lines = _lines(clip, axis)
        content = _content(lines.mean(axis=(1, 2)))
        before, after = content.start, len(lines) - content.stop
        is_wide = (before + after) / len(lines) > usual_shares[axis] + THINNEST_BARS
        if not (content and is_wide and before >= 2 and abs(before - after) <= 1):
            continue
        bars = np.r_[lines[:before], lines[content.stop :]]
        is_lit = lines[[content[0], content[-1]]].any(axis=-1).mean() > 0.9
        if is_lit and np.median(bars) == 0 and bars.mean() <= NOISE / 2:
            return (len(content), clip.shape[2]) if axis == 0 else (clip.shape[1], len(content))
    return None


def black_shares(clip: Clip) -> list[float]:
    """Returns the shares of the rows and of the columns that black bars on both sides take.

    An image that is dark all over has no bars.
    """
    shares = [0.0, 0.0]
    for axis in _black_axes(clip):
        brightness = _lines(clip, axis).mean(axis=(1, 2))
        shares[axis] = float((brightness < min(NOISE, BAR_SHARE * brightness.max())).mean())
    return shares


def has_flat_edges(clip: Clip) -> bool:
    """Returns whether any outermost row or column has one color throughout the clip."""
    return any(_is_flat(edge) for axis in (0, 1) for edge in _edges(clip, axis))


def _black_axes(clip: Clip) -> list[int]:
    return [axis for axis in (0, 1) if _edges(clip, axis).max() <= NOISE]


def _is_flat(line: NDArray[np.uint8]) -> bool:
    return bool(np.ptp(line, axis=0).max() <= NOISE)


def _is_flat_around(contrast: NDArray[np.float64], part: slice | range) -> bool:
    """Returns whether the lines around `part` have a bar's color, unlike a dark scene's."""
    bars = np.r_[contrast[: part.start], contrast[part.stop :]]
    most = min(NOISE / 2, FLATNESS * contrast[part.start : part.stop].mean())
    return bool(len(bars) and bars.mean() <= most)


def _edges(clip: Clip, axis: int) -> NDArray[np.uint8]:
    """Samples the first and the last line."""
    return _lines(clip[:, [0, -1]] if axis == 0 else clip[:, :, [0, -1]], axis)


def _fitted(shape: Shape, recorded: Shape) -> tuple[int, float]:
    """Returns the axis that a recorded image leaves unfilled, and its length along that axis."""
    height, width = recorded
    if height * shape[1] <= width * shape[0]:
        return 0, height / (width / shape[1])
    return 1, width / (height / shape[0])


def _lines(clip: Clip, axis: int) -> NDArray[np.uint8]:
    """Samples the rows (axis 0) or columns of all frames, as lines x pixels x 3."""
    lines = np.moveaxis(clip, 1 + axis, 0)
    return lines[:, :, :: max(1, lines.shape[2] // SAMPLED_PIXELS)].reshape(len(lines), -1, 3)


def _content(contrast: NDArray[np.float64]) -> range:
    """Returns the lines from the first to the last that differ from a bar."""
    (differing,) = np.nonzero(contrast > BAR_SHARE * np.quantile(contrast, 0.9))
    return range(differing[0], differing[-1] + 1) if len(differing) else range(0)


def _box(axis: int, start: int, size: int) -> Box:
    part = slice(start, start + size)
    return (part, slice(None)) if axis == 0 else (slice(None), part)


class Descriptor(NamedTuple):
    """Summarizes an image, whatever its size and brightness."""

    edges: NDArray[np.float64]
    """The Laplacian of its gray levels on a coarse grid, with a norm of 1 unless it is flat."""
    tint: float
    """Its red minus its blue, over their sum."""


def describe(image: Picture) -> Descriptor:
    """Computes the descriptor of an H x W x 3 RGB image."""
    down, across = (max(1, side // (4 * CELLS)) for side in image.shape[:2])
    # Pillow would copy a strided array byte by byte.
    small = Image.fromarray(np.ascontiguousarray(image[down // 2 :: down, across // 2 :: across]))
    cells = np.asarray(small.resize((CELLS, CELLS), Image.Resampling.BOX), np.float64)
    gray, (red, _, blue) = cells.sum(axis=-1), cells.mean(axis=(0, 1))
    edges = np.diff(gray, 2, axis=0)[:, 1:-1] + np.diff(gray, 2, axis=1)[1:-1]
    return Descriptor(_unit(edges), float((red - blue) / (red + blue or 1)))


def typical_view(frames: Sequence[Descriptor]) -> TypicalView | None:
    """Averages the training frames. Returns None if they are too few, or differ too much."""
    if len(frames) < FEWEST_FRAMES:
        return None
    mean = _unit(np.mean([frame.edges for frame in frames], axis=0)).round(3).ravel().tolist()
    usual = float(np.median([similarity(frame.edges, mean) for frame in frames]))
    if usual < MATCH:
        return None
    by_chance = max(_best_flip(frame.edges, mean)[0] for frame in frames)
    tints = [frame.tint for frame in frames]
    return TypicalView(
        edges=mean,
        flip_threshold=round(max(MATCH, NEARLY * usual, by_chance + MARGIN), 3),
        tints=(round(min(tints), 3), round(max(tints), 3)),
    )


def similarity(edges: NDArray[np.float64], mean: list[float]) -> float:
    """Returns the cosine similarity, from -1 to 1, of an image's edges and the mean edges."""
    return float(edges.ravel() @ mean)


def view_fault(image: Descriptor, view: TypicalView, *, mirrored: bool = False) -> str | None:
    """Says how an image differs from the typical view and how to fix it, if that is clear.

    `mirrored` accepts mirror images.
    """
    own, (best, flip) = similarity(image.edges, view.edges), _best_flip(image.edges, view.edges)
    if best >= max(view.flip_threshold, 2 * own):
        return None if mirrored and flip == "horizontal" else FLIP_FAULTS[flip]
    low, high = view.tints
    is_tinted = low >= CLEAR_TINT or high <= -CLEAR_TINT
    if own >= MATCH and is_tinted and low - TINT_TOLERANCE <= -image.tint <= high + TINT_TOLERANCE:
        return "in BGR order. Send RGB, as image[..., ::-1]"
    return None


def _best_flip(edges: NDArray[np.float64], mean: list[float]) -> tuple[float, str]:
    return max((similarity(np.flip(edges, FLIPPED_AXES[flip]), mean), flip) for flip in FLIP_FAULTS)


def _unit(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values / (float(np.linalg.norm(values)) or 1)
