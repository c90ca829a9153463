"""Launches a whole prediction as one CUDA graph.

A policy's kernels are so short that the GPU would otherwise wait for the host.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple

import torch

from robomill.models.base import Batch
from robomill.utils.errors import ConfigError

MOST_GRAPHS = 32  # they share their working memory


@contextmanager
def recording(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, refusal: str, pool: Any = None
) -> Iterator[None]:
    """Captures a CUDA graph. If that fails, raises ConfigError with `refusal` and the cause.

    Other threads may use the GPU meanwhile, as the one that pins batches does.
    """
    gc.collect()  # freeing a dead graph in the middle of a recording would break it
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = error.__context__ or error  # ending a broken recording fails too
        raise ConfigError(f"{refusal} {cause}") from error


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    outputs: Batch


class CudaGraphCache:
    """Keeps one CUDA graph for each set of input shapes.

    A graph is captured at the second call with those shapes, so a single prediction pays nothing.
    """

    def __init__(self) -> None:
        self._seen: set[object] = set()
        self._recordings: dict[object, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._turn = Lock()  # two threads would write to the same inputs

    @torch.inference_mode(False)  # otherwise the cached inputs are writable only in that mode
    @torch.no_grad()
    def call(self, function: Callable[[Batch], Batch], batch: Batch) -> Batch:
        """Returns `function(batch)`, by replaying a graph if there is one.

        Batches with the same keys must come with the same `function`. It is not stored, since that
        would keep its model alive.
        """
        shapes = frozenset((key, values.shape, values.dtype) for key, values in batch.items())
        # Recording and replaying both go to the current device, which need not be the batch's.
        with self._turn, torch.cuda.device_of(next(iter(batch.values()))):
            if shapes not in self._recordings:
                if shapes not in self._seen or len(self._recordings) == MOST_GRAPHS:
                    self._seen.add(shapes)
                    return function(batch)
                self._recordings[shapes] = self._record(function, batch)
            graph, inputs, outputs = self._recordings[shapes]
            for key, place in inputs.items():
                place.copy_(batch[key])
            graph.replay()
            return {key: values.clone() for key, values in outputs.items()}

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Returns the capture stream. Graphs share memory only if captured on the same stream."""
        return torch.cuda.Stream()

    def _record(self, function: Callable[[Batch], Batch], batch: Batch) -> _Recording:
        graph, inputs = torch.cuda.CUDAGraph(), {k: values.clone() for k, values in batch.items()}
        refusal = (
            "The prediction cannot be recorded as a CUDA graph. If the model's class moves a "
            "value to or from the host, give it can_replay = False."
        )
        with recording(graph, self._stream, refusal, self._pool):
            return _Recording(graph, inputs, function(inputs))
