"""Compiles a model's blocks, caches the result across attempts, and records CUDA graphs.

A compiler bug need not crash: the first losses are right, and the run then learns little. So a
compiled block's first gradients are checked against those of the eager one.

Inductor and Triton cache on the node's local disk, since they are not safe on a shared one. A
requeued job may get another node, so the caches are archived for each kind of node.
"""

import io
import logging
import platform
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robomill.artifacts.spec import digest
from robomill.inference.compiling import OPTIONS, compiled
from robomill.inference.cuda_graphs import recording
from robomill.models.base import Batch
from robomill.training.blocks import Shapes, buffers_restored, cut_off, shapes_in, tensors_in
from robomill.utils.errors import ConfigError, format_list
from robomill.utils.files import write_bytes

log = logging.getLogger(__name__)

# A sum over tokens gets several tilings timed, since the first guess can be four times slower.
TUNED: dict[str, Any] = OPTIONS | {"max_autotune_pointwise": True}
TUNED_FROM = 2**24  # weights of a block; with fewer, the timing takes longer than it saves
# Fractions of a gradient's own norm, and of the largest one's. Rounding to bf16 gives about 0.01.
OWN_TOLERANCE, SHARED_TOLERANCE = 0.5, 0.01
# As small as the gradient of a mean over millions of values. Stray memory that a faulty kernel
# reads would hide beside larger ones.
SCALE = 2**-24
MEMBER = "artifacts"
Figures = dict[str, Tensor]
WARM_UP = 2  # real steps, in which kernels are compiled and the optimizer creates its state


def compile_block(block: nn.Module) -> None:
    """Compiles a block's `forward` in place, and checks its gradients at each new input shape."""
    plain, size = block.forward, sum(weight.numel() for weight in block.parameters())
    fast = compiled(plain, TUNED if size >= TUNED_FROM else OPTIONS)
    checked: set[Shapes] = set()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and (shapes := shapes_in((args, kwargs))) not in checked:
            before = _random_state()
            expected = _gradients(block, plain, args, kwargs)
            if _random_state() == before:  # or the compiled block would draw other numbers
                _require_same(block, expected, _gradients(block, fast, args, kwargs))
            checked.add(shapes)
        return fast(*args, **kwargs)

    block.forward = forward


def _gradients(
    block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> dict[str, Tensor]:
    """Returns the gradients of a fixed, randomly weighted sum of the outputs."""
    args, kwargs = cut_off((args, kwargs))
    inputs = {f"input {n}": tensor for n, tensor in enumerate(_learning((args, kwargs)))}
    inputs |= {name: weight for name, weight in block.named_parameters() if weight.requires_grad}
    with buffers_restored(block):
        outputs = _learning(forward(*args, **kwargs))
        if not outputs:
            return {}
        random = torch.Generator(outputs[0].device).manual_seed(0)
        weights = [torch.empty_like(out).normal_(std=SCALE, generator=random) for out in outputs]
        with torch.autocast(outputs[0].device.type, enabled=False):
            gradients = torch.autograd.grad(
                outputs, [*inputs.values()], weights, materialize_grads=True
            )
    return dict(zip(inputs, gradients, strict=True))


def _random_state() -> list[int]:
    on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else []
    return torch.get_rng_state().tolist() + on_gpu


def _learning(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.requires_grad]


def _require_same(block: nn.Module, expected: dict[str, Tensor], found: dict[str, Tensor]) -> None:
    norms = {name: gradient.float().norm() for name, gradient in expected.items()}
    if not all(norm.isfinite() for norm in norms.values()):  # which is no fault of the compiler
        return
    floor = SHARED_TOLERANCE * max(norms.values(), default=0)
    errors = {name: (found[name].float() - expected[name]).norm() for name in expected}
    if wrong := [n for n, error in errors.items() if not error <= OWN_TOLERANCE * norms[n] + floor]:
        raise ConfigError(
            f"train.compile=true: compiled by torch {torch.__version__}, a {type(block).__name__} "
            f"gets wrong gradients for {format_list(wrong)}. Set it to false, or use another torch."
        )


class CompileCache:
    """Saves and restores one rank's compiled code. Losing the files only slows the start."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder / digest(node_kind(device))
        self._saved: set[str] = set()

    def restore(self) -> None:
        """Fills this node's caches. Torch uses an entry only for the graph that it was made for."""
        for file in self._folder.glob("[!.]*.zip"):
            try:
                with zipfile.ZipFile(file) as archive:  # which checks a checksum
                    torch.compiler.load_cache_artifacts(archive.read(MEMBER))
            except Exception as error:  # damage takes many forms, and none is worth a stop
                log.warning(f"{file} is dropped, since it did not load: {error}")
                with suppress(OSError):
                    file.unlink()

    def save(self) -> None:
        """Writes a file for the graphs that this rank has compiled or reused since the last call.

        No file can replace an earlier one: of each call's bytes, torch loads only what was new.
        A file is named after its graphs, so ranks with the same ones share it.
        """
        if not (saved := torch.compiler.save_cache_artifacts()):
            return
        artifacts, listed = saved
        # Properties such as `aot_autograd_artifacts` are None until torch imports that cache.
        graphs = {*listed.artifacts["inductor"], *listed.artifacts["aot_autograd"]} - self._saved
        self._saved |= graphs
        file = self._folder / f"{digest(sorted(graphs))}.zip"
        with suppress(OSError):  # a full disk is the checkpoint's to report
            if graphs and not file.exists():
                with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
                    archive.writestr(MEMBER, artifacts)
                write_bytes(file, content.getvalue())


def node_kind(device: torch.device) -> list[object]:
    """Returns what two nodes must have in common for one to run the other's compiled code."""
    kind: list[object] = [torch.__version__, platform.python_version(), platform.libc_ver()]
    kind += [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    with suppress(metadata.PackageNotFoundError):
        kind.append(metadata.version("triton"))
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        kind += [torch.version.cuda, gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count]
    return kind


class GraphedStep:
    """Runs a training step as a CUDA graph, which it records after `WARM_UP` ordinary steps."""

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
