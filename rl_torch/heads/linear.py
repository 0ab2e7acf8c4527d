"""Heads that are linear in their weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rl_torch.core.leaf_functions import trace_as_leaf
from rl_torch.core.validation import MAX_WEIGHTS, check_number, check_size_limit
from rl_torch.features import Polynomial, is_binary
from rl_torch.heads.base import ValueHead, as_features, count_normalized_inputs


class LinearValue(ValueHead):
    """v(s) = w·x(s), with one row of weights per action. Sutton and Barto, section 9.4.

    Args:
        features: A feature module, or the number of raw inputs, to which a constant is added.
        n_actions: The number of action values, or None for a state value.
        initial_weight: The initial value of every weight.
        normalize: Whether to standardise raw or polynomial inputs by their running statistics.
    """

    def __init__(
        self,
        features: nn.Module | int,
        n_actions: int | None = None,
        *,
        initial_weight: float = 0.0,
        normalize: bool = False,
    ) -> None:
        module: Any = as_features(features, constant=True)
        super().__init__(n_actions, normalize=count_normalized_inputs(module, normalize))
        self.features = module
        shape = (self.n_outputs, int(module.n_features))
        check_size_limit("weights", shape[0] * shape[1], MAX_WEIGHTS, "Use fewer features.")
        self.weight = nn.Parameter(torch.full(shape, check_number("initial_weight", initial_weight)))

    def estimate(self, inputs: Tensor) -> Tensor:
        if is_binary(self.features):
            return sum_columns(self.weight, self.features.active(inputs))
        return F.linear(self.features(inputs).to(self.weight), self.weight)


class PolynomialValue(LinearValue):
    """`LinearValue(Polynomial(n_inputs, order, degree, exponents), n_actions, normalize=normalize)`."""

    def __init__(
        self,
        n_inputs: int,
        order: int | None = None,
        degree: int | None = None,
        exponents: Sequence[Sequence[int]] | None = None,
        n_actions: int | None = None,
        *,
        normalize: bool = False,
    ) -> None:
        super().__init__(Polynomial(n_inputs, order, degree, exponents), n_actions, normalize=normalize)


@trace_as_leaf
def sum_columns(weight: Tensor, columns: Tensor) -> Tensor:
    """`weight` times the binary vectors that are 1 at `columns`."""
    return weight[:, columns].sum(-1).movedim(0, -1)


def is_linear(head: nn.Module) -> bool:
    """Whether `head` is a LinearValue with fixed features, and with no override of its formula."""
    if not isinstance(head, LinearValue) or {"forward", "estimate"} & vars(head).keys():
        return False
    has_formula = (type(head).forward, type(head).estimate) == (LinearValue.forward, LinearValue.estimate)
    return has_formula and not any(parameter.requires_grad for parameter in head.features.parameters())


def has_binary_features(head: Any) -> bool:
    return is_linear(head) and is_binary(head.features)
