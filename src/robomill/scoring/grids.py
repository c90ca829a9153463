"""Draws a scene as one video that browsers play: a row for each view, a column for each panel."""

from fractions import Fraction
from pathlib import Path

from PIL import Image, ImageDraw

from robomill.scoring.action_plots import plot_actions
from robomill.scoring.look import BACKGROUND, BORDER, GIVEN, INK, TITLE
from robomill.scoring.scenes import Scene
from robomill.scoring.video import write_video

SMALLEST_WIDTH = 256  # px; smaller frames are enlarged by a whole factor, so pixels stay sharp
MOST_ROWS = 4  # further views go on to the right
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
