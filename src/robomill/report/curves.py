"""Plots metrics against the step and against the horizon.

Each chart is a separate image, so that a page can fit them to its width.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robomill.artifacts.run import METRICS
from robomill.evaluation.labels import MAKERS, MetricLabel, metric

Record = dict[str, Any]
SIZE = (4.4, 3.0)  # inches
MOST_DOTS = 30  # a line with more points has no markers
MOST_SCORES = 4  # of validation, that get a chart
HEADLINE = re.compile(r"([^/]+)/(psnr|actions_mse|subtask_accuracy)([^/]*)")
COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf"]
DASHES = [(), (4, 2), (1, 1.5), (6, 1.5, 1, 1.5)]


class LineStyle(NamedTuple):
    """A line's color and dash pattern."""

    colour: str
    dashes: tuple[float, ...] = ()
    """In widths of the line."""


class Line(NamedTuple):
    """A series of (x, y) points, with its style and legend label."""

    points: list[tuple[float, float]]
    pen: LineStyle
    label: str | None = None


class Chart(NamedTuple):
    """A Matplotlib figure, and the title that the page shows with it."""

    title: str
    figure: Figure


TRAINING, HELD_OUT = LineStyle(COLOURS[0]), LineStyle(COLOURS[1])
HORIZON_PENS = {
    "model": LineStyle(COLOURS[0]),
    "restarted": LineStyle(COLOURS[2]),
    "shuffled_actions": LineStyle(COLOURS[1]),
    "repeat_last": LineStyle(COLOURS[3], DASHES[1]),
    "codec": LineStyle("#7f7f7f", DASHES[2]),
}


def read_log(target: Path) -> list[Record]:
    """Reads the records of a training's metrics.jsonl."""
    return [json.loads(line) for line in (target / METRICS).read_text().splitlines()]


def nth_pen(number: int) -> LineStyle:
    """Returns the style of the nth line: it cycles through the colors, then the dashes."""
    turn, place = divmod(number, len(COLOURS))
    return LineStyle(COLOURS[place], DASHES[turn % len(DASHES)])


def run_charts(records: Sequence[Record]) -> Iterator[Chart]:
    """Yields charts of one run's losses, validation scores, gradient norm and learning rate."""
    keys = dict.fromkeys(key for record in records for key, value in record.items() if value)
    parts = [key for key in keys if key.endswith("_loss") and not key.startswith("val_")]
    for key in ["loss", *(parts if len(parts) > 1 else [])]:  # a lone part is the loss itself
        lines = [
            Line(_points(records, key), TRAINING, "training"),
            Line(_points(records, f"val_{key}"), HELD_OUT, "held out"),
        ]
        yield from _chart(key.replace("_", " ").capitalize(), lines, log=True)
    for key, label in validation_scores([records]).items():
        yield from _chart(label.title, [Line(_points(records, key), HELD_OUT)])
    yield from _chart("Gradient norm", [Line(_points(records, "grad_norm"), TRAINING)], log=True)
    yield from _chart("Learning rate", [Line(_points(records, "lr"), TRAINING)])


def sweep_charts(runs: Sequence[Sequence[Record]], pens: Sequence[LineStyle]) -> Iterator[Chart]:
    """Yields charts of losses and validation scores, with a line for each run."""
    titles = {"loss": "Training loss", "val_loss": "Held-out loss"}
    titles |= {key: label.title for key, label in validation_scores(runs).items()}
    for key, title in titles.items():
        lines = [Line(_points(run, key), pen) for run, pen in zip(runs, pens, strict=True)]
        yield from _chart(title, lines, log=key.endswith("loss"))


def horizon_charts(metrics: Mapping[str, Any]) -> Iterator[Chart]:
    """Yields charts of the horizon's metrics.json. An exact frame (PSNR None) leaves a gap."""
    x = "generated frame" + (f", {metrics['fps']:g} a second" if metrics["fps"] else "")
    for key in ("psnr", "ssim"):
        lines = [
            Line([(n, math.nan if v is None else v) for n, v in enumerate(values, 1)], pen)
            for maker, pen in HORIZON_PENS.items()
            if (values := metrics[key].get(maker))
        ]
        yield from _chart(metric(key).title, lines, x=x)


def horizon_legend(metrics: Mapping[str, Any]) -> dict[str, LineStyle]:
    """Returns the style of each method in the horizon's charts, by its label."""
    return {MAKERS[maker]: pen for maker, pen in HORIZON_PENS.items() if maker in metrics["psnr"]}


def write_plots(folder: Path, charts: Sequence[Chart]) -> None:
    """Writes each chart as a PNG, with its title drawn in."""
    for title, figure in charts:
        folder.mkdir(exist_ok=True)
        figure.suptitle(title, parse_math=False)
        figure.savefig(folder / (re.sub(r"\W+", "_", title.lower()).strip("_") + ".png"), dpi=150)


def validation_scores(runs: Sequence[Sequence[Record]]) -> dict[str, MetricLabel]:
    """Returns the labels of validation's headline scores, by their keys."""
    keys = dict.fromkeys(key for run in runs for record in run for key in record)
    matches = list(filter(None, map(HEADLINE.fullmatch, keys)))[:MOST_SCORES]
    return {
        m[0]: metric(m[2])._replace(title=f"{m[1]}: {metric(m[2]).title}{m[3].replace('_', ' ')}")
        for m in matches
    }


def _points(records: Sequence[Record], key: str) -> list[tuple[float, float]]:
    return [(record["step"], record[key]) for record in records if key in record]


def _chart(
    title: str, lines: Sequence[Line], *, log: bool = False, x: str = "step"
) -> Iterator[Chart]:
    """Yields one chart, or none if no line has a point."""
    if not (lines := [line for line in lines if line.points]):
        return
    figure = Figure(figsize=SIZE, layout="constrained")
    axis = figure.add_subplot(xlabel=x)
    for points, pen, label in lines:
        marker = "." if len(points) < MOST_DOTS else None
        style = (0, pen.dashes) if pen.dashes else "-"
        xs, ys = zip(*points, strict=True)
        axis.plot(xs, ys, color=pen.colour, linestyle=style, label=label, marker=marker)
    values = [y for line in lines for _, y in line.points]
    if log and 0 < 10 * min(values) < max(values):
        axis.set_yscale("log")
    axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.spines[["top", "right"]].set_visible(False)
    axis.grid(color="#eeeeee")
    if lines[0].label:
        axis.legend(frameon=False)
    yield Chart(title, figure)
