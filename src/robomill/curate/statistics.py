"""Exact statistics of a column."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from robomill.config.model import ChannelStats


def describe(channels: Iterable[NDArray[np.float64]], tolerance: float) -> ChannelStats:
    """`channels` gives all values of one channel at a time, which bounds the memory."""
    table = np.array(
        [
            [values.min(), values.max(), values.mean(), values.std(), *_quantiles(values)]
            for values in channels
        ]
    )
    low, high, mean, std, q01, q99 = table.T
    return ChannelStats(
        min=low.tolist(),
        max=high.tolist(),
        # Rounding can take the mean of equal values outside their range.
        mean=mean.clip(low, high).tolist(),
        std=np.where(low == high, 0, std).tolist(),
        q01=q01.tolist(),
        q99=q99.tolist(),
        constant=(high - low < tolerance).tolist(),
    )


def _quantiles(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.quantile(values, [0.01, 0.99])
