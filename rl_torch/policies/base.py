"""The base class of policies over discrete actions."""

import copy
from typing import Any

import numpy as np
import torch

from rl_torch.core.arguments import read_mask
from rl_torch.core.structs import CONFIGURATION_CHANGES, Flag, FloatArray, Struct
from rl_torch.policies.schedules import LinearSchedule, Schedule


def normalize_probabilities(probs: FloatArray) -> None:
    total = 0.0
    for probability in probs:
        total += probability
    if not total > 0:
        raise ValueError("The policy gives no probability to any allowed action.")
    for action in range(len(probs)):
        probs[action] /= total


class Policy(Struct):
    """A subclass defines `distribute`, or overrides `probabilities`."""

    needs_values = True
    scheduled = ""  # the name of the setting that `schedule` drives
    schedule: Schedule | None = None
    _is_applying_schedule = Flag()  # whether the schedule is what assigns the setting

    def distribute(self, probs: FloatArray, values: FloatArray, mask: FloatArray, obs: FloatArray) -> None:
        """Fills in each action's probability. `mask` is 1 for the allowed ones, and `obs` is flat."""
        raise NotImplementedError(f"{type(self).__name__} must define distribute or probabilities.")

    def probabilities(self, values: Any, mask: Any = None, obs: Any = 0) -> FloatArray:
        """The probability of each action, given their values."""
        values = np.ravel(values.detach().cpu() if isinstance(values, torch.Tensor) else values).astype(float)
        allowed = np.ones(len(values)) if mask is None else read_mask("mask", mask, len(values)).astype(float)
        self.distribute(probs := np.zeros(len(values)), values, allowed, np.ravel(obs).astype(float))
        return probs

    def apply_schedule(self, setting: float) -> None:
        """Takes the schedule's value."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning a number to the scheduled setting ends its schedule, and a schedule replaces it."""
        if name != self.scheduled or self._is_applying_schedule:
            super().__setattr__(name, value)
            CONFIGURATION_CHANGES[0] += name in ("schedule", "rows") or callable(value)
            return
        if isinstance(value, LinearSchedule):
            setattr(copy.copy(self), name, value.end)  # so that a bad end raises now
        super().__setattr__(name, value(0) if callable(value) else value)
        if callable(value) or self.schedule is not None:
            self.schedule = value if callable(value) else None
