import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytest import approx
from run_support import Spy
from support import create_sgd, create_table_head

import rl_torch as rl

E = math.e
CASES = [
    (rl.EpsilonGreedy(0.3), None, [0.1 + 0.7 / 2, 0.1, 0.1 + 0.7 / 2]),
    (rl.EpsilonGreedy(0.3), [0, 1, 1], [0, 0.15, 0.15 + 0.7]),
    (rl.EpsilonGreedy(0), [0, 1, 0], [0, 1, 0]),
    (rl.Softmax(0.5), None, np.array([E**2, 1, E**2]) / (2 * E**2 + 1)),
    (rl.Softmax(1), [1, 1, 0], [E / (E + 1), 1 / (E + 1), 0]),
    (rl.Softmax(1e-9), None, [0.5, 0, 0.5]),
    (rl.Uniform(), [1, 0, 1], [0.5, 0, 0.5]),
    (rl.FixedPolicy([0.2, 0.3, 0.5]), [1, 1, 0], [0.4, 0.6, 0]),
]


class Bandit(gym.Env):
    """Each episode is one step, and its return is the number of the action."""

    observation_space = gym.spaces.Discrete(1)

    def __init__(self, mask=None, start=0):
        self.action_space = gym.spaces.Discrete(3, start=start)
        self.info = {} if mask is None else {"action_mask": np.int8(mask)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self.info

    def step(self, action):
        return 0, action, True, False, {}


def create_frozen_method(engine="autograd"):
    """Q stays at [1, 0, 1]."""
    head = create_table_head(1, 3)
    head.weight.data[:, 0] = torch.tensor([1, 0, 1])
    return rl.TDLambda(head, create_sgd(head, 0), gamma=1, lam=0, engine=engine)


@pytest.mark.parametrize(("policy", "mask", "expected"), CASES)
def test_probabilities(policy, mask, expected):
    assert policy.probabilities(torch.tensor([1.0, 0, 1]), mask) == approx(expected)


@pytest.mark.parametrize(("policy", "mask", "expected"), CASES)
def test_a_run_draws_from_them_alike_on_both_engines(policy, mask, expected):
    draws = 2500
    actions = rl.train(Bandit(mask), create_frozen_method("compiled"), policy, steps=draws).returns.astype(
        int
    )
    shares = np.bincount(actions, minlength=3) / draws
    assert shares == approx(expected, abs=4 * 0.5 / math.sqrt(draws))  # four standard errors
    assert not shares[np.equal(expected, 0)].any()
    assert (
        rl.train(Bandit(mask), create_frozen_method(), policy, steps=30).returns.tolist()
        == actions[:30].tolist()
    )


@pytest.mark.parametrize("schedule", [rl.LinearSchedule(1, 0.2, 8), lambda step: max(0.2, 1 - step / 10)])
@pytest.mark.parametrize("cls", [rl.EpsilonGreedy, rl.Softmax])
def test_a_schedule_is_a_function_of_the_steps_taken(engine, cls, schedule):
    policy, seen = cls(schedule), []

    def record_value(result):
        seen.append(getattr(policy, policy.scheduled))

    rl.train(Bandit(), create_frozen_method(engine), policy, steps=11, callback=record_value, every=1)
    assert seen == approx([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.2, 0.2])


def test_a_subclass_takes_effect(engine):
    class Worst(rl.EpsilonGreedy):
        def probabilities(self, values, mask=None, obs=0):
            return super().probabilities(-values, mask, obs)

    assert set(rl.train(Bandit(), create_frozen_method(engine), Worst(0), steps=20).returns) == {1}


def test_actions_are_counted_from_the_spaces_start(engine):
    assert set(
        rl.train(Bandit(start=-1), create_frozen_method(engine), rl.EpsilonGreedy(0), steps=30).returns
    ) == {-1, 1}
    assert set(rl.train(Bandit(start=5), create_frozen_method(engine), lambda obs: 7, steps=3).returns) == {7}


def create_pendulum_method(policy):
    env, head = Spy(gym.make("Pendulum-v1", max_episode_steps=5)), rl.LinearValue(3)
    method = rl.TDLambda(head, create_sgd(head, 1e-3), gamma=0.9, lam=0, engine="autograd")
    rl.train(env, method, policy, steps=5)
    return np.array(env.actions)


@pytest.mark.parametrize("form", [float, lambda x: [x], lambda x: torch.tensor([x], requires_grad=True)])
def test_a_users_continuous_actions_reach_the_environment(form):
    real = gym.make("Pendulum-v1")
    obs, _ = real.reset(seed=0)
    for action in create_pendulum_method(lambda obs: form(-obs[2] / 4)):
        assert action.tolist() == [-obs[2] / 4]
        obs, *_ = real.step(action)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: rl.EpsilonGreedy(1.5), "epsilon must be between 0 and 1"),
        (lambda: rl.EpsilonGreedy(rl.LinearSchedule(1, -1, 5)), "epsilon must be between"),
        (lambda: rl.Softmax(0), "temperature must be above 0"),
        (lambda: rl.FixedPolicy([0.5, 0.6]), "sum to 1"),
        (
            lambda: rl.train(Bandit(), create_frozen_method(), lambda obs: 3, steps=1),
            "action 3, which is not in",
        ),
        (lambda: rl.train(Bandit(), create_frozen_method(), lambda obs: 0.5, steps=1), "action 0.5"),
        (lambda: rl.train(Bandit([0, 0, 0]), create_frozen_method(), steps=1), "action_mask"),
        (
            lambda: rl.train(Bandit(), create_frozen_method(), rl.FixedPolicy([0.5, 0.5]), steps=1),
            "does not fit",
        ),
        (lambda: create_pendulum_method(lambda obs: [math.nan]), "not in Box"),
        (lambda: create_pendulum_method(lambda obs: [0, 0]), "not in Box"),
        (lambda: create_pendulum_method(rl.Softmax()), "needs discrete actions"),
    ],
)
def test_mistakes(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
