import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest

from rl_torch.analysis import exact
from rl_torch.analysis.rollouts import sample_values
from rl_torch.envs.table import TabularEnv, TransitionTable


class Coin(gym.Env):
    """Its reward is one draw from its own generator, and it reuses its observation array."""

    observation_space = gym.spaces.Box(0, 1)
    action_space = gym.spaces.Discrete(1)

    def __init__(self, truncates=False):
        self.generator, self.obs = np.random.RandomState(0), np.zeros(1, np.float32)
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        self.obs[:] = self.generator.rand()
        return self.obs, {}

    def step(self, action):
        return self.obs, self.generator.rand(), not self.truncates, self.truncates, {}


def test_estimates_agree_with_the_exact_values():
    env = gym.make("FrozenLake-v1", desc=["SFF", "FFG", "FHF"], max_episode_steps=3)
    sample = sample_values(env, None, 0.95, states=12, rollouts=60, max_steps=20_000)
    v, q = exact.state_values(env, None, 0.95), exact.action_values(env, None, 0.95)
    scores = (sample.values - v[sample.observations]) / sample.standard_errors
    assert 0.4 < np.sqrt(np.mean(scores**2)) < 1.7  # about 1 if both estimates and errors are right
    assert (sample.action_values - q[sample.observations, sample.actions]).mean() == pytest.approx(
        0, abs=0.08
    )


def test_states_follow_the_on_policy_distribution():
    env = gym.make("rl_torch/RandomWalk5-v0")
    sample = sample_values(env, None, 0.0, states=300, rollouts=2, max_steps=30_000)
    fractions = np.bincount(sample.observations) / 300
    np.testing.assert_allclose(fractions, exact.state_distribution(env, None), atol=0.08)


def test_env_is_not_modified_and_the_seed_determines_the_result():
    env = gym.make("CartPole-v1")
    env.reset(seed=1)
    env.action_space.seed(1)
    expected = pickle.dumps(env)
    first, repeated, other = (
        sample_values(env, None, 0.9, states=4, rollouts=2, seed=seed, max_steps=1000) for seed in (0, 0, 1)
    )
    assert pickle.dumps(env) == expected
    assert first.values.tolist() == repeated.values.tolist() != other.values.tolist()


def test_rollouts_ignore_the_time_limit_and_stop_at_max_steps():
    env = gym.make("MountainCar-v0", max_episode_steps=5)
    sample = sample_values(env, lambda obs: 1, 0.9, states=3, rollouts=100, max_steps=1000)
    np.testing.assert_allclose(sample.values, -1 / (1 - 0.9), rtol=1e-4)  # -1 a step with no termination
    assert sample.steps == 1000
    assert sample.rollouts == 3  # 0.9ᵗ is negligible after 88 steps, and 3 * 3 * 88 fit in 900


def test_uniform_policy_applies_the_action_mask():
    P = [[[(1.0, 0, reward, True)] for reward in (1.0, -100.0)]]
    env = TabularEnv(TransitionTable.from_outcomes(P, start=[1], mask=[[1, 0]]))
    assert sample_values(env, None, 1.0, states=2, max_steps=100).values.tolist() == [1, 1]


def test_private_generators_are_reseeded_and_observations_are_copied():
    sample = sample_values(Coin(), None, 1.0, states=3, rollouts=8, max_steps=100)
    assert (sample.standard_errors > 0.01).all()
    assert len({obs.item() for obs in sample.observations}) == 3


def test_continuous_actions_are_supported():
    sample = sample_values(gym.make("Pendulum-v1"), None, 0.5, states=2, rollouts=2, max_steps=200)
    assert (sample.action_values < 0).all()


class EzPickleCoin(Coin, gym.utils.EzPickle):
    pass


class LockedCoin(Coin):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("create_env", "settings", "message"),
    [
        (EzPickleCoin, {}, "EzPickle"),
        (LockedCoin, {}, "cannot be copied.*lock"),
        (lambda: Coin(truncates=True), {}, "truncates its episodes"),
        (lambda: gym.make("rl_torch/Baird-v0"), {}, "never end"),
        (Coin, {"rollouts": 1}, "rollouts must be"),
        (Coin, {"gamma": 2}, "gamma"),
        (Coin, {"policy": [0.5, 0.5]}, "callable"),
    ],
)
def test_invalid_input_raises_with_its_cause(create_env, settings, message):
    with pytest.raises(ValueError, match=message):
        sample_values(
            create_env(), **{"policy": None, "gamma": 1.0, "states": 2, "max_steps": 200} | settings
        )
