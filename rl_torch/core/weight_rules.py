"""The per-weight rules that define the optimizer operations of `Ops`, which documents them."""

from typing import Any

import torch

Weight = Any  # has w, z, g, lr and the optimizer's buffers, of which m is the first
REMAINDERS = ("visits_remainder", "weight_remainder")  # what rounding drops from m and from w (Kahan, 1965)


def get_trace_size(p: Weight) -> Any:
    return p.lr * torch.abs(p.z)


def average_square(p: Weight, beta: float) -> None:
    p.m = beta * p.m + (1 - beta) * p.g * p.g


def get_scaled_squares(p: Weight, correction: float, eps: float) -> tuple[Any, Any]:
    inverse = 1.0 / (torch.sqrt(p.m * (1 / correction)) + eps)
    return p.g * p.g * inverse, p.z * p.z * inverse


def add_scaled_direction(p: Weight, direction: Any, correction: float, eps: float) -> None:
    p.w += direction / (torch.sqrt(p.m * (1 / correction)) + eps)


def move_scaled(p: Weight, amount: float, correction: float, eps: float) -> None:
    add_scaled_direction(p, p.lr * amount * p.z, correction, eps)


def count_visit(p: Weight) -> Any:
    p.m += p.g
    return p.g


def move_per_visit(p: Weight, amount: float) -> None:
    p.w += p.lr * amount * p.z / torch.clamp(p.m, min=1.0)


def count_visit_compensated(p: Weight) -> Any:
    previous, increment = p.m, p.g + p.visits_remainder
    p.m = previous + increment
    p.visits_remainder = increment - (p.m - previous)
    return p.g


def add_direction_per_visit(p: Weight, direction: Any) -> None:
    visits = torch.clamp(p.m + p.visits_remainder, min=1.0)
    previous, increment = p.w, direction / visits * p.lr + p.weight_remainder
    p.w = previous + increment
    p.weight_remainder = increment - (p.w - previous)


def move_per_visit_compensated(p: Weight, amount: float) -> None:
    add_direction_per_visit(p, amount * p.z)


# A vector run sums the instances' directions in `p.correction`, and then commits them with these.


def commit_scaled(p: Weight, correction: float, eps: float) -> None:
    add_scaled_direction(p, p.lr * p.correction, correction, eps)


def commit_per_visit(p: Weight) -> None:
    add_direction_per_visit(p, p.correction)
