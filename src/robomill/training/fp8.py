"""Runs the matrix products of a model's blocks in FP8 during training, through torchao.

Each input, weight and gradient is scaled as a whole and cast as it is used. What is stored stays as
in bf16 training, and validation and inference run in bf16.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear

from robomill.launch.gpu_card import fp8_refusal
from robomill.models.base import Model
from robomill.training.finetuning import fp8_layers
from robomill.utils.errors import ConfigError


class Fp8Linear(Float8Linear):  # type: ignore[misc]
    """A linear layer that multiplies in FP8 in training mode only."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and torch.is_autocast_enabled(x.device.type)):
            return F.linear(x, self.weight, self.bias)
        return super().forward(x.to(torch.bfloat16))  # torchao follows only CUDA's autocast


def use_fp8(model: Model, skipped: Sequence[str], device: torch.device) -> None:
    """Replaces the model's `fp8_layers`, and keeps their weights. On a CPU, FP8 is emulated."""
    if on_gpu := device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        if refusal := fp8_refusal(gpu.name, (gpu.major, gpu.minor)):
            raise ConfigError(refusal)
    layers = fp8_layers(model, skipped)
    # A weight's gradient is a sum over the tokens, whose number need not be a multiple of 16.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=not on_gpu)
    convert_to_float8_training(model, module_filter_fn=lambda own, _: own in layers, config=config)
    for module in model.modules():
        if isinstance(module, Float8Linear):
            module.__class__ = Fp8Linear
