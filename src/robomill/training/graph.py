"""Records a whole optimiser step as a CUDA graph, so that the host launches it with one call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from robomill.errors import ConfigError
from robomill.models.model import Batch
from robomill.scoring.replay import recording

Figures = dict[str, Tensor]
WARM_UP = 2  # real steps, in which kernels are compiled and the optimiser makes its state


class GraphedStep:
    def __init__(
        self,
        step: Callable[[Sequence[Batch]], Figures],
        optimizer: torch.optim.Optimizer,
        device: torch.device,
    ) -> None:
        """Whatever changes between steps must reach `step` in its batches, or in a tensor."""
        self._step = step
        self._optimizer = optimizer
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the default one cannot be recorded
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0
        self._inputs: list[Batch] = []
        self._outputs: Figures = {}

    def __call__(self, micro_batches: Sequence[Batch]) -> Figures:
        self._calls += 1
        if self._calls <= WARM_UP:
            return self._warm_up(micro_batches)
        if not self._outputs:
            self._record(micro_batches)
        for places, batch in zip(self._inputs, micro_batches, strict=True):
            for key, place in places.items():
                place.copy_(batch[key], non_blocking=True)
        self._graph.replay()
        # The next replay overwrites its outputs.
        return dict(zip(self._outputs, torch.stack(list(self._outputs.values())), strict=True))

    def _warm_up(self, micro_batches: Sequence[Batch]) -> Figures:
        random_state = torch.cuda.get_rng_state(self._device)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            figures = self._step(micro_batches)
        torch.cuda.current_stream().wait_stream(self._stream)
        if not torch.equal(random_state, torch.cuda.get_rng_state(self._device)):
            raise ConfigError(
                "train.cuda_graph=true: the model draws from torch's generator, as dropout does, "
                "and a recomputed block would draw anew. Set it to false."
            )
        return figures

    def _record(self, micro_batches: Sequence[Batch]) -> None:
        self._inputs = [
            {key: values.to(self._device, copy=True) for key, values in batch.items()}
            for batch in micro_batches
        ]
        for group in self._optimizer.param_groups:
            group["capturable"] = True
        refusal = (
            "train.cuda_graph=true: the step cannot be recorded. A loss must not read a value "
            "on the host, or copy one from there. Set it to false."
        )
        with recording(self._graph, self._stream, refusal):
            self._outputs = self._step(self._inputs)
