"""Videos of some episodes of a closed loop."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from robomill.scoring.video import video_rate, write_video
from robomill.simulation.environment import Picture
from robomill.simulation.episode import Episode
from robomill.simulation.simulators import Simulators

LEAST_SIDE = 256  # px; a browser would blur what is smaller


def film(
    simulators: Simulators, episodes: Sequence[Episode], count: int, out: Path, fps: float | None
) -> list[dict[str, Any]]:
    """The first `count` successes and failures, so that none is picked for its looks."""
    chosen = [e for e in episodes if e.success][:count]
    chosen += [e for e in episodes if not e.success][:count]
    simulators.replay(chosen, lambda e, pictures: write_film(out / _file(e), pictures, fps))
    return [{"file": _file(episode)} | episode.record for episode in chosen]


def write_film(
    path: Path, pictures: Iterator[Picture], fps: float | None, frame_step: int = 1
) -> None:
    path.parent.mkdir(exist_ok=True)
    write_video(path, map(_enlarged, pictures), video_rate(fps) / frame_step)


def _file(episode: Episode) -> str:
    return f"videos/{'success' if episode.success else 'failure'}-{episode.seed}.mp4"


def _enlarged(picture: Picture) -> Image.Image:
    """To even sides, which H.264 needs."""
    image = Image.fromarray(picture)
    scale = -(-LEAST_SIDE // min(image.size))
    width, height = (side * scale + side * scale % 2 for side in image.size)
    return image.resize((width, height), Image.Resampling.NEAREST)
