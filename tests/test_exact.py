from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from rl_torch.analysis import exact
from rl_torch.envs.book import Baird
from rl_torch.envs.table import TransitionTable


class Linear(nn.Module):
    """A linear head on the rows of a given feature matrix."""

    def __init__(self, matrix, n_outputs=1):
        super().__init__()
        self.features = nn.Embedding.from_pretrained(torch.tensor(matrix, dtype=torch.float64))
        self.weight = nn.Parameter(torch.zeros(n_outputs, matrix.shape[1], dtype=torch.float64))

    def forward(self, states):
        return self.features(states) @ self.weight.T

    def set_weight(self, weight):
        self.weight.data[:] = torch.as_tensor(weight)
        return self


class TanhHead(Linear):
    def forward(self, states):
        return super().forward(states).tanh()


def create_random_task(rng, end_probability=0.3, n_states=6, n_actions=3):
    """A table and a policy, with the dense (pair, state) continuation matrix and mean rewards."""
    probability = rng.dirichlet(np.ones(n_states), size=(n_states, n_actions))
    reward, ends = rng.normal(size=probability.shape), rng.random(probability.shape) < end_probability
    P = [
        [
            list(zip(probability[s, a], range(n_states), reward[s, a], ends[s, a], strict=True))
            for a in range(n_actions)
        ]
        for s in range(n_states)
    ]
    table = TransitionTable.from_outcomes(P, start=rng.dirichlet(np.ones(n_states)))
    policy = rng.dirichlet(np.ones(n_actions), size=n_states)
    return table, policy, probability * ~ends, (probability * reward).sum(axis=2)


@pytest.mark.parametrize(
    ("env_id", "gamma", "state", "value"),
    [
        ("FrozenLake-v1", 1.0, 0, 0.0139398),
        ("FrozenLake-v1", 0.99, 0, 0.0123561),
        ("CliffWalking-v1", 0.9, 36, -150.8961),
        ("rl_torch/RandomWalk1000-v0", 1.0, 999, 0.92196),
    ],
)
def test_values_match_independent_solves(env_id, gamma, state, value):
    assert exact.state_values(gym.make(env_id), None, gamma)[state] == pytest.approx(value, rel=1e-5)


def test_short_walks_have_linear_values():
    five, nineteen = gym.make("rl_torch/RandomWalk5-v0"), gym.make("rl_torch/RandomWalk19-v0")
    assert_allclose(exact.state_values(five, None, 1), np.arange(1, 6) / 6)
    assert_allclose(exact.state_values(nineteen, None, 1), np.arange(-9, 10) / 10, atol=1e-12)
    assert_allclose(exact.state_distribution(five, None), np.array([1, 2, 3, 2, 1]) / 9)


def test_state_aggregation_reaches_the_limits_of_figures_9_1_and_9_2():
    env, head = gym.make("rl_torch/RandomWalk1000-v0"), Linear(np.eye(10).repeat(100, axis=0))
    error = exact.RootValueError(env, None, 1)
    assert exact.state_distribution(env, None)[499] == pytest.approx(0.013692, abs=1e-6)
    assert error(head) == pytest.approx(0.4054, abs=1e-4)
    monte_carlo, td = exact.best_fit(env, head, None, 1), exact.td_fixed_point(env, head, None, 1)
    assert_allclose(
        [*monte_carlo[0, [0, -1]], error(head.set_weight(monte_carlo))], [-0.8301, 0.8301, 0.0544], atol=1e-4
    )
    assert_allclose([*td[0, [0, -1]], error(head.set_weight(td))], [-0.6932, 0.7305, 0.1167], atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_values_satisfy_the_bellman_equations(seed):
    table, policy, transitions, rewards = create_random_task(np.random.default_rng(seed))
    for gamma in (0, 0.9, 1):
        q, optimal = exact.action_values(table, policy, gamma), exact.optimal_action_values(table, gamma)
        assert_allclose(exact.state_values(table, policy, gamma), (policy * q).sum(axis=1))
        assert_allclose(q, rewards + gamma * transitions @ (policy * q).sum(axis=1))
        assert_allclose(optimal, rewards + gamma * transitions @ optimal.max(axis=1))
    visits = np.linalg.solve(np.eye(6) - np.einsum("sa,sat->ts", policy, transitions), table.start)  # 9.2
    assert_allclose(exact.state_distribution(table, policy), visits / visits.sum())


@pytest.mark.parametrize("seed", range(3))
def test_differential_values_are_the_limit_of_discounted_ones(seed):
    table, policy, _, _ = create_random_task(np.random.default_rng(seed), end_probability=0)
    gamma = 1 - 1e-5
    offset = exact.reward_rate(table, policy) / (1 - gamma)  # the Laurent series: v_γ = r/(1−γ) + v + O(1−γ)
    v, q = exact.state_values(table, policy, gamma), exact.action_values(table, policy, gamma)
    assert_allclose(exact.differential_values(table, policy), v - offset, atol=1e-4)
    assert_allclose(exact.differential_action_values(table, policy), q - offset, atol=1e-4)


def test_periodic_chain_has_the_differential_values_of_exercise_10_7():
    P = [[[(1.0, (s + 1) % 3, float(s == 2), False)]] for s in range(3)]
    ring = TransitionTable.from_outcomes(P, start=[1, 0, 0])
    assert exact.reward_rate(ring, None) == pytest.approx(1 / 3)
    assert_allclose(exact.differential_values(ring, None), [-1 / 3, 0, 1 / 3], atol=1e-12)


def test_undiscounted_optimal_values_count_the_shortest_path():
    cliff, lake = gym.make("CliffWalking-v1"), gym.make("FrozenLake-v1", is_slippery=False)
    assert exact.optimal_action_values(cliff, 1)[36].max() == pytest.approx(-13)  # up, 11 right, down
    assert exact.optimal_action_values(lake, 1)[0].max() == pytest.approx(1)  # despite loops that tie


@pytest.mark.parametrize("lam", [0, 0.6, 1])
@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("on_policy", [True, False])
def test_td_fixed_point_is_the_least_norm_solution(lam, n_outputs, on_policy):
    rng, gamma = np.random.default_rng(0), 0.9
    table, policy, transitions, rewards = create_random_task(rng)
    features = rng.normal(size=(6, 3)) @ rng.normal(size=(3, 4))  # singular: four features of rank three
    weighting = exact.state_action_distribution(table, policy if on_policy else None)
    if n_outputs == 1:
        X, P = features, np.einsum("sa,sat->st", policy, transitions)
        r, D = (policy * rewards).sum(axis=1), weighting.sum(axis=1)
    else:
        X = np.einsum("sf,ab->sabf", features, np.eye(3)).reshape(18, 12)
        P = np.einsum("sat,tb->satb", transitions, policy).reshape(18, 18)
        r, D = rewards.ravel(), weighting.ravel()
    traces = X.T * D @ np.linalg.inv(np.eye(len(P)) - gamma * lam * P)
    expected = np.linalg.pinv(traces @ (X - gamma * P @ X), rcond=1e-10) @ traces @ r

    head = Linear(features, n_outputs)
    weight = exact.td_fixed_point(table, head, policy, gamma, lam=lam, weighting=weighting)
    assert_allclose(weight.ravel(), expected)
    if lam == 1:
        assert_allclose(exact.best_fit(table, head, policy, gamma, weighting=weighting), weight)
    if lam == 0:
        error = exact.projected_bellman_error(
            table, head.set_weight(weight), policy, gamma, weighting=weighting
        )
        assert error == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(("env_id", "n_outputs"), [("FrozenLake-v1", 4), ("Taxi-v4", 1)])
def test_tabular_head_has_no_error_at_its_fixed_point(env_id, n_outputs):
    table = TransitionTable.of(gym.make(env_id))
    head = Linear(np.eye(table.n_states), n_outputs)
    head.set_weight(exact.td_fixed_point(table, head, None, 0.9, lam=0.5))
    assert exact.root_value_error(table, head, None, 0.9, weighting="uniform") == pytest.approx(0, abs=1e-8)


def test_baird_errors_at_the_initial_weights():
    env, head = gym.make("rl_torch/Baird-v0"), Linear(Baird.features()).set_weight([1] * 6 + [10, 1])
    behaviour = exact.state_distribution(env, Baird.BEHAVIOUR_POLICY)
    assert_allclose(behaviour, 1 / 7)
    values = np.array([3] * 6 + [12])  # the true values are 0, and the features can represent any error
    arguments = (env, head, Baird.TARGET_POLICY, 0.99)
    value_error = exact.root_value_error(*arguments, weighting=behaviour)
    bellman_error = exact.projected_bellman_error(*arguments, weighting=behaviour)
    assert value_error == pytest.approx(np.sqrt(np.mean(values**2)))
    assert bellman_error == pytest.approx(np.sqrt(np.mean((0.99 * 12 - values) ** 2)))


def test_all_policy_types_give_the_same_values():
    env = gym.make("rl_torch/RandomWalk5-v0")
    for always_right in ([0, 1], np.tile([0, 1], (5, 1)), SimpleNamespace(table=[0, 1]), lambda obs: 1):
        assert_allclose(exact.state_values(env, always_right, 0.5), 0.5 ** np.arange(4, -1, -1))


def test_uniform_policy_applies_the_action_mask():
    env = gym.make("Taxi-v4")
    mask = env.unwrapped.action_mask(123)
    assert_allclose(exact.policy_table(env, None)[123], mask / mask.sum())


def test_unreachable_cycle_has_nan_values():
    env, policy = gym.make("rl_torch/RandomWalk5-v0"), lambda obs: int(obs != 1)  # 0 and 1 form a cycle
    assert_allclose(exact.state_values(env, policy, 1), [np.nan, np.nan, 1, 1, 1])
    assert exact.root_value_error(env, Linear(np.eye(5)), policy, 1) == pytest.approx(1)
    with pytest.raises(ValueError, match="undefined"):
        exact.root_value_error(env, Linear(np.eye(5)), policy, 1, weighting="uniform")


def test_value_error_uses_eval_mode_and_restores_the_mode():
    head = nn.Sequential(nn.Embedding(5, 1), nn.Dropout())
    error = exact.RootValueError(gym.make("rl_torch/RandomWalk5-v0"), None, 1)
    assert error(head) == error(head.eval())
    assert not head.training
    error(head.train())
    assert head[1].training


def test_invalid_input_raises_with_its_cause():
    walk, rng = gym.make("rl_torch/RandomWalk5-v0"), np.random.default_rng(0)
    two_absorbing_states = TransitionTable.from_outcomes(
        [[[(1.0, s, 0.0, False)]] for s in (0, 1)], start=[0.5, 0.5]
    )
    table_head = Linear(np.eye(5))
    calls = {
        "may never end": lambda: exact.state_values(gym.make("CliffWalking-v1"), lambda obs: 0, 1),
        "stochastic": lambda: exact.state_values(walk, lambda obs: int(rng.random() < 0.01), 1),
        "must return an integer": lambda: exact.state_values(walk, lambda obs: 2, 1),
        "sum to 1": lambda: exact.state_values(walk, [0.5, 0.6], 1),
        "policy must have shape": lambda: exact.state_values(walk, [1, 0, 0], 1),
        "gamma must be": lambda: exact.state_values(walk, None, 1.5),
        "continuing task": lambda: exact.reward_rate(walk, None),
        "2 separate sets": lambda: exact.state_distribution(two_absorbing_states, None),
        "linear head": lambda: exact.best_fit(walk, nn.Embedding(5, 1), None, 1),
        "not its weight times": lambda: exact.best_fit(walk, TanhHead(np.eye(5)), None, 1),
        "3 outputs": lambda: exact.best_fit(walk, Linear(np.eye(5), 3), None, 1),
        "must return shape": lambda: exact.root_value_error(walk, nn.Embedding(5, 3), None, 1),
        "weighting must be": lambda: exact.root_value_error(walk, table_head, None, 1, weighting="visits"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
