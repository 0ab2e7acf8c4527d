"""An environment of random images. A stored run in fixtures/ names this module."""

import gymnasium as gym


class ImageEnv(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, "uint8")

    def observe(self):
        return self.np_random.integers(256, size=self.observation_space.shape, dtype="uint8")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), False, False, {}


gym.register("Image-v0", ImageEnv, max_episode_steps=3)
