"""Most runs here are synthetic, so that each score is known."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import rl_torch as rl
from rl_torch.cli import main
from rl_torch.experiments.reports import plots
from rl_torch.experiments.reports.runs import compute_bin_means
from rl_torch.experiments.run_directories import read_summary
from rl_torch.experiments.sweeps import manifest
from rl_torch.experiments.sweeps.grid import build_grid

SEED_EFFECTS = np.array([0, 30, -30, 60, -60])  # what each seed adds to every setting
save_plots = plots.save_plots


@pytest.fixture(autouse=True)
def use_empty_directory_without_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "save_plots", lambda *_: {})


@pytest.fixture
def enable_plots(monkeypatch):
    monkeypatch.setattr(plots, "save_plots", save_plots)


def write_sweep(key, returns_by_value, directory="s", first_seed=0):
    """A run is 20 episodes of 10 steps. Each is a list of returns, one return for all, or a final status."""
    seeds = len(next(iter(returns_by_value.values())))
    grid = build_grid({"env": "Toy-v0", "steps": 200}, seeds, first_seed, {key: list(returns_by_value)})
    manifest.write_manifest(Path(directory), grid)
    for setting, runs in zip(grid.settings, returns_by_value.values(), strict=True):
        for seed, run in zip(grid.seeds, runs, strict=True):
            status, returns = (
                (run, [999] * 5) if isinstance(run, str) else ("finished", np.broadcast_to(run, 20))
            )
            (trial := directory / setting.get_trial_path(seed)).mkdir(parents=True)
            rows = [f"{n},{10 * n},{value},10,0\n" for n, value in enumerate(returns, 1)]
            (trial / "episodes.csv").write_text("episode,step,return,length,truncated\n" + "".join(rows))
            summary = {"status": status, "steps": 10 * len(rows), "episodes": len(rows)}
            (trial / "summary.json").write_text(json.dumps(summary))
    return directory


def read_csv(report, name):
    with (report.folder / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_empty_bin_takes_the_episode_in_progress():
    ends, returns = np.array([5, 10, 35]), np.array([1.0, 3.0, 7.0])
    assert compute_bin_means((ends, returns), np.arange(0, 60, 10)).tolist() == [2, 7, 7, 7, 7]


def test_pairing_by_seed_finds_a_difference_that_the_separate_intervals_hide():
    gaps = np.array([2, 2.1, 1.9, 2.2, 1.8])
    best, second = rl.report(
        write_sweep("optimizer.lr", {0.1: SEED_EFFECTS - gaps, 0.2: SEED_EFFECTS})
    ).ranking
    assert (best["optimizer.lr"], best["mean"], second["pairs"]) == (0.2, 0, 5)
    assert second["mean_high"] > best["mean"]
    assert -2.5 < second["difference_low"] < second["difference"] < second["difference_high"] < -1.5


def test_score_selects_mean_or_final_return():
    write_sweep("optimizer.lr", {0.1: [np.arange(20)], 0.2: [12]})
    assert [(row["mean"], row["final"]) for row in rl.report("s").ranking] == [(12, 12), (9.5, 18.5)]
    assert rl.report("s", score="final").ranking[0]["optimizer.lr"] == 0.1


def test_diverged_run_counts_as_the_worst_value_seen(enable_plots):
    report = rl.report(write_sweep("optimizer.lr", {0.1: [4, 8, 9], 0.2: [8, 8, "diverged"]}))
    second = report.ranking[1]  # without its diverged run it would lead, by 8 to 7
    assert (second["runs"], second["diverged"], second["mean"]) == (3, 1, pytest.approx((8 + 8 + 4) / 3))
    assert "1 of 6 runs diverged" in report.warnings[0]
    assert float(read_csv(report, "curves.csv")[-1]["mean"]) == pytest.approx((8 + 8 + 4) / 3)
    assert [row["status"] for row in read_csv(report, "runs.csv")] == ["finished"] * 5 + ["diverged"]
    page = (report.folder / "report.md").read_text()
    for name in ("learning_curves.png", "sensitivity_optimizer.lr.png", "ranking.png"):
        assert (report.folder / name).read_bytes().startswith(b"\x89PNG")
        caption = page.partition(f"]({name})\n\n")[2].partition("\n")[0]
        assert all(words in caption for words in ("3 runs", "95% bootstrap-t", "diverged"))


def test_runs_that_failed_or_are_unfinished_are_counted_but_not_scored():
    report = rl.report(write_sweep("optimizer.lr", {0.1: [1, "env_error"], 0.2: ["running", "interrupted"]}))
    assert [(row["runs"], row["failed"], row["unfinished"]) for row in report.ranking] == [
        (1, 1, 0),
        (0, 0, 2),
    ]
    assert report.ranking[0]["mean"] == 1
    assert "1 of 4 runs failed and 2 are unfinished" in report.warnings[0]


def test_sweep_in_which_everything_diverged_has_no_scores():
    report = rl.report(write_sweep("optimizer.lr", {1: ["diverged"], 2: ["diverged"]}))
    assert [row["mean"] for row in read_csv(report, "ranking.csv")] == ["", ""]
    assert report.warnings == ["2 of 2 runs diverged. None finished, so there are no scores."]


@pytest.mark.parametrize(
    ("key", "returns", "edge"),
    [
        ("optimizer.lr", {0.1: [1], 0.4: [3], 0.2: [2]}, "0.4, is the largest"),
        ("optimizer.lr", {0.1: [3], 0.2: [2], 0.4: [1]}, "0.1, is the smallest"),
        ("optimizer.lr", {0.1: [1], 0.4: [2], 0.2: [3]}, None),
        ("method.lam", {0.5: [1], 1.0: [2]}, None),  # there is no λ above 1
        ("optimizer.kind", {"sgd": [1], "adam": [2]}, None),
    ],
)
def test_best_value_at_the_edge_of_the_grid_warns(key, returns, edge):
    warnings = [warning for warning in rl.report(write_sweep(key, returns)).warnings if "edge" in warning]
    assert [edge in warning for warning in warnings] == ([True] if edge else [])


def test_sweeps_with_different_seeds_are_ranked_but_not_paired():
    report = rl.report(
        write_sweep("method.n", {1: [1, 2]}, "a"), write_sweep("method.n", {1: [3, 4]}, "b", 100)
    )
    assert [row["setting"] for row in report.ranking] == ["b", "a"]
    assert "no seed in common" in str(report)


def test_each_environment_has_its_own_ranking():
    report = rl.report(write_sweep("env.id", {"A-v0": [1, "diverged"], "B-v0": [-100, -100]}))
    assert [(row["environment"], row["rank"], row["mean"]) for row in report.ranking] == [
        ("A-v0", 1, 1),
        ("B-v0", 1, -100),
    ]


@pytest.mark.parametrize("key", ["head.name", "env.kwargs.name"])  # the second is in the titles of rankings
def test_values_stay_text_everywhere(key, enable_plots, capsys):
    values = ["=1+1", "a|b <i> [red]x[/red]", r"$\oops$", "two\nlines"]
    main(["report", write_sweep(key, {value: [-n, 1 - n] for n, value in enumerate(values)})])
    assert "a|b <i> [red]x[/red]" in capsys.readouterr().out
    assert r"a\|b \<i\> [red]x[/red]" in Path("s/_report/report.md").read_text()
    with open("s/_report/ranking.csv", newline="") as file:
        assert [row[key] for row in csv.DictReader(file)] == ["'=1+1", *values[1:]]


def test_prediction_sweep_is_ranked_by_least_value_error():
    walk = {"env": "FrozenLake-v1", "policy": "uniform", "steps": 20_000}
    report = rl.report(rl.sweep(walk, seeds=3, over={"optimizer.lr": [0.9, 0.01]}, jobs=1))
    assert [(row["metric"], row["optimizer.lr"]) for row in report.ranking] == [
        ("value_error", 0.01),
        ("value_error", 0.9),
    ]


def test_single_runs_are_grouped_by_what_differs_and_agree_with_their_summaries():
    rl.sweep({"env": "FrozenLake-v1", "steps": 5000}, seeds=2, over={"method.lam": [0, 0.5]}, jobs=1, out="s")
    report = rl.report(*Path("s").glob("method*"), out="r")
    assert {row["setting"]: row["runs"] for row in report.ranking} == {
        "method.lam=0.0": 2,
        "method.lam=0.5": 2,
    }
    for row in read_csv(report, "runs.csv"):
        assert float(row["final"]) == pytest.approx(read_summary(Path(row["folder"]))["final_return"])


def test_report_replaces_an_earlier_one_but_no_other_file():
    write_sweep("method.n", {1: [1]})
    assert rl.report("s").ranking[0]["mean"] == rl.report("s").ranking[0]["mean"] == 1
    Path("report.md").write_text("My notes")
    with pytest.raises(FileExistsError, match="not part of a report"):
        rl.report("s", out=".")
    assert Path("report.md").read_text() == "My notes"


@pytest.mark.parametrize(
    ("directory", "options", "message"),
    [
        ("missing", {}, "no directory missing"),
        ("empty", {}, "no sweep and no run"),
        ("s", {"metric": "loss"}, "metric must be one of"),
        ("s", {"score": "best"}, "score must be one of"),
        ("s", {"metric": "value_error"}, "log.value_error=true"),
    ],
)
def test_usage_error_writes_nothing(directory, options, message):
    write_sweep("method.n", {1: [1]})
    Path("empty").mkdir()
    with pytest.raises((ValueError, OSError), match=message):
        rl.report(directory, out="r", **options)
    assert not Path("r").exists()


def test_table_is_not_wrapped_or_styled_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    value = "[bold]a[/bold] :smile: " * 20 + "end"
    report = rl.report(write_sweep("head.name", {value: [2], "b": [1]}))
    _, header, best, second, *_ = str(report).splitlines()
    assert header.startswith("Rank  Setting") and "\x1b" not in str(report)
    assert best.startswith(f"1     head.name={value}  1  ") and second.startswith("2     head.name=b  ")
    rows = [line for line in (report.folder / "report.md").read_text().splitlines() if line.startswith("|")]
    assert len(rows) == 4 and set(rows[1]) == set("|-") and f"| head.name={value} |" in rows[2]
