"""Builds a model without room for its weights, and says where each one's values come from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from robomill.config.model import Blueprint
from robomill.models.model import Model, build_model


def hollow_model(blueprint: Blueprint) -> Model:
    """Its weights are on the meta device, and its buffers are real."""
    with _registering(lambda number, weight: _hollow(weight)):
        return build_model(blueprint)


def first_weights(blueprint: Blueprint, seed: int, published: Path | None) -> dict[str, Tensor]:
    """Published ones are mapped from their files. Only the others are drawn, alike on all ranks."""
    mapped: dict[str, Tensor] = {}
    spared: set[int] = set()
    if published:
        # A weight has no name yet when it is made, so it is known by its place in that order.
        made: list[nn.Parameter] = []
        with torch.device("meta"), _registering(lambda number, weight: made.append(weight)):
            outline = build_model(blueprint)
        mapped = outline.published_weights(published)
        named = {weight for name, weight in outline.named_parameters() if name in mapped}
        spared = {number for number, weight in enumerate(made) if weight in named}
    torch.manual_seed(seed)
    with _registering(lambda number, weight: _hollow(weight) if number in spared else None):
        return build_model(blueprint).state_dict() | mapped


def _hollow(weight: nn.Parameter) -> nn.Parameter:
    return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


@contextmanager
def _registering(replace: Callable[[int, nn.Parameter], nn.Parameter | None]) -> Iterator[None]:
    """Shows each new weight to `replace` before its layer fills it."""
    numbers = count()

    def hook(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return replace(next(numbers), weight)

    with register_module_parameter_registration_hook(hook):
        yield
