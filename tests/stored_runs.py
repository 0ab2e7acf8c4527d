"""The programs behind fixtures/format_N_python, one for each way in which an environment is stored.

`python stored_runs.py DIRECTORY NAME...`, with a release on the path, writes them in that release's format.
"""

import sys
from pathlib import Path

import gymnasium as gym
import torch

import rl_torch as rl

STORED_STEPS, FINAL_STEPS = 24, 48


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class OpaqueBonus(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.bonuses = (index % 3 for index in range(1000))

    def reward(self, reward):
        return reward + next(self.bonuses)


def create_cartpole():
    return gym.make("CartPole-v1", max_episode_steps=7)


def normalize_env(env):
    return gym.wrappers.NormalizeObservation(gym.wrappers.NormalizeReward(env))


ENVIRONMENTS = {
    "compiled_env": create_cartpole,
    "state_dict": lambda: gym.make("rl_torch/DriftingBandit-v0", arms=2, max_episode_steps=7),
    "episode_replay": lambda: normalize_env(create_cartpole()),
    "user_wrapper": lambda: Doubled(create_cartpole()),
    "sync_vector": lambda: gym.vector.SyncVectorEnv(
        [create_cartpole, lambda: normalize_env(create_cartpole()).env]
    ),
    "native_vector": lambda: gym.make_vec("CartPole-v1", 2, max_episode_steps=7),
    "opaque": lambda: OpaqueBonus(create_cartpole()),
}


def train_stored_run(name, directory, steps, lr=0.01, gamma=0.9, epsilon=0.5, seed=0, order=1, **options):
    """Seed 0 gives a vector environment the same seeds in every release."""
    env = ENVIRONMENTS[name]()
    size = 1 if name == "state_dict" else 4
    head = rl.LinearValue(
        rl.Polynomial(size, exponents=(order * torch.eye(size).long()).tolist()), 2
    ).double()
    head.weight.data += 0.5
    method = rl.TDLambda(
        head, torch.optim.SGD(head.parameters(), lr), gamma=gamma, lam=0.8, engine="autograd"
    )
    logging = rl.Logging(steps // STORED_STEPS, pictures=False, value_error=False)
    options |= {"log_dir": directory, "logging": logging, "resume": True}
    return rl.train(env, method, rl.EpsilonGreedy(epsilon), steps=steps, seed=seed, **options)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        train_stored_run(name, directory := Path(sys.argv[1], name), STORED_STEPS)
        for path in [*directory.glob("events.*"), *directory.glob(".lock")]:
            path.unlink()
