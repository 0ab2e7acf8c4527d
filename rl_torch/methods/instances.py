"""The episode state that each environment of a vector run has to itself."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rl_torch.backends.instances import NOT_SHAREABLE, Rows
from rl_torch.core.structs import get_user_attributes, is_builtin
from rl_torch.core.transition import TransitionBuffer

if TYPE_CHECKING:
    from rl_torch.methods.base import Method

NUMERIC_TYPES = (int, float, np.number, np.ndarray, torch.Tensor)


class Instances:
    """`rows` is empty for a plain environment. The values of instance 0 are the method's own attributes."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.rows: Rows = []
        self.is_resetting: list[bool] = []  # for `step`: whose next transition is the environment's reset

    def get_values(self, name: str) -> list[Any]:
        """Each instance's. The backend must have stored its state."""
        return [getattr(self.method, name), *(row[name] for row in self.rows[1:])]

    def is_in_episode(self) -> bool:
        self.method.backend_selector.store_state()
        return any(self.get_values("episode_length"))

    def resize(self, count: int) -> None:
        """Between episodes, makes `count` instances like the first. 0 is for a plain environment."""
        method = self.method
        if self.is_in_episode():
            raise ValueError("The number of environments changed in mid-episode. Call reset() first.")
        if count > 1 and not method._is_shareable:
            raise ValueError(NOT_SHAREABLE)
        names = [*method._per_instance_names, *(find_episode_attributes(method) if count > 1 else ())]
        row = {name: getattr(method, name) for name in names}
        self.set_rows([copy.deepcopy(row, {id(method): method}) for _ in range(count)])

    def set_rows(self, rows: Rows) -> None:
        self.method.backend_selector.discard_backend()
        self.rows, self.is_resetting = rows, [False] * len(rows)
        for estimator in self.method.backend_selector.estimators.values():
            estimator.set_instance_count(max(len(rows), 1))

    def adopt_transitions(self, transitions: list[TransitionBuffer]) -> None:
        """Makes the instances learn from the buffers that a loop fills."""
        if len(self.rows) != len(transitions):
            self.resize(len(transitions))
        if self.get_values("current_transition") != transitions:
            self.method.backend_selector.discard_backend()
            for row, transition in zip(self.rows, transitions, strict=True):
                row["current_transition"] = transition


class NullOps:
    """Accepts any operation, so that `end_episode` can be tried without an effect."""

    def __getattr__(self, name: str) -> Callable[..., float]:
        return lambda *arguments: 0.0


def _perturb_value(value: Any, amount: int) -> Any:
    """A copy of `value` that differs for each `amount`. Raises TypeError for other objects than data."""
    if value is None or isinstance(value, bool | np.bool_):
        return bool(amount % 2)
    if isinstance(value, NUMERIC_TYPES):
        is_boolean = str(getattr(value, "dtype", "")).endswith("bool")
        return (value | True) ^ bool(amount % 2) if is_boolean else value * 0 + amount  # type: ignore[operator]
    if not isinstance(value, list | deque | set | dict):
        raise TypeError
    value = copy.copy(value)
    if isinstance(value, set | dict):
        value.update(dict.fromkeys(range(amount), amount))
    else:
        value.extend([amount] * amount)
    return value


def _is_reset_by_end_episode(method: Method, name: str) -> bool:
    """Whether its value after `end_episode` is the same, whatever it was before."""
    results: list[Any] = []
    for amount in (1, 2):
        trial = copy.copy(method)
        for other in _get_data_names(method) | (vars(method).keys() & method._per_instance_names):
            # What cannot be copied is withheld, since the trial must not modify it.
            vars(trial)[other] = NullOps()
            with contextlib.suppress(Exception):
                vars(trial)[other] = copy.deepcopy(getattr(method, other), {id(method): trial})
        vars(trial).update(dict.fromkeys(method.backend_selector.estimators, NullOps()))
        try:
            vars(trial)[name] = _perturb_value(getattr(method, name), amount)
            trial.end_episode()
        except Exception:  # made-up values may break the user's code in any way
            return False
        results.append(vars(trial).get(name))
    return not np.any(results[0] != results[1]) if np.shape(results[0]) == np.shape(results[1]) else False


def find_episode_attributes(method: Method) -> list[str]:
    """Those that `episode_attributes` lists, and those that an override of `end_episode` resets."""
    names = set(method.episode_attributes)
    if missing := [name for name in names if not hasattr(method, name)]:
        raise ValueError(f"episode_attributes lists {missing[0]!r}, which {type(method).__name__} lacks.")
    if method.overrides("end_episode"):
        names |= {name for name in _get_data_names(method) if _is_reset_by_end_episode(method, name)}
    return sorted(names)


def _get_data_names(method: Method) -> set[str]:
    """The user's instance attributes, and the class attributes that give one its first value."""
    user_classes = (base for base in type(method).__mro__ if not is_builtin(base))
    items = (item for base in user_classes for item in vars(base).items() if not item[0].startswith("__"))
    defaults = {name for name, value in items if value is None or isinstance(value, NUMERIC_TYPES)}
    return (defaults | get_user_attributes(method).keys()) - method.backend_selector.estimators.keys()
