"""Validates what a user passes to `step`, and turns it into a transition."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rl_torch.backends.estimator import Estimator
from rl_torch.core import validation
from rl_torch.core.arguments import read_action, read_mask, read_number, read_probabilities
from rl_torch.core.spaces import Layout
from rl_torch.core.structs import Flag, FloatArray, Struct
from rl_torch.core.transition import NO_ACTION, is_greedy
from rl_torch.core.vectors import copy, fill, is_within_bounds
from rl_torch.methods.learner import Learner
from rl_torch.methods.rule import Rule


class StepValidator(Struct):
    """For observations with the layout that `estimator` has inferred."""

    needs_host = Flag()  # whether `process_transition` has learned nothing, and waits for `prepare_retry`
    learner: Learner

    def __init__(self, rule: Rule, estimator: Estimator) -> None:
        assert estimator.inputs is not None
        layout, largest = estimator.inputs.layout, torch.finfo(estimator.get_dtype_reference().dtype).max
        self._rule, self._layout, self._estimator = rule, layout, estimator
        self.next_probs, self.mask, self.next_mask = np.ones((3, estimator.n_outputs))
        self._largest, self._dtype = largest, None if layout.is_nested else np.dtype(layout.structure.dtype)
        self._takes_ints = layout.shape == () and layout.is_discrete
        # What the head is known to accept. An integer may be an index, so each new extreme is tried first.
        low, high = (np.where(layout.is_float, bound, layout.flat) for bound in (-largest, largest))
        self.set_arrays(np.zeros(layout.size), np.zeros(layout.size), low, high)

    def set_arrays(self, obs: FloatArray, next_obs: FloatArray, low: FloatArray, high: FloatArray) -> None:
        self.obs, self.next_obs, self.low, self.high = obs, next_obs, low, high
        self._views = obs.reshape(self._layout.shape), next_obs.reshape(self._layout.shape)

    def read_observation(self, obs: Any, position: int) -> bool:
        """Copies `obs` (position 0) or `next_obs` (1). False if it does not have the layout."""
        obs_type, view = type(obs), self._views[position]
        if obs_type is np.ndarray and obs.dtype is self._dtype and obs.shape == view.shape:
            view[...] = obs
        elif self._takes_ints and (obs_type is int or obs_type is np.int64):
            view[()] = obs
        else:
            layout = Layout(obs)
            if not self._layout.accepts_layout(layout):
                return False
            view.reshape(-1)[:] = layout.flat
        return True

    def read_arguments(self, reward: Any, terminated: bool, options: Sequence[Any]) -> tuple[Any, ...]:
        """Validates `step`'s other arguments. Keeps the arrays, and returns the numbers."""
        truncated, action, next_action, next_probs, ratio, next_ratio, mask, next_mask, discount = options
        if type(reward) is not float or not math.isfinite(reward):
            reward = read_number("reward", reward)
        if type(truncated) is not bool:
            truncated = validation.read_flag("truncated", truncated)
        if type(discount) is not float or discount != 1:
            discount = read_number("discount", discount, 0, 1)
        off_policy = not (type(ratio) is type(next_ratio) is float and ratio == next_ratio == 1)
        if off_policy:
            ratio, next_ratio = read_number("ratio", ratio, 0), read_number("next_ratio", next_ratio, 0)
        n_actions, bootstrap = self._estimator.n_outputs, self._rule.bootstrap
        if action is None:
            if n_actions > 1 or bootstrap != "sarsa" or next_action is not None:
                cause = f"The head gives {n_actions} values" if n_actions > 1 else "This is a step of control"
                raise ValueError(f"{cause}, so step needs action=.")
            self._rule.control = False
            return reward, terminated, truncated, 0, NO_ACTION, ratio, next_ratio, discount, False

        if self._estimator.gives_state_values:
            raise ValueError("step was given an action, but the head gives state values. Give it n_actions.")
        if type(action) is not int or not 0 <= action < n_actions:
            action = read_action("action", action, n_actions)
        if terminated or (next_action is None and bootstrap != "sarsa"):
            next_action = NO_ACTION
        elif next_action is None:
            raise ValueError("SARSA needs next_action on every non-terminal step, truncated ones too.")
        elif type(next_action) is not int or not 0 <= next_action < n_actions:
            next_action = read_action("next_action", next_action, n_actions)
        if bootstrap == "expected" and not terminated:
            if next_probs is None:
                raise ValueError('bootstrap="expected" needs next_probs on every step that is not terminal.')
            self.next_probs[:] = read_probabilities("next_probs", next_probs, n_actions)
        elif bootstrap == "max":
            if off_policy and ratio != 1:
                raise ValueError('bootstrap="max" learns about the greedy policy, and takes no ratio.')
            if mask is not None:
                self.mask[:] = read_mask("mask", mask, n_actions)
            is_unmasked = next_mask is None or terminated
            self.next_mask[:] = 1 if is_unmasked else read_mask("next_mask", next_mask, n_actions)
        self._rule.control, has_mask = True, mask is not None
        return reward, terminated, truncated, action, next_action, ratio, next_ratio, discount, has_mask

    def process_transition(
        self,
        reward: float,
        terminated: bool,
        truncated: bool,
        action: int,
        next_action: int,
        ratio: float,
        next_ratio: float,
        discount: float,
        has_mask: bool,
    ) -> float:
        """Learns from the observations read and these numbers. Returns the error, or NaN for none."""
        learner, low, high = self.learner, self.low, self.high
        if terminated:
            copy(self.next_obs, self.obs)  # a terminal observation is never evaluated
        is_known = is_within_bounds(self.obs, low, high) and is_within_bounds(self.next_obs, low, high)
        if learner.needs_capacity or not is_known:
            self.needs_host = True
            return math.nan
        learner.open()
        self.load_transition(
            0, reward, terminated, truncated, action, next_action, ratio, next_ratio, discount, has_mask
        )
        learner.learn_all()
        learner.close()
        return learner.rule.current_transition.error

    def load_transition(
        self,
        index: int,
        reward: float,
        terminated: bool,
        truncated: bool,
        action: int,
        next_action: int,
        ratio: float,
        next_ratio: float,
        discount: float,
        has_mask: bool,
    ) -> None:
        """Fills in the current transition of the instance `index`."""
        self.learner.select_instance(index)
        rule = self.learner.rule
        t, is_first = rule.current_transition, rule.episode_length == 0
        t.greedy = rule.bootstrap != "max" or self.test_greediness(action, next_action, terminated, has_mask)
        t.action, t.next_action, t.ratio, t.next_ratio = action, next_action, ratio, next_ratio
        t.reward, t.terminated, t.truncated, t.is_reset = reward, terminated, truncated, False
        t.previous_discount = 1.0 if is_first else t.discount
        t.discount, t.has_untracked_obs = discount, is_first
        copy(t.obs, self.obs)
        copy(t.next_obs, self.next_obs)
        if rule.bootstrap != "sarsa":
            copy(t.next_probs, self.next_probs)
            copy(t.next_mask, self.next_mask)

    def test_greediness(self, action: int, next_action: int, terminated: bool, has_mask: bool) -> bool:
        """Whether `action` was greedy on the values that it was chosen from."""
        rule = self.learner.rule
        t = rule.current_transition
        if rule.episode_length > 0 and action == t.next_action:
            greedy = t.next_greedy
        else:
            if not has_mask and rule.episode_length > 0:
                copy(self.mask, t.next_mask)
            elif not has_mask:
                fill(self.mask, 1.0)
            greedy = is_greedy(rule.ops.values(self.obs), self.mask, action)
        if next_action != NO_ACTION and not terminated:
            t.next_greedy = is_greedy(rule.ops.values(self.next_obs), self.next_mask, next_action)
        return greedy

    def prepare_retry(self) -> None:
        self.needs_host = False
        self.check_observations()
        self.learner.reserve_capacity()

    def check_observations(self) -> None:
        for name, obs in (("obs", self.obs), ("next_obs", self.next_obs)):
            if not (abs(obs) <= self._largest).all():
                raise ValueError(f"{name} must be finite in the head's number type, got {obs}.")
            if not is_within_bounds(obs, self.low, self.high):
                self._estimator.check_observation(obs)
                np.minimum(self.low, obs, out=self.low)
                np.maximum(self.high, obs, out=self.high)
