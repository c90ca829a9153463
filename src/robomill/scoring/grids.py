"""Draws a scene as one video that browsers play: a row for each view, a column for each panel."""

from fractions import Fraction
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from robomill.scoring.scenes import Scene
from robomill.scoring.video import write_video

SMALLEST_WIDTH = 256  # px; smaller frames are enlarged by a whole factor, so pixels stay sharp
BORDER, TITLE, PLOT = 4, 16, 96  # px
MOST_ROWS = 4  # further views go on to the right
GIVEN, BACKGROUND, INK = "#f09614", "#282828", "#dddddd"
CHANNEL_COLOURS = ["#4e9be6", "#f2666b", "#59c26a", "#e8c547", "#b687e8", "#4fd1c5", "#e88fc0"]
MIN_SECONDS = 2


def write_grid(folder: Path, scene: Scene, fps: float | None) -> Path:
    """An MP4, slowed if it is short, or a PNG of a single frame. What is given has a border."""
    frames = scene.panels[0].pictures.shape[1]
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
    views, frames, height, width, _ = scene.panels[0].pictures.shape
    factor = max(SMALLEST_WIDTH // width, 1)
    size = (factor * width, factor * height)
    step_x, step_y = size[0] + 2 * BORDER, size[1] + 2 * BORDER + TITLE
    blocks = -(-views // MOST_ROWS)
    rows = -(-views // blocks)
    right, bottom = blocks * len(scene.panels) * step_x, rows * step_y
    whole = (right, bottom + PLOT * bool(scene.actions))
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
    if scene.actions:
        _plot_actions(pen, scene, (0, bottom, right, bottom + PLOT), frame / max(frames - 1, 1))
    return canvas


def _plot_actions(
    pen: ImageDraw.ImageDraw, scene: Scene, box: tuple[int, int, int, int], progress: float
) -> None:
    """A colour for each channel, on one scale. The makers stand side by side."""
    left, top, right, bottom = box
    reach = max(1.0, *(float(np.abs(values).max()) for values in scene.actions.values()))
    width, top_line = (right - left) // len(scene.actions), top + TITLE
    middle, half = (top_line + bottom) / 2, (bottom - top_line) / 2 - 2 * BORDER
    for place, (maker, values) in enumerate(scene.actions.items()):
        x = left + place * width
        pen.text((x + BORDER, top + 3), f"{maker}: actions, up to ±{reach:.2g}", INK)
        if scene.actions_given:
            pen.rectangle((x, top_line, x + width - 1, bottom - 1), outline=GIVEN, width=2)
        edges = np.linspace(x + BORDER, x + width - BORDER, len(values) + 1)
        cursor = edges[0] + progress * (edges[-1] - edges[0])
        pen.line([(cursor, top_line), (cursor, bottom)], INK)
        xs = edges.repeat(2)[1:-1]  # each action holds for its step
        for channel, colour in zip(values.T, cycle(CHANNEL_COLOURS)):
            ys = (middle - half * channel / reach).repeat(2)
            pen.line(list(zip(xs.tolist(), ys.tolist(), strict=True)), colour, width=2)
