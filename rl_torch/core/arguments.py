"""Reads the numbers and arrays that users and environments pass for one step."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_torch.core import validation
from rl_torch.core.structs import FloatArray

AUTORESET_MODES = ("next_step", "same_step", "disabled")


def read_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, np.ndarray | torch.Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    value = float(value) if isinstance(value, bool | np.bool_) else value
    return validation.check_number(name, value, low, high)


def read_action(name: str, action: Any, n_actions: int) -> int:
    try:
        index = operator.index(action)
    except TypeError:
        index = -1
    if not 0 <= index < n_actions:
        raise ValueError(f"{name} must be an integer from 0 to {n_actions - 1}, got {action!r}.")
    return index


def _read_action_array(name: str, values: Any, n_actions: int) -> FloatArray:
    array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values, np.float64)
    if array.shape not in ((n_actions,), (1, n_actions)):
        raise ValueError(f"{name} needs one number for each of {n_actions} actions, got shape {array.shape}.")
    return array.reshape(-1)


def read_probabilities(name: str, probabilities: Any, n_actions: int) -> FloatArray:
    array = _read_action_array(name, probabilities, n_actions)
    if not (array.min() >= 0 and abs(array.sum() - 1) < 1e-3):
        raise ValueError(f"{name} must be probabilities that sum to 1, got {array.tolist()}.")
    return array


def read_mask(name: str, mask: Any, n_actions: int) -> FloatArray:
    array = _read_action_array(name, mask, n_actions)
    entries = set(array.tolist())  # faster than NumPy on a few
    if not entries <= {0, 1}:  # an additive mask of 0 and -inf would be read inverted
        raise ValueError(f"{name} must hold only 0 and 1, got {array.tolist()}.")
    if 1 not in entries:
        raise ValueError(f"{name} allows no action.")
    return array


def read_autoreset_mode(mode: Any) -> str:
    """From one of AUTORESET_MODES, or from Gymnasium's AutoresetMode."""
    name = str(getattr(mode, "name", mode)).lower()
    if name not in AUTORESET_MODES:
        raise ValueError(f"autoreset must be one of {', '.join(AUTORESET_MODES)}, got {mode!r}.")
    return name


def is_batch(flags: Any) -> bool:
    return isinstance(flags, list | tuple) or getattr(flags, "ndim", 0) > 0


def convert_to_numpy(batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        batch = batch.detach().cpu()
        return (batch.float() if batch.dtype is torch.bfloat16 else batch).numpy()
    if isinstance(batch, Mapping):
        return {key: convert_to_numpy(part) for key, part in batch.items()}
    return tuple(map(convert_to_numpy, batch)) if isinstance(batch, tuple) else batch


def select_env(batch: Any, env_index: int) -> Any:
    """One environment's observation from a vector environment's."""
    if type(batch) is np.ndarray or not isinstance(batch, Mapping | tuple):
        return batch[env_index]
    if isinstance(batch, Mapping):
        return {key: select_env(part, env_index) for key, part in batch.items()}
    return tuple(select_env(part, env_index) for part in batch)
