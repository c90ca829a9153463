"""Defines the names, warnings and colors with which reports show each metric and method."""

import math
from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from typing import Any, NamedTuple

from robomill.utils.errors import format_list

BORDER, TITLE = 4, 16  # px
GIVEN, BACKGROUND, INK = "#f09614", "#282828", "#dddddd"
COLOURS = ["#4e9be6", "#f2666b", "#59c26a", "#e8c547", "#b687e8", "#4fd1c5", "#e88fc0"]
"""The colors of the lines in a video's plots."""


def channel_colours(count: int) -> list[str]:
    """Returns a color of its own for each channel. Many get evenly spaced hues, in two shades."""
    if count <= len(COLOURS):
        return COLOURS[:count]
    shades = (hls_to_rgb(place / count, 0.75 if place % 2 else 0.5, 0.8) for place in range(count))
    return ["#" + bytes(round(255 * part) for part in shade).hex() for shade in shades]


class MetricLabel(NamedTuple):
    """A metric's title, format spec and direction."""

    title: str
    form: str
    sign: int = 1
    """-1 where less is better."""

    def shown(self, value: float | None) -> str:
        """Formats a value. None means infinity, as in metrics.json."""
        return "∞" if value in (None, math.inf) else format(value, self.form)


METRICS = {
    "psnr": MetricLabel("PSNR, dB", ".2f"),
    "ssim": MetricLabel("SSIM", ".4f"),
    "lpips": MetricLabel("LPIPS", ".4f", -1),
    "actions_mse": MetricLabel("Squared error of normalized actions", ".4g", -1),
    "rays_mse": MetricLabel("Squared error of rays", ".4g", -1),
    "subtask_accuracy": MetricLabel("Share of subtasks named to the letter", ".4f"),
    "success": MetricLabel("Success", ".1%"),
    "group_mean": MetricLabel("Success, mean of groups", ".1%"),
    "val_loss": MetricLabel("Held-out loss", ".4g", -1),
}
MAKERS = {
    "model": "Model",
    "restarted": "Model, fed true frames",
    "repeat_last": "Repeat the last given frame",
    "shuffled_actions": "Model, shuffled actions",
    "hold_still": "Hold still",
    "mean_action": "The mean action of training",
    "other_clip": "Another clip's truth",
    "codec": "Codec alone (the ceiling)",
    "commonest_subtask": "The task's commonest subtask",
}
WITHOUT_A_MODEL = ("repeat_last", "hold_still", "mean_action", "commonest_subtask")
NOISY_LOSS = 1.1  # a held-out loss within this factor of its lowest has not risen


def metric(name: str) -> MetricLabel:
    """Returns how to show a metric. Others are a user's class, or measures like `best_reward`."""
    if "." in name:
        return MetricLabel(name, ".4g")
    return METRICS.get(name) or MetricLabel(f"Mean {name.replace('_', ' ')}", ".3f")


def custom_metrics(scores: Mapping[str, Any]) -> list[str]:
    """Returns the user's own metrics in a set's scores, whose keys are MODULE.CLASS."""
    return [key for key in scores if "." in key]


def shortfalls(scores: Mapping[str, Any]) -> list[str]:
    """Returns a warning for each metric in which a model-free baseline does at least as well."""
    found = []
    for key, own in METRICS.items():
        values = {maker: math.inf if v is None else v for maker, v in scores.get(key, {}).items()}
        rivals = [maker for maker in WITHOUT_A_MODEL if maker in values]
        if better := [m for m in rivals if own.sign * values[m] >= own.sign * values["model"]]:
            names = " or ".join(f"“{MAKERS[maker]}”" for maker in better)
            found.append(f"{own.title}: the model does not beat {names}.")
    return found


def overfitting(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a warning if the last validation loss is clearly above its lowest."""
    losses = {record["step"]: record["val_loss"] for record in records if "val_loss" in record}
    if not losses or (last := losses[max(losses)]) <= NOISY_LOSS * min(losses.values()):
        return []
    best = min(losses, key=losses.__getitem__)
    return [
        f"The held-out loss was lowest at step {best}, and has risen from {losses[best]:.3g} to "
        f"{last:.3g}. The model may overfit: try more data or fewer steps."
    ]


def cautions(scores: Mapping[str, Any]) -> list[str]:
    """Returns warnings of what flatters the scores of an evaluation set, or of a horizon."""
    found = []
    if scores["split"] == "train":
        found += [
            "No episode was held out. These are training clips, and say nothing of new scenes."
        ]
    if seen := scores.get("trained_on"):
        found += [
            f"{len(seen):,} of these {scores['episodes']:,} episodes served in training this "
            f"model, or one it started from: {format_list(seen)}. They flatter the scores. "
            "To leave them out, list them in filter.exclude."
        ]
    if not scores.get("trained_on_is_complete", True):
        found += [
            "This model, or one it started from, has no record of its training data, so it may "
            "have been trained on the episodes that are scored here."
        ]
    if "best_of" in scores:
        found += [
            f"Episodes that are scored here also chose this checkpoint, as the best of "
            f"{scores['best_of']}. The scores are therefore optimistic."
        ]
    if scores["from_target"]:
        found += [
            f"The model's {' and '.join(scores['from_target'])} came from the target. These scores "
            "say how well it keeps that structure, not how well it predicts."
        ]
    if scores.get("prompt") is not None:
        found += [
            f"Every prompt was replaced by “{scores['prompt']}”. The scores compare with the clips "
            "as they were recorded."
        ]
    return found
