"""Heads: modules from a batch of observations to `(batch,)` values or `(batch, n_actions)` action values."""

from rl_torch.heads.base import ValueHead
from rl_torch.heads.linear import LinearValue, PolynomialValue
from rl_torch.heads.networks import ConvValue, MLPValue

__all__ = ["ConvValue", "LinearValue", "MLPValue", "PolynomialValue", "ValueHead"]
