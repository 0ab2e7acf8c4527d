"""Actors choose the next action, from a policy or from the user's function."""

import copy
import operator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch

from rl_torch.backends.eligibility import runs_user_code
from rl_torch.core import vectors
from rl_torch.core.arguments import read_probabilities
from rl_torch.core.errors import EnvError
from rl_torch.core.structs import Flag, FloatArray, StaticFlag, Struct
from rl_torch.core.transition import is_greedy
from rl_torch.policies import LinearSchedule, Policy
from rl_torch.runtime.progress import EnvState

if TYPE_CHECKING:
    from rl_torch.runtime.interaction import Interaction


def sample_index(probs: FloatArray, uniform_sample: float) -> int:
    chosen = 0
    for action in range(len(probs)):
        if probs[action] > 0:  # so that rounding never picks an impossible action
            chosen = action
            uniform_sample -= probs[action]
            if uniform_sample < 0:
                break
    return chosen


def find_action_index(space: Any, action: Any) -> int:
    try:
        index = operator.index(action) - int(space.start)
    except TypeError:
        index = -1
    if not 0 <= index < space.n:
        raise ValueError(f"The policy chose the action {action!r}, which is not in {space}.")
    return index


class BaseActor(Struct):
    control = Flag()
    tests_greediness = Flag()  # whether the method needs to know if an action is greedy

    def record_action(self, state: EnvState, index: int) -> None:
        state.action_index = index
        state.transition.next_action = index if self.control else 0
        state.transition.next_greedy = not self.tests_greediness or is_greedy(state.values, state.mask, index)


class Actor(BaseActor):
    """Samples from `policy`. With a `target` policy, it also computes the importance ratio."""

    is_off_policy, is_scheduled, is_target_scheduled = StaticFlag(), StaticFlag(), StaticFlag()

    def __init__(self, interaction: Interaction) -> None:
        self.states, self.progress = interaction.states, interaction.progress
        self.generator, self.behavior_probs = interaction.random_generator, np.zeros(len(self.states[0].mask))
        policy, target = interaction.policy, interaction.target_policy
        self.control, self.is_off_policy = interaction.control, target is not None
        if not (is_compilable(policy) and (target is None or is_compilable(target))):
            policy, target = CheckedPolicy(policy, interaction), CheckedPolicy(target, interaction)
        self.policy: Any = policy
        self.schedule: Any = self.policy.schedule
        self.target: Any = target
        self.target_schedule: Any = getattr(target, "schedule", None)
        self.is_scheduled = self.schedule is not None
        self.is_target_scheduled = self.target_schedule is not None

    def choose_action(self, env_index: int) -> None:
        state = self.states[env_index]
        t, probs = state.transition, self.behavior_probs if self.is_off_policy else state.target_probs
        if self.is_scheduled:
            self.policy.apply_schedule(self.schedule.get_value(self.progress.steps))
        self.policy.distribute(probs, state.values, state.mask, t.next_obs)
        self.record_action(state, sample_index(probs, self.generator.random()))
        if self.is_off_policy:
            if self.is_target_scheduled:
                self.target.apply_schedule(self.target_schedule.get_value(self.progress.steps))
            self.target.distribute(state.target_probs, state.values, state.mask, t.next_obs)
            t.next_ratio = state.target_probs[state.action_index] / probs[state.action_index]
            for action in range(len(probs)):
                if state.target_probs[action] > 0 and probs[action] == 0:
                    raise ValueError("target_policy takes an action that the behaviour policy never does.")


def is_compilable(policy: Any) -> bool:
    is_builtin = isinstance(policy, Policy) and not runs_user_code(policy)
    return is_builtin and type(policy.schedule) in (LinearSchedule, type(None))


class CheckedPolicy:
    """Runs a user's policy, schedule or function in Python, and validates its output."""

    schedule = None  # `distribute` applies the policy's

    def __init__(self, policy: Any, interaction: Interaction) -> None:
        self.policy, self.progress, self.space = policy, interaction.progress, interaction.action_space
        self.hosts = {id(state.mask): state.host for state in interaction.states}

    def distribute(self, probs: FloatArray, values: FloatArray, mask: FloatArray, obs: FloatArray) -> None:
        policy = self.policy
        if not isinstance(policy, Policy):
            vectors.fill(probs, 0.0)
            probs[find_action_index(self.space, policy(self.hosts[id(mask)].obs))] = 1
            return
        if policy.schedule is not None:
            policy.apply_schedule(policy.schedule(self.progress.steps))
        output = policy.probabilities(values.copy(), mask.copy(), obs)
        vectors.copy(probs, read_probabilities(f"{type(policy).__name__}'s output", output, len(probs)))


class SpaceSampler:
    """The uniform policy in an action space that is not Discrete."""

    def __init__(self, space: gym.Space[Any]) -> None:
        self.space = space

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        if mask is None or isinstance(self.space, gym.spaces.Box):
            return self.space.sample()
        try:
            return self.space.sample(_convert_mask(self.space, mask))
        except (AssertionError, TypeError, ValueError, KeyError, gym.error.Error) as error:
            raise EnvError(
                f"The environment's action mask {mask!r} does not fit {self.space}: {error}. "
                "Use the format of that space's sample(mask=...), or pass a function as the policy."
            ) from None


def _convert_mask(space: gym.Space[Any], mask: Any) -> Any:
    """`mask` in the int8 arrays that `space.sample` requires."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _convert_mask(subspace, mask[key]) for key, subspace in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_convert_mask(*pair) for pair in zip(space, mask, strict=True))
    if isinstance(space, gym.spaces.MultiDiscrete) and space.nvec.ndim == 1:
        flat_mask = np.hstack(mask).astype(np.int8)  # one array for each component, or their concatenation
        return tuple(np.split(flat_mask, space.nvec.cumsum()[:-1]))
    return np.asarray(mask, np.int8) if isinstance(space, gym.spaces.Discrete) and mask is not None else mask


class FunctionActor(BaseActor):
    """Acts by the user's `obs -> action`, in any action space."""

    def __init__(self, interaction: Interaction) -> None:
        self.states, self.space = interaction.states, interaction.action_space
        self.control = interaction.control
        self.function: Any = interaction.policy

    def choose_action(self, env_index: int) -> None:
        state, function = self.states[env_index], self.function
        host = state.host
        action = function(host.obs, host.space_mask) if type(function) is SpaceSampler else function(host.obs)
        if not len(state.mask):
            host.action, state.transition.next_action = self._check_action(action), 0
            return
        self.record_action(state, find_action_index(self.space, action))
        if self.control:  # its probabilities are unknown, and the action is an unbiased sample of them
            vectors.fill(state.target_probs, 0.0)
            state.target_probs[state.action_index] = 1

    def _check_action(self, action: Any) -> Any:
        space = self.space
        action = action.detach().cpu().numpy() if isinstance(action, torch.Tensor) else copy.deepcopy(action)
        if isinstance(space, gym.spaces.Box):  # environments clip, so the bounds are theirs to enforce
            action = np.asarray(action, space.dtype)
            action = action.reshape(1) if action.shape == () and space.shape == (1,) else action
            is_valid = action.shape == space.shape and np.isfinite(action).all()
        else:
            is_valid = action in space
        if not is_valid:
            raise ValueError(f"The policy chose the action {action!r}, which is not in {space}.")
        return action
