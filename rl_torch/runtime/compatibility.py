"""Checks that the spaces, the method and the policies fit together."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from rl_torch.core import spaces
from rl_torch.methods import Method
from rl_torch.policies import FixedPolicy, Policy

if TYPE_CHECKING:
    from rl_torch.runtime.interaction import Interaction


def adapt_method(method: Method, observation_space: Any, action_space: Any) -> tuple[spaces.Layout, bool]:
    """Returns the layout of the observations, and whether the head gives action values."""
    lowest, highest = (spaces.create_example(observation_space, is_top) for is_top in (False, True))
    layout, estimator = spaces.Layout(lowest), method.main_estimator
    if not method.is_adapted_to(layout):
        method.adapt_to_observations(lowest)
    if not np.array_equal(top := spaces.Layout(highest).flat, layout.flat):
        estimator.check_observation(top)
    n_actions = int(action_space.n) if isinstance(action_space, gym.spaces.Discrete) else None
    n_outputs = estimator.n_outputs
    control = n_outputs > 1 or (n_actions == 1 and not estimator.gives_state_values)
    if control and n_outputs != n_actions:
        raise ValueError(f"The head gives {n_outputs} action values, but the action space is {action_space}.")
    if not control and method.bootstrap != "sarsa":
        raise ValueError(f"bootstrap={method.bootstrap!r} needs action values. Give the head n_actions.")
    return layout, control


def check_policies(interaction: Interaction) -> None:
    policy, target_policy = interaction.policy, interaction.target_policy
    action_space = interaction.action_space
    for name, value in (("policy", policy), ("target_policy", target_policy)):
        class_name = type(value).__name__
        if not isinstance(value, Policy):
            if value is not None and not callable(value):
                raise TypeError(f"{name} must be a policy or a function obs -> action, got {value!r}.")
        elif not isinstance(action_space, gym.spaces.Discrete):
            raise ValueError(f"{class_name} needs discrete actions, but the action space is {action_space}.")
        elif value.needs_values and not interaction.control:
            raise ValueError(f"{class_name} needs action values. Give the head n_actions={action_space.n}.")
        elif isinstance(value, FixedPolicy):
            _check_fixed_policy(name, value, interaction.observation_space, action_space)
    if target_policy is not None and not isinstance(policy, Policy):
        raise ValueError("Importance ratios need the policy's probabilities, which a function does not give.")
    if target_policy is not None and interaction.method.bootstrap == "max":
        raise ValueError('bootstrap="max" already learns about the greedy policy. Leave target_policy out.')


def _check_fixed_policy(name: str, policy: FixedPolicy, observation_space: Any, action_space: Any) -> None:
    row_count, action_count = policy.rows.shape
    is_indexed = isinstance(observation_space, gym.spaces.Discrete) and observation_space.start == 0
    state_count = int(observation_space.n) if is_indexed else 1
    if action_count != action_space.n or row_count not in (1, state_count):
        per_state = f" or ({state_count}, {action_space.n})" if state_count > 1 else ""
        raise ValueError(
            f"{name} has shape {policy.table.shape}, which does not fit observations of {observation_space} "
            f"and actions of {action_space}. Its shape must be ({action_space.n},){per_state}."
        )
