"""Plots a policy's errors and its actions, with a panel for each channel that moves."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robomill.config.action_layout import FittedRotation
from robomill.data.rotations import aligned, without_jumps
from robomill.data.transforms.actions import Values
from robomill.data.windows import spread
from robomill.evaluation.actions import CHANNELS, ActionErrors, Trace, trace
from robomill.evaluation.eval_set import EvalSet

EPISODES = 2
WIDTH, DPI = 11, 140  # inches
LINES: dict[str, dict[str, Any]] = {
    "model": {"label": "model", "color": "#1f6fd0", "zorder": 3},
    "hold_still": {"label": "hold still", "color": "#e08214", "linestyle": "--"},
    "mean_action": {"label": "mean action", "color": "#777777", "linestyle": ":"},
}


def write_plots(
    out: Path, eval_set: EvalSet, errors: ActionErrors, batch_size: int
) -> Iterator[dict[str, Any]]:
    """Writes the plots under `out`, and yields each file's entry for videos.json."""

    def saved(figure: Figure, name: str, **facts: Any) -> dict[str, Any]:
        file = f"plots/{eval_set.name}-{name}.png"
        (out / file).parent.mkdir(exist_ok=True)
        figure.savefig(out / file, dpi=DPI)
        return {"file": file, "set": eval_set.name} | facts

    if not errors.moving:
        return
    yield saved(plot_horizon(errors), "horizon", shows="horizon")
    assert eval_set.samples.motion
    rotations = eval_set.samples.motion.transform.stats.rotations
    scored = sorted({eval_set.samples.windows[draw.window][0] for draw in eval_set.draws})
    for episode in (scored[place] for place in spread(len(scored), EPISODES)):
        followed = trace(eval_set, episode, batch_size)
        start = min(followed.chunks)
        facts = {
            "episode": episode,
            "start": start,
            "prompt": eval_set.samples.prompt(episode, start),
        }
        figure = plot_trace(continuous(followed, rotations), errors.moving, errors.names)
        yield saved(figure, f"episode-{episode}", shows="episode", **facts)


def plot_horizon(errors: ActionErrors) -> Figure:
    """Plots the errors of the model and the baselines against the step of the chunk."""
    count = len(errors.moving) + 1
    columns = min(count, 4 if count <= 16 else 6)
    figure, (whole, *axes) = _panels(count, columns, height=2.4 if count <= 8 else 1.5)
    _against_steps(whole, errors.mean("normalised_mse", CHANNELS))
    whole.set_title("all: normalized MSE", fontsize=9, fontweight="bold")
    mae = errors.mean("mae")
    for axis, channel in zip(axes, errors.moving, strict=True):
        _against_steps(axis, {maker: values[:, channel] for maker, values in mae.items()})
        _title(axis, channel, errors.names)
    return _labelled(figure, "Each channel's mean absolute error", "step of the chunk")


def plot_trace(followed: Trace, channels: Sequence[int], names: Sequence[str] = ()) -> Figure:
    """Plots the predicted chunks over an episode's recorded actions."""
    columns = 1 if len(channels) <= 3 else 2 if len(channels) <= 16 else 3
    figure, axes = _panels(len(channels), columns, height=1.9 if len(channels) <= 8 else 1.3)
    last = max(followed.chunks)
    rows = np.arange(min(followed.chunks), last + len(followed.chunks[last]))
    for axis, channel in zip(axes, channels, strict=True):
        axis.plot(rows, followed.truth[rows, channel], color="#999999", lw=2.5, label="recorded")
        for start, chunk in followed.chunks.items():
            axis.plot(
                start + np.arange(len(chunk)),
                chunk[:, channel],
                color=LINES["model"]["color"],
                lw=1.1,
                marker="o",
                markersize=3,
                markevery=[0],
                label="a predicted chunk, from its dot" if start == last else None,
            )
        _title(axis, channel, names)
    return _labelled(figure, "Actions", "row of the episode")


def continuous(followed: Trace, rotations: list[FittedRotation] | None) -> Trace:
    """Removes the jumps of rotations, and moves each chunk to the side that the truth is on."""
    truth = without_jumps(followed.truth, rotations)
    chunks = {
        start: aligned(chunk, truth[start : start + len(chunk)], rotations)
        for start, chunk in followed.chunks.items()
    }
    return Trace(truth, chunks)


def _title(axis: Axes, channel: int, names: Sequence[str]) -> None:
    name = names[channel] if names else ""
    title = f"{channel}: {name}" if name else f"channel {channel}"
    axis.set_title(title, fontsize=9, parse_math=False)


def _against_steps(axis: Axes, curves: Mapping[str, Values]) -> None:
    for maker, values in curves.items():
        (line,) = axis.plot(values, marker="." if len(values) <= 8 else None, **LINES[maker])
        line.set_clip_on(False)
    axis.spines["bottom"].set_zorder(1)  # or it would hide an error of 0
    axis.set_ylim(bottom=0)


def _panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH, rows * height + 0.7), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=8)
        axis.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure, axes


def _labelled(figure: Figure, what: str, x: str) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    figure.supxlabel(f"{what} in the robot's units, against the {x}", fontsize=10)
    return figure
