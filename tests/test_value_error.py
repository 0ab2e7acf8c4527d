"""A run's value error is measured against the values that the run is learning, or is omitted."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytest import approx
from run_support import read_curves
from support import create_sgd, create_table_head
from torch import nn

import rl_torch as rl
from rl_torch.envs.table import TabularEnv, TransitionTable
from rl_torch.heads import inputs
from rl_torch.runtime.recording import reference_values

pytestmark = pytest.mark.filterwarnings("ignore::rl_torch.core.errors.RunWarning")
LOGGING = rl.Logging(points=4, pictures=False)


@pytest.fixture(autouse=True)
def reduce_sampling_budget(monkeypatch):
    monkeypatch.setattr(reference_values, "SAMPLED_STEPS", 2000)


def make_one_step_env(mask=None):
    """One state. Action 0 has reward 1 and action 1 has 5, and both end the episode."""
    outcomes = [[[(1.0, 0, 1.0, True)], [(1.0, 0, 5.0, True)]]]
    return TabularEnv(TransitionTable.from_outcomes(outcomes, [1], mask))


def make_frozen_method(head, engine="autograd", gamma=1.0, method_class=rl.TDLambda):
    """With zero weights and lr=0, the value error is the root mean square of the true values."""
    return method_class(head, create_sgd(head, 0), gamma=gamma, lam=0, engine=engine)


def train_logged(directory, env, method, policy=None, **options):
    return rl.train(env, method, policy, log_dir=directory, logging=LOGGING, **{"steps": 40} | options)


def read_curve(directory):
    return next(
        (curve for tag, curve in read_curves(directory).items() if tag.startswith("value_error/")), []
    )


def test_fixed_policy_on_taxi_has_the_true_values_of_uniform(tmp_path, engine):
    errors = [
        train_logged(
            tmp_path / str(index),
            gym.make("Taxi-v4"),
            make_frozen_method(create_table_head(500), engine, 0.9),
            policy,
        )
        for index, policy in enumerate([rl.Uniform(), rl.FixedPolicy([1 / 6] * 6)])
    ]
    assert errors[1].value_error == approx(errors[0].value_error)
    assert errors[0].value_error < 10  # no illegal action is taken, so no value is below −1 / (1 − γ)


def test_fixed_policy_is_masked_in_solving_and_in_sampling():
    env, policy = make_one_step_env(mask=[[0, 1]]), rl.FixedPolicy([0.9, 0.1])
    assert rl.exact.state_values(env, policy, gamma=1) == approx([5])
    assert rl.sample_values(env, policy, gamma=1, states=2, max_steps=200).values == approx([5, 5])
    assert rl.exact.state_values(env, [0.9, 0.1], gamma=1) == approx([1.4])  # an array is not masked


def test_function_policy_that_reads_the_head_uses_its_final_values(tmp_path, engine):
    """Q starts at (9, 8). The greedy policy tries both actions, and ends on action 1 with Q = (1, 5)."""
    head = create_table_head(1, 2)
    head.weight.data[:, 0] = torch.tensor([9.0, 8.0])
    method = rl.TDLambda(head, create_sgd(head, 1.0), gamma=1, lam=0, engine=engine)
    result = train_logged(
        tmp_path, make_one_step_env(), method, lambda obs: int(head(torch.tensor([obs])).argmax())
    )
    assert result.value_error == approx(0)
    assert read_curve(tmp_path) == []
    assert "true values changed" in result.notes[0]
    assert json.loads((tmp_path / "summary.json").read_text())["true_values_id"] is None


def test_changing_gamma_ends_the_curve_also_across_a_resume(tmp_path, engine):
    """Each step has reward 1 and none terminates, so the value is 1 / (1 − γ)."""
    env = TabularEnv(TransitionTable.from_outcomes([[[(1.0, 0, 1.0, False)]]], [1]))
    method = make_frozen_method(create_table_head(1), engine, gamma=0.5)

    def set_gamma(result):
        method.gamma = 0.9

    assert train_logged(tmp_path, env, method, callback=set_gamma, every=25).value_error == approx(10)
    resumed = train_logged(tmp_path, env, method, steps=80, resume=True)
    assert resumed.value_error == approx(10)
    assert read_curve(tmp_path) == [(10, approx(2)), (20, approx(2))]
    assert sum("true values changed" in note for note in resumed.notes) == 1


def test_editing_the_policy_table_changes_the_true_values(tmp_path, engine):
    policy = rl.FixedPolicy([1.0, 0.0])

    def edit_table(result):
        policy.table[:] = 0, 1

    method = make_frozen_method(create_table_head(1), engine)
    assert (
        train_logged(tmp_path, make_one_step_env(), method, policy, callback=edit_table, every=15).value_error
        == 5
    )
    assert read_curve(tmp_path) == [(10, 1)]


def test_overriding_reward_gives_no_value_error(tmp_path):
    class Doubled(rl.TDLambda):
        def reward(self, t):
            return 2 * t.reward

    result = train_logged(
        tmp_path, make_one_step_env(), make_frozen_method(create_table_head(1), method_class=Doubled)
    )
    assert result.value_error is None and "overrides reward" in result.notes[0]


def test_reward_wrapper_is_sampled_through_and_its_change_is_detected(tmp_path):
    scale = [3.0]
    env = gym.wrappers.TransformReward(make_one_step_env(), lambda reward: scale[0] * reward)
    method, policy = make_frozen_method(create_table_head(1)), rl.FixedPolicy([1, 0])
    result = train_logged(
        tmp_path, env, method, policy, callback=lambda _: scale.__setitem__(0, 7.0), every=25
    )
    assert (read_curve(tmp_path), result.value_error) == ([(10, approx(3)), (20, approx(3))], approx(7))


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeReward, gym.wrappers.NormalizeObservation])
def test_wrapper_with_moving_statistics_gives_no_value_error(tmp_path, wrapper):
    result = train_logged(
        tmp_path, wrapper(gym.make("CartPole-v1")), make_frozen_method(rl.LinearValue(4), gamma=0)
    )
    assert (result.value_error, read_curve(tmp_path)) == (None, [])
    assert wrapper.__name__ in result.notes[0]


@pytest.mark.parametrize("source", ["generator", "global", "fixed", "uniform"])
def test_unchanged_stochastic_policy_keeps_its_curve(tmp_path, source):
    generator = np.random.default_rng(3)
    policy = {
        "generator": lambda obs: int(generator.integers(2)),
        "global": lambda obs: np.random.randint(2),
        "fixed": rl.FixedPolicy([0.3, 0.7]),
        "uniform": None,
    }[source]
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2 * reward)
    result = train_logged(tmp_path, env, make_frozen_method(rl.LinearValue(4), gamma=0), policy)
    assert read_curve(tmp_path) == [(step, approx(2)) for step in (10, 20, 30, 40)]
    assert not any("true values" in note for note in result.notes)


def test_policy_that_rejects_unvisited_states_does_not_fail_the_run(tmp_path):
    actions = {2: 1, 3: 1, 4: 1}
    env, method = gym.make("rl_torch/RandomWalk5-v0"), make_frozen_method(create_table_head(5))
    result = train_logged(tmp_path, env, method, lambda obs: actions[obs])
    assert result.status == "finished"
    assert result.value_error == approx(1)  # it always exits on the right


def test_uniform_weighting_excludes_terminal_states(tmp_path):
    """State 1 is only ever the observation after termination, so its estimate cannot be learned."""
    outcomes = [[[(1.0, 1, 2.0, True)]] * 2, [[(1.0, 1, 100.0, True)]] * 2]
    env = TabularEnv(TransitionTable.from_outcomes(outcomes, [1, 0]))
    method = make_frozen_method(create_table_head(2, 2))
    assert (
        train_logged(tmp_path, env, method, rl.EpsilonGreedy(0.5), target_policy=rl.Uniform()).value_error
        == 2
    )


def test_dropout_is_off_in_the_measurement(tmp_path):
    head = nn.Sequential(create_table_head(1, fill=3.0), nn.Dropout(0.5))
    assert train_logged(tmp_path, make_one_step_env(), make_frozen_method(head)).value_error == approx(0)
    assert all(module.training for module in head.modules())


def test_table_over_the_limit_is_named_and_the_run_finishes(tmp_path, monkeypatch):
    monkeypatch.setattr(reference_values, "MAX_OUTCOME_COUNT", 9)
    env = gym.make("rl_torch/RandomWalk5-v0")
    result = train_logged(tmp_path, env, make_frozen_method(create_table_head(5)))
    assert result.value_error is None and "10 outcomes, and the limit is 9" in result.notes[0]
    assert "P" not in vars(env.unwrapped)  # the dict of dicts is many times the size of the table


def test_dense_one_hot_inputs_are_evaluated_in_bounded_batches():
    head = rl.MLPValue(rl.OneHot(20_000), hidden=2)
    assert 20_000 * inputs.choose_batch_size(head) <= inputs.MAX_BATCH_ENTRIES
