"""Feeds one rank its share of each step's samples."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robomill.config.training import TrainConfig
from robomill.loading.order import Order
from robomill.loading.samples import Samples

T = TypeVar("T")


def in_lots(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def training_batches(
    samples: Samples, order: Order, train: TrainConfig, steps: range, rank: int, *, pin: bool
) -> Iterator[list[dict[str, Tensor]]]:
    """For each of `steps`, the rank's micro-batches."""
    loader = DataLoader(
        _Shares(samples, order, train, rank),
        batch_size=None,
        sampler=steps,
        num_workers=train.workers,
        pin_memory=pin,
    )
    return iter(loader)


class _Shares(Dataset[list[dict[str, Tensor]]]):
    def __init__(self, samples: Samples, order: Order, train: TrainConfig, rank: int) -> None:
        self._samples = samples
        self._order = order
        self._share = slice(rank, None, train.ranks)
        self._pass_size = train.pass_size

    def __getitem__(self, step: int) -> list[dict[str, Tensor]]:
        share = self._order.draws(step)[self._share]
        return [self._samples.batch(draws) for draws in in_lots(share, self._pass_size)]
