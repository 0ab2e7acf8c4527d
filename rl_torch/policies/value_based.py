"""Policies that prefer the actions with high values."""

import math

from rl_torch.core.structs import FloatArray, Number, Positive
from rl_torch.core.vectors import find_maximum
from rl_torch.policies.base import Policy, normalize_probabilities
from rl_torch.policies.schedules import Schedule


class EpsilonGreedy(Policy):
    """Any allowed action with probability ε, and otherwise one of the best, ties broken at random.

    `epsilon` is a number, or a schedule: a function of the run's step.
    """

    scheduled = "epsilon"
    epsilon = Number(0, 1)

    def __init__(self, epsilon: float | Schedule = 0.1) -> None:
        self.epsilon = epsilon  # type: ignore[assignment]

    def distribute(self, probs: FloatArray, values: FloatArray, mask: FloatArray, obs: FloatArray) -> None:
        top, allowed, ties = find_maximum(values, mask), 0.0, 0.0
        for action in range(len(probs)):
            probs[action] = mask[action] * (values[action] == top)
            allowed, ties = allowed + mask[action], ties + probs[action]
        exploring, exploiting = self.epsilon / allowed, (1 - self.epsilon) / ties
        for action in range(len(probs)):
            probs[action] = exploring * mask[action] + exploiting * probs[action]

    def apply_schedule(self, setting: float) -> None:
        self._is_applying_schedule = True
        self.epsilon = setting
        self._is_applying_schedule = False


class Softmax(Policy):
    """Probabilities in proportion to exp(value / temperature). `temperature` is a number or a schedule."""

    scheduled = "temperature"
    temperature = Positive()

    def __init__(self, temperature: float | Schedule = 1.0) -> None:
        self.temperature = temperature  # type: ignore[assignment]

    def distribute(self, probs: FloatArray, values: FloatArray, mask: FloatArray, obs: FloatArray) -> None:
        top = find_maximum(values, mask)
        for action in range(len(probs)):
            probs[action] = math.exp((values[action] - top) / self.temperature) if mask[action] else 0.0
        normalize_probabilities(probs)

    def apply_schedule(self, setting: float) -> None:
        self._is_applying_schedule = True
        self.temperature = setting
        self._is_applying_schedule = False
