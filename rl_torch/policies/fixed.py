"""Policies that ignore the action values."""

from typing import Any

import numpy as np

from rl_torch.core.structs import FloatArray
from rl_torch.core.vectors import copy
from rl_torch.policies.base import Policy, normalize_probabilities


class Uniform(Policy):
    """Every allowed action is equally likely."""

    needs_values = False

    def distribute(self, probs: FloatArray, values: FloatArray, mask: FloatArray, obs: FloatArray) -> None:
        copy(probs, mask)
        normalize_probabilities(probs)


class FixedPolicy(Policy):
    """Given probabilities: one per action, or a row of them for each state of a Discrete observation."""

    needs_values = False

    def __init__(self, table: Any) -> None:
        self.table = table

    @property
    def table(self) -> FloatArray:
        return self.rows[0] if self._is_one_row else self.rows

    @table.setter
    def table(self, table: Any) -> None:
        table = np.array(table, np.float64)
        is_valid_shape = table.ndim in (1, 2) and table.size
        if not (is_valid_shape and table.min() >= 0 and np.allclose(table.sum(-1), 1)):
            raise ValueError("A fixed policy needs probabilities that sum to 1: one row, or a row per state.")
        self.rows, self._is_one_row = table.reshape(-1, table.shape[-1]), table.ndim == 1

    def distribute(self, probs: FloatArray, values: FloatArray, mask: FloatArray, obs: FloatArray) -> None:
        state = int(obs[0]) if len(self.rows) > 1 else 0
        if not 0 <= state < len(self.rows):
            raise ValueError("The fixed policy has no row for this state.")
        copy(probs, self.rows[state])
        for action in range(len(probs)):
            probs[action] *= mask[action]
        normalize_probabilities(probs)
