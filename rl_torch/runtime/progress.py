"""The state of a run that the loop, the actor and the source of transitions share."""

from typing import Any

import gymnasium as gym
import numpy as np

from rl_torch.core.structs import Flag, Integer, Real, Struct
from rl_torch.core.transition import EPISODE, TransitionBuffer

EPISODE_CAPACITY = 8192


class Progress(Struct):
    """The counts of a run."""

    steps, episodes = Integer(), Integer()
    until_step, until_episode = Integer(), Integer()
    n_finished = Integer()  # how many of `finished` are in use
    updates = Integer()  # steps on which the method learned
    total_error = Real()  # of absolute errors
    total_reward = Real()

    def __init__(self, env_count: int = 1) -> None:
        self.finished = np.zeros(EPISODE_CAPACITY + env_count, EPISODE)

    def is_due(self) -> bool:
        """Whether the loop should return to Python."""
        is_full = self.n_finished >= EPISODE_CAPACITY
        return self.steps >= self.until_step or self.episodes >= self.until_episode or is_full

    def record_episode(self, episode_return: float, length: int, truncated: bool) -> None:
        episode = self.finished[self.n_finished]
        episode["step"], episode["return"] = self.steps, episode_return
        episode["length"], episode["truncated"] = length, truncated
        self.n_finished += 1
        self.episodes += 1


class EnvState(Struct):
    """One environment's part of the loop. For action values, the arrays are those of `transition`."""

    in_episode = Flag()
    episode_return = Real()
    episode_length = Integer()
    needs_reset = Flag(is_transient=True)
    action_index = Integer(is_transient=True)  # of the chosen action, where actions are discrete

    def __init__(self, transition: TransitionBuffer, space: gym.Space[Any], control: bool) -> None:
        self.transition, self.needs_reset = transition, True
        transition.next_ratio, transition.next_greedy = 1.0, True
        n_actions = int(space.n) if isinstance(space, gym.spaces.Discrete) else 0
        self.mask = transition.next_mask if control else np.ones(n_actions)
        self.values = transition.next_values if control else np.zeros(n_actions)
        self.target_probs = transition.next_probs if control else np.zeros(n_actions)
        self.host = HostState()


class HostState:
    """What only Python handles."""

    action: Any = None  # where actions are not discrete
    obs: Any = None  # as the environment gave it
    space_mask: Any = None  # the environment's action mask, where actions are not discrete
