"""A sweep for TensorBoard: one run per setting, with its mean curves and its row of the HParams table."""

import contextlib
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from rl_torch.experiments.run_directories import get_outcome, read_scalars, read_summary
from rl_torch.experiments.sweeps.grid import Grid, Setting, are_numbers, format_value

DIRECTORY_NAME = "_means"
SCORES = ("final_return", "value_error")
COUNTS = ("diverged", "failed", "finished", "stuck")


class MeanCurveWriter:
    def __init__(self, directory: Path, grid: Grid) -> None:
        self.directory, self.seeds = directory, grid.seeds
        self.columns: dict[str, list[Any]] = defaultdict(list)
        for setting in grid.settings:
            for key, value in _get_hparams(setting).items():
                self.columns[key].append(value)
        # A column of the table has one type.
        self.converters = {key: float if are_numbers(v) else format_value for key, v in self.columns.items()}
        self.declared_scores: set[str] = set()

    def write_setting(self, setting: Setting) -> None:
        from tensorboard.plugins.hparams import summary_v2 as hparams

        runs = [self.directory / setting.get_trial_path(seed) for seed in self.seeds]
        scores, points = _compute_scores(list(map(read_summary, runs))), compute_mean_points(runs)
        row = {key: self.converters[key](value) for key, value in _get_hparams(setting).items()}
        with self._open_event_file(setting.directory_name) as events:
            events.write_event(summary=hparams.hparams_pb(row, trial_id=setting.directory_name))
            for step in sorted(points):
                events.write_scalars(step, points[step])
            events.write_scalars(max(points, default=0), {f"sweep/{name}": scores[name] for name in scores})
        if self.declared_scores.issuperset(scores):
            return
        # Without a declaration, the table would have a column for every curve.
        self.declared_scores.update(scores)
        domains = {key: set(map(self.converters[key], values)) for key, values in self.columns.items()}
        columns = [hparams.HParam(key, hparams.Discrete(domain)) for key, domain in domains.items()]
        names = [name for name in (*SCORES, *COUNTS) if name in self.declared_scores]
        metrics = [hparams.Metric(f"sweep/{name}", display_name=name) for name in names]
        with self._open_event_file("") as events:
            events.write_event(summary=hparams.hparams_config_pb(columns, metrics))

    def _open_event_file(self, run_name: str) -> contextlib.closing[Any]:
        from rl_torch.storage import tensorboard

        directory = self.directory / DIRECTORY_NAME / run_name
        directory.mkdir(parents=True, exist_ok=True)
        # An open TensorBoard stops reading a directory if the file that it is reading disappears. So that
        # file is only truncated, and the new one starts with a restart event, which discards earlier points.
        for previous in directory.glob(tensorboard.PATTERN):
            previous.write_bytes(b"")
        return contextlib.closing(tensorboard.EventFile(directory))


def _get_hparams(setting: Setting) -> dict[str, Any]:
    name = {"name": setting.name or setting.directory_name} if setting.name or not setting.changes else {}
    return name | setting.changes


def _compute_scores(summaries: list[dict[str, Any]]) -> dict[str, float]:
    """A score is NaN if any run lacks it, since a mean over the remaining runs would be biased."""
    outcomes = [*map(get_outcome, summaries), *("stuck" for summary in summaries if summary.get("stuck"))]
    scores = {name: float(outcomes.count(name)) for name in COUNTS}
    for name in SCORES:
        if values := [s[name] for s in summaries if s["status"] == "finished" and s.get(name) is not None]:
            scores[name] = statistics.fmean(values) if len(values) == len(summaries) else float("nan")
    return scores


def compute_mean_points(run_directories: list[Path]) -> dict[int, dict[str, float]]:
    """For each step, each tag's mean over all the runs.

    A curve ends with the shortest run's, to avoid survivorship bias. A run with no point at a step, because
    no episode ended there, contributes its next one.
    """
    runs = list(map(read_scalars, run_directories))
    points: dict[int, dict[str, float]] = {}
    for tag in runs[0] if all(runs) else ():
        curves = [run.get(tag, {}) for run in runs]
        last_step = min(max(curve, default=-1) for curve in curves)
        counts = Counter(step for curve in curves for step in curve if step <= last_step)
        # A step that only one run logs is where that run stopped.
        steps = sorted(step for step, count in counts.items() if count >= min(2, len(runs)))
        total = np.zeros(len(steps))
        for curve in curves if steps else ():
            logged_steps, values = np.array(sorted(curve.items())).T
            total += values[np.searchsorted(logged_steps, steps)]
        for step, mean in zip(steps, total / len(runs), strict=True):
            points.setdefault(step, {"sweep/runs_in_mean": len(runs)})[tag] = mean
    return points
