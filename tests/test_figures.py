"""The book's figures: a quick subset against the reference values, and the command that writes them."""

import ast
import csv
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import rl_torch as rl
from rl_torch.cli import main
from rl_torch.experiments.reports import drawing
from rl_torch.experiments.reports.charts import Chart, Curve
from rl_torch.experiments.sweeps.budget import RUNS_PER_TASK, RunBudget
from rl_torch.figures import catalog, walks
from rl_torch.figures.chapter06 import WALK_5
from rl_torch.figures.learners import ONE_STEP, build_method, copy_weights
from rl_torch.figures.results import QUICK_NOTE, Check, FigureResult, check_close, check_digits, check_less

ROOT = Path(__file__).parents[1]
FULL = RunBudget(jobs=1)
# A figure listed here gets the full number of runs at these points, which have references, and one elsewhere.
REFERENCE_POINTS = {
    "7.2": [("n = 1", 0.8), ("n = 4", 0.4), ("n = 8", 0.2)],
    "10.4": [("n = 1", 0.5), ("n = 8", 0.5)],
    "12.3": [("λ = 0.8", 0.4), ("λ = 0.9", 0.2)],
    "12.6": [("λ = 0.8", 0.27), ("λ = 0.9", 0.5)],
    "12.8": [("λ = 0.8", 0.4), ("λ = 0.8", 1)],
    "12.10": [("λ = 0", 1.5), ("λ = 0.95", 1)],
    "12.11": [("True online", 0.4), ("Replacing", 0.4), ("Accumulating", 0.6)],
}
# These meet their references with fewer runs. Any other figure is measured in full.
RUN_COUNTS = {"exercise-2.5": 20, "9.2": 1, "9.5": 1, "9.10": 1, "10.2": 10, "10.3": 10}


@dataclass(frozen=True)
class FixedRunCount(RunBudget):
    run_count: int = 1

    def get_run_count(self, full, *, quick):
        return self.run_count


@dataclass(frozen=True)
class ReferencePointsOnly(RunBudget):
    points: tuple = ()

    def run_calls(self, calls):
        """For the walks, whose calls take the number of runs as their last argument."""
        return {
            key: call() if key in self.points else call.func(*call.args[:-1], 1).repeat(call.args[-1])
            for key, call in calls.items()
        }

    def run_trials(self, trials, run_count):
        return {
            key: FULL.run_trials({key: trial}, run_count)[key]
            if key in self.points
            else FULL.run_trials({key: trial}, 1)[key].repeat(run_count, axis=0)
            for key, trial in trials.items()
        }


def choose_budget(name):
    if name in REFERENCE_POINTS:
        return ReferencePointsOnly(jobs=1, points=tuple(REFERENCE_POINTS[name]))
    return FixedRunCount(jobs=1, run_count=RUN_COUNTS[name]) if name in RUN_COUNTS else FULL


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("figure", catalog.FIGURES, ids=lambda figure: figure.name)
def test_figure_draws_and_meets_its_references(figure, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "DPI", 20)
    monkeypatch.setattr(walks, "STEP_SIZES", (0.2, 0.27, 0.4, 0.5, 0.8, 1))  # those with a reference
    result = figure.compute_result(budget := choose_budget(figure.name))
    result.write_files(figure, tmp_path, is_approximate=budget is not FULL)

    image, data, table = figure.get_paths(tmp_path)
    assert imread(image).std() > 0
    assert len(read_csv(data)) == sum(len(list(panel.generate_rows())) for panel in result.panels) > 0
    assert all(np.isfinite(curve.mean).any() for curve in result.curves)
    assert len(read_csv(table)) == len(result.checks) > 0
    if figure.name == "10.1":  # the book gives its peak only as the top of an axis
        assert result.panels[-1].z.max() == pytest.approx(120, rel=0.1)
    elif figure.name == "exercise-2.5":  # its references need 1,000 runs, so test the intervals of 20
        for curve, reference in zip(result.panels[1].curves, (46, 76), strict=True):
            assert curve.low[-5:].mean() < reference < curve.high[-5:].mean()
    else:
        rows = [
            row for row in read_csv(table) if row["quantity"] != "The best curve"
        ]  # that needs every point
        assert {row["verdict"] for row in rows} - {""} == {"ok"}, rows


def test_walks_that_share_a_call_start_from_initial_weights():
    walk, alpha = WALK_5, 0.1
    history = walk.record_weights(ONE_STEP, alpha, episodes=3, run_count=20)

    head = walk.build_head()
    rl.train(walk.make_env(), build_method(ONE_STEP, head, alpha), episodes=3)
    assert history[0, -1] == pytest.approx(copy_weights(head))
    # Among equal values TD(0) errs only on the last step, so a first episode moves one end by α × 0.5.
    assert np.abs(history[:, 0] - 0.5).sum(axis=1) == pytest.approx(alpha * 0.5)
    assert len(np.unique(history, axis=0)) > 10


def test_diverged_runs_are_counted_and_shown_in_seed_order():
    def run_trial(seed):
        if seed == RUNS_PER_TASK:
            raise rl.DivergenceError("too large")
        return [seed, -seed]

    rows = FULL.run_trials({"trial": run_trial}, RUNS_PER_TASK + 2)["trial"]
    assert rows[:, 0].tolist() == [*range(RUNS_PER_TASK), math.inf, RUNS_PER_TASK + 1]

    result = FigureResult("", [Chart("x", "y", [Curve("trial", [1, 2], rows)])], [])
    assert "Diverged runs: 1." in result.format_checks(is_approximate=False)
    [axes] = drawing.draw_panels("", result.panels).axes
    assert "Some runs\ndiverged" in axes.get_legend_handles_labels()[1]


def test_value_outside_its_reference_is_a_miss():
    assert [check_close("", x, 1, 0.5).verdict for x in (1.4, 0.4, math.nan)] == ["ok", "MISS", "MISS"]
    assert [check_digits("", x, "0.10").verdict for x in (0.104, 0.106)] == ["ok", "MISS"]
    assert [check_less("", x, 2, "book").verdict for x in (1, 2)] == ["ok", "MISS"]


def test_command_writes_and_prints_and_never_overwrites(tmp_path, capsys):
    command = ["figure", "Example", "6.6", "--quick", "--out", str(tmp_path)]
    main(command)
    output = capsys.readouterr().out
    sarsa = read_csv(tmp_path / "example-6.6-checks.csv")[0]
    assert all(text in output for text in (sarsa["measured"], "-26 ± 4", QUICK_NOTE))
    points = [row for row in read_csv(tmp_path / "example-6.6.csv") if row["series"] == "SARSA"]
    assert all(float(row["low"]) < float(row["y"]) < float(row["high"]) for row in points)
    late = np.mean([float(row["y"]) for row in points if float(row["x"]) > 200])
    assert float(sarsa["measured"]) == pytest.approx(late, abs=0.01)

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit):
        main(command)
    assert "example-6.6.png already exists" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_all_ends_with_a_count_and_names_each_miss(tmp_path, monkeypatch, capsys):
    verdicts = [np.True_, True, np.False_, None]  # comparing NumPy's numbers gives NumPy's booleans
    rows = [Check(f"row {i}", "", "", "book", passed) for i, passed in enumerate(verdicts)]
    result = FigureResult("", [Chart("x", "y", [Curve("line", [0, 1], [0, 1])])], rows)
    monkeypatch.setattr(catalog, "FIGURES", catalog.FIGURES[:2])
    monkeypatch.setattr(catalog.FigureSpec, "compute_result", lambda *_: result)
    main(["figure", "all", "--out", str(tmp_path)])
    assert capsys.readouterr().out.endswith(
        "met: 4. Missed: 2.\n  exercise-2.5: row 2\n  example-6.2: row 2\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["9.3"], "There is no figure '9.3'"),
        (["example-9.1"], "There is no figure"),
        (["9.1", "--jobs", "0"], "jobs"),
        (["9.1", "--out", __file__], "is a file"),
    ],
)
def test_usage_error_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["figure", *arguments])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_names_may_be_spelled_as_in_the_book():
    spellings = {"9.1": "9.1", "9.10": "9.10", "Fig. 12.3": "12.3", "2.5": "exercise-2.5"}
    assert {text: catalog.find_figures(text)[0].name for text in spellings} == spellings


def test_figures_import_only_the_public_api_and_the_sweep_and_report_code():
    allowed = ("rl_torch.figures", "rl_torch.analysis.intervals")
    allowed += ("rl_torch.experiments.sweeps", "rl_torch.experiments.reports")
    for path in (ROOT / "rl_torch" / "figures").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rl_torch"):
                assert node.module.startswith(allowed), path
            if isinstance(node, ast.Attribute) and (owner := ast.unparse(node.value)) not in (
                "self",
                "super()",
            ):
                assert node.attr in rl.__all__ if owner == "rl" else not node.attr.startswith("_"), path
