"""Which samples a step sees: a function of the seed and the step, and of nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.config.training import TrainLength
from robomill.errors import ConfigError
from robomill.loading.mixture import Mixture, Share

_SHUFFLE, _SEEDS, _DROPOUT, _FIXED, _WINDOWS = range(5)  # independent streams of random numbers


class Draw(NamedTuple):
    window: int
    seed: int
    """Decides the sample's noise."""
    drops_text: bool = False


class Order:
    """An epoch shows each window or episode once. Its last batch is filled from its beginning.

    In a weighted mixture an epoch is as long, and each source goes through its own at its own pace.
    """

    def __init__(
        self,
        windows: Sequence[int],
        length: TrainLength,
        seed: int,
        text_dropout: float,
        shares: Sequence[Share] = (),
    ) -> None:
        """`windows` counts those of each episode."""
        self._counts = np.array(windows) if length.unit == "episodes" else None
        self._firsts = np.cumsum([0, *windows])
        self._items = len(windows) if length.unit == "episodes" else sum(windows)
        self.steps_per_epoch = length.steps_per_epoch(self._items)
        if not self.steps_per_epoch:
            raise ConfigError(
                f"train.drop_last=true leaves no batch: there are {self._items} training "
                f"{length.unit}, and train.batch_size={length.batch_size}. Lower it, or fill the "
                "batch with train.drop_last=false."
            )
        self._batch_size = length.batch_size
        self._seed = seed
        self._text_dropout = text_dropout
        self._epoch = -1
        self._shuffled = np.arange(0)
        ends = np.cumsum([0, *(share.episodes for share in shares)])
        items = ends if length.unit == "episodes" else self._firsts[ends]
        self.mixture = Mixture(shares, items.tolist(), seed) if shares else None

    def draws(self, step: int) -> list[Draw]:
        """The global batch of a step. The first step is 1."""
        size = self._batch_size
        windows = items = self._items_of(step)
        if self._counts is not None:
            within = self._random(_WINDOWS, step).integers(self._counts[items])
            windows = self._firsts[items] + within
        seeds = self._random(_SEEDS, step).integers(2**63, size=size)
        drops = self._random(_DROPOUT, step).random(size) < self._text_dropout
        return list(map(Draw, windows.tolist(), seeds.tolist(), drops.tolist()))

    def _items_of(self, step: int) -> NDArray[np.int64]:
        size = self._batch_size
        if self.mixture:
            return self.mixture.items(range((step - 1) * size, step * size))
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffled = self._random(_SHUFFLE, epoch).permutation(self._items)
        return self._shuffled.take(range(batch * size, (batch + 1) * size), mode="wrap")

    def _random(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([stream, number, self._seed])


def fixed_draws(windows: list[int]) -> list[Draw]:
    """Noise that is the same in every run and at every step, so that scores can be compared."""
    return [Draw(w, int(np.random.default_rng([_FIXED, w]).integers(2**63))) for w in windows]
