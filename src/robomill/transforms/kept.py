"""Whether the statistics of an earlier model can serve other data."""

import numpy as np

from robomill.config.data import NormalizerConfig
from robomill.config.model import ChannelStats
from robomill.errors import ConfigError, some
from robomill.transforms.normalizer import Normalizer

REMEDY = "Set init.normalizer=refit."


def reach(
    column: str,
    kept: ChannelStats,
    own: ChannelStats,
    config: NormalizerConfig,
    channels: list[int] | None,
) -> float:
    """The largest value that the `kept` ones make of the data's `channels`. Raises if unfit."""
    if len(kept.mean) != len(own.mean):
        raise ConfigError(
            f"{column} has {len(own.mean)} channels, and the statistics of init have "
            f"{len(kept.mean)}. {REMEDY}"
        )
    is_read = np.isin(range(len(own.mean)), channels or range(len(own.mean)))
    extremes = np.array([own.min, own.max])
    strays = (np.abs(extremes - kept.mean) > config.tolerance).any(0)
    if (lost := np.flatnonzero(is_read & strays & kept.constant)).size:
        raise ConfigError(
            f"The channels {some(lost)} of {column} were constant for init, and have other values "
            f"here, which the model would never see. {REMEDY}"
        )
    peaks = np.abs(Normalizer(kept, config.mode).normalise(extremes)).max(0) * is_read
    if peaks.max() > config.limit:
        raise ConfigError(
            f"With the statistics of init, channel {peaks.argmax()} of {column} reaches "
            f"{peaks.max():.3g}, above normalizer.limit={config.limit:g}. {REMEDY}"
        )
    return float(peaks.max())
