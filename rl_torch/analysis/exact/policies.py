"""Converts an environment to a transition table, and a policy to probabilities."""

import operator
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rl_torch.core.structs import FloatArray
from rl_torch.envs.table import SUM_TOLERANCE, TransitionTable
from rl_torch.policies import FixedPolicy, Uniform


class HasTable(Protocol):
    @property
    def table(self) -> ArrayLike: ...


Task = gym.Env[Any, Any] | TransitionTable
Policy = ArrayLike | HasTable | Uniform | Callable[[int], Any] | None

DETERMINISM_CALL_COUNT = 2000  # enough to expose a callable that explores on 1% of its calls


def as_table(env: Task) -> TransitionTable:
    return env if isinstance(env, TransitionTable) else TransitionTable.of(env)


def compute_probabilities(table: TransitionTable, policy: Policy) -> FloatArray:
    if policy is None or type(policy) is Uniform:
        return table.mask / table.mask.sum(axis=1, keepdims=True)
    if callable(policy) and not hasattr(policy, "table"):
        return np.eye(table.n_actions)[_get_deterministic_actions(table, policy)]
    is_fixed = isinstance(policy, FixedPolicy)
    rows: Any = getattr(policy, "rows" if is_fixed else "table", policy)  # a FixedPolicy acts by `rows`
    try:
        probabilities = np.asarray(rows[0] if is_fixed and len(rows) == 1 else rows, dtype=np.float64)
    except TypeError, ValueError:
        expected = "an array of probabilities, an object with such a `table`, or a deterministic callable"
        raise ValueError(f"policy must be None, {expected}, got {type(policy).__name__}.") from None
    if probabilities.shape not in (shapes := ((table.n_actions,), table.mask.shape)):
        raise ValueError(f"policy must have shape {shapes[0]} or {shapes[1]}, got {probabilities.shape}.")
    probabilities = np.broadcast_to(probabilities, table.mask.shape)
    totals = probabilities.sum(axis=1, keepdims=True)
    is_valid = ((probabilities >= 0) & (np.abs(totals - 1) <= SUM_TOLERANCE)).all(axis=1)
    if not is_valid.all():
        row = probabilities[state := is_valid.argmin()]
        raise ValueError(f"policy must hold probabilities that sum to 1; state {state} has {row}.")
    if is_fixed:
        # It renormalises over the allowed actions. A run raises in a state where none has a probability.
        masked = probabilities * table.mask
        probabilities = np.where(masked.any(axis=1, keepdims=True), masked, probabilities)
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def _get_deterministic_actions(table: TransitionTable, policy: Callable[[int], Any]) -> list[int]:
    def get_action(state: int) -> int:
        action = policy(state)
        try:
            return range(table.n_actions).index(operator.index(action))
        except TypeError, ValueError:
            expected = f"an integer in 0..{table.n_actions - 1}"
            raise ValueError(f"policy must return {expected}, got {action!r} in state {state}.") from None

    actions = [get_action(state) for state in range(table.n_states)]
    for call in range(max(DETERMINISM_CALL_COUNT, table.n_states)):
        state = call % table.n_states
        if get_action(state) != actions[state]:
            hint = "Pass its probabilities as an array, or estimate its values with sample_values."
            raise ValueError(f"The policy is stochastic: it chose different actions in state {state}. {hint}")
    return actions
