"""The inputs themselves, as features."""

from typing import Any, Self

import gymnasium as gym
from torch import Tensor
from torch.nn import functional as F

from rl_torch.core import spaces
from rl_torch.core.validation import MAX_WEIGHTS, check_integer
from rl_torch.features.base import Features, as_vectors


class Raw(Features):
    """The `n_inputs` inputs, followed by a 1 if `constant` is true."""

    def __init__(self, n_inputs: int, constant: bool = True) -> None:
        super().__init__()
        self.n_inputs = check_integer("n_inputs", n_inputs, high=MAX_WEIGHTS)
        self.n_features = self.n_inputs + bool(constant)

    @classmethod
    def for_space(cls, space: gym.Space[Any], constant: bool = True) -> Self:
        return cls(len(spaces.get_bounds(space).low), constant)

    def forward(self, obs: Tensor) -> Tensor:
        inputs = as_vectors(obs, self.n_inputs).to(self.like)
        return F.pad(inputs, (0, 1), value=1.0) if self.n_features > self.n_inputs else inputs
