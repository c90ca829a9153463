"""Saves every step of an episode in a simulator's worker, for the job to gather into a dataset.

Rendering and compressing are the slow parts of a recording, so all workers do them at once. They
may have no library but NumPy, which is why the PNGs are put together here.
"""

import hashlib
import pickle
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robomill.envs.base import Environment, Outcome, Picture, Values, View
from robomill.envs.episode import EpisodeKey, copied_view
from robomill.envs.messages import PROTOCOL
from robomill.utils.errors import ConfigError

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_FILTER_UP = 2  # a row is stored as its difference from the row above


class Taping(NamedTuple):
    """Says where episodes are saved, and with which images."""

    folder: str
    cameras: list[str]
    flipped_axes: tuple[int, ...]

    def path(self, key: EpisodeKey) -> Path:
        """Returns an episode's file. A task's name may be any text, so it is hashed."""
        return Path(self.folder, hashlib.sha256(str(key).encode()).hexdigest())


class TapedEpisode(NamedTuple):
    """The steps of one episode, without arrays, whose pickles depend on NumPy's version."""

    pngs: dict[str, list[bytes]]
    histograms: dict[str, list[list[int]]]
    """Counts how often each level occurs in each color, as (3, 256) for each camera."""
    states: list[list[float]]
    actions: list[list[float]]
    rewards: list[float]
    successes: list[bool]

    @classmethod
    def load(cls, path: Path) -> "TapedEpisode":
        """Reads what a worker of this job has saved."""
        return cls(*pickle.loads(path.read_bytes()))


class Tape(Environment):
    """Wraps a simulator for one episode, and keeps each action with the observation before it."""

    def __init__(self, environment: Environment, key: EpisodeKey, taping: Taping) -> None:
        self._environment, self._path, self._taping = environment, taping.path(key), taping
        self._view: View | None = None
        self._steps = TapedEpisode({name: [] for name in taping.cameras}, {}, [], [], [], [])
        self._counts = {name: np.zeros((3, 256), np.int64) for name in taping.cameras}

    def reset(self, seed: int) -> None:
        raise NotImplementedError("A tape holds the one episode that it was made for.")

    def observe(self) -> View:
        self._view = self._view or copied_view(self._environment)
        return self._view

    def step(self, action: Values) -> Outcome:
        view, steps = self.observe(), self._steps
        for name, pngs in steps.pngs.items():
            image = np.flip(view.cameras[name], self._taping.flipped_axes)
            pngs.append(png(image))
            for color, counts in enumerate(self._counts[name]):
                counts += np.bincount(image[..., color].ravel(), minlength=256)
        steps.states.append(view.state.tolist())
        steps.actions.append(action.tolist())
        self._view, outcome = None, self._environment.step(action)
        steps.rewards.append(float(outcome.reward))
        steps.successes.append(bool(outcome.success))
        return outcome

    def save(self) -> None:
        """Writes the steps to the episode's file."""
        histograms = {name: counts.tolist() for name, counts in self._counts.items()}
        fields: tuple[Any, ...] = tuple(self._steps._replace(histograms=histograms))
        self._path.write_bytes(pickle.dumps(fields, PROTOCOL))


def revealed_channels(view: View) -> list[bool]:
    """Returns for each channel of a view's state whether the simulator gives its value."""
    return list(map(bool, np.isfinite(view.state)))


def require_recordable(environment: str, column: str, revealed: list[bool]) -> None:
    """Raises unless a simulator gives a state with no hidden channels, to record as `column`."""
    if not (revealed and all(revealed)):
        raise ConfigError(
            f"{environment} gives {sum(revealed)} of its state's {len(revealed)} channels, so "
            f"{column} cannot be recorded. Have the adapter give them all, or set "
            "dataset.state=null."
        )


def png(image: Picture) -> bytes:
    """Encodes an (H, W, 3) image as PNG."""
    height, width, _ = image.shape
    rows = image.reshape(height, -1)
    lines = np.full((height, 1 + 3 * width), PNG_FILTER_UP, np.uint8)
    lines[0, 1:], lines[1:, 1:] = rows[0], rows[1:] - rows[:-1]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),  # 8 bits, RGB
        b"IDAT" + zlib.compress(lines.tobytes(), 1),
        b"IEND",
    ]
    return PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
