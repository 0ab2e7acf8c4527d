"""Polynomial features."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rl_torch.core import spaces
from rl_torch.core.leaf_functions import trace_as_leaf
from rl_torch.core.validation import MAX_TERMS, MAX_WEIGHTS, check_integer, check_size_limit
from rl_torch.features.base import Features, as_vectors
from rl_torch.features.grid import IntArray

MAX_EXPONENT = 1024


def check_term_count(term_count: int, n_inputs: int) -> None:
    limit = min(MAX_TERMS, MAX_WEIGHTS // 8 // n_inputs)
    check_size_limit("terms", term_count, limit, "Lower the order or the degree, or use an MLP.")


def create_lattice(sizes: Sequence[int]) -> IntArray:
    """Every vector of non-negative integers below `sizes`, with the first entry varying fastest."""
    check_term_count(math.prod(sizes), len(sizes))
    return np.array([point[::-1] for point in itertools.product(*map(range, reversed(sizes)))])


def _list_exponents(n_inputs: int, degree: int) -> IntArray:
    check_term_count(math.comb(n_inputs + degree, degree), n_inputs)
    list_terms = functools.partial(itertools.combinations_with_replacement, range(n_inputs))
    terms = (term for total in range(degree + 1) for term in list_terms(total))
    return np.array([np.bincount(np.array(term, np.int64), minlength=n_inputs) for term in terms])


class Polynomial(Features):
    """Products of powers of `n_inputs` inputs. Sutton and Barto, section 9.5.1.

    Pass one of: `order`, for every exponent from 0 to it (the book's basis); `degree`, which caps the sum
    of a term's exponents; `exponents`, one row per term. `[(0, 0), (1, 0), (1, 2)]` is (1, s₁, s₁s₂²).
    """

    exponents: Tensor

    def __init__(
        self,
        n_inputs: int,
        order: int | None = None,
        degree: int | None = None,
        exponents: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        self.n_inputs = check_integer("n_inputs", n_inputs, high=MAX_TERMS)
        if sum(choice is not None for choice in (order, degree, exponents)) != 1:
            raise ValueError("A polynomial needs exactly one of order, degree and exponents.")
        if order is not None:
            table = create_lattice([check_integer("order", order, 0, MAX_EXPONENT) + 1] * self.n_inputs)
        elif degree is not None:
            table = _list_exponents(self.n_inputs, check_integer("degree", degree, 0, MAX_EXPONENT))
        else:
            rows = np.array(exponents, object)
            if rows.ndim != 2 or rows.shape[1] != self.n_inputs or not len(rows):
                raise ValueError(f"exponents needs rows of {self.n_inputs} numbers, got {exponents}.")
            table = np.array([[check_integer("exponents", e, 0, MAX_EXPONENT) for e in row] for row in rows])
        self.register_buffer("exponents", torch.tensor(table), persistent=False)
        self.n_features = len(table)

    @classmethod
    def for_space(cls, space: gym.Space[Any], *args: Any, **kwargs: Any) -> Self:
        return cls(len(spaces.get_bounds(space).low), *args, **kwargs)

    def forward(self, obs: Tensor) -> Tensor:
        return compute_monomials(as_vectors(obs, self.n_inputs).to(self.like), self.exponents)


@trace_as_leaf
def compute_monomials(inputs: Tensor, exponents: Tensor) -> Tensor:
    return (inputs[..., None, :] ** exponents).prod(-1)
