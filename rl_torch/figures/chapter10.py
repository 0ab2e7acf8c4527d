"""Chapter 10: on-policy control with approximation."""

from collections.abc import Mapping
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import rl_torch as rl
from rl_torch.experiments.reports.charts import Chart, Curve, Surface
from rl_torch.experiments.sweeps.budget import RunBudget
from rl_torch.figures import mountain_car as car
from rl_torch.figures.learners import ONE_STEP, Algorithm, compute_values
from rl_torch.figures.results import Check, FigureResult, check_close

SERVERS, PAYMENTS = 10, (1, 2, 4, 8)


def compute_cost_to_go(title: str, **duration: int) -> Surface:
    """The same seed makes each duration a prefix of the same run."""
    method = car.build_car_method(ONE_STEP, step_size=0.3)
    car.train_car(method, seed=0, **duration)
    position, velocity = np.meshgrid(*np.linspace(car.LOW, car.HIGH, 50).T)
    costs = -compute_values(method.head, np.column_stack([position.ravel(), velocity.ravel()])).max(axis=1)
    labels = ("Position", "Velocity", "Cost-to-go")
    return Surface(title, labels, position, velocity, costs.reshape(position.shape))


def compute_figure_10_1(budget: RunBudget) -> FigureResult:
    surfaces = [compute_cost_to_go("Step 428", steps=428)]
    surfaces += [compute_cost_to_go(f"Episode {count}", episodes=count) for count in (1, 12, 104, 1000, 9000)]
    peak = Check("Peak cost-to-go after 9000 episodes", f"{surfaces[-1].z.max():.4g}", "about 120", "public")
    caption = "The cost-to-go, −max q(s, a), during one run of one-step SARSA with α = 0.3 / 8."
    return FigureResult(caption, surfaces, [peak])


def run_learning_curves(budget: RunBudget, settings: Mapping[str, tuple[Algorithm, float]]) -> list[Curve]:
    """`settings` has an algorithm and a step size for each label."""
    trials = {label: partial(car.run_seed, *settings[label], 500, car.NO_TIME_LIMIT) for label in settings}
    results = budget.run_trials(trials, budget.get_run_count(100, quick=10))
    return [Curve(label, np.arange(1, 501), rows) for label, rows in results.items()]


def build_result(curves: list[Curve], checks: list[Check]) -> FigureResult:
    chart = Chart("Episode", "Steps per episode (log scale)", curves, y_range=(100, 1000), log_y=True)
    caption = f"8 tilings, ε = 0, no time limit. Mean of {curves[0].run_count} runs."
    return FigureResult(caption, [chart], checks)


def check_steps(curve: Curve, first: int, last: int, reference: int, tolerance: int) -> Check:
    quantity = f"Steps in episodes {first} to {last}, {curve.label}"
    return check_close(quantity, curve.compute_average(first, last), reference, tolerance)


def compute_figure_10_2(budget: RunBudget) -> FigureResult:
    curves = run_learning_curves(budget, {f"α = {size} / 8": (ONE_STEP, size) for size in (0.1, 0.2, 0.5)})
    references = zip(curves, (139, 130, 118), strict=True)
    return build_result(curves, [check_steps(curve, 400, 500, steps, 8) for curve, steps in references])


def compute_figure_10_3(budget: RunBudget) -> FigureResult:
    sizes = {1: 0.5, 8: 0.3}
    settings = {f"n = {n}, α = {size} / 8": (partial(rl.NStepTD, n=n), size) for n, size in sizes.items()}
    one, eight = run_learning_curves(budget, settings)
    references = (one, 45, 55, 164), (eight, 45, 55, 127), (one, 95, 105, 140), (eight, 95, 105, 124)
    return build_result([one, eight], [check_steps(*reference, tolerance=12) for reference in references])


def compute_figure_10_4(budget: RunBudget) -> FigureResult:
    run_count, episodes = budget.get_run_count(100, quick=3), 50
    algorithms = {f"n = {n}": partial(rl.NStepTD, n=n) for n in (1, 2, 4, 8, 16)}
    step_sizes = (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9, 1.1, 1.3, 1.5, 1.7)
    curves = car.run_sweep(budget, algorithms, step_sizes, episodes, run_count)
    best = min(curves.values(), key=lambda curve: curve.mean.min())
    checks = [
        check_close("Steps per episode, n = 1, α = 0.5 / 8", curves["n = 1"].get_value(0.5), 282, 6),
        check_close("Steps per episode, n = 8, α = 0.5 / 8", curves["n = 8"].get_value(0.5), 228, 12),
        Check("The best curve", best.label, "n = 4", "public", best.label == "n = 4"),
    ]
    caption = f"8 tilings, ε = 0, no time limit. Mean of {run_count} runs at each point. "
    caption += f"A run that needs over {car.MAX_MEAN_LENGTH} steps per episode counts as diverged."
    return FigureResult(caption, [car.build_sweep_chart(curves, episodes, y_range=(200, 320))], checks)


def compute_figure_10_5(budget: RunBudget) -> FigureResult:
    env = gym.make("rl_torch/AccessControl-v0", servers=SERVERS, payments=PAYMENTS)
    head = rl.LinearValue(rl.OneHot.for_space(env.observation_space), n_actions=2)
    method = rl.DifferentialTDLambda(head, torch.optim.SGD(head.parameters(), lr=0.01), lam=0.0, beta=0.01)
    result = rl.train(env, method, rl.EpsilonGreedy(0.1), steps=2_000_000, seed=0)

    free = np.arange(SERVERS + 1)
    q = compute_values(head, np.arange(len(free) * len(PAYMENTS))).reshape(len(free), len(PAYMENTS), 2)
    reject, accept = q.T
    labels = [f"Pays {payment}" for payment in PAYMENTS]
    # With no server free there is nothing to choose.
    gains, values = (accept - reject)[:, 1:], q.max(axis=2).T
    policy = [Curve(label, free[1:], gain, "points") for label, gain in zip(labels, gains, strict=True)]
    threshold = Curve("Accept above,\nreject below", [1, SERVERS], [0, 0], "reference")
    best = [Curve(label, free, value, "points") for label, value in zip(labels, values, strict=True)]
    rate, estimate = result.total_reward / result.steps, f"{method.average_reward:.4g}"
    policy_chart = Chart("Free servers", "q(accept) − q(reject)", [*policy, threshold], "Policy")
    value_chart = Chart("Free servers", "Differential value of the best action", best, "Values")
    rate_check = check_close("Reward earned per step", rate, 2.638, 0.01, "simulated")
    estimate_check = Check("Final estimate of the reward rate", estimate, "2.31, one noisy sample", "book")
    caption = "A table, α = β = 0.01, ε = 0.1. One run of 2 million steps. "
    caption += "States with 8 or more free servers are rarely visited, so their values have hardly left 0."
    return FigureResult(caption, [policy_chart, value_chart], [rate_check, estimate_check])
