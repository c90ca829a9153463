"""Keys for fine-tuning: the initial weights, which of them are trained, and LoRA."""

import fnmatch
from collections.abc import Collection, Iterable
from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from robomill.config.base import Name, section

RANDOM, PUBLISHED = "random", "published"
StartKind = Literal["random", "published", "trained"]
Averaging = Literal["ema", "live"]
HIGHEST_RANK = 4096


@section
class TrainedSource:
    """Names a model that robomill has trained, or is to train first."""

    source: Name | None = None
    """An experiment, a run's id, a path, `s3://` or a Hub repository. `init` also takes `random`
    and `published`, which is its default where there are `model.weights`."""
    revision: str = "main"
    """A branch, tag or commit, for a source on the Hub."""
    overrides: list[str] = field(default_factory=list)
    """`KEY=VALUE` overrides for a source that is an experiment: one quoted string, or a list in a
    recipe."""


@section
class InitConfig(TrainedSource):
    """Configures the weights that training starts from."""

    weights: Averaging | None = None
    """Which weights to take from a run or a checkpoint; by default the EMA, if it has one."""
    normalizer: Literal["keep", "refit"] | None = None
    """`refit` computes the statistics from the new training episodes. By default those that the
    weights were trained with are kept, if there are any."""
    same_files: list[Literal["text.encoder", "language.tokenizer", "codec.wan_vae"]] = field(
        default_factory=list
    )
    """Pretrained models that you know to be the ones that `init` was trained with, for when their
    files cannot be compared or have another layout."""


@section
class LoraConfig:
    """Configures low-rank adapters (LoRA)."""

    rank: Annotated[int, Field(ge=1, le=HIGHEST_RANK)]
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """A weight becomes W + alpha / rank * up @ down. By default the rank."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """Patterns for the modules whose linear layers get adapters. By default the model's blocks."""
    full: list[Name] | None = None
    """Patterns for weights that are trained in full, without an adapter. By default everything
    outside the blocks and targets, except embedding tables."""

    @property
    def scale(self) -> float:
        """The factor on an adapter's output, alpha / rank."""
        return (self.alpha or self.rank) / self.rank


@section
class FinetuningConfig:
    """Holds the `train` keys that can be checked on a model without weights."""

    freeze: list[Name] = field(default_factory=list)
    """Patterns for weights that are frozen, and get no adapter."""
    lr_scales: dict[Name, PositiveFloat] = field(default_factory=dict)
    """Multipliers of `train.lr`, by pattern. All that match a weight are multiplied together, and
    by the model's own. They apply to the weight's adapter too."""
    lora: LoraConfig | None = None
    """Low-rank adapters. Setting `train.lora.rank` turns them on."""


def names_matching(names: Collection[str], patterns: Iterable[str]) -> set[str]:
    """Returns the weights' names that match a glob pattern, or whose enclosing module does."""
    globs = (glob for pattern in patterns for glob in (pattern, f"{pattern}.*"))
    return {name for glob in globs for name in fnmatch.filter(names, glob)}
