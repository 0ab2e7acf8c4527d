"""Sweeps of Python functions, whose results stay in memory. The book's figures run this way."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from rl_torch.analysis.intervals import FloatArray
from rl_torch.core.errors import DivergenceError, RunWarning
from rl_torch.experiments.sweeps import parallel

Trial = Callable[[int], ArrayLike]  # from a seed to the measurements of one run

DIVERGED = math.inf  # each measurement of a run that diverged
RUNS_PER_TASK = 25  # one run can take less time than sending it to a worker


@dataclass(frozen=True)
class RunBudget:
    """Selects the full or the `quick` number of runs, and executes them on `jobs` workers."""

    quick: bool = False
    jobs: int | None = None

    def get_run_count(self, full: int, *, quick: int) -> int:
        return quick if self.quick else full

    def run_calls[Key, Result](self, calls: Mapping[Key, Callable[[], Result]]) -> dict[Key, Result]:
        jobs = self.jobs or (1 if self.quick else None)  # starting workers takes longer than a quick figure
        results = parallel.run_tasks(call_without_run_warnings, calls.values(), jobs=jobs)
        return dict(zip(calls, parallel.track_progress(results, len(calls)), strict=True))

    def run_trials[Key](self, trials: Mapping[Key, Trial], run_count: int) -> dict[Key, FloatArray]:
        """Runs every trial with the seeds 0 to `run_count` − 1. Each result has one row per run."""
        chunks = [range(run_count)[start:][:RUNS_PER_TASK] for start in range(0, run_count, RUNS_PER_TASK)]
        calls = {(key, seeds): partial(_run_seeds, trials[key], seeds) for key in trials for seeds in chunks}
        results = self.run_calls(calls)
        rows = {key: [row for seeds in chunks for row in results[key, seeds]] for key in trials}
        return {key: np.array(np.broadcast_arrays(*rows[key]), np.float64) for key in trials}


def call_without_run_warnings[Result](function: Callable[[], Result]) -> Result:
    """`rl.train` warns if no episode ends, which is normal for a bandit or Baird's counterexample."""
    with warnings.catch_warnings(action="ignore", category=RunWarning):
        return function()


def _run_seeds(trial: Trial, seeds: range) -> list[ArrayLike]:
    results = []
    for seed in seeds:
        try:
            results.append(trial(seed))
        except DivergenceError:
            results.append(DIVERGED)
    return results
