"""The rows of a report's tables."""

import math
from collections.abc import Iterator
from typing import Any

from rl_torch.experiments.reports.comparison import SCORES, Comparison, Entry, Interval
from rl_torch.experiments.reports.tables import Row
from rl_torch.experiments.sweeps.grid import format_value

COUNT_COLUMNS = ("diverged", "failed", "unfinished", "stuck", "impossible_estimates")


def generate_ranking_rows(comparison: Comparison) -> Iterator[Row]:
    for entry in comparison.ranking:
        row = _get_key_columns(comparison, entry) | {"rank": entry.rank, "runs": len(entry.scored_runs)}
        row |= {name: entry.counts[name] for name in COUNT_COLUMNS}
        for name, interval in (entry.intervals | {"difference": entry.difference}).items():
            row |= {name: interval.mean, f"{name}_low": interval.low, f"{name}_high": interval.high}
        row |= {"pairs": entry.pair_count, "unseen_failure_rate_high": entry.unseen_rate_bound}
        yield row | {"ranked_by": comparison.score}


def generate_run_rows(comparison: Comparison) -> Iterator[Row]:
    for entry in comparison.entries:
        for seed, run in entry.runs.items():
            row = _get_key_columns(comparison, entry) | {"seed": seed, "status": run.outcome}
            row |= {"steps": run.steps} | {name: run.scores.get(name) for name in SCORES}
            row |= {"stuck": run.is_stuck, "impossible_estimates": run.has_impossible_estimates}
            yield row | {"given_worst": run.is_imputed, "folder": str(run.directory)}


def generate_curve_rows(comparison: Comparison) -> Iterator[Row]:
    for entry in comparison.entries:
        row, curve = _get_key_columns(comparison, entry) | {"runs": len(entry.scored_runs)}, entry.curve
        for step, mean, low, high in zip(curve.x, curve.mean, curve.low, curve.high, strict=True):
            yield row | {"step": round(step), "mean": mean, "low": low, "high": high}


def _get_key_columns(comparison: Comparison, entry: Entry) -> Row:
    row = {"environment": comparison.env_id, "conditions": comparison.condition_label, "setting": entry.label}
    row |= {"steps_setting" if key == "steps" else key: value for key, value in entry.group.values.items()}
    return row | {"metric": comparison.metric.name}


def format_csv_field(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would evaluate some strings as formulas
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return format_value(value) if isinstance(value, list | dict) else value


def format_ranking(comparison: Comparison) -> Iterator[list[str]]:
    """The header, then a row per setting."""
    flags = [name for name in ("stuck", "impossible_estimates") if comparison.counts[name]]
    titles = [name.replace("_", " ").capitalize() for name in ("diverged", *flags)]
    yield ["Rank", "Setting", "Runs", *titles, "Whole run", "Last tenth", "Difference from the best"]
    for entry in comparison.ranking:
        scored_count, total = len(entry.scored_runs), len(entry.runs)
        runs = f"{scored_count} of {total}" if scored_count < total else str(total)
        counts = [str(entry.counts[name]) for name in ("diverged", *flags)]
        scores = [_format_interval(entry.intervals[name]) for name in SCORES]
        is_unpaired = scored_count and not entry.pair_count
        difference = "no seed in common" if is_unpaired else _format_interval(entry.difference)
        yield [str(entry.rank), entry.label, runs, *counts, *scores, difference if entry.rank > 1 else ""]


def _format_interval(interval: Interval) -> str:
    if math.isnan(interval.low):
        return "none" if math.isnan(interval.mean) else f"{interval.mean:.4g}"
    return f"{interval.mean:.4g} [{interval.low:.4g}, {interval.high:.4g}]"
