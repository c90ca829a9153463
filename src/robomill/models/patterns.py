"""How a config names some of a model's weights."""

import fnmatch
from collections.abc import Sequence

from torch import nn

from robomill.errors import ConfigError, suggest


def weights_matching(model: nn.Module, patterns: Sequence[str], key: str) -> set[nn.Parameter]:
    """Those that the patterns of config `key` name, themselves or by a module around them."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    found: set[nn.Parameter] = set()
    for pattern in patterns:
        names = fnmatch.filter(weights, pattern) + fnmatch.filter(weights, f"{pattern}.*")
        if not names:
            modules = (name for name, _ in model.named_modules() if name and name.count(".") < 2)
            raise ConfigError(f"{key}: {pattern} names nothing. {suggest(pattern, modules)}")
        found.update(weights[name] for name in names)
    return found
