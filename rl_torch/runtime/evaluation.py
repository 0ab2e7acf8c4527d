"""Scores a head's greedy policy."""

from typing import Any, ClassVar

import gymnasium as gym
import torch
from torch import nn

from rl_torch.core import spaces, validation
from rl_torch.envs.compiled.selection import get_time_limits
from rl_torch.heads.side_effects import use_eval_mode
from rl_torch.methods import Method, Transition
from rl_torch.policies import EpsilonGreedy
from rl_torch.runtime.result import Result
from rl_torch.runtime.run import Run
from rl_torch.storage.normalization import freeze_statistics


class EvaluationMethod(Method):
    """Goes through the loop, and changes neither the weights nor the head's statistics."""

    _tracks_statistics: ClassVar = False

    def update(self, t: Transition) -> float:
        return 0.0

    def end_episode(self) -> None:
        """There is no trace to clear."""


def evaluate(
    env: gym.Env[Any, Any],
    head: nn.Module,
    *,
    episodes: int = 100,
    seed: int = 0,
    epsilon: float = 0.0,
    max_episode_steps: int = 10_000,
) -> Result:
    """Plays greedily on the action values of `head`. `max_episode_steps` applies where `env` has no limit.

    `NormalizeObservation` and `NormalizeReward` apply the statistics that `head` was trained under, frozen.
    """
    if not isinstance(env, gym.Env):
        raise TypeError(f"env must be one environment, such as gym.make('CartPole-v1'), got {env!r}.")
    if not get_time_limits(env):
        env = gym.wrappers.TimeLimit(env, validation.check_integer("max_episode_steps", max_episode_steps))
    method = EvaluationMethod(head, torch.optim.SGD(head.parameters(), lr=0.0), gamma=1.0)
    method.adapt_to_observations(spaces.create_example(env.observation_space))
    if method.main_estimator.gives_state_values:
        raise ValueError("This head gives state values, so it has no greedy policy. Only action values do.")
    with use_eval_mode(head), freeze_statistics(env, head) as frozen_env:
        policy, seed = EpsilonGreedy(epsilon), validation.check_integer("seed", seed, 0)
        run = Run(frozen_env, method, policy, None, None, episodes, seed, is_resumable=False)
        return run.execute(is_training=False)
