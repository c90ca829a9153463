"""Wraps `torch.compile` with the options that training and inference share."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._triton import has_triton

# From torch 2.10 on, these fused sums can leave the gradient of a modulation unwritten:
# https://github.com/pytorch/pytorch/issues/193061
OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
# All kinds of block, levels of recompute and shapes count together. Past it, none is compiled.
MOST_VARIANTS = 256


def can_compile_for_gpu() -> bool:
    """Returns whether Triton supports this GPU, and finds the C compiler for its launchers."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    return has_compiler and has_triton()


def compiled(function: Callable[..., Any], options: dict[str, Any] = OPTIONS) -> Callable[..., Any]:
    """Returns `function` compiled for static shapes. It also sets Dynamo's global options."""
    torch._dynamo.config.recompile_limit = MOST_VARIANTS
    # Under DDP, Dynamo would cut a block at each 25 MB of weights, so that gradients are sent
    # early. They are anyway, between blocks, and a cut stops fusion.
    torch._dynamo.config.optimize_ddp = False
    return torch.compile(function, dynamic=False, options=options)
