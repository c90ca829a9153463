"""Holds a FAST tokenizer's measured error and length to their limits."""

from collections.abc import Iterator
from typing import Any

from robomill.config.language import FastFit
from robomill.errors import RobomillError


def require_suitable(metrics: dict[str, Any], config: FastFit) -> None:
    if faults := list(_faults(metrics, config)):
        raise RobomillError("\n  ".join(["The FAST tokenizer does not suit the actions:", *faults]))


def _faults(metrics: dict[str, Any], config: FastFit) -> Iterator[str]:
    if not metrics["fitted_chunks"]:
        finer = shorter = (
            "set language.fast.published=null to fit a tokenizer, or for that of init, "
            "init.normalizer=refit"
        )
    else:
        finer = f"raise language.fast.scale from {config.scale:g}"
        shorter = f"lower language.fast.scale from {config.scale:g}"
    if metrics["error"] > config.max_error:
        yield (
            f"The round trip's RMS error is {metrics['error']:.3g}, over "
            f"language.fast.max_error={config.max_error:g}. Raise that, or {finer}."
        )
    if (worst := max(metrics["channel_errors"])) > config.max_channel_error:
        yield (
            f"Channel {metrics['channel_errors'].index(worst)} has an RMS error of {worst:.3g}, "
            f"over language.fast.max_channel_error={config.max_channel_error:g}. "
            f"Raise that, or {finer}."
        )
    if metrics["tokens_max"] > config.length:
        yield (
            f"A chunk takes {metrics['tokens_max']} tokens, over "
            f"language.fast.length={config.length}. Raise that, or {shorter}."
        )
