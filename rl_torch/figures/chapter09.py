"""Chapter 9: on-policy prediction with approximation, on the 1000-state walk."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import rl_torch as rl
from rl_torch.analysis.intervals import FloatArray
from rl_torch.experiments.reports.charts import Chart, Curve
from rl_torch.experiments.sweeps.budget import RunBudget
from rl_torch.figures import walks
from rl_torch.figures.learners import ONE_STEP, Algorithm, build_method, copy_weights
from rl_torch.figures.results import FigureResult, check_close, check_digits, check_less

N_STATES = 1000
STATES = np.arange(1, N_STATES + 1)  # the book's state k is observation k − 1
WALK = walks.Walk(N_STATES, n_groups=10)
EPISODES = np.arange(0, 5001, 100)  # where figures 9.5 and 9.10 measure the error
STEPS_PER_MEASUREMENT = 4000  # about 50 episodes
STUDY = "Gradient Monte Carlo on the 1000-state walk"


@cache
def get_distribution() -> FloatArray:
    """μ, the fraction of visits to each state."""
    return rl.exact.state_distribution(WALK.make_env(), None)


def compute_error(estimates: FloatArray, mu: FloatArray | None) -> Any:
    """√VE, with states along the last axis. Without `mu` it is unweighted."""
    return np.sqrt(np.average((estimates - walks.get_true_values(WALK)) ** 2, axis=-1, weights=mu))


def train_groups(algorithm: Algorithm, alpha: float) -> FloatArray:
    head = WALK.build_head()
    rl.train(WALK.make_env(), build_method(algorithm, head, alpha), episodes=100_000, seed=0)
    return WALK.expand_groups(copy_weights(head))


def build_values_chart(learned: FloatArray, limit: FloatArray, limit_label: str, title: str) -> Chart:
    references = {"True values": walks.get_true_values(WALK), limit_label: limit}
    curves = [Curve(label, STATES, values, "reference") for label, values in references.items()]
    return Chart("State", "Value", [Curve("Learned", STATES, learned), *curves], title)


def compute_figure_9_1(budget: RunBudget) -> FigureResult:
    learned = train_groups(rl.GradientMC, alpha=2e-5)
    best_weights = rl.exact.best_fit(WALK.make_env(), WALK.build_head().double(), None, gamma=1)
    best = WALK.expand_groups(best_weights.numpy()[0])
    mu = get_distribution()
    mu_chart = Chart("State", "Share of visits", [Curve("μ, exact", STATES, mu)], "State distribution")
    checks = [
        check_close("Learned value of the first group", learned[0], -0.82, 0.03),
        check_close("Learned value of the last group", learned[-1], 0.82, 0.03),
        check_digits("Best fit of the first group", best[0], "-0.8301"),
        check_digits("Best fit of the last group", best[-1], "0.8301"),
        check_digits("√VE of the best fit", compute_error(best, mu), "0.0544"),
        check_digits("v(1000)", walks.get_true_values(WALK)[1000 - 1], "0.92196"),
        check_digits("μ(500)", mu[500 - 1], "0.013692"),
    ]
    caption = "10 groups of 100 states, α = 2e-5. One run of 100,000 episodes."
    return FigureResult(caption, [build_values_chart(learned, best, "Best fit", "Values"), mu_chart], checks)


def compute_figure_9_2(budget: RunBudget) -> FigureResult:
    learned = train_groups(ONE_STEP, alpha=2e-4)
    fixed_weights = rl.exact.td_fixed_point(WALK.make_env(), WALK.build_head().double(), None, gamma=1)
    fixed = WALK.expand_groups(fixed_weights.numpy()[0])
    n_step = walks.run_sweep(budget, walks.Walk(N_STATES, n_groups=20), walks.N_STEP_ALGORITHMS)
    td_chart = build_values_chart(learned, fixed, "TD fixed point", "TD(0)")
    checks = [
        check_close("Learned value of the first group", learned[0], -0.70, 0.03),
        check_close("Learned value of the last group", learned[-1], 0.73, 0.03),
        check_digits("Fixed point of the first group", fixed[0], "-0.6932"),
        check_digits("Fixed point of the last group", fixed[-1], "0.7305"),
        check_digits("√VE of the fixed point", compute_error(fixed, get_distribution()), "0.1167"),
    ]
    caption = "Left: 10 groups, α = 2e-4, one run of 100,000 episodes. Right: 20 groups, unweighted error, "
    caption += f"mean of {n_step['n = 1'].run_count} runs at each point."
    return FigureResult(caption, [td_chart, walks.build_sweep_chart(n_step, "n-step TD")], checks)


class ScaledPolynomial(nn.Module):
    """Powers of state / 1000."""

    def __init__(self, order: int) -> None:
        super().__init__()
        self.polynomial = rl.Polynomial(1, order)
        self.n_features = self.polynomial.n_features

    def forward(self, obs: Tensor) -> Tensor:
        return self.polynomial((obs + 1) / N_STATES)


class Basis(NamedTuple):
    """Features, and the step size at which gradient Monte Carlo learns their weights."""

    features: nn.Module
    alpha: float

    def compute_matrix(self) -> FloatArray:
        return self.features(torch.arange(N_STATES)).double().numpy()

    def run_trial(self, seed: int) -> FloatArray:
        """The weights of one run, at each of `EPISODES`."""
        head = rl.LinearValue(self.features)
        history = {0: copy_weights(head)}

        def record_weights(result: rl.Result) -> None:
            history[result.episodes] = copy_weights(head)

        # A call after every episode would cost more than the episode, so interpolate between fewer.
        method = build_method(partial(rl.GradientMC, engine="compiled"), head, self.alpha)
        env, last, every = WALK.make_env(), int(EPISODES[-1]), STEPS_PER_MEASUREMENT
        record_weights(rl.train(env, method, episodes=last, seed=seed, callback=record_weights, every=every))
        return np.column_stack([np.interp(EPISODES, [*history], w) for w in np.array([*history.values()]).T])

    def compute_noise_free_error(self, mu: FloatArray | None) -> float:
        """The final √VE if every episode made its expected update."""
        x = self.compute_matrix()
        rate = self.alpha * get_episode_length() * get_distribution() * x.T
        a, b, w = rate @ x, rate @ walks.get_true_values(WALK), np.zeros(x.shape[1])
        for _ in range(EPISODES[-1]):
            w += b - a @ w
        return compute_error(x @ w, mu)


@cache
def get_episode_length() -> float:
    """The expected number of steps: the reciprocal of the probability that a step ends the episode."""
    table = rl.TransitionTable.of(WALK.make_env())
    termination = np.add.reduceat(table.probability * table.terminated, table.first[:-1])
    return 1 / float(get_distribution() @ termination.reshape(N_STATES, -1).mean(axis=1))


def train_bases(budget: RunBudget, bases: Mapping[str, Basis], run_count: int) -> dict[str, FloatArray]:
    """The estimates of every run with every basis: `(run_count, len(EPISODES), N_STATES)`."""
    histories = budget.run_trials({label: basis.run_trial for label, basis in bases.items()}, run_count)
    return {label: histories[label] @ basis.compute_matrix().T for label, basis in bases.items()}


def build_error_curves(estimates: Mapping[str, FloatArray], mu: FloatArray | None) -> list[Curve]:
    return [Curve(label, EPISODES, compute_error(values, mu)) for label, values in estimates.items()]


def compute_figure_9_5(budget: RunBudget) -> FigureResult:
    run_count, orders, mu = budget.get_run_count(30, quick=2), (5, 10, 20), get_distribution()
    bases = {f"Polynomial, order {order}": Basis(ScaledPolynomial(order), 1e-4) for order in orders}
    # These bounds scale observation k − 1 to k / 1000.
    bases |= {f"Fourier, order {order}": Basis(rl.Fourier(-1, N_STATES - 1, order), 5e-5) for order in orders}
    curves = build_error_curves(train_bases(budget, bases, run_count), mu)
    checks = [check_digits("√VE at the start", curves[len(orders)].get_value(0), "0.4054")]
    for order, polynomial, fourier in zip(orders, curves, curves[len(orders) :], strict=False):
        quantity = f"Final √VE at order {order}, Fourier against polynomial"
        checks.append(check_less(quantity, fourier.mean[-1], polynomial.mean[-1]))
    references = ("0.100", "0.091", "0.085", "0.012", "0.014", "0.016")
    for (label, basis), reference in zip(bases.items(), references, strict=True):
        checks.append(check_digits(f"Noise-free √VE, {label}", basis.compute_noise_free_error(mu), reference))
    chart = Chart("Episode", "√VE, weighted by visits", curves, y_range=(0, 0.42), palette="grouped")
    caption = f"{STUDY}; α = 1e-4 for polynomials and 5e-5 for Fourier. Mean of {run_count} runs."
    return FigureResult(caption, [chart], checks)


def compute_figure_9_10(budget: RunBudget) -> FigureResult:
    run_count, mu = budget.get_run_count(30, quick=3), get_distribution()
    one, many = (Basis(rl.TileCoding(0, N_STATES, tilings, tiles=5), 1e-4 / tilings) for tilings in (1, 50))
    estimates = train_bases(budget, {"1 tiling": one, "50 tilings": many}, run_count)
    weighted, unweighted = build_error_curves(estimates, mu), build_error_curves(estimates, None)
    one_error, many_error = one.compute_noise_free_error(None), many.compute_noise_free_error(None)
    checks = [
        check_digits("Noise-free √VE, 1 tiling", one.compute_noise_free_error(mu), "0.105"),
        check_digits("Noise-free √VE, 50 tilings", many.compute_noise_free_error(mu), "0.056"),
        check_less("Final √VE, 50 tilings against 1", weighted[1].mean[-1], weighted[0].mean[-1]),
        check_less("Noise-free and unweighted, 1 tiling against 50", one_error, many_error, "exact"),
    ]
    chart = partial(Chart, "Episode", "√VE", y_range=(0, 0.56))
    panels = [chart(weighted, "Weighted by visits"), chart(unweighted, "Unweighted")]
    caption = f"{STUDY}; tiles 200 states wide, α = 1e-4 / tilings. Mean of {run_count} runs."
    return FigureResult(caption, panels, checks)
