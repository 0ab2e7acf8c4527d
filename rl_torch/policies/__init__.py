"""Policies over discrete actions, and schedules for their settings."""

from rl_torch.policies.base import Policy
from rl_torch.policies.fixed import FixedPolicy, Uniform
from rl_torch.policies.schedules import LinearSchedule
from rl_torch.policies.value_based import EpsilonGreedy, Softmax

__all__ = ["EpsilonGreedy", "FixedPolicy", "LinearSchedule", "Policy", "Softmax", "Uniform"]
