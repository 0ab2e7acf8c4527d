"""The plots of a report."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from rl_torch.analysis.intervals import FloatArray
from rl_torch.experiments.reports import drawing
from rl_torch.experiments.reports.charts import Chart
from rl_torch.experiments.reports.comparison import Comparison, Entry
from rl_torch.experiments.run_directories import sanitize_filename
from rl_torch.experiments.sweeps.grid import are_numbers, format_value

MAX_LINES, MAX_ROWS = 10, 30
LOG_RATIO = 8  # an axis whose values span this factor is logarithmic
INTERVALS = "95% bootstrap-t intervals"


@drawing.use_style
def save_plots(comparison: Comparison, directory: Path, suffix: str) -> dict[str, str]:
    """Returns the caption of each file name."""
    plots = {"learning_curves": _plot_learning_curves(comparison)}
    plots |= {f"sensitivity_{key}": _plot_sensitivity(comparison, key) for key in comparison.axes}
    if len(comparison.ranking) > 1:
        plots["ranking"] = _plot_ranking(comparison)
    captions = {}
    for stem, (axes, caption) in plots.items():
        captions[name := f"{sanitize_filename(stem + suffix)}.png"] = caption
        drawing.save_figure(axes.figure, caption, directory / name)
    return captions


def _plot_learning_curves(comparison: Comparison) -> tuple[Any, str]:
    entries = comparison.ranking[:MAX_LINES]
    axes, curves = _create_axes(comparison, 4.6 + 0.2 * len(entries)), [entry.curve for entry in entries]
    drawing.draw_chart(axes, Chart("environment steps", comparison.metric.title, curves, min_band_runs=2))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    _scale_error_axis(axes, comparison, np.concatenate([curve.mean for curve in curves]))
    _add_legend(axes, axes.lines, list(map(_format_entry, entries)))
    caption = f"Mean of {_format_run_count(entries)} per setting. Bands are pointwise {INTERVALS} over runs."
    return axes, caption + _describe_imputation(comparison) + _describe_omitted(entries, comparison.ranking)


def _plot_sensitivity(comparison: Comparison, key: str) -> tuple[Any, str]:
    all_lines = comparison.group_entries(key)
    best_labels = sorted(all_lines, key=lambda label: min(entry.rank for entry in all_lines[label]))
    lines = {label: line for label, line in all_lines.items() if label in best_labels[:MAX_LINES]}
    entries = [entry for line in lines.values() for entry in line]
    axes, values = _create_axes(comparison, 4.6 + 0.2 * len(lines)), [e.group.values[key] for e in entries]
    positions, is_numeric = dict(zip(entries, _set_x_ticks(axes, values), strict=True)), are_numbers(values)
    for index, line in enumerate(lines.values()):
        line = sorted(line, key=positions.__getitem__)
        offset = 0 if is_numeric else 0.05 * (index - (len(lines) - 1) / 2)
        x = [positions[entry] + offset for entry in line]
        mean, low, high = np.array([entry.intervals[comparison.score] for entry in line]).T
        axes.errorbar(x, mean, (mean - low, high - mean), fmt="o-" if is_numeric else "o", capsize=3)
        for entry, *point in zip(line, x, mean, strict=True):
            if count := entry.counts["diverged"] + entry.counts["stuck"]:
                axes.plot(*point, "kx", markersize=10)
                axes.annotate(count, point, (7, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel=key, ylabel=comparison.score_title)
    _scale_error_axis(axes, comparison, np.array([e.intervals[comparison.score].mean for e in entries]))
    if len(lines) > 1:
        _add_legend(axes, axes.containers, list(lines))
    caption = f"Mean of {_format_run_count(entries)} per point. Bars are {INTERVALS} over runs."
    if failures := _name_failures(entries):
        caption += f" A cross gives the number of runs that {failures}." + _describe_imputation(comparison)
    return axes, caption + _describe_omitted(lines, all_lines, "lines")


def _set_x_ticks(axes: Any, values: list[Any]) -> list[float]:
    """Returns the x coordinate of each value: itself if all are numbers, and otherwise its index."""
    positions = {format_value(value): value for value in values}
    if not (is_numeric := are_numbers(values)):
        positions = {text: index for index, text in enumerate(positions)}
        axes.set_xlim(-0.5, len(positions) - 0.5)
    elif min(values) > 0 and max(values) >= LOG_RATIO * min(values):
        axes.set_xscale("log")
        axes.minorticks_off()
    ticks = sorted(positions, key=positions.__getitem__)[:: 1 + len(positions) // 13]
    labels = [f"{positions[t]:.4g}" if is_numeric else _elide_text(t, 100 // len(ticks)) for t in ticks]
    axes.set_xticks([positions[text] for text in ticks], labels)
    return [positions[format_value(value)] for value in values]


def _plot_ranking(comparison: Comparison) -> tuple[Any, str]:
    entries = comparison.ranking[:MAX_ROWS]
    axes = _create_axes(comparison, 2.0 + 0.32 * len(entries))
    mean, low, high = np.array([entry.difference for entry in entries[1:]]).T
    axes.axvline(0, color="0.4", linewidth=1)
    axes.plot(0, 0, "*", color="C1", markersize=12)
    axes.errorbar(mean, range(1, len(entries)), xerr=(mean - low, high - mean), fmt="o", capsize=3)
    axes.set_yticks(range(len(entries)), [textwrap.fill(_format_entry(e), 55) for e in entries], fontsize=8)
    axes.set(xlabel="difference from the best", ylim=(len(entries) - 0.5, -0.5))
    caption = f"{comparison.score_title.capitalize()}, minus that of the best setting on the same seed, with "
    caption += f"{_format_run_count(entries)} per setting. Bars are {INTERVALS} over pairs."
    return axes, caption + _describe_imputation(comparison) + _describe_omitted(entries, comparison.ranking)


def _create_axes(comparison: Comparison, height: float) -> Any:
    title = textwrap.fill(_elide_text(comparison.title, 160), 70)
    return Figure(figsize=(8.0, height), layout="constrained").add_subplot(title=title)


def _add_legend(axes: Any, handles: list[Any], labels: list[str]) -> None:
    """Below the plot, where long labels hide no data."""
    column_count, labels = 2 if max(map(len, labels)) < 45 else 1, [_elide_text(t, 100) for t in labels]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(0, -0.14), ncols=column_count)


def _scale_error_axis(axes: Any, comparison: Comparison, means: FloatArray) -> None:
    """On a linear axis, the errors of a bad setting would flatten every other line."""
    means = means[means > 0]
    if comparison.metric.sign < 0 and len(means) and means.max() >= LOG_RATIO * means.min():
        drawing.set_log_scale(axes)
        axes.set_ylim(means.min() / 1.5, 1.5 * min(means.max(), comparison.worst_value))


def _elide_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-(max_length // 2) :]}"


def _format_entry(entry: Entry) -> str:
    outcomes = [name for name in ("diverged", "stuck", "failed") if entry.counts[name]]
    counts = ", ".join(f"{entry.counts[name]} of {len(entry.runs)} {name}" for name in outcomes)
    return _elide_text(entry.label, 90) + (counts and f" ({counts})")


def _format_run_count(entries: list[Entry]) -> str:
    low, high = min(len(e.scored_runs) for e in entries), max(len(e.scored_runs) for e in entries)
    return f"{low} to {high} runs" if low < high else "1 run" if high == 1 else f"{high} runs"


def _name_failures(entries: list[Entry]) -> str:
    verbs = {"diverged": "diverged", "stuck": "got stuck"}
    return " or ".join(verb for name, verb in verbs.items() if any(entry.counts[name] for entry in entries))


def _describe_imputation(comparison: Comparison) -> str:
    failures, value = _name_failures(comparison.ranking), comparison.worst_value
    return failures and f" A run that {failures} counts as {value:.4g}, the worst value of any finished run."


def _describe_omitted(plotted: Any, available: Any, noun: str = "settings") -> str:
    note = f" These are the best {len(plotted)} of {len(available):,} {noun}; the CSV files have all."
    return note if len(plotted) < len(available) else ""
