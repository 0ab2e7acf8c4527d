"""Feature maps: modules from observations `(..., d)` to vectors `(..., n_features)`."""

from rl_torch.features.base import Features, is_binary
from rl_torch.features.concatenate import Concatenate
from rl_torch.features.discrete import OneHot, StateAggregation
from rl_torch.features.fourier import Fourier
from rl_torch.features.polynomial import Polynomial
from rl_torch.features.raw import Raw
from rl_torch.features.rbf import RBF
from rl_torch.features.tiles import TileCoding

__all__ = [
    "RBF",
    "Concatenate",
    "Features",
    "Fourier",
    "OneHot",
    "Polynomial",
    "Raw",
    "StateAggregation",
    "TileCoding",
    "is_binary",
]
