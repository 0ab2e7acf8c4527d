"""The names of the figures. Looking one up does not import torch."""

import importlib
import re
import textwrap
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rl_torch.experiments.sweeps.budget import RunBudget
    from rl_torch.figures.results import FigureResult


class FigureSpec(NamedTuple):
    """`chapterNN.compute_<kind>_<number>(budget)` computes it."""

    kind: str
    number: str
    title: str

    @property
    def name(self) -> str:
        return self.number if self.kind == "figure" else f"{self.kind}-{self.number}"

    @property
    def heading(self) -> str:
        return f"{self.kind.capitalize()} {self.number}: {self.title}"

    def get_paths(self, directory: Path) -> list[Path]:
        """Of its plot, its data and its checks."""
        return [directory / f"{self.kind}-{self.number}{end}" for end in (".png", ".csv", "-checks.csv")]

    def compute_result(self, budget: RunBudget) -> FigureResult:
        from rl_torch.experiments.sweeps.budget import call_without_run_warnings

        chapter, index = self.number.split(".")
        module = importlib.import_module(f"rl_torch.figures.chapter{int(chapter):02}")
        function = getattr(module, f"compute_{self.kind}_{chapter}_{index}")
        return call_without_run_warnings(partial(function, budget))


FIGURES = (
    FigureSpec("exercise", "2.5", "Sample averages and a constant step size on a drifting bandit"),
    FigureSpec("example", "6.2", "TD(0) and Monte Carlo on the 5-state walk"),
    FigureSpec("example", "6.6", "SARSA and Q-learning on the cliff"),
    FigureSpec("figure", "7.2", "n-step TD on the 19-state walk"),
    FigureSpec("figure", "9.1", "Gradient Monte Carlo with state aggregation"),
    FigureSpec("figure", "9.2", "Semi-gradient TD with state aggregation"),
    FigureSpec("figure", "9.5", "The Fourier basis and polynomials"),
    FigureSpec("figure", "9.10", "One tiling and many"),
    FigureSpec("figure", "10.1", "The cost-to-go of Mountain Car"),
    FigureSpec("figure", "10.2", "One-step SARSA on Mountain Car"),
    FigureSpec("figure", "10.3", "One-step and 8-step SARSA on Mountain Car"),
    FigureSpec("figure", "10.4", "n-step SARSA on Mountain Car"),
    FigureSpec("figure", "10.5", "Differential SARSA on access control"),
    FigureSpec("figure", "11.2", "Off-policy TD diverges on Baird's counterexample"),
    FigureSpec("figure", "11.5", "TDC on Baird's counterexample"),
    FigureSpec("figure", "12.3", "The offline λ-return on the 19-state walk"),
    FigureSpec("figure", "12.6", "TD(λ) on the 19-state walk"),
    FigureSpec("figure", "12.8", "True online TD(λ) on the 19-state walk"),
    FigureSpec("figure", "12.10", "SARSA(λ) with replacing traces on Mountain Car"),
    FigureSpec("figure", "12.11", "Three kinds of trace on Mountain Car"),
)


def format_catalog() -> str:
    from rl_torch.experiments.reports.tables import format_table

    rows = [("name", "title"), *((spec.name, spec.title) for spec in FIGURES), ("all", "Every figure above")]
    return textwrap.indent(format_table(rows), "  ")


def find_figures(name: str) -> list[FigureSpec]:
    """The figures that `name` matches: "all", "9.1", "Fig. 9.1", "example-6.2", "Exercise 2.5" and so on."""
    query = name.strip().lower()
    if query == "all":
        return list(FIGURES)
    if match := re.fullmatch(r"([a-z]*)[\s._-]*(\d+)[._-](\d+)", query):
        kind, chapter, index = match.groups()
        for spec in FIGURES:
            if spec.number == f"{chapter}.{index}" and spec.kind.startswith(kind):
                return [spec]
    raise ValueError(f"There is no figure {name!r}. These can be drawn:\n{format_catalog()}")
