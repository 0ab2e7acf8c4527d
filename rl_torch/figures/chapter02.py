"""Chapter 2: multi-armed bandits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rl_torch as rl
from rl_torch.analysis.intervals import FloatArray
from rl_torch.experiments.reports.charts import Chart, Curve
from rl_torch.experiments.sweeps.budget import RunBudget
from rl_torch.figures.learners import ONE_STEP
from rl_torch.figures.results import FigureResult, check_close

ARMS, STEPS, STEPS_PER_POINT = 10, 10_000, 200
OPTIMIZERS: dict[str, Any] = {"α = 1/n": rl.optim.SampleAverage, "α = 0.1": partial(torch.optim.SGD, lr=0.1)}


def run_bandit(optimizer: Callable[..., torch.optim.Optimizer], seed: int) -> FloatArray:
    """The mean reward, and the percentage of pulls of the best arm, in each chunk of steps."""
    bandit: Any = gym.make("rl_torch/DriftingBandit-v0", arms=ARMS).unwrapped
    head = rl.LinearValue(rl.OneHot(1), ARMS)
    method = ONE_STEP(head, optimizer(head.parameters()), gamma=0.0)  # with γ = 0, the target is the reward
    totals = [(0.0, 0)]

    def record_totals(result: rl.Result) -> None:
        totals.append((result.total_reward, 100 * bandit.best_pulls))

    policy = rl.EpsilonGreedy(0.1)
    rl.train(bandit, method, policy, steps=STEPS, seed=seed, callback=record_totals, every=STEPS_PER_POINT)
    return np.diff(totals, axis=0).T / STEPS_PER_POINT


def compute_exercise_2_5(budget: RunBudget) -> FigureResult:
    run_count = budget.get_run_count(1000, quick=30)
    trials = {label: partial(run_bandit, optimizer) for label, optimizer in OPTIMIZERS.items()}
    results = budget.run_trials(trials, run_count)
    steps = np.arange(STEPS_PER_POINT, STEPS + 1, STEPS_PER_POINT)
    rewards = [Curve(label, steps, rows[:, 0]) for label, rows in results.items()]
    best = [Curve(label, steps, rows[:, 1]) for label, rows in results.items()]
    averaged, constant = (curve.compute_average(STEPS - 999, STEPS) for curve in best)
    checks = [
        check_close("Best arm in the last 1000 steps (%), α = 1/n", averaged, 46, 5, "simulated"),
        check_close("Best arm in the last 1000 steps (%), α = 0.1", constant, 76, 3, "simulated"),
    ]
    best_chart = Chart("Step", "Pulls of the best arm (%)", best, y_range=(0, 100))
    caption = f"{ARMS} arms whose means drift from 0, ε = 0.1. "
    caption += f"Mean of {run_count} runs, {STEPS_PER_POINT} steps to a point."
    return FigureResult(caption, [Chart("Step", "Reward", rewards), best_chart], checks)
