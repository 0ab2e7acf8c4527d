"""The first episodes on a random walk: the protocol of figure 7.2, which four other figures share."""

import itertools
from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch

import rl_torch as rl
from rl_torch.analysis.intervals import FloatArray
from rl_torch.experiments.reports.charts import Chart, Curve, build_sensitivity_curves
from rl_torch.experiments.sweeps.budget import DIVERGED, RunBudget
from rl_torch.figures.learners import Algorithm, build_method, copy_weights
from rl_torch.figures.results import FigureResult, check_close

STEP_SIZES = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.27, 0.33, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
EARLY_EPISODES = 10
N_STEP_ALGORITHMS = {f"n = {2**power}": partial(rl.NStepTD, n=2**power) for power in range(10)}

References = Mapping[tuple[str, float], float]  # the error for some of the labels and step sizes


class Walk(NamedTuple):
    """A walk whose states are estimated in equal groups. With one state to a group, that is a table."""

    n_states: int
    n_groups: int
    initial_value: float = 0.0

    def make_env(self) -> gym.Env[int, int]:
        return gym.make(f"rl_torch/RandomWalk{self.n_states}-v0")

    def build_head(self) -> rl.LinearValue:
        features = rl.StateAggregation(self.n_states, self.n_groups)
        return rl.LinearValue(features, initial_weight=self.initial_value)

    def expand_groups(self, group_values: FloatArray) -> FloatArray:
        """The value of each state, along the last axis."""
        return group_values.repeat(self.n_states // self.n_groups, axis=-1)

    def record_weights(self, algorithm: Algorithm, alpha: float, episodes: int, run_count: int) -> FloatArray:
        """The weights after each episode of each run: `(run_count, episodes, n_groups)`."""
        # Such short runs cost less than their setup, so they share one call of `rl.train`. Between episodes a
        # method has no state but its weights, so resetting those starts an independent run.
        history: list[FloatArray] = []

        def record_episode(_: rl.Result) -> None:
            history.append(copy_weights(head))
            if len(history) % episodes == 0:
                torch.nn.init.constant_(head.weight, self.initial_value)

        while remaining := run_count * episodes - len(history):
            head, seed = self.build_head(), len(history) // episodes
            env, method = self.make_env(), build_method(algorithm, head, alpha)
            try:
                rl.train(env, method, episodes=remaining, seed=seed, callback=record_episode, every="episode")
            except rl.DivergenceError:
                history[len(history) // episodes * episodes :] = [np.full(self.n_groups, DIVERGED)] * episodes
        return np.reshape(history, (run_count, episodes, -1))

    def compute_errors(self, algorithm: Algorithm, alpha: float, episodes: int, run_count: int) -> FloatArray:
        """The unweighted RMS error after each episode of each run: `(run_count, episodes)`."""
        estimates = self.expand_groups(self.record_weights(algorithm, alpha, episodes, run_count))
        return np.sqrt(np.mean((estimates - get_true_values(self)) ** 2, axis=-1))

    def compute_early_error(self, algorithm: Algorithm, alpha: float, run_count: int) -> FloatArray:
        """Each run's score in figure 7.2."""
        return self.compute_errors(algorithm, alpha, EARLY_EPISODES, run_count).mean(axis=1)


@cache
def get_true_values(walk: Walk) -> FloatArray:
    return rl.exact.state_values(walk.make_env(), None, gamma=1)


def run_sweep(budget: RunBudget, walk: Walk, algorithms: Mapping[str, Algorithm]) -> dict[str, Curve]:
    compute, run_count = walk.compute_early_error, budget.get_run_count(100, quick=5)
    grid = itertools.product(algorithms, STEP_SIZES)
    calls = {(label, alpha): partial(compute, algorithms[label], alpha, run_count) for label, alpha in grid}
    return build_sensitivity_curves(budget.run_calls(calls))


def build_sweep_chart(curves: Mapping[str, Curve], title: str = "") -> Chart:
    y_label = f"RMS error, mean of the first {EARLY_EPISODES} episodes"
    return Chart("Step size α", y_label, [*curves.values()], title, y_range=(0.22, 0.58), palette="ordered")


def run_19_state_study(
    budget: RunBudget, algorithms: Mapping[str, Algorithm], references: References, tolerance: float
) -> FigureResult:
    curves = run_sweep(budget, Walk(19, 19), algorithms)
    checks = [
        check_close(f"RMS error, {label}, α = {alpha}", curves[label].get_value(alpha), reference, tolerance)
        for (label, alpha), reference in references.items()
    ]
    run_count = next(iter(curves.values())).run_count
    caption = f"A table; the error is unweighted. Mean of {run_count} runs at each point."
    return FigureResult(caption, [build_sweep_chart(curves)], checks)
