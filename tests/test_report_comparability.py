"""A report ranks together only the settings whose scores measure the same quantity."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from pytest import approx
from scipy import stats
from support import create_sgd, create_table_head
from test_report import enable_plots, read_csv, use_empty_directory_without_plots, write_sweep  # noqa: F401

import rl_torch as rl
from rl_torch.analysis.intervals import bound_unseen_rate

WALK = {"env": "rl_torch/RandomWalk5-v0", "policy": "uniform", "steps": 40, "engine": "autograd"}
LAKE = {"env": "FrozenLake-v1", "steps": 40, "engine": "autograd"}
LOG = {"log": {"points": 2}}


def get_ranks(report):
    return [row["rank"] for row in report.ranking]


def update_summary(run, **fields):
    path = Path(run, "summary.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("config", "key", "values", "is_comparable"),
    [
        (WALK, "method.gamma", [0.5, 1.0], False),
        (WALK, "head.action_values", [False, True], False),
        (WALK | {"policy": "fixed"}, "policy.table", [[0.5, 0.5], [0.1, 0.9]], False),
        (WALK, "target_policy.table", [[0.5, 0.5], [0.1, 0.9]], False),
        (LAKE | {"target_policy": "uniform"}, "policy.epsilon", [0.5, 1.0], True),  # the weighting is uniform
        (WALK, "method.lam", [0, 0.5], True),
        (LAKE, "method.gamma", [0.5, 1.0], True),  # returns are undiscounted
        (LAKE, "env.kwargs.is_slippery", [True, False], False),
        (LAKE, "env.max_episode_steps", [5, 10], False),
        (LAKE, "steps", [40, 80], False),
        ({"env": "FrozenLake-v1", "engine": "autograd"}, "episodes", [2, 4], False),
    ],
)
def test_swept_key_separates_rankings_only_if_it_changes_the_score(config, key, values, is_comparable):
    report = rl.report(rl.sweep(config | LOG, seeds=1, over={key: values}, jobs=1))
    assert get_ranks(report) == ([1, 2] if is_comparable else [1, 1])
    assert (f"differ in {key} are not ranked together" in report.warnings[0]) != is_comparable
    assert sorted(row["steps_setting" if key == "steps" else key] for row in report.ranking) == sorted(values)


def test_default_equals_the_same_explicit_value():
    settings = [{}, {"method.gamma": 0.99}, {"method.lam": 0, "env.max_episode_steps": -1}]
    report = rl.report(rl.sweep(WALK | LOG | {"sweep": {"settings": settings}}, seeds=1, jobs=1))
    assert get_ranks(report) == [1, 2, 3]


def test_setting_with_no_run_stays_in_its_ranking():
    rl.sweep(WALK | LOG, seeds=1, over={"method.lam": [0, 0.5]}, jobs=1, out="s")
    Path("s/method.lam=0/seed_0").rename("moved")
    assert [(row["rank"], row["unfinished"]) for row in rl.report("s").ranking] == [(1, 0), (2, 1)]


def test_runs_from_python_are_separated_by_their_true_values_and_tasks():
    def train(name, gamma=1.0, lr=0.1, steps=41, **kwargs):
        method = rl.TDLambda(
            head := create_table_head(5), create_sgd(head, lr), gamma=gamma, lam=0, engine="autograd"
        )
        env = gym.make("rl_torch/RandomWalk5-v0", **kwargs)
        rl.train(env, method, steps=steps, log_dir=f"r/{name}", logging=rl.Logging(2, pictures=False))

    train("a")
    train("b", lr=0.2)
    train("c", gamma=0.5)
    train("d", left_reward=-1.0)
    train("e", steps=82)
    assert get_ranks(rl.report("r")) == [1, 2, 1, 1, 1]
    assert get_ranks(rl.report("r", metric="return")) == [1, 2, 3, 1, 1]


def write_stuck_sweep(unfinished_return):
    """With lr=0.2, seed 0 has the best return, and then an episode that lasts for the other 190 steps."""
    write_sweep("optimizer.lr", {0.1: [-20, -30], 0.2: [-10, -20]})
    run = Path("s/optimizer.lr=0.2/seed_0")
    (run / "episodes.csv").write_text("episode,step,return,length,truncated\n1,10,-10,10,0\n")
    update_summary(run, episodes=1, total_reward=-10 + unfinished_return, has_time_limit=False, num_envs=1)


def test_stuck_run_is_counted_and_scores_worst(enable_plots):  # noqa: F811
    write_stuck_sweep(unfinished_return=-1800)
    report = rl.report("s")
    assert [(row["optimizer.lr"], row["stuck"], row["mean"]) for row in report.ranking] == [
        (0.1, 0, -25),
        (0.2, 1, (-1800 - 20) / 2),
    ]
    assert "1 of 4 runs are stuck" in report.warnings[0] and "Stuck" in str(report)
    assert [row["stuck"] for row in read_csv(report, "runs.csv")] == ["False", "False", "True", "False"]
    assert "A run that got stuck counts as -1800" in (report.folder / "report.md").read_text()


def test_endless_episode_of_a_balancing_task_scores_its_return_so_far():
    write_stuck_sweep(unfinished_return=1800)
    best = rl.report("s").ranking[0]
    assert (best["optimizer.lr"], best["stuck"], best["final"]) == (0.2, 0, (1800 - 20) / 2)


def test_setting_with_failed_runs_ranks_last():
    report = rl.report(write_sweep("optimizer.lr", {0.1: [9, "failed", "env_error"], 0.2: [9, 1, 2]}))
    assert [(row["optimizer.lr"], row["mean"]) for row in report.ranking] == [(0.2, 4), (0.1, 9)]


def test_runs_with_impossible_estimates_are_counted():
    write_sweep("optimizer.lr", {0.1: [1, 2]})
    update_summary("s/optimizer.lr=0.1/seed_1", impossible_estimates=True)
    report = rl.report("s")
    assert report.ranking[0]["impossible_estimates"] == 1
    assert "1 of 2 runs finished with impossible estimates" in report.warnings[0]


def test_run_that_was_extended_by_itself_is_scored_over_the_steps_of_the_sweep():
    write_sweep("optimizer.lr", {0.1: [1, 2]})
    with Path("s/optimizer.lr=0.1/seed_0/episodes.csv").open("a") as file:
        file.write("21,210,1000,10,0\n")
    update_summary("s/optimizer.lr=0.1/seed_0", steps=210)
    [row] = rl.report("s").ranking
    assert (row["mean"], row["final"]) == (1.5, 1.5)


def test_report_bounds_the_rate_of_unseen_failures():
    report = rl.report(write_sweep("optimizer.lr", {0.1: list(range(10))}))
    expected = stats.binomtest(0, 10, alternative="less").proportion_ci(0.95).high  # Clopper and Pearson's
    assert report.ranking[0]["unseen_failure_rate_high"] == approx(expected)
    assert "up to 25.9% of runs" in str(report)
    assert "up to 25.9% of runs" in (report.folder / "report.md").read_text()


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.3, 0.5])
def test_failure_is_seen_or_within_the_bound_in_95_reports_of_100(rate):
    is_seen = np.random.default_rng(0).binomial(10, rate, size=4000) > 0
    assert np.mean(is_seen | (rate <= bound_unseen_rate(10))) >= 0.95
