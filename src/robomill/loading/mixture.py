"""Interleaves sources in exact proportions. No sample's source is left to chance."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robomill.errors import ConfigError, some

Numbers = NDArray[np.int64]
_STREAM = 5  # of random numbers, beside those of loading.order


class Share(NamedTuple):
    source: str
    weight: float
    episodes: int


def shares_of(weights: Mapping[str, float], training: Mapping[str, Sized]) -> list[Share]:
    """`weights` are those that are set, and `training` has each source's episodes, in order."""
    if idle := [source for source in weights if source not in training]:
        raise ConfigError(
            f"The source {some(idle)} has a weight, but no episode to train on. "
            "Take its weight out, or keep some of its episodes for training."
        )
    if not weights:
        return []
    return [Share(source, weights.get(source, 1), len(own)) for source, own in training.items()]


class Mixture:
    def __init__(self, shares: Sequence[Share], ends: Sequence[int], seed: int) -> None:
        """The items of source n, its windows or episodes, run from `ends[n]` to `ends[n + 1]`."""
        self._sources = [share.source for share in shares]
        self._weights = [share.weight for share in shares]
        self._ranges = list(starmap(range, pairwise(ends)))
        self._seed = seed
        self._last: dict[int, tuple[int, Numbers]] = {}

    def items(self, samples: range) -> Numbers:
        """Samples are counted over the whole run."""
        items, places = np.empty(len(samples), np.int64), np.arange(len(samples))
        waiting = np.array(samples)
        for source, share in enumerate(self._shares_of_the_rest()):
            before = _taken(waiting, share)
            is_own = _taken(waiting + 1, share) > before
            items[places[is_own]] = [self._item(source, n) for n in before[is_own].tolist()]
            places, waiting = places[~is_own], (waiting - before)[~is_own]
        return items

    def counts(self, samples: int) -> dict[str, int]:
        """How many of the run's first samples are each source's."""
        counts = {}
        for source, share in zip(self._sources, self._shares_of_the_rest(), strict=True):
            counts[source] = int(_taken(np.array(samples), share))
            samples -= counts[source]
        return counts

    def _shares_of_the_rest(self) -> Iterator[float]:
        """Each source takes its share of the samples that the ones before it leave."""
        return (weight / sum(self._weights[n:]) for n, weight in enumerate(self._weights))

    def _item(self, source: int, number: int) -> int:
        own = self._ranges[source]
        turn, place = divmod(number, len(own))
        if source not in self._last or self._last[source][0] != turn:
            random = np.random.default_rng([_STREAM, source, turn, self._seed])
            self._last[source] = turn, random.permutation(len(own))
        return own[self._last[source][1][place]]


def _taken(samples: Numbers, share: float) -> Numbers:
    return np.floor(samples * share + 0.5).astype(np.int64)
