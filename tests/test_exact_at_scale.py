"""The solver's memory is linear in the transitions, and its iterative path agrees with a dense solve."""

import gymnasium as gym
import numpy as np
import pytest
from pytest import approx
from scipy.sparse import linalg

import rl_torch as rl
from rl_torch.analysis.exact import solver
from rl_torch.envs.table import TransitionTable


@pytest.fixture
def factor_sizes(monkeypatch):
    """The number of entries in each complete LU factorisation."""
    sizes, factorize = [], linalg.splu

    def record_size(*args, **kwargs):
        factors = factorize(*args, **kwargs)
        sizes.append(factors.nnz)
        return factors

    monkeypatch.setattr(linalg, "splu", record_size)
    return sizes


def build_chain(next_states, probabilities, rewards=0.0, terminated=False):
    """A task with one action. Each argument has a row per state and a column per outcome."""
    state_count, outcome_count = next_states.shape
    columns = {"probability": probabilities, "reward": rewards, "terminated": terminated}
    return TransitionTable(
        n_states=state_count,
        n_actions=1,
        first=np.arange(0, next_states.size + 1, outcome_count),
        next_state=next_states.ravel(),
        start=np.full(state_count, 1 / state_count),
        mask=np.ones((state_count, 1)),
        **{name: np.broadcast_to(column, next_states.shape).ravel() for name, column in columns.items()},
    )


def test_long_walk_is_solved_with_linear_factors(factor_sizes):
    """Gambler's ruin: the values are linear in the state, and the visits are a triangle."""
    n = 20_001
    env, states = gym.make("rl_torch/RandomWalk19-v0", n_states=n), np.arange(1, n + 1)
    visits = np.minimum(states, n + 1 - states)
    assert np.allclose(rl.exact.state_values(env, None, gamma=1), 2 * states / (n + 1) - 1, atol=1e-7)
    assert np.allclose(rl.exact.state_distribution(env, None), visits / visits.sum(), rtol=1e-6, atol=0)
    assert 0 < max(factor_sizes) < 10 * n


def test_continuing_chain_with_vanishing_probabilities_is_solved(factor_sizes):
    """By detailed balance, μ falls by a factor of 9 with each state from the right end."""
    states = np.arange(n := 20_000)
    chain = build_chain(np.stack([states - 1, states + 1], 1).clip(0, n - 1), [0.1, 0.9])
    assert rl.exact.state_distribution(chain, None)[:-6:-1] == approx(8 / 9 / 9.0 ** np.arange(5))
    assert 0 < max(factor_sizes) < 10 * n


def test_random_graph_is_solved_without_a_factorisation(factor_sizes):
    """Its LU factors would be dense. The rewards are built from the values: r = v − γv′."""
    generator, n = np.random.default_rng(0), 20_000
    values, next_states = generator.normal(size=n), generator.integers(n, size=(n, 4))
    chain = build_chain(next_states, 0.25, values[:, None] - 0.99 * values[next_states])
    assert np.allclose(rl.exact.state_values(chain, None, gamma=0.99), values, atol=1e-8)
    assert factor_sizes == []


@pytest.mark.parametrize("seed", range(5))
def test_iteration_agrees_with_a_dense_solve(seed, monkeypatch):
    monkeypatch.setattr(solver, "_compute_envelope_size", lambda system: np.inf)
    monkeypatch.setattr(solver, "FILL_ALLOWANCE", 0)
    generator, n = np.random.default_rng(seed), 200
    next_states, probabilities = generator.integers(n, size=(n, 3)), generator.dirichlet(np.ones(3), n)
    rewards, terminated = generator.normal(size=(n, 3)), generator.random((n, 3)) < 0.05
    chain, transitions = build_chain(next_states, probabilities, rewards, terminated), np.zeros((n, n))
    np.add.at(transitions, (np.arange(n)[:, None], next_states), probabilities * ~terminated)
    values = np.linalg.solve(np.eye(n) - transitions, (probabilities * rewards).sum(1))
    visits = np.linalg.solve(np.eye(n) - transitions.T, chain.start)
    assert rl.exact.state_values(chain, None, gamma=1) == approx(values, abs=1e-8)
    assert rl.exact.state_distribution(chain, None) == approx(visits / visits.sum(), abs=1e-10)


def test_slowly_mixing_chain_is_preconditioned(monkeypatch):
    monkeypatch.setattr(solver, "_compute_envelope_size", lambda system: np.inf)
    env = gym.make("rl_torch/RandomWalk19-v0", n_states=4999)
    assert np.allclose(rl.exact.state_values(env, None, gamma=1), np.arange(1, 5000) / 2500 - 1, atol=1e-7)


def test_dense_feature_matrix_over_the_limit_raises():
    env = gym.make("rl_torch/RandomWalk19-v0", n_states=20_001)
    with pytest.raises(ValueError, match="states × features"):
        rl.exact.best_fit(env, rl.LinearValue(rl.OneHot(20_001)), None, gamma=1)
