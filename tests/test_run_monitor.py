"""Runs that finish without an error, but are stuck or have impossible estimates."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from run_support import MINIMAL_LOGGING
from support import create_sgd, create_table_head

import rl_torch as rl
from rl_torch.envs.table import TabularEnv, TransitionTable
from rl_torch.runtime.recording.unfinished_episode import UnfinishedEpisode

pytestmark = pytest.mark.filterwarnings("ignore::rl_torch.core.errors.RunWarning")


def make_env(step_reward):
    """Action 0 ends the episode, and action 1 continues it."""
    outcomes = [[[(1.0, 0, step_reward, True)], [(1.0, 0, step_reward, False)]]]
    return TabularEnv(TransitionTable.from_outcomes(outcomes, [1]))


def train_until_endless(directory, env, engine):
    """Episodes take one step until step 1,090 of 1,200. The next one never ends."""
    policy, method = (
        rl.FixedPolicy([1, 0]),
        rl.TDLambda(h := create_table_head(1), create_sgd(h), gamma=0.9, lam=0, engine=engine),
    )

    def switch_action(result):
        policy.table[:] = 0, 1

    options = {"callback": switch_action, "every": 1090, "log_dir": directory, "logging": MINIMAL_LOGGING}
    return rl.train(env, method, policy, steps=1200, **options)


def test_run_that_gets_stuck_within_its_last_tenth_has_no_final_return(tmp_path, engine):
    with pytest.warns(rl.RunWarning, match="stuck: its last episode has not ended after 110 steps"):
        result = train_until_endless(tmp_path, make_env(-1.0), engine)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (
        (result.is_stuck, result.final_return) == (summary["stuck"], summary["final_return"]) == (True, None)
    )


def test_endless_episode_with_the_highest_return_is_not_stuck(tmp_path, engine):
    result = train_until_endless(tmp_path, make_env(1.0), engine)
    assert not result.is_stuck and "omits its return so far, 110" in result.notes[0]


def test_run_with_a_time_limit_is_never_stuck(tmp_path, engine):
    result = train_until_endless(tmp_path, gym.wrappers.TimeLimit(make_env(-1.0), 500), engine)
    assert (result.is_stuck, result.final_return, result.notes) == (False, -1, [])


@pytest.mark.parametrize(("env_id", "is_stuck"), [("CliffWalking-v1", True), ("rl_torch/Baird-v0", False)])
def test_run_with_no_episode_is_stuck_only_in_an_episodic_task(env_id, is_stuck):
    env = gym.make(env_id)
    method = rl.TDLambda(head := create_table_head(48), create_sgd(head), gamma=0.9, lam=0, engine="autograd")
    assert rl.train(env, method, lambda obs: 0, steps=100).is_stuck == is_stuck


def test_geometric_episode_lengths_are_not_classified_as_endless():
    generator = np.random.default_rng(0)
    for _ in range(1000):
        lengths = generator.geometric(0.02, size=1000)
        lengths = lengths[lengths.cumsum() <= 20_000]
        assert not UnfinishedEpisode.from_lengths(lengths, 20_000, 0.0, False, 1).is_endless


@pytest.mark.parametrize(("lr", "is_impossible"), [(1.0, False), (4.5, True)])
def test_estimates_far_outside_the_range_of_values_are_noted(tmp_path, engine, lr, is_impossible):
    """v = 1 / (1 − γ) = 2. Each update multiplies the error by 1 − lr / 2, so V = 2 − 2(1 − lr / 2)³⁰."""
    method = rl.TDLambda(head := create_table_head(1), create_sgd(head, lr), gamma=0.5, lam=0, engine=engine)
    result = rl.train(
        make_env(1.0), method, rl.FixedPolicy([0, 1]), steps=30, log_dir=tmp_path, logging=MINIMAL_LOGGING
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert result.has_impossible_estimates == summary["impossible_estimates"] == is_impossible
    expected = f"impossible: one is {2 - 2 * 1.25**30:,.6g}"
    assert any(expected in note for note in summary["notes"]) == is_impossible


@pytest.mark.parametrize("is_table", [True, False])
def test_impossible_estimate_is_found_in_a_state_visited_earlier(is_table):
    """The run alternates between two states, and its last step leaves the one whose estimate is valid."""
    outcomes = [[[(1.0, 1 - state, 1.0, False)]] for state in range(2)]
    env = TabularEnv(TransitionTable.from_outcomes(outcomes, [1, 0]))
    head = create_table_head(2) if is_table else torch.nn.Embedding(2, 1)
    method = rl.TDLambda(head, create_sgd(head), gamma=0.5, lam=0, engine="autograd")

    def corrupt_estimate(result):
        head.weight.data.view(-1)[1] = -1000

    assert rl.train(env, method, steps=1025, callback=corrupt_estimate, every=1025).has_impossible_estimates


def test_optimistic_initial_values_are_not_impossible(engine):
    method = rl.TDLambda(
        head := create_table_head(1, fill=500), create_sgd(head, 0.01), gamma=0.5, lam=0, engine=engine
    )
    assert not rl.train(make_env(1.0), method, steps=20).has_impossible_estimates


def test_bootstrapping_past_a_time_limit_is_not_impossible(engine):
    """The value is 1 / (1 − γ) = 10, though no episode has a return above 1."""
    method = rl.TDLambda(head := create_table_head(1), create_sgd(head, 1), gamma=0.9, lam=0, engine=engine)
    result = rl.train(gym.wrappers.TimeLimit(make_env(1.0), 1), method, rl.FixedPolicy([0, 1]), steps=100)
    assert torch.allclose(head.weight, torch.tensor(10.0).double(), atol=0.01)
    assert not result.has_impossible_estimates
