"""The book's environments. Importing this package registers them with Gymnasium, without time limits."""

import gymnasium as gym

_WALK = "rl_torch.envs.book:RandomWalk"

gym.register("rl_torch/RandomWalk5-v0", _WALK, kwargs={"n_states": 5, "left_reward": 0.0})
gym.register("rl_torch/RandomWalk19-v0", _WALK, kwargs={"n_states": 19})
gym.register("rl_torch/RandomWalk1000-v0", _WALK, kwargs={"n_states": 1000, "max_jump": 100})
gym.register("rl_torch/AccessControl-v0", "rl_torch.envs.book:AccessControl")
gym.register("rl_torch/Baird-v0", "rl_torch.envs.book:Baird")
gym.register("rl_torch/DriftingBandit-v0", "rl_torch.envs.bandit:DriftingBandit")
