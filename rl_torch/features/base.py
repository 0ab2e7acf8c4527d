"""The base classes of feature maps, and the checks of their inputs and bounds."""

from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rl_torch.core import spaces
from rl_torch.core.blueprint import Rebuildable
from rl_torch.core.compat.torch import is_forward_patched
from rl_torch.core.leaf_functions import trace_as_leaf
from rl_torch.core.structs import FloatArray
from rl_torch.core.validation import check_integer


class Features(Rebuildable):
    """Base class of feature maps. A subclass sets `n_features` and defines `forward`."""

    n_features: int
    like: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Follows .double() and .to(), so that integer inputs give features of the head's type.
        self.register_buffer("like", torch.ones(1), persistent=False)

    def register_constant(self, name: str, values: Any) -> None:
        """Stores `values` in float64, to be cast on use, so that a float64 head loses no precision."""
        self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)


class BoundedFeatures(Features):
    """Features over a box, given by `low` and `high`."""

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__()
        name = type(self).__name__
        low, high = np.array(low, np.float64).ravel(), np.array(high, np.float64).ravel()  # copies
        if len(low) != len(high) or not len(low):
            raise ValueError(f"{name} needs one low and one high per input, got {len(low)} and {len(high)}.")
        if unbounded := spaces.Bounds(low, high, np.zeros(0, bool)).unbounded:
            *others, last = map(str, unbounded)
            subject = f"dimensions {', '.join(others)} and {last} are" if others else f"dimension {last} is"
            hint = "Pass low= and high=, or set features.low and features.high."
            raise ValueError(f"{name} needs finite bounds, but {subject} unbounded. {hint}")
        if not (low < high).all():
            raise ValueError(f"{name} needs low < high everywhere, got {low.tolist()} and {high.tolist()}.")
        self.n_inputs = len(low)
        self.box: tuple[FloatArray, FloatArray] = low, high

    def broadcast_counts(self, name: str, counts: Any, **limits: int) -> list[int]:
        """One integer within `limits` for each input, from the argument `name`, whose value is `counts`."""
        size = self.n_inputs
        if np.size(counts) not in (1, size):
            raise ValueError(f"{name} must be one count, or one for each of {size} inputs, got {counts}.")
        return [check_integer(name, n, **limits) for n in np.broadcast_to(np.array(counts, object), size)]

    @classmethod
    def for_space(
        cls, space: gym.Space[Any], *args: Any, low: Any = None, high: Any = None, **kwargs: Any
    ) -> Self:
        """Creates features over the bounds of `space`, which `low` and `high` override if given."""
        bounds = spaces.get_bounds(space)
        for name, value in (("low", low), ("high", high)):
            if value is not None and (size := np.size(value)) not in (1, len(bounds.low)):
                raise ValueError(f"{name} has {size} numbers, but observations have {len(bounds.low)}.")
        low = bounds.low if low is None else np.broadcast_to(np.ravel(low), bounds.low.shape)
        high = bounds.high if high is None else np.broadcast_to(np.ravel(high), bounds.high.shape)
        return cls(low, high, *args, **kwargs)


class SmoothFeatures(BoundedFeatures):
    """Differentiable features of the position within the box."""

    low: Tensor
    width: Tensor

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__(low, high)
        self.register_constant("low", self.box[0])
        self.register_constant("width", self.box[1] - self.box[0])

    def scale_inputs(self, obs: Tensor) -> Tensor:
        """Each input, scaled to [0, 1] and clipped."""
        inputs = as_vectors(obs, self.n_inputs).to(self.like)
        return ((inputs - self.low.to(self.like)) / self.width.to(self.like)).clamp(0, 1)


@trace_as_leaf
def as_vectors(obs: Tensor, size: int) -> Tensor:
    """`obs` as `(..., size)`: a batch of numbers gains an axis, and a batch of grids is flattened."""
    if obs.shape[-1:] == (size,) and (size > 1 or obs.ndim > 1):
        return obs
    if size == 1 and obs.ndim <= 1:
        return obs[..., None]
    if obs.ndim > 2 and obs.shape[1:].numel() == size:
        return obs.flatten(1)
    raise ValueError(f"Expected observations of {size} numbers, got a batch of shape {tuple(obs.shape)}.")


def is_binary(features: nn.Module) -> bool:
    """Whether `features.active(obs)` is an exact sparse representation of `features(obs)`."""
    if is_forward_patched(features):
        return False
    for cls in type(features).__mro__:
        if "active" in vars(cls):
            return all(map(is_binary, getattr(features, "parts", ())))
        if "forward" in vars(cls):
            break
    return False
