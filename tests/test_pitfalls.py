"""Faults that users of other libraries reported. Unless stated: a table of zeros, and SGD."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytest import approx
from support import create_sgd, create_table_head, get_weights

import rl_torch as rl

METHODS = [(rl.TDLambda, {"lam": 0.8}), (rl.NStepTD, {"n": 3}), (rl.GradientMC, {})]


def play_episode(method, states, rewards, terminated):
    ends = [t == len(rewards) - 1 for t in range(len(rewards))]
    steps = zip(states, rewards, states[1:], ends, strict=False)
    return [
        method.step(s, r, after, end and terminated, end and not terminated) for s, r, after, end in steps
    ]


@pytest.mark.parametrize(("cls", "settings"), METHODS)
@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.9 * 10), (True, 1)])
def test_a_time_out_is_not_a_terminal(engine, cls, settings, terminated, target):
    head = create_table_head(2)
    head.weight.data[0, 1] = 10
    assert cls(head, create_sgd(head), gamma=0.9, engine=engine, **settings).step(
        0, 1, 1, terminated, True
    ) == approx(target)


@pytest.mark.parametrize(("cls", "settings"), METHODS)
@pytest.mark.parametrize("garbage", [None, 99, float("nan")])
def test_a_terminal_observation_is_never_evaluated(engine, cls, settings, garbage):
    head = create_table_head(2)
    assert cls(head, create_sgd(head), gamma=0.9, engine=engine, **settings).step(0, 1, garbage, True) == 1


def test_no_trace_leaks_into_the_next_episode(engine):
    head = create_table_head(3)
    method = rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0.8, engine=engine)
    play_episode(method, [0, 1, 2, 2], [0, 0, 0], terminated=False)
    play_episode(method, [0, 0], [1], terminated=True)
    assert get_weights(head) == approx([0.1, 0, 0])


def test_the_trace_is_cleared_after_the_last_update(engine):
    head = create_table_head(3)
    play_episode(
        rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0.8, engine=engine),
        [0, 1, 2, 0],
        [0, 0, 1],
        terminated=True,
    )
    assert get_weights(head) == approx([0.1 * 0.72**2, 0.1 * 0.72, 0.1])


@pytest.mark.parametrize(
    ("n", "terminated", "targets"),
    [(2, True, [4.5, 3.5, 3]), (2, False, [4.5, 6, 8]), (5, True, [2.75, 3.5, 3]), (5, False, [4, 6, 8])],
)
def test_n_step_targets(engine, n, terminated, targets):
    head = create_table_head(4, fill=10)  # with a step size of 1, each estimate becomes its target
    play_episode(
        rl.NStepTD(head, create_sgd(head, 1), gamma=0.5, n=n, engine=engine),
        [0, 1, 2, 3],
        [1, 2, 3],
        terminated,
    )
    assert get_weights(head)[:3] == approx(targets)


def test_integer_rewards_give_fractional_returns(engine):
    head = create_table_head(3)
    play_episode(
        rl.GradientMC(head, create_sgd(head, 1), gamma=0.5, engine=engine),
        [0, 1, 2, 0],
        [1, 1, 1],
        terminated=True,
    )
    assert get_weights(head) == approx([1.75, 1.5, 1])


def test_no_gradient_flows_through_the_target(engine):
    head = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.ones_(head.weight)
    rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0, engine=engine).step([1.0], 0, [2.0], False)
    assert get_weights(head) == approx([1 + 0.1 * (0.9 * 2 - 1)])


@pytest.mark.parametrize(("trace", "weight"), [("accumulating", 0.15), ("replacing", 0.1)])
def test_trace_kinds(engine, trace, weight):
    head = create_table_head(1)
    play_episode(
        rl.TDLambda(head, create_sgd(head), gamma=1, lam=0.5, trace=trace, engine=engine),
        [0, 0, 0],
        [0, 1],
        True,
    )
    assert get_weights(head) == approx([weight])


@pytest.mark.parametrize(("first_visit", "weight"), [(False, 0.2 + 0.1 * (1 - 0.2)), (True, 0.2)])
def test_visit_kinds(engine, first_visit, weight):
    head = create_table_head(1)
    play_episode(
        rl.GradientMC(head, create_sgd(head), gamma=1, first_visit=first_visit, engine=engine),
        [0, 0, 0],
        [1, 1],
        True,
    )
    assert get_weights(head) == approx([weight])


@pytest.mark.parametrize("size", [2, 30_000])
def test_a_visit_with_no_error_still_counts(engine, size):
    head = create_table_head(size)
    method = rl.GradientMC(head, rl.optim.SampleAverage(head.parameters()), gamma=1, engine=engine)
    for state, reward in [(0, 0), (0, 0), (1, 5), (0, 1)]:
        method.step(state, reward, 0, True)
    assert get_weights(head)[:2] == approx([1 / 3, 5])


def test_an_observation_array_may_be_reused(engine):
    head, obs = create_table_head(3), np.array([0])
    method = rl.GradientMC(head, create_sgd(head, 1), gamma=1, engine=engine)
    for state in range(3):
        obs[0] = state
        method.step(obs, 1, obs, state == 2)
    assert get_weights(head) == approx([3, 2, 1])


def mountain_car(lr, engine, **settings):
    env = gym.make("MountainCar-v0")
    head = rl.LinearValue(rl.TileCoding.for_space(env.observation_space), 3).double()
    return env, rl.TDLambda(head, create_sgd(head, lr), gamma=1, lam=0.9, engine=engine, **settings)


def test_a_greedy_policy_never_cuts_watkinss_trace(engine):
    runs = [mountain_car(0.0125, engine, bootstrap=bootstrap) for bootstrap in ("max", "sarsa")]
    for env, method in runs:
        rl.train(env, method, rl.EpsilonGreedy(0), steps=600)
    assert np.array_equal(*(get_weights(method.head) for _, method in runs))  # uncut, Q(λ) is greedy SARSA(λ)


def test_a_finite_blow_up_is_divergence(engine):
    env, method = mountain_car(1 / 8, engine)
    with pytest.raises(rl.DivergenceError, match="step size"):
        rl.train(env, method, rl.EpsilonGreedy(0), steps=200_000)
    assert np.abs(get_weights(method.head)).max() < 1e12


def test_large_starting_values_are_not_divergence(engine):
    head = create_table_head(2)
    head.weight.data[0, 1] = 1e9
    method = rl.TDLambda(head, create_sgd(head), gamma=1, lam=0, engine=engine)
    method.step(0, 0, 0, False)
    assert method.step(0, 0, 1, False) == 1e9


def test_a_linear_head_can_fit_a_constant():
    head = rl.LinearValue(4).double()
    method = rl.GradientMC(head, create_sgd(head, 0.002), gamma=1)
    result = rl.train(gym.make("CartPole-v1"), method, steps=100_000)
    assert head(torch.zeros(1, 4)).item() == approx(result.returns.mean(), rel=0.35)  # the upright start
