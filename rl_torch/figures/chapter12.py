"""Chapter 12: eligibility traces."""

from functools import partial
from typing import Any

import rl_torch as rl
from rl_torch.experiments.sweeps.budget import RunBudget
from rl_torch.figures import mountain_car as car
from rl_torch.figures.learners import Algorithm
from rl_torch.figures.results import Check, FigureResult, check_close
from rl_torch.figures.walks import run_19_state_study

WALK_LAMBDAS = (0, 0.4, 0.8, 0.9, 0.95, 0.975, 0.99, 1)
CAR_LAMBDAS = (0, 0.68, 0.84, 0.92, 0.95, 0.98, 0.99)
TIME_LIMIT = 5000
CAR_SETUP = f"8 tilings, ε = 0, at most {TIME_LIMIT} steps an episode."
REPLACING = partial(rl.TDLambda, trace="replacing")


def bind_lambdas(algorithm: Algorithm, lambdas: tuple[float, ...] = WALK_LAMBDAS) -> dict[str, Algorithm]:
    return {f"λ = {lam}": partial(algorithm, lam=lam) for lam in lambdas}


def compute_figure_12_3(budget: RunBudget) -> FigureResult:
    references = {("λ = 0.8", 0.4): 0.254, ("λ = 0.9", 0.2): 0.289}
    return run_19_state_study(budget, bind_lambdas(rl.LambdaReturn), references, tolerance=0.025)


def compute_figure_12_6(budget: RunBudget) -> FigureResult:
    references = {("λ = 0.8", 0.27): 0.261, ("λ = 0.9", 0.5): 0.473}
    return run_19_state_study(budget, bind_lambdas(rl.TDLambda), references, tolerance=0.025)


def compute_figure_12_8(budget: RunBudget) -> FigureResult:
    references = {("λ = 0.8", 0.4): 0.255, ("λ = 0.8", 1): 0.357}
    return run_19_state_study(budget, bind_lambdas(rl.TrueOnlineTDLambda), references, tolerance=0.025)


def compute_figure_12_10(budget: RunBudget) -> FigureResult:
    run_count, episodes = budget.get_run_count(30, quick=2), 50
    step_sizes = (0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 1.75)
    algorithms = bind_lambdas(REPLACING, CAR_LAMBDAS)
    curves = car.run_sweep(budget, algorithms, step_sizes, episodes, run_count, TIME_LIMIT)
    checks = [
        check_close("Steps per episode, λ = 0, α = 1.5 / 8", curves["λ = 0"].get_value(1.5), 228, 6),
        check_close("Steps per episode, λ = 0.95, α = 1 / 8", curves["λ = 0.95"].get_value(1), 180, 10),
    ]
    caption = f"{CAR_SETUP} Mean of {run_count} runs at each point."
    return FigureResult(caption, [car.build_sweep_chart(curves, episodes, y_range=(150, 320))], checks)


def compute_figure_12_11(budget: RunBudget) -> FigureResult:
    run_count, episodes = budget.get_run_count(30, quick=3), 20
    step_sizes = (0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.2, 1.4, 1.6, 1.8, 2)
    traces: Any = {"True online": rl.TrueOnlineTDLambda, "Replacing": REPLACING, "Accumulating": rl.TDLambda}
    algorithms = {label: partial(algorithm, lam=0.9) for label, algorithm in traces.items()}
    curves = car.run_sweep(budget, algorithms, step_sizes, episodes, run_count, TIME_LIMIT)
    true_online, replacing = curves["True online"].get_value(0.4), curves["Replacing"].get_value(0.4)
    lr = min(curves["Accumulating"].x[curves["Accumulating"].diverged_counts > 0], default=None)
    checks = [
        check_close("Steps per episode, true online, α = 0.4 / 8", true_online, 298, 15, "simulated"),
        check_close("Steps per episode, replacing, α = 0.4 / 8", replacing, 379, 15, "simulated"),
        Check("Least 8α at which accumulating traces diverge", str(lr), "0.6", "simulated", lr == 0.6),
    ]
    caption = f"SARSA(λ), λ = 0.9, {CAR_SETUP} Mean of {run_count} runs at each point."
    return FigureResult(caption, [car.build_sweep_chart(curves, episodes, (200, 550), "distinct")], checks)
