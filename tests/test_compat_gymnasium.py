import gymnasium as gym
import numpy as np

from rl_torch.core.compat import gymnasium as compat


class BufferReusingEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(1)

    def __init__(self):
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.obs[:] = 1
        return self.obs, 0.0, True, False, {}


def test_time_limit_counters():
    env = gym.make("CartPole-v1", max_episode_steps=5)
    env.reset(seed=0)
    env.step(0)
    assert (compat.get_elapsed_steps(env), compat.get_max_episode_steps(env)) == (1, 5)
    compat.set_elapsed_steps(env, 4)
    assert env.step(0)[3]


def test_autoreset_mask_is_live():
    env = gym.vector.SyncVectorEnv([BufferReusingEnv] * 2)
    env.reset()
    compat.get_autoreset_mask(env)[:] = [True, False]
    assert env.step([0, 0])[0].tolist() == [[0], [1]]


def test_has_been_reset():
    wrapper = gym.wrappers.OrderEnforcing(gym.make("CartPole-v1").unwrapped)
    assert not compat.has_been_reset(wrapper) and not compat.has_been_reset(wrapper.env)
    wrapper.reset()
    assert compat.has_been_reset(wrapper) and compat.has_been_reset(wrapper.env)


def test_attribute_names():
    env = gym.make("CartPole-v1").unwrapped
    checker = gym.wrappers.PassiveEnvChecker(env)
    normalizer = gym.wrappers.NormalizeObservation(checker)
    normalizer.reset(seed=7)
    assert vars(env)[compat.GENERATOR_ATTRIBUTE] is env.np_random
    assert vars(env)[compat.SEED_ATTRIBUTE] == 7
    assert vars(normalizer)[compat.UPDATE_STATISTICS_ATTRIBUTE] is True
    assert vars(normalizer).keys() >= compat.WRAPPER_SPEC_ATTRIBUTES
    assert vars(checker).keys() >= compat.ENV_CHECKER_ATTRIBUTES
    assert vars(normalizer).keys() | vars(gym.utils.EzPickle()).keys() >= compat.METADATA_ATTRIBUTES


def test_copy_final_observations():
    env = gym.vector.SyncVectorEnv([BufferReusingEnv], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    env.reset()
    with compat.copy_final_observations(env):
        assert env.step([0])[4]["final_obs"][0] == 1
    assert env.step([0])[4]["final_obs"][0] == 0  # overwritten by the reset
