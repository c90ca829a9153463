"""Renders the report: one file, which needs no network and can be copied alone."""

import base64
import io
import math
import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Record = dict[str, Any]
HORIZON_TITLES = {"psnr": "PSNR, dB", "ssim": "SSIM"}
HORIZON_CURVES = {
    "model": ("Fed its own frames", "C0"),
    "restarted": ("Fed true frames", "C2"),
    "shuffled_actions": ("Shuffled actions", "C1"),
    "repeat_last": ("Given frame repeated", "C3"),
    "codec": ("Codec alone", "C7"),
}


def render(template: str, **facts: Any) -> str:
    pages = Environment(
        loader=PackageLoader("robomill.evaluation", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template(template).render(facts)


def file_url(path: Path) -> str:
    return data_url(path.read_bytes(), mimetypes.types_map[path.suffix])


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def plot_curves(records: Sequence[Record]) -> str:
    """The lines of metrics.jsonl as a picture's URL."""
    return _svg_url(draw_curves(records))


def plot_horizon(metrics: Record) -> str:
    """The horizon step's metrics.json as a picture's URL."""
    figure, rate = Figure(figsize=(11, 3.6), layout="constrained"), metrics["fps"]
    frames = range(1, metrics["frames"] + 1)
    for axis, (metric, title) in zip(figure.subplots(1, 2), HORIZON_TITLES.items(), strict=True):
        for maker, values in metrics[metric].items():
            label, colour = HORIZON_CURVES[maker]
            points = [math.nan if value is None else value for value in values]  # None is exact
            axis.plot(frames, points, colour, label=label, marker="." if len(frames) < 30 else None)
        axis.set(title=title, xlabel="generated frame" + (f", {rate:g} a second" if rate else ""))
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        axis.spines[["top", "right"]].set_visible(False)
    handles, labels = axis.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return _svg_url(figure)


def _svg_url(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return data_url(picture.getvalue(), "image/svg+xml")


def draw_curves(records: Sequence[Record]) -> Figure:
    keys = dict.fromkeys(key for record in records for key, value in record.items() if value)
    parts = [key for key in keys if key.endswith("_loss") and not key.startswith("val_")]
    if len(parts) < 2:  # a lone part is the loss itself
        parts = []
    figure = Figure(figsize=(11, 5.6 if parts else 3), layout="constrained")
    rows = figure.add_gridspec(2 if parts else 1)
    top = rows[0].subgridspec(1, 3, width_ratios=[2, 1, 1])
    loss, norm, rate = (figure.add_subplot(top[place]) for place in range(3))
    _chart(loss, "Loss", records, {"loss": "training", "val_loss": "held out"})
    _chart(norm, "Gradient norm", records, {"grad_norm": None})
    _chart(rate, "Learning rate", records, {"lr": None})
    loss.legend(frameon=False)
    if parts:
        bottom = rows[1].subgridspec(1, len(parts))
        for place, key in enumerate(parts):
            _chart(figure.add_subplot(bottom[place]), key, records, {key: None, f"val_{key}": None})
    return figure


def _chart(
    axis: Axes, title: str, records: Sequence[Record], curves: dict[str, str | None]
) -> None:
    for key, label in curves.items():
        points = [(record["step"], record[key]) for record in records if key in record]
        if points:
            marker = "." if len(points) < 30 else None
            axis.plot(*zip(*points, strict=True), label=label, marker=marker)
    axis.set(title=title, xlabel="step", yscale="linear" if "lr" in curves else "log")
    axis.spines[["top", "right"]].set_visible(False)
