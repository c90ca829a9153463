"""Follows autocast in code that casts its own tensors."""

import torch
from torch import Tensor


def as_autocast(values: Tensor) -> Tensor:
    """Casts `values` to autocast's dtype, or returns them unchanged if autocast is off."""
    kind = values.device.type
    return values.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else values
