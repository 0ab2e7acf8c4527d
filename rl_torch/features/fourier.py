"""The Fourier basis."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rl_torch.core.validation import check_integer
from rl_torch.features.base import SmoothFeatures
from rl_torch.features.polynomial import create_lattice


class Fourier(SmoothFeatures):
    """cos(π c·s) for every c in {0..`order`}ᵈ. Sutton and Barto, section 9.5.2.

    s is the input, scaled from [`low`, `high`] to [0, 1] and clipped.
    """

    frequencies: Tensor

    def __init__(self, low: Any, high: Any, order: int = 3) -> None:
        super().__init__(low, high)
        sizes = [check_integer("order", order, 0) + 1] * self.n_inputs
        self.register_constant("frequencies", math.pi * create_lattice(sizes))
        self.n_features = len(self.frequencies)

    def forward(self, obs: Tensor) -> Tensor:
        return torch.cos(F.linear(self.scale_inputs(obs), self.frequencies.to(self.like)))
