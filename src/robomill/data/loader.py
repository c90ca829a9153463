"""The dataloader, which feeds one rank its share of each step's samples."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robomill.data.dataset import WindowDataset
from robomill.data.sampler import StepSampler
from robomill.utils.errors import SourceError

T = TypeVar("T")
R = TypeVar("R")
MicroBatches = list[dict[str, Tensor]]


def batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Splits `items` into consecutive chunks of `size`. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Works like `map`, but reads the next item in a thread, so that a GPU does not wait for it."""
    with ThreadPoolExecutor(1) as thread:
        current = None
        for item in items:
            following = thread.submit(read, item)
            if current:
                yield current.result()
            current = following
        if current:
            yield current.result()


def training_batches(
    samples: WindowDataset,
    order: StepSampler,
    steps: range,
    *,
    share: slice,
    micro_batch_size: int,
    workers: int,
    prefetch: int,
    pin: bool,
) -> Iterator[MicroBatches]:
    """Yields, for each of `steps`, the micro-batches of this rank's `share` of the global batch."""
    loader = DataLoader(
        _Shares(samples, order, share, micro_batch_size),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        prefetch_factor=prefetch if workers else None,
        pin_memory=pin,
        worker_init_fn=_outlive_sigterm,
    )
    return map(_raise_if_error, iter(loader))


class _Shares(Dataset[MicroBatches | SourceError]):
    def __init__(
        self, samples: WindowDataset, order: StepSampler, share: slice, micro_batch_size: int
    ) -> None:
        self._samples = samples
        self._order = order
        self._share = share
        self._micro_batch_size = micro_batch_size

    def __getitem__(self, step: int) -> MicroBatches | SourceError:
        share = self._order.draws(step)[self._share]
        try:
            return [self._samples.batch(draws) for draws in batched(share, self._micro_batch_size)]
        except SourceError as error:  # raised in a worker, it would gain a traceback
            return error


def _raise_if_error(item: MicroBatches | SourceError) -> MicroBatches:
    if isinstance(item, SourceError):
        raise item
    return item


def _outlive_sigterm(worker: int) -> None:
    """Ignores SIGTERM. Slurm sends it to all processes, and a rank needs its workers to save."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
