"""Built-in policies choose only allowed actions, wherever the environment reports its mask."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import create_sgd

import rl_torch as rl


class MaskedEnv(gym.Env):
    """Allows the action `time % 3` only, and pays 1 for it. It is truncated after 4 steps."""

    action_space = spaces.Discrete(3)

    def __init__(self, location):
        self.location = location
        mask_space = {"action_mask": spaces.MultiBinary(3)} if location == "obs" else {}
        self.observation_space = spaces.Dict(time=spaces.Discrete(5), **mask_space)

    def observe(self):
        mask = {"action_mask": np.eye(3, dtype=np.int8)[self.time % 3]}
        return ({"time": self.time} | mask, {}) if self.location == "obs" else ({"time": self.time}, mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        reward = float(action == self.time % 3)
        self.time += 1
        obs, info = self.observe()
        return obs, reward, False, self.time == 4, info


def assert_q_learning_obeys_mask(env, observation_space, engine):
    head = rl.LinearValue(rl.features.OneHot.for_space(observation_space), 3).double()
    head.weight.data[0] = 100  # action 0 is best wherever it is allowed, which is not in the final state
    method = rl.TDLambda(head, create_sgd(head, 1.0), gamma=0.5, lam=0, bootstrap="max", engine=engine)
    result = rl.train(env, method, rl.EpsilonGreedy(0.5), steps=40)
    assert result.returns.tolist() == [4] * 10
    # Q(time 3, action 0) = 1 + 0.5 * Q(time 4, action 1), which stays 0.
    assert head.weight[0].min().item() == 1


@pytest.mark.parametrize("location", ["info", "obs"])
def test_single_environment(engine, location):
    env = MaskedEnv(location)
    assert_q_learning_obeys_mask(env, env.observation_space, engine)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("location", ["info", "obs"])
@pytest.mark.parametrize("wrapper", [gym.vector.VectorWrapper, gym.wrappers.vector.DictInfoToList])
def test_vector_environment(mode, location, wrapper):
    env = wrapper(SyncVectorEnv([lambda: MaskedEnv(location)] * 2, autoreset_mode=mode))
    assert_q_learning_obeys_mask(env, env.single_observation_space, "autograd")


class ConstantMaskEnv(gym.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, mask):
        self.action_space, self.info, self.actions = action_space, {"action_mask": mask}, set()

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        self.actions.add(tuple(np.ravel(action).tolist()))
        return 0, 0.0, True, False, self.info


def collect_actions(action_space, mask):
    env, head = ConstantMaskEnv(action_space, mask), rl.LinearValue(1)
    rl.train(env, rl.TDLambda(head, create_sgd(head), gamma=1, lam=0, engine="autograd"), steps=40)
    return env.actions


@pytest.mark.parametrize(
    ("action_space", "mask", "expected"),
    [
        (spaces.Discrete(2), None, {(0,), (1,)}),
        (spaces.Discrete(3, start=5), [False, True, True], {(6,), (7,)}),
        (spaces.MultiDiscrete([2, 3]), ([0, 1], [1, 0, 1]), {(1, 0), (1, 2)}),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 1, 1, 0, 1], bool), {(1, 0), (1, 2)}),
        (spaces.Tuple([spaces.Discrete(2)] * 2), ([0, 1], None), {(1, 0), (1, 1)}),
    ],
)
def test_the_default_policy_samples_within_the_mask(action_space, mask, expected):
    assert collect_actions(action_space, mask) == expected


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.MultiDiscrete([2, 3])])
def test_a_mask_of_the_wrong_size_raises(action_space):
    with pytest.raises(rl.EnvError, match=r"action.mask"):
        collect_actions(action_space, [1, 1])
