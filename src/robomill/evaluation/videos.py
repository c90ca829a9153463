"""Draws a clip as an MP4 for browsers, with a row for each view and a column for each panel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from robomill.config.model import Blueprint
from robomill.data.transforms.two_arm_layout import action_names
from robomill.evaluation.labels import (
    BACKGROUND,
    BORDER,
    COLOURS,
    GIVEN,
    INK,
    TITLE,
    channel_colours,
)
from robomill.evaluation.metrics import within_episodes
from robomill.models.base import Batch, Role
from robomill.models.encoders.codec import PICTURES

LARGEST_WIDTH = 512  # px
SMALLEST_WIDTH = 256  # px; smaller frames are enlarged by a whole factor, so pixels stay sharp
MOST_ROWS = 4  # further views go on to the right
MIN_SECONDS = 2
GIVEN_HEIGHT, CELL_HEIGHT, SMALLEST_CELL_WIDTH = 96, 80, 110  # px
MOST_CHANNELS = 8
SMALLEST_SPAN = 0.2  # so that noise about a resting channel does not look like motion
RULE = "#555555"

Box = tuple[float, float, float, float]
USUAL_FPS = 10


@dataclass(frozen=True)
class Panel:
    """One column of a video: its frames, and which of them are conditioning frames."""

    title: str
    pictures: NDArray[np.uint8]
    """(V, T, H, W, 3)"""
    given: NDArray[np.bool_]
    """(V, T)"""


@dataclass(frozen=True)
class Scene:
    """Everything that the video of one clip shows."""

    name: str
    """The stem of the file's name."""
    prompt: str | None
    cameras: list[str]
    panels: list[Panel]
    actions: dict[str, NDArray[np.float32]]
    """Steps x channels, normalized, by method."""
    actions_given: bool
    constant_channels: tuple[int, ...] = ()
    frame_step: int = 1
    """Actions from one frame to the next, or 0 if the frames do not go along with the actions."""
    words: dict[str, Any] | None = None
    """What the report says beside it, as JSON data."""
    channel_names: Sequence[str] = ()


def scene_of(
    name: str,
    prompt: str | None,
    blueprint: Blueprint,
    roles: Mapping[str, Role],
    clips: Mapping[str, Batch],
    row: int,
) -> Scene:
    """Builds the scene of one row, without padding. `clips` are by method, with `truth` first."""
    clip, stats = blueprint.samples.clip, blueprint.action_stats
    within = within_episodes(clips["truth"], clip)
    made = [batch["video"].shape[2] for batch in clips.values() if "video" in batch]
    frames, steps = min([*made, int(within["video"][row].sum())]), int(within["actions"][row].sum())
    panels = [
        Panel(
            maker if key == "video" else "control" if maker == "truth" else f"{maker}: control",
            shrunk(batch[key][row, :, :frames]),
            F.pad(roles[key].given, (0, frames))[:, :frames].numpy(),  # roles may end early
        )
        for key in reversed(PICTURES)
        for maker, batch in clips.items()
        if key in batch
    ]
    actions = {
        maker: batch["actions"][row, :steps, : len(stats.mean)].float().cpu().numpy()
        for maker, batch in clips.items()
        if stats and "actions" in batch
    }
    is_given = "actions" in roles and bool(roles["actions"].given)
    constant = tuple(np.flatnonzero(stats.constant).tolist()) if stats else ()
    return Scene(
        name,
        prompt,
        clip.cameras,
        panels,
        actions,
        is_given,
        constant,
        0 if clip.window.named else clip.window.frame_step,
        channel_names=action_names(blueprint.samples),
    )


def shrunk(views: Tensor) -> NDArray[np.uint8]:
    """Downscales (V, T, H, W, 3) frames by a whole factor, to at most `LARGEST_WIDTH`."""
    factor = -(-views.shape[3] // LARGEST_WIDTH)
    if factor > 1:
        small = (F.avg_pool2d(view.movedim(-1, 1).float(), factor) for view in views)
        views = torch.stack([view.round().byte().movedim(1, -1) for view in small])
    return views.cpu().numpy()


def write_grid(folder: Path, scene: Scene, fps: float | None) -> Path:
    """Writes an MP4, slowed if short, or a PNG of one frame. Conditioning frames get a border."""
    frames = scene.panels[0].pictures.shape[1] if scene.panels else 1
    path = folder / f"{scene.name}.{'png' if frames == 1 else 'mp4'}"
    folder.mkdir(parents=True, exist_ok=True)
    pictures = (_draw(scene, frame) for frame in range(frames))
    if frames == 1:
        next(pictures).save(path)
    else:
        slowest = frames / MIN_SECONDS
        write_video(path, pictures, Fraction(min(fps or slowest, slowest)).limit_denominator(1000))
    return path


def _draw(scene: Scene, frame: int) -> Image.Image:
    if not scene.panels:
        return plot_actions(scene, LARGEST_WIDTH, frame)
    views, frames, height, width, _ = scene.panels[0].pictures.shape
    factor = max(SMALLEST_WIDTH // width, 1)
    size = (factor * width, factor * height)
    step_x, step_y = size[0] + 2 * BORDER, size[1] + 2 * BORDER + TITLE
    is_one_still = frames == len(scene.panels) == 1  # its views go side by side
    blocks = min(views, MOST_ROWS) if is_one_still else -(-views // MOST_ROWS)
    rows = -(-views // blocks)
    right, bottom = blocks * len(scene.panels) * step_x, rows * step_y
    plot = plot_actions(scene, right, frame) if scene.actions else None
    whole = (right, bottom + (plot.height if plot else 0))
    canvas = Image.new("RGB", (whole[0] + whole[0] % 2, whole[1] + whole[1] % 2), BACKGROUND)
    pen = ImageDraw.Draw(canvas)
    for view, camera in enumerate(scene.cameras):
        for column, panel in enumerate(scene.panels):
            x, y = (view // rows * len(scene.panels) + column) * step_x, view % rows * step_y
            pen.rectangle((x, y, x + step_x, y + TITLE), BACKGROUND)  # over a long title before
            title = panel.title.replace("_", " ") + (f", {camera}" if views > 1 else "")
            pen.text((x + BORDER, y + 3), title, INK)
            if panel.given[view, frame]:
                pen.rectangle((x, y + TITLE, x + step_x - 1, y + step_y - 1), GIVEN)
            picture = Image.fromarray(panel.pictures[view, frame])
            picture = picture.resize(size, Image.Resampling.NEAREST)
            canvas.paste(picture, (x + BORDER, y + TITLE + BORDER))
    if plot:
        canvas.paste(plot, (0, bottom))
    return canvas


def plot_actions(scene: Scene, width: int, frame: int) -> Image.Image:
    """Draws the scene's actions, `width` pixels wide, with a cursor at `frame`."""
    plot = _by_maker if scene.actions_given else _by_channel
    return plot(scene, width, frame * scene.frame_step / len(scene.actions["truth"]))


def _by_maker(scene: Scene, width: int, progress: float) -> Image.Image:
    """Draws the methods side by side, with a color for each channel, on one scale."""
    canvas = Image.new("RGB", (width, GIVEN_HEIGHT), BACKGROUND)
    pen, each = ImageDraw.Draw(canvas), width // len(scene.actions)
    reach = max(1.0, *(float(np.abs(values).max()) for values in scene.actions.values()))
    for place, (maker, values) in enumerate(scene.actions.items()):
        x = place * each
        pen.text((x + BORDER, 3), f"{maker}: actions, up to ±{reach:.2g}", INK)
        box = (x, TITLE, x + each - 1, GIVEN_HEIGHT - 1)
        _frame(pen, box, GIVEN, progress)
        for channel, colour in zip(values.T, channel_colours(values.shape[1]), strict=True):
            _stairs(pen, box, (channel / reach + 1) / 2, colour)
    return canvas


def _by_channel(scene: Scene, width: int, progress: float) -> Image.Image:
    """Draws a cell for each of the channels that move most, with the methods overlaid."""
    spans = np.ptp(scene.actions["truth"], axis=0)
    moving = [c for c in np.argsort(-spans, kind="stable") if c not in scene.constant_channels]
    channels = sorted(moving[:MOST_CHANNELS])
    rows = max(-(-len(channels) // (width // SMALLEST_CELL_WIDTH or 1)), 1)
    columns = max(-(-len(channels) // rows), 1)
    canvas = Image.new("RGB", (width, TITLE + rows * CELL_HEIGHT), BACKGROUND)
    pen, each = ImageDraw.Draw(canvas), width // columns
    colours = dict(zip(scene.actions, [INK, *COLOURS], strict=False))
    legend = [(f"normalized actions, {len(channels)} of {len(spans)}:", INK), *colours.items()]
    x = float(BORDER)
    for text, colour in legend:
        pen.text((x, 3), text, colour)
        x += pen.textlength(text) + 2 * BORDER
    for place, channel in enumerate(channels):
        x, y = place % columns * each, TITLE + place // columns * CELL_HEIGHT
        lines = np.stack([values[:, channel] for values in scene.actions.values()])
        middle, span = (lines.min() + lines.max()) / 2, max(float(np.ptp(lines)), SMALLEST_SPAN)
        name = dict(enumerate(scene.channel_names)).get(channel) or str(channel)
        pen.text((x + BORDER, y + 3), _fitted(pen, name, each - 2 * BORDER), INK)
        reach = f"{middle - span / 2:.2f} to {middle + span / 2:.2f}"
        pen.text((x + BORDER, y + TITLE), reach, INK)
        box = (x + 1, y + 2 * TITLE, x + each - 2, y + CELL_HEIGHT - 1)
        _frame(pen, box, RULE, progress)
        for line, colour in zip(lines, colours.values(), strict=True):
            _stairs(pen, box, (line - middle) / span + 0.5, colour)
    return canvas


def _fitted(pen: ImageDraw.ImageDraw, name: str, width: int) -> str:
    """Returns a name on one line, or its end if it is too wide, since that tells channels apart."""
    name = " ".join(name.split())
    forms = (name, *(f"...{name[start:]}" for start in range(1, len(name))))
    return next((form for form in forms if pen.textlength(form) <= width), "")


def _frame(pen: ImageDraw.ImageDraw, box: Box, colour: str, progress: float) -> None:
    left, top, right, bottom = box
    pen.rectangle(box, outline=colour, width=2)
    cursor = left + BORDER + progress * (right - left - 2 * BORDER)
    pen.line([(cursor, top), (cursor, bottom)], INK)


def _stairs(pen: ImageDraw.ImageDraw, box: Box, heights: NDArray[np.float32], colour: str) -> None:
    """`heights` are in [0, 1]. Each action holds for its step."""
    left, top, right, bottom = box
    xs = np.linspace(left + BORDER, right - BORDER, len(heights) + 1).repeat(2)[1:-1]
    ys = (bottom - BORDER - heights * (bottom - top - 2 * BORDER)).repeat(2)
    pen.line(list(zip(xs.tolist(), ys.tolist(), strict=True)), colour, width=2)


def video_rate(fps: float | None) -> Fraction:
    """Returns the frame rate as a fraction, or `USUAL_FPS` if it is unknown."""
    return Fraction(fps or USUAL_FPS).limit_denominator(1001)


def write_video(path: Path, pictures: Iterator[Image.Image], rate: Fraction) -> None:
    """Encodes images of equal, even size as an H.264 MP4 that browsers can stream."""
    import av  # here, so that a training that writes no video runs without it

    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "14"})
        stream.codec_context.thread_count = 2  # the loaders need the other cores
        stream.pix_fmt = "yuv420p"
        for number, picture in enumerate(pictures):
            if not number:
                stream.width, stream.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
