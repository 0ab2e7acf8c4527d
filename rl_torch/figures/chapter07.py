"""Chapter 7: n-step bootstrapping."""

from rl_torch.experiments.sweeps.budget import RunBudget
from rl_torch.figures import walks
from rl_torch.figures.results import FigureResult


def compute_figure_7_2(budget: RunBudget) -> FigureResult:
    references = {("n = 1", 0.8): 0.347, ("n = 4", 0.4): 0.273, ("n = 8", 0.2): 0.283}
    return walks.run_19_state_study(budget, walks.N_STEP_ALGORITHMS, references, tolerance=0.02)
