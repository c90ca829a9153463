"""Frames that stay in the device's memory, so that a step is sent only their numbers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from robomill.errors import ConfigError
from robomill.store.frames import Clip, FrameStore

MOST_MEMORY = 0.5  # of what is free; the training needs the rest


class FrameNumbers:
    """Stands in for a store in the loader's workers, which must not touch the device."""

    def __init__(self, rows: Mapping[int, int]) -> None:
        """`rows` are those of each episode."""
        self.rows = rows
        self._firsts = dict(zip(rows, accumulate(rows.values(), initial=0), strict=False))

    def batch(self, clips: Sequence[Clip]) -> NDArray[np.int64]:
        return np.array([np.add(rows, self._firsts[episode]) for episode, rows in clips])


class ResidentFrames:
    def __init__(
        self, stores: Mapping[str, FrameStore], numbers: FrameNumbers, device: torch.device
    ) -> None:
        """`stores` are by their key in a batch."""
        first, total = next(iter(numbers.rows)), sum(numbers.rows.values())
        pictures = {key: store.read(first, [0])[:, 0] for key, store in stores.items()}
        _require_room(total * sum(each.nbytes for each in pictures.values()), device)
        self._frames = {
            key: torch.empty(total, *each.shape, dtype=torch.uint8, device=device)
            for key, each in pictures.items()
        }
        for key, store in stores.items():
            places = self._frames[key].split(list(numbers.rows.values()))
            for episode, place in zip(numbers.rows, places, strict=True):
                place.copy_(torch.from_numpy(store.read(episode, range(len(place)))).movedim(0, 1))

    def fill(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """With pictures (B, V, T, H, W, 3) in place of their numbers (B, T)."""
        return batch | {key: held[batch[key]].movedim(2, 1) for key, held in self._frames.items()}


def _require_room(need: int, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    if need > MOST_MEMORY * free:
        raise ConfigError(
            f"train.resident_frames=true: the frames take {need / 2**30:.1f} GiB, over half of "
            f"the {free / 2**30:.1f} GiB that are free on {device}. Set it to false."
        )
