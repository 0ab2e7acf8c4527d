"""Renders charts with matplotlib, for reports and for the book's figures."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rl_torch.experiments.reports.charts import Chart, Curve, Palette, Surface

DPI, CAPTION_CHARACTERS_PER_INCH, PANELS_PER_ROW = 150, 14, 3
CHART_INCHES, SURFACE_INCHES = (5.6, 4.0), (3.5, 3.1)
MARGIN_INCHES = (1.8, 0.9)  # for a legend, and for the title and the caption
RC_PARAMS: Any = {
    "text.parse_math": False,  # a $ in a user's value is a dollar sign
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
LINE_STYLES: dict[str, dict[str, Any]] = {
    "solid": {"linewidth": 1.4},
    "points": {"linewidth": 1.4, "marker": "o", "markersize": 2.5},
    "reference": {"linewidth": 1.2, "linestyle": "--"},
    "diverged": {"marker": "x", "markersize": 5, "linestyle": ""},
}
MARKER_SPACING = 0.025  # a fraction of the chart's height

use_style = rc_context(RC_PARAMS)  # decorates the functions that create or save a figure


@use_style
def save_figure(figure: Figure, caption: str, path: Path) -> None:
    line_length = int(figure.get_figwidth() * CAPTION_CHARACTERS_PER_INCH)
    figure.supxlabel(textwrap.fill(caption, line_length), fontsize=9, color="0.25")
    figure.savefig(path, dpi=DPI)


@use_style
def draw_panels(title: str, panels: Sequence[Chart | Surface]) -> Figure:
    columns, rows = min(len(panels), PANELS_PER_ROW), math.ceil(len(panels) / PANELS_PER_ROW)
    width, height = SURFACE_INCHES if isinstance(panels[0], Surface) else CHART_INCHES
    figure = Figure(np.add((columns * width, rows * height), MARGIN_INCHES).tolist(), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    for index, panel in enumerate(panels, 1):
        if isinstance(panel, Surface):
            _draw_surface(figure.add_subplot(rows, columns, index, projection="3d"), panel)
        else:
            draw_chart(figure.add_subplot(rows, columns, index, title=panel.title), panel)
    # The last chart has its legend beside it. Another has one inside, unless it would be the same.
    charts = [axes for axes in figure.axes if axes.lines]
    for axes in charts:
        if axes is charts[-1]:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        elif axes.get_legend_handles_labels()[1] != charts[-1].get_legend_handles_labels()[1]:
            axes.legend(loc="upper left")
    return figure


def draw_chart(axes: Axes, chart: Chart) -> None:
    references = [curve for curve in chart.curves if curve.style == "reference"]
    measured = [curve for curve in chart.curves if curve.style != "reference"]
    colors = [*_choose_colors(measured, chart.palette), *("black", "0.55")[: len(references)]]
    (bottom, top), marker_rows = chart.y_range or (-math.inf, math.inf), 0
    for curve, color in zip([*measured, *references], colors, strict=True):
        axes.plot(curve.x, curve.mean, color=color, label=curve.label, **LINE_STYLES[curve.style])
        if curve.run_count >= chart.min_band_runs:
            fills_chart = (curve.low < bottom) & (curve.mean > top)  # huge errors, just before divergence
            axes.fill_between(curve.x, curve.low, curve.high, ~fills_chart, color=color, alpha=0.2, lw=0)
        if curve.diverged_counts.any():  # a row of markers above the chart
            marker_rows += 1
            x, transform = curve.x[curve.diverged_counts > 0], axes.get_xaxis_transform()
            y = np.full(len(x), 1 + MARKER_SPACING * marker_rows)
            axes.plot(x, y, color=color, transform=transform, clip_on=False, **LINE_STYLES["diverged"])
    if marker_rows:
        axes.plot([], [], color="black", label="Some runs\ndiverged", **LINE_STYLES["diverged"])
    if all((curve.x % 1 == 0).all() for curve in chart.curves):
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if chart.log_y:
        set_log_scale(axes, minor_format="{x:g}")
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label, ylim=chart.y_range)


def set_log_scale(axes: Axes, minor_format: str = "") -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")  # the default labels need text.parse_math
    axes.yaxis.set_minor_formatter(minor_format)


def _choose_colors(curves: Sequence[Curve], palette: Palette) -> list[Any]:
    if palette == "ordered":
        return list(colormaps["turbo"](np.linspace(0.05, 0.97, len(curves))) * (0.85, 0.85, 0.85, 1))
    if palette == "grouped":
        groups = itertools.groupby(curves, key=lambda curve: curve.label.partition(",")[0])
        first, second = (np.linspace(0.45, 0.95, len(list(group))) for _, group in groups)
        return [*colormaps["Blues"](first), *colormaps["Oranges"](second)]
    return [f"C{index}" for index in range(len(curves))]


def _draw_surface(axes: Any, surface: Surface) -> None:
    axes.plot_surface(surface.x, surface.y, surface.z, cmap="viridis", linewidth=0, antialiased=False)
    x_label, y_label, z_label = surface.labels
    axes.set(title=surface.title, xlabel=x_label, ylabel=y_label, zlabel=z_label)
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=8)
    axes.view_init(elev=45, azim=-60)
    axes.set_box_aspect(None, zoom=0.85)  # leaves room for the labels
