"""Returns of stored sequences, as batched torch functions, for use in your own loss.

Entry t of each argument describes the step from Sₜ, and a sequence may hold several episodes.
Equation numbers are those of Sutton and Barto, 2nd edition.
"""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rl_torch.core.validation import check_counts, check_number

type TensorLike = Tensor | ArrayLike
type Coefficients = Callable[[float], tuple[Tensor, Tensor]]


def discounted_returns(
    rewards: TensorLike,
    next_values: TensorLike | None = None,
    *,
    gamma: float,
    terminated: TensorLike | None = None,
    truncated: TensorLike | None = None,
    dim: int = 0,
    detach: bool = True,
) -> Tensor:
    """Gₜ = Rₜ₊₁ + γGₜ₊₁ (3.9).

    Args:
        rewards: Rₜ₊₁, with time on the axis `dim`. The other tensors have the same shape.
        next_values: v(Sₜ₊₁), read only at a truncation and at the last step. If None, nothing follows the
            last reward, and a truncation raises `ValueError`.
        gamma: The discount γ.
        terminated: Where the return ends with the reward. `next_values` may be NaN there.
        truncated: Where an episode ends, and the return bootstraps from `next_values`.
        dim: The time axis.
        detach: Whether to stop gradients from flowing to `rewards` and `next_values`.
    """
    get_coefficients = _create_recursion(rewards, next_values, gamma, (terminated, truncated), dim, detach)
    return _solve_recursion(*get_coefficients(1.0)).movedim(0, dim)


def n_step_returns(
    rewards: TensorLike,
    next_values: TensorLike,
    *,
    gamma: float,
    n: int,
    terminated: TensorLike | None = None,
    truncated: TensorLike | None = None,
    dim: int = 0,
    detach: bool = True,
) -> Tensor:
    """Gₜ:ₜ₊ₙ = Rₜ₊₁ + γRₜ₊₂ + ... + γⁿ⁻¹Rₜ₊ₙ + γⁿv(Sₜ₊ₙ) (7.1), with fewer rewards near an episode's end.

    `n` is the number of rewards. The other arguments are those of `discounted_returns`.
    """
    check_counts(n=n)
    _require_next_values(next_values)
    get_coefficients = _create_recursion(rewards, next_values, gamma, (terminated, truncated), dim, detach)
    returns, _ = get_coefficients(0.0)
    # Prepends n − 1 rewards to the one-step returns, in windows of 1, 2, 4, ... steps: log n passes.
    gain, carry = get_coefficients(1.0)
    remaining, window = min(int(n), len(returns)) - 1, 1
    while window <= remaining:
        if remaining & window:
            returns = _apply_step(gain, carry, _shift_left(returns, window))
        gain, carry = _apply_step(gain, carry, _shift_left(gain, window)), carry * _shift_left(carry, window)
        window *= 2
    return returns.movedim(0, dim)


def lambda_returns(
    rewards: TensorLike,
    next_values: TensorLike,
    *,
    gamma: float,
    lam: float,
    terminated: TensorLike | None = None,
    truncated: TensorLike | None = None,
    dim: int = 0,
    detach: bool = True,
) -> Tensor:
    """Gₜ = Rₜ₊₁ + γ((1−λ)v(Sₜ₊₁) + λGₜ₊₁) (12.18). Subtract v(Sₜ) for generalised advantage estimates.

    `lam` is λ. The other arguments are those of `discounted_returns`.
    """
    check_number("lam", lam, 0, 1)
    _require_next_values(next_values)
    get_coefficients = _create_recursion(rewards, next_values, gamma, (terminated, truncated), dim, detach)
    return _solve_recursion(*get_coefficients(float(lam))).movedim(0, dim)


def _create_recursion(
    rewards: TensorLike, next_values: Any, gamma: float, flags: tuple[Any, Any], dim: int, detach: bool
) -> Coefficients:
    """A function from λ to the time-first `gain` and `carry` for which Gₜ = gainₜ + carryₜ·Gₜ₊₁."""
    gamma = check_number("gamma", gamma, 0, 1)
    tensors = [torch.as_tensor(value) for value in (rewards, next_values) if value is not None]
    shape, device = tuple(tensors[0].shape), tensors[-1].device
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"rewards of shape {shape} have no time axis dim={dim}.")
    dtype = torch.promote_types(tensors[0].dtype, tensors[-1].dtype)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)

    def convert_values(name: str, value: TensorLike | None) -> Tensor:
        tensor = torch.as_tensor(zeros if value is None else value, dtype=dtype, device=device)
        if tensor.shape != shape:  # broadcasting (T, 1) against (T,) would silently give (T, T)
            raise ValueError(f"{name} must have the shape of rewards, {shape}, got {tuple(tensor.shape)}.")
        return (tensor.detach() if detach else tensor).movedim(dim, 0)

    def convert_flags(name: str, value: TensorLike | None) -> Tensor:
        tensor = convert_values(name, value)
        is_boolean = value is None or getattr(value, "dtype", None) is torch.bool
        if not is_boolean and ((tensor != 0) & (tensor != 1)).any():
            raise ValueError(f"{name} must hold booleans, or 0 and 1.")
        return tensor.bool()

    is_terminal, is_truncated = map(convert_flags, ("terminated", "truncated"), flags, strict=True)
    if next_values is None and (is_truncated & ~is_terminal).any():
        raise ValueError("A truncated episode's return bootstraps, so next_values is required.")
    step_rewards = convert_values("rewards", rewards)
    next_values = convert_values("next_values", next_values).masked_fill(is_terminal, 0)
    continues = (~(is_terminal | is_truncated)).to(dtype)
    continues[-1:] = 0

    def get_coefficients(lam: float) -> tuple[Tensor, Tensor]:
        weight = lam * continues
        return _apply_step(step_rewards, gamma * (1 - weight), next_values), gamma * weight

    return get_coefficients


def _solve_recursion(gain: Tensor, carry: Tensor) -> Tensor:
    """Solves Gₜ = gainₜ + carryₜ·Gₜ₊₁, where nothing follows the last step.

    Merging neighbouring steps halves the problem, so the work is linear but takes only log T torch calls.
    """
    if len(gain) <= 1:
        return gain
    pair_gain = _apply_step(gain[::2], carry[::2], _shift_left(gain, 1)[::2])
    returns = torch.empty_like(gain)
    returns[::2] = even = _solve_recursion(pair_gain, carry[::2] * _shift_left(carry, 1)[::2])
    returns[1::2] = _apply_step(gain[1::2], carry[1::2], _shift_left(even, 1)[: len(gain) // 2])
    return returns


def _shift_left(sequence: Tensor, steps: int) -> Tensor:
    """Entry t of the result is entry t + steps of the sequence, or 0 past its end."""
    return torch.cat([sequence[steps:], torch.zeros_like(sequence[:steps])])


def _apply_step(gain: Tensor, carry: Tensor, later: Tensor) -> Tensor:
    """gain + carry·later, where a carry of 0 also masks NaN, so that none crosses an episode's end."""
    return gain + carry * later.masked_fill(carry == 0, 0)


def _require_next_values(next_values: TensorLike | None) -> None:
    if next_values is None:
        raise ValueError("n-step and λ-returns bootstrap, so next_values is required.")
