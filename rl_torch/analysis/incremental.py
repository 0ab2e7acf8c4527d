"""The update that every method is built on: estimate += step_size * (target - estimate)."""

import math
from typing import Any

import numpy as np
import torch

from rl_torch.core.compensated import add_compensated, create_remainder


class IncrementalMean:
    """A running mean of numbers, arrays or tensors, element by element, in constant memory.

    With `step_size=None` the step is 1/n, and `mean` is the sample mean (Sutton and Barto, equation 2.3).
    With a constant α it is the recency-weighted average (2.5), which follows drifting data:

        mean = (1−α)ⁿ⁻¹x₁ + Σᵢ₌₂ⁿ α(1−α)ⁿ⁻ⁱxᵢ

    The first sample replaces the starting mean of 0, so that it leaves no bias. Pass `initial` to start from
    an estimate that decays as (1−α)ⁿ instead (2.6). No gradient flows through a tensor's mean.
    """

    def __init__(self, step_size: float | None = None, *, initial: Any = None) -> None:
        if step_size is not None and not 0 < step_size <= 1:
            raise ValueError(f"step_size must be in (0, 1], or None for 1/n, got {step_size!r}.")
        self.step_size = step_size
        self.count = 0
        self.mean: Any = 0.0 if initial is None else _copy_finite("initial", initial)
        self._has_initial = initial is not None
        self._remainder: torch.Tensor | None = None  # the accumulated rounding error of a tensor's mean

    def update(self, x: Any) -> Any:
        """Moves the mean toward `x`, and returns it. An invalid `x` raises, and changes nothing."""
        sample = _copy_finite("A sample", x)
        if self.count == 0 and (self.step_size is None or not self._has_initial):
            self.mean = sample
        else:
            step_size = 1 / (self.count + 1) if self.step_size is None else self.step_size
            mean, sample = self._align_operands(sample)
            change, remainder = step_size * (sample - mean), None
            if isinstance(change, torch.Tensor):
                mean, remainder = mean.expand_as(change).clone(), create_remainder(change)
                remainder += 0 if self._remainder is None else self._remainder.to(remainder)
                add_compensated(mean, remainder, change)
            else:
                mean = mean + change
            self.mean, self._remainder = _copy_finite("The updated mean", mean), remainder
        self.count += 1
        return self.mean

    def state_dict(self) -> dict[str, Any]:
        """The state, in types that `torch.load` accepts by default, which NumPy arrays are not."""
        is_array = isinstance(self.mean, np.ndarray)
        return {
            "step_size": None if self.step_size is None else float(self.step_size),
            "count": self.count,
            "mean": torch.tensor(self.mean) if is_array else _copy_finite("The mean", self.mean),
            "is_array": is_array,
            "has_initial": self._has_initial,
            "remainder": self._remainder,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mean = state["mean"].cpu().numpy() if state["is_array"] else state["mean"]
        self.mean = _copy_finite("The saved mean", mean)
        self.step_size, self.count = state["step_size"], state["count"]
        self._has_initial, self._remainder = state["has_initial"], state.get("remainder")

    def __repr__(self) -> str:
        return f"IncrementalMean(step_size={self.step_size}, count={self.count}, mean={self.mean})"

    def _align_operands(self, sample: Any) -> tuple[Any, ...]:
        """The mean and `sample`, with the same dtype and device."""
        mean = self.mean
        mean_shape, sample_shape = (tuple(getattr(x, "shape", ())) for x in (mean, sample))
        if mean_shape != sample_shape and not (self.count == 0 and mean_shape == ()):
            raise ValueError(f"A sample must have the mean's shape, {mean_shape}, got {sample_shape}.")
        tensor = mean if isinstance(mean, torch.Tensor) else sample
        if not isinstance(tensor, torch.Tensor):
            return mean, sample
        return tuple(torch.as_tensor(x, dtype=tensor.dtype, device=tensor.device) for x in (mean, sample))


def _copy_finite(name: str, x: Any) -> Any:
    """`x` as a float, a float64 array or a floating tensor, sharing no memory with it."""
    if isinstance(x, int | float):
        copy: Any = float(x)
        is_finite = math.isfinite(copy)
    elif isinstance(x, torch.Tensor):
        # In half precision a step of 1/n soon rounds to nothing.
        copy = x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True)
        is_finite = bool(copy.isfinite().all())
    else:
        array = np.asarray(x)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must be a real number, an array or a tensor, got {x!r}.")
        copy = array.astype(np.float64) if array.ndim else float(array)
        is_finite = bool(np.isfinite(copy).all())
    if not is_finite:
        raise ValueError(f"{name} must be finite, got {x!r}.")
    return copy
