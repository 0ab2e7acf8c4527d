"""Repeated calls draw new randomness, and the same program still gives the same result."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from support import create_sgd, create_table_head, get_weights

import rl_torch as rl
from rl_torch.core.randomness import seed_global_generators


def create_method(head, engine="autograd"):
    return rl.TDLambda(head, create_sgd(head, 0.02), gamma=1, lam=1, engine=engine)


def test_many_short_calls_converge_like_one_long_one(engine):
    env, method = gym.make("rl_torch/RandomWalk5-v0"), create_method(create_table_head(5, fill=0.5), engine)
    returns = [rl.train(env, method, episodes=1).returns[0] for _ in range(200)]
    assert np.mean(returns) == pytest.approx(0.5, abs=3 * 0.5 / 200**0.5)  # three standard errors
    assert get_weights(method.head) == pytest.approx(np.arange(1, 6) / 6, abs=0.2)


def collect_lengths(*seeds):
    """Each call has a new environment and a new method, and all share one head."""
    head = create_table_head(5)
    return [
        rl.train(
            gym.make("rl_torch/RandomWalk5-v0"), create_method(head), episodes=6, seed=seed
        ).lengths.tolist()
        for seed in seeds
    ]


def test_first_call_has_seed_zero_and_later_calls_are_reproducible():
    first, second, third = collect_lengths(None, None, None)
    assert first != second != third != first
    assert collect_lengths(0, None, None, 0) == [first, second, third, first]
    assert collect_lengths(1, None)[1] != second


def test_evaluation_is_repeatable_and_does_not_advance_the_seed_sequence():
    def train_twice(evaluates):
        env, method = gym.make("FrozenLake-v1"), create_method(create_table_head(16, 4))
        rl.train(env, method, episodes=2)
        if evaluates:
            first, second = (rl.evaluate(env, method.head, episodes=4).lengths.tolist() for _ in range(2))
            assert first == second
        return rl.train(env, method, episodes=6).lengths.tolist()

    assert train_twice(True) == train_twice(False)


def test_run_in_another_thread_does_not_rewind_the_global_generators():
    has_entered, may_exit = threading.Event(), threading.Event()

    def hold_generators():
        with seed_global_generators(0):
            has_entered.set()
            may_exit.wait(60)

    np.random.seed(7)
    with seed_global_generators(0):
        draws = [np.random.rand()]
        (thread := threading.Thread(target=hold_generators)).start()
        has_entered.wait(60)
        draws.append(np.random.rand())
        may_exit.set()
        thread.join()
        draws.append(np.random.rand())
    assert draws == np.random.RandomState(0).rand(3).tolist()
    assert np.random.rand() == np.random.RandomState(7).rand()
