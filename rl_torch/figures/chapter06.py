"""Chapter 6: temporal-difference learning."""

from functools import partial

import gymnasium as gym
import numpy as np

import rl_torch as rl
from rl_torch.analysis.intervals import FloatArray
from rl_torch.experiments.reports.charts import Chart, Curve
from rl_torch.experiments.sweeps.budget import RunBudget
from rl_torch.figures.learners import ONE_STEP, Algorithm, build_method
from rl_torch.figures.results import FigureResult, check_close
from rl_torch.figures.walks import Walk, get_true_values

WALK_5 = Walk(5, 5, initial_value=0.5)
WALK_EPISODES = 100
CLIFF_EPISODES, EPISODES_PER_POINT = 500, 10


def compute_example_6_2(budget: RunBudget) -> FigureResult:
    run_count = budget.get_run_count(100, quick=20)
    settings: dict[str, tuple[Algorithm, float]] = {f"TD, α = {a}": (ONE_STEP, a) for a in (0.05, 0.1, 0.15)}
    settings |= {f"MC, α = {a}": (rl.GradientMC, a) for a in (0.01, 0.02, 0.03, 0.04)}
    run_walk = partial(WALK_5.compute_errors, episodes=WALK_EPISODES, run_count=run_count)
    errors = budget.run_calls({label: partial(run_walk, *setting) for label, setting in settings.items()})
    episodes = np.arange(1, WALK_EPISODES + 1)
    curves = {label: Curve(label, episodes, rows) for label, rows in errors.items()}
    references = {"TD, α = 0.05": (0.037, 0.01), "TD, α = 0.1": (0.051, 0.01), "TD, α = 0.15": (0.069, 0.01)}
    references |= {"MC, α = 0.01": (0.100, 0.015), "MC, α = 0.02": (0.085, 0.015)}
    learning = Chart("Episode", "RMS error", list(curves.values()), "Learning curves", palette="grouped")
    finals = {label: curves[label].get_value(100) for label in references}
    checks = [check_close(f"RMS error after 100 episodes, {k}", finals[k], *references[k]) for k in finals]
    caption = f"Left: one run. Right: mean of {run_count} runs; MC is every-visit."
    panels = [_build_estimates_chart(), learning]
    return FigureResult(f"A table that starts at 0.5. {caption}", panels, checks)


def _build_estimates_chart() -> Chart:
    (history,) = WALK_5.record_weights(ONE_STEP, 0.1, WALK_EPISODES, run_count=1)
    snapshots = {"At the start": np.full(5, WALK_5.initial_value)}
    snapshots |= {f"After episode {episode}": history[episode - 1] for episode in (1, 10, 100)}
    states = np.arange(1, 6)
    curves = [Curve(label, states, values, "points") for label, values in snapshots.items()]
    reference = Curve("True values", states, get_true_values(WALK_5), "reference")
    return Chart("State", "Estimated value", [*curves, reference], "TD(0), α = 0.1")


def run_cliff_walking(bootstrap: str, seed: int) -> FloatArray:
    env = gym.make("CliffWalking-v1")
    head = rl.LinearValue(rl.OneHot.for_space(env.observation_space), n_actions=4)
    method = build_method(partial(ONE_STEP, bootstrap=bootstrap), head, alpha=0.5)
    return rl.train(env, method, rl.EpsilonGreedy(0.1), episodes=CLIFF_EPISODES, seed=seed).returns


def compute_example_6_6(budget: RunBudget) -> FigureResult:
    run_count = budget.get_run_count(50, quick=20)
    trials = {"SARSA": partial(run_cliff_walking, "sarsa"), "Q-learning": partial(run_cliff_walking, "max")}
    episodes = np.arange(EPISODES_PER_POINT, CLIFF_EPISODES + 1, EPISODES_PER_POINT)
    returns, shape = budget.run_trials(trials, run_count), (run_count, -1, EPISODES_PER_POINT)
    curves = [Curve(label, episodes, rows.reshape(shape).mean(axis=2)) for label, rows in returns.items()]
    sarsa, q_learning = (curve.compute_average(201, 500) for curve in curves)
    sarsa_check = check_close("Return in episodes 200 to 500, SARSA", sarsa, -26, 4)
    checks = [sarsa_check, check_close("Return in episodes 200 to 500, Q-learning", q_learning, -50, 6)]
    chart = Chart("Episode", "Return", curves, y_range=(-100, 0))
    averaging = f"Mean of {run_count} runs, {EPISODES_PER_POINT} episodes to a point."
    return FigureResult(f"A table, ε = 0.1, α = 0.5. {averaging}", [chart], checks)
