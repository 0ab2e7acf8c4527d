"""The authors' C++ Swift-SARSA, in the Python loop that it needs, with 8 tilings on MountainCar."""

import random

import gymnasium as gym
import swiftsarsa

OFFSETS = [(k * 81, k / 8, 3 * k % 8 / 8) for k in range(8)]


def active_tiles(obs):
    x, y = (float(obs[0]) + 1.2) * 8 / 1.8, (float(obs[1]) + 0.07) * 8 / 0.14
    return [first + int(x + dx) * 9 + int(y + dy) for first, dx, dy in OFFSETS]


def new_learner():
    return swiftsarsa.SwiftSarsaBinaryFeatures(648, 3, 0.9, 0.1 / 8, 1e-3, 0.1, 0.999, 1e-5, 1e-10)


def train(learner, steps):
    env = gym.make("MountainCar-v0")
    obs, reward, gamma = env.reset(seed=0)[0], 0.0, 0.0
    for _ in range(steps):
        tiles = active_tiles(obs)
        values = learner.get_action_values(tiles)
        action = random.randrange(3) if random.random() < 0.01 else values.index(max(values))
        learner.learn(tiles, reward, gamma, action)
        obs, reward, terminated, truncated, _ = env.step(action)
        gamma = 0.0 if terminated or truncated else 1.0
        if terminated or truncated:
            obs = env.reset()[0]
