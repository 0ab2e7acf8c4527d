"""Compensated summation (Kahan, 1965), for running means whose increments fall below their rounding error."""

import torch
from torch import Tensor


def create_remainder(total: Tensor) -> Tensor:
    """A buffer for the part of `total` that rounding drops. Half precision is too coarse to hold it."""
    return total.detach().new_zeros(total.shape, dtype=torch.promote_types(total.dtype, torch.float32))


def add_compensated(total: Tensor, remainder: Tensor, increment: Tensor) -> None:
    """total += increment in place, such that total + remainder keeps twice the digits of `total`."""
    increment, previous = increment + remainder, total.to(remainder.dtype, copy=True)
    total.copy_(previous + increment)
    torch.sub(increment, total - previous, out=remainder)
