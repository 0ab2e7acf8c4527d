"""Chapter 11: off-policy methods with approximation, on Baird's counterexample."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import rl_torch as rl
from rl_torch.analysis.intervals import FloatArray
from rl_torch.experiments.reports.charts import Chart, Curve
from rl_torch.experiments.sweeps.budget import RunBudget
from rl_torch.figures.learners import ONE_STEP, Algorithm, build_method, copy_weights
from rl_torch.figures.results import Check, FigureResult, check_close, check_digits

ENV = gym.make("rl_torch/Baird-v0")
BAIRD: Any = ENV.unwrapped
N_STATES, LOWER_STATE, GAMMA = 7, 6, 0.99
INITIAL_WEIGHTS = (1, 1, 1, 1, 1, 1, 10, 1)
STEPS = np.arange(1001)
STEPS_PER_ERROR = 10  # each projected Bellman error takes a solve


class BairdFeatures(nn.Module):
    matrix: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.one_hot = rl.OneHot(N_STATES)
        self.register_buffer("matrix", torch.tensor(BAIRD.features().T, dtype=torch.float32))
        self.n_features = len(self.matrix)

    def forward(self, obs: Tensor) -> Tensor:
        return nn.functional.linear(self.one_hot(obs), self.matrix)


def build_head(weight: Any = INITIAL_WEIGHTS) -> rl.LinearValue:
    head = rl.LinearValue(BairdFeatures())
    head.weight.data[0] = torch.tensor(weight)
    return head


def run_sampled_updates(algorithm: Algorithm, alpha: float) -> FloatArray:
    """The weights after each step of one run."""
    head = build_head()
    history, method = [copy_weights(head)], build_method(algorithm, head, alpha, GAMMA)
    behaviour, target = rl.FixedPolicy(BAIRD.BEHAVIOUR_POLICY), rl.FixedPolicy(BAIRD.TARGET_POLICY)
    train = partial(rl.train, ENV, method, behaviour, target_policy=target)
    train(steps=int(STEPS[-1]), callback=lambda _: history.append(copy_weights(head)), every=1)
    return np.array(history)


def run_expected_updates(algorithm: Algorithm, alpha: float) -> FloatArray:
    """The weights after each sweep, which makes the mean of the updates from all the states."""
    head = build_head()
    method = build_method(algorithm, head, alpha, GAMMA)
    heads = [head, method.error_head] if isinstance(method, rl.TDC) else [head]
    arrays = [parameter.detach().numpy() for module in heads for parameter in module.parameters()]

    def compute_update(previous: FloatArray, state: int) -> FloatArray:
        for array, value in zip(arrays, previous, strict=True):
            array[:] = value
        method.step(state, 0.0, LOWER_STATE, terminated=False)  # the target policy's only transition
        return np.array(arrays, np.float64)

    history = [np.array(arrays, np.float64)]
    for _ in STEPS[1:]:
        history.append(np.mean([compute_update(history[-1], state) for state in range(N_STATES)], axis=0))
    return np.array(history)[:, 0, 0]


def build_weight_curves(history: FloatArray) -> list[Curve]:
    return [Curve(f"w{'₁₂₃₄₅₆₇₈'[i]}", STEPS, weight) for i, weight in enumerate(history.T)]


def build_error_curves(history: FloatArray) -> list[Curve]:
    """√VE and √PBE, weighted by the behaviour policy's visits."""
    mu = rl.exact.state_distribution(ENV, BAIRD.BEHAVIOUR_POLICY)
    heads = [build_head(weight) for weight in history[::STEPS_PER_ERROR]]
    curves = []
    for label, measure in (("√VE", rl.exact.root_value_error), ("√PBE", rl.exact.projected_bellman_error)):
        errors = [measure(ENV, head, BAIRD.TARGET_POLICY, GAMMA, weighting=mu) for head in heads]
        curves.append(Curve(label, STEPS[::STEPS_PER_ERROR], errors, "reference"))
    return curves


def compute_figure_11_2(budget: RunBudget) -> FigureResult:
    td = partial(ONE_STEP, engine="compiled")
    run, sweeps = run_sampled_updates(td, alpha=0.01), run_expected_updates(td, alpha=0.01)
    w8 = run[::250, -1]
    w8_text, is_growing = ", ".join(f"{weight:.0f}" for weight in w8), bool((np.diff(w8) > 0).all())
    sampled = Chart("Step", "Weight", build_weight_curves(run), "Sampled updates")
    expected = Chart("Sweep", "Weight", build_weight_curves(sweeps), "Expected updates")
    growth_check = Check("w₈ every 250 sampled updates", w8_text, "keeps growing", "book", is_growing)
    checks = [check_digits("w₈ after 1000 expected updates", sweeps[-1, -1], "335.0"), growth_check]
    caption = "Semi-gradient TD(0), γ = 0.99, α = 0.01. Every true value is 0."
    return FigureResult(f"{caption} One run; on the right, w₁ to w₆ coincide.", [sampled, expected], checks)


def compute_figure_11_5(budget: RunBudget) -> FigureResult:
    tdc = partial(rl.TDC, lam=0.0, error_lr=0.05, engine="compiled")
    panels, checks = [], []
    for kind, x_label in (("sampled", "Step"), ("expected", "Sweep")):
        history = (run_sampled_updates if kind == "sampled" else run_expected_updates)(tdc, alpha=0.005)
        value_error, bellman_error = build_error_curves(history)
        curves = [*build_weight_curves(history), value_error, bellman_error]
        panels.append(Chart(x_label, "Weight or error", curves, f"{kind.capitalize()} updates"))
        checks.append(check_close(f"Final √VE, {kind}", value_error.mean[-1], 1.93, 0.1))
        checks.append(Check(f"Final √PBE, {kind}", f"{bellman_error.mean[-1]:.4g}", "tends to 0", "exact"))
    conclusion = "The projected Bellman error vanishes long before the value error does."
    return FigureResult(f"γ = 0.99, α = 0.005, β = 0.05. One run. {conclusion}", panels, checks)
