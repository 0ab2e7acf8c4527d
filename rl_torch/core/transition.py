"""One step of experience."""

from typing import NamedTuple

import numpy as np

from rl_torch.core.structs import Flag, FloatArray, Integer, Real, Struct
from rl_torch.core.vectors import find_maximum

NO_ACTION = -1
EPISODE = np.dtype([("step", "i8"), ("return", "f8"), ("length", "i8"), ("truncated", "?")], align=True)


class Transition(NamedTuple):
    """What a rule sees. Observations are flat float64 vectors, valid until `update` returns."""

    obs: FloatArray
    action: int  # 0 for state values
    reward: float
    next_obs: FloatArray  # meaningless where terminated
    next_action: int
    terminated: bool
    truncated: bool
    ends_episode: bool
    greedy: bool  # false only under bootstrap="max", for an exploratory action
    ratio: float  # π(action) / b(action)
    next_ratio: float
    next_probs: FloatArray
    next_mask: FloatArray  # 1 for each action that is allowed at next_obs
    discount: float = 1.0  # this step's factor on γ
    previous_discount: float = 1.0  # that of the step that led to obs


def is_greedy(values: FloatArray, mask: FloatArray, action: int) -> bool:
    return bool(values[action] >= find_maximum(values, mask))


class TransitionBuffer(Struct):
    """An environment's current transition. It, the policy and the method each fill in a part."""

    action, next_action = Integer(), Integer()
    reward, discount, previous_discount = Real(), Real(), Real()
    terminated, truncated = Flag(), Flag()
    greedy, next_greedy = Flag(), Flag()
    ratio, next_ratio = Real(), Real()
    is_reset = Flag()  # next_obs begins an episode, and there is no transition yet
    is_discrete = Flag()
    needs_values = Flag()
    error = Real()  # the mean error of the updates that it caused, or NaN for none
    is_active = Flag(is_transient=True)  # whether this environment takes part in the current vector step
    has_untracked_obs = Flag(is_transient=True)  # whether obs begins an episode whose reset was not seen
    update_count = Integer(is_transient=True)
    pending_count = Integer(is_transient=True)  # of the updates that wait for a vector step's next commit
    obs: FloatArray
    next_obs: FloatArray
    mask: FloatArray
    next_mask: FloatArray
    next_values: FloatArray
    next_probs: FloatArray

    def __init__(self, obs_size: int = 0, n_actions: int = 0) -> None:
        self.obs, self.next_obs = np.zeros(obs_size), np.zeros(obs_size)
        self.mask, self.next_mask = np.ones(n_actions), np.ones(n_actions)
        self.next_values, self.next_probs = np.zeros(n_actions), np.zeros(n_actions)
        self.greedy = self.next_greedy = True
        self.ratio = self.next_ratio = self.discount = self.previous_discount = 1.0

    def get_contents(self) -> list[FloatArray]:
        return [array.copy() for array in self._get_arrays()]

    def set_contents(self, contents: list[FloatArray]) -> None:
        for array, saved in zip(self._get_arrays(), contents, strict=True):
            array[:] = saved

    def _get_arrays(self) -> list[FloatArray]:
        arrays = self.obs, self.next_obs, self.mask, self.next_mask, self.next_values, self.next_probs
        return [self.field_buffer[: len(self.declared_fields)], *arrays]

    def get_transition(self) -> Transition:
        return Transition(
            self.obs,
            self.action,
            self.reward,
            self.next_obs,
            self.next_action,
            self.terminated,
            self.truncated,
            self.terminated or self.truncated,
            self.greedy,
            self.ratio,
            self.next_ratio,
            self.next_probs,
            self.next_mask,
            self.discount,
            self.previous_discount,
        )
