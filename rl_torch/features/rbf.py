"""Radial basis functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_torch.core.validation import check_positive
from rl_torch.features.base import SmoothFeatures
from rl_torch.features.polynomial import create_lattice


class RBF(SmoothFeatures):
    """exp(−‖s − c‖² / 2σ²) for centres c on an even grid. Sutton and Barto, section 9.5.5.

    `centers` counts the centres from `low` to `high` on each input. `sigma` is in units of their spacing.
    """

    centers: Tensor
    spacings: Tensor

    def __init__(self, low: Any, high: Any, centers: int | Sequence[int] = 5, sigma: float = 0.5) -> None:
        super().__init__(low, high)
        counts = self.broadcast_counts("centers", centers, low=2)
        self.sigma = check_positive("sigma", sigma)
        self.register_constant("centers", create_lattice(counts).T.copy())
        self.register_constant("spacings", np.array(counts) - 1)
        self.n_features = self.centers.shape[1]

    def forward(self, obs: Tensor) -> Tensor:
        position = self.scale_inputs(obs) * self.spacings.to(self.like)
        distance = position[..., None] - self.centers.to(self.like)
        return torch.exp((distance * distance).sum(-2) * (-0.5 / self.sigma**2))
