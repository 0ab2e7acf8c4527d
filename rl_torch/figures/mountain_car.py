"""Mountain Car as chapters 10 and 12 set it up: 8 tilings, ε = 0 and weights from zero."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import rl_torch as rl
from rl_torch.analysis.intervals import FloatArray
from rl_torch.experiments.reports.charts import Chart, Curve, Palette, build_sensitivity_curves
from rl_torch.experiments.sweeps.budget import DIVERGED, RunBudget
from rl_torch.figures.learners import Algorithm, build_method

LOW, HIGH = (-1.2, -0.07), (0.5, 0.07)  # the book's positions end at the goal, and Gymnasium's at 0.6
TILINGS, ACTIONS = 8, 3
NO_TIME_LIMIT = -1
MAX_MEAN_LENGTH = 2000  # steps per episode: with no time limit, an unstable run may never reach the goal


def build_car_method(algorithm: Algorithm, step_size: float) -> rl.Method:
    """`step_size` is α times the number of tilings, as on the book's axes."""
    head = rl.LinearValue(rl.TileCoding(LOW, HIGH, TILINGS, tiles=8), ACTIONS)
    return build_method(algorithm, head, step_size / TILINGS)


def train_car(method: rl.Method, seed: int, time_limit: int = NO_TIME_LIMIT, **duration: Any) -> rl.Result:
    """`duration` is the `steps` or `episodes` of `rl.train`."""
    env = gym.make("MountainCar-v0", max_episode_steps=time_limit)
    # Every reward is −1, so zero weights are optimistic, and that explores enough.
    return rl.train(env, method, rl.EpsilonGreedy(0.0), seed=seed, **duration)


def run_seed(algorithm: Algorithm, step_size: float, episodes: int, time_limit: int, seed: int) -> FloatArray:
    """The length of each episode of one run. A run that exceeds `MAX_MEAN_LENGTH` counts as diverged."""
    method = build_car_method(algorithm, step_size)
    steps = MAX_MEAN_LENGTH * episodes if time_limit == NO_TIME_LIMIT else None
    result = train_car(method, seed, episodes=episodes, steps=steps, time_limit=time_limit)
    return result.lengths.astype(float) if result.episodes == episodes else np.full(episodes, DIVERGED)


def run_sweep(
    budget: RunBudget,
    algorithms: Mapping[str, Algorithm],
    step_sizes: Sequence[float],
    episodes: int,
    run_count: int,
    time_limit: int = NO_TIME_LIMIT,
) -> dict[str, Curve]:
    """Steps per episode over the first episodes, against the step size."""
    grid, limits = itertools.product(algorithms, step_sizes), (episodes, time_limit)
    trials = {(label, size): partial(run_seed, algorithms[label], size, *limits) for label, size in grid}
    results = budget.run_trials(trials, run_count)
    scores = {key: rows.reshape(run_count, -1).mean(axis=1) for key, rows in results.items()}
    return build_sensitivity_curves(scores)


def build_sweep_chart(
    curves: Mapping[str, Curve], episodes: int, y_range: tuple[float, float], palette: Palette = "ordered"
) -> Chart:
    labels = f"Step size α × {TILINGS} tilings", f"Steps per episode, mean of the first {episodes}"
    return Chart(*labels, list(curves.values()), y_range=y_range, palette=palette)
